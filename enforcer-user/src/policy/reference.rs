//! Holds the shipped JSON Schema, and through it the docs, to the keys that the reader takes.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};

use super::{LimitKey, Policy};

/// What stands for any name, also that of a schedule.
const NAME: &str = "x";

/// Calls `visit` with each part of the schema, and the keys that lead to it.
fn walk(root: &Value, node: &Value, way: &[&str], visit: &mut dyn FnMut(&[&str], &Value)) {
    if let Some(part) = node["$ref"].as_str().and_then(|to| root.pointer(to.strip_prefix('#')?)) {
        return walk(root, part, way, visit);
    }
    visit(way, node);
    node["anyOf"].as_array().into_iter().flatten().for_each(|it| walk(root, it, way, visit));
    let named =
        Some(&node["additionalProperties"]).filter(|it| it.is_object()).map(|it| (NAME, it));
    let fixed =
        node["properties"].as_object().into_iter().flatten().map(|(key, it)| (key.as_str(), it));
    let is_conditional = |key: &&str| matches!(*key, "during" | "when-spent");
    for (key, part) in fixed.chain(named) {
        if !(is_conditional(&key) && way.iter().any(is_conditional)) {
            walk(root, part, &[way, &[key]].concat(), visit);
        }
    }
}

fn each_part(mut visit: impl FnMut(&[&str], &Value)) {
    let schema: Value = serde_json::from_str(&read("deploy/policy.schema.json")).unwrap();
    let mut seen = BTreeSet::new();
    walk(&schema, &schema, &[], &mut |way, node| {
        if seen.insert(std::ptr::from_ref(node)) {
            visit(way, node);
        }
    });
}

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)).unwrap()
}

fn fault_in(way: &[&str], value: Value) -> Option<super::PolicyError> {
    let mut policy = way.iter().rfold(value, |inner, &key| json!({key: inner}));
    if policy["schedules"].is_null() {
        policy["schedules"] = json!({NAME: {"days": "mon"}});
    }
    Policy::parse(&policy.to_string()).err()
}

#[test]
fn the_schema_has_exactly_the_readers_keys_and_only_its_choices() {
    let mut checked = 0;
    each_part(|way, node| {
        if let Some(keys) = node["properties"].as_object() {
            let fault = fault_in(way, json!({"no-such-key": 1})).unwrap();
            assert_eq!(
                BTreeSet::from_iter(&fault.valid),
                keys.keys().collect(),
                "{way:?}: {fault}"
            );
            checked += 1;
        }
        for choice in node["enum"].as_array().into_iter().flatten() {
            let fault = fault_in(way, choice.clone()).map(|it| it.message).unwrap_or_default();
            assert!(
                !fault.contains("unknown value") && !fault.contains("neither"),
                "{way:?}: {fault}"
            );
        }
    });
    assert!(checked > 25, "{checked}");
}

#[test]
fn the_docs_name_every_key_and_choice() {
    let pages = [
        "policy",
        "hosts",
        "watching",
        "breakers",
        "tasks",
        "sharing",
        "backoff",
        "egress",
        "enforcement",
        "parked",
    ];
    let docs = pages.map(|page| read(format!("docs/{page}.md"))).concat();
    let words = BTreeSet::from_iter(docs.split(|c: char| !c.is_alphanumeric() && c != '-'));
    each_part(|way, node| {
        let keys =
            node["properties"].as_object().into_iter().flat_map(|it| it.keys()).map(String::as_str);
        let choices = node["enum"].as_array().into_iter().flatten().filter_map(Value::as_str);
        for word in keys.chain(choices).filter(|word| LimitKey::named(word).is_none()) {
            assert!(words.contains(word) || word == "yes", "{word} of {way:?}");
        }
    });
}
