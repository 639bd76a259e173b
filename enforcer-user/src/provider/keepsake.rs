//! A request as it may be stored: enough to send it again, and no credentials.

use std::collections::BTreeMap;

use http::request::Parts;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::json::Object;
use super::transcript::{MESSAGES, SYSTEM};
use super::{Kind, Request};

/// Any other header or parameter might be some gateway's key.
const HEADERS: [&str; 7] = [
    "content-type",
    "accept",
    "anthropic-version",
    "anthropic-beta",
    "openai-beta",
    "openai-organization",
    "openai-project",
];
const PARAMETERS: [&str; 3] = ["alt", "api-version", "beta"];
/// Where a body has the credentials of an MCP server, a data source or the provider behind a gateway.
const SECRETS: [&str; 9] = [
    "authorization",
    "authentication",
    "authconfig",
    "apikey",
    "headers",
    "secret",
    "password",
    "credentials",
    "accesskey",
];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Keepsake {
    pub(crate) method: String,
    pub(crate) url: String,
    pub(crate) headers: BTreeMap<String, String>,
    /// JSON, with any `Content-Encoding` undone.
    pub(crate) body: String,
}

impl Keepsake {
    const LARGEST: usize = 32 << 20;

    /// `None` unless it asks for work, in JSON of up to 32 MiB. `origin` is the URL up to the path.
    pub(crate) fn of(request: &Request, head: &Parts, origin: &str) -> Option<Self> {
        let is_work = request.order.kind != Kind::Free && request.plain.len() <= Self::LARGEST;
        let mut body = str::from_utf8(&request.plain).ok().filter(|_| is_work)?.to_owned();
        for (key, raw) in Object::parse(&request.plain)?.entries() {
            if MESSAGES.contains(&key) || SYSTEM.contains(&key) {
                continue;
            }
            let mut value = serde_json::from_str(raw.get()).ok()?;
            if scrub(key, &mut value) {
                body = Object::parse(body.as_bytes())?.with(&[key], &value.to_string());
            }
        }
        let pairs = head.uri.query().unwrap_or_default().split('&');
        let query = Vec::from_iter(
            pairs.filter(|it| it.split_once('=').is_some_and(|(key, _)| PARAMETERS.contains(&key))),
        );
        let mark = if query.is_empty() { "" } else { "?" };
        let headers = HEADERS.into_iter().filter_map(|name| {
            let values =
                Vec::from_iter(head.headers.get_all(name).iter().filter_map(|it| it.to_str().ok()));
            (!values.is_empty()).then(|| (name.into(), values.join(",")))
        });
        Some(Self {
            method: head.method.to_string(),
            url: format!("{origin}{}{mark}{}", head.uri.path(), query.join("&")),
            headers: headers.collect(),
            body,
        })
    }
}

/// Puts `null` in the place of each secret. Returns whether there was any.
fn scrub(key: &str, value: &mut Value) -> bool {
    let word = key.to_ascii_lowercase().replace(['_', '-'], "");
    let is_secret = word.ends_with("token") || SECRETS.iter().any(|secret| word.contains(secret));
    match value {
        Value::String(_) | Value::Object(_) if is_secret => {
            *value = Value::Null;
            true
        }
        // A schema's keys are the names of a tool's parameters.
        Value::Object(_) if key == "properties" => false,
        Value::Object(entries) => {
            entries.iter_mut().fold(false, |any, (key, value)| scrub(key, value) | any)
        }
        Value::Array(items) => items.iter_mut().fold(false, |any, item| scrub(key, item) | any),
        _ => false,
    }
}
