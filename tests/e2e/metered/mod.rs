//! Metered mode. Each agent's API key is its name.

mod bad_input;
mod budgets;
mod charges;
mod clients;
mod restarts;
mod rotation;
mod steering;

use enforcer_tests::caller::{Answer, Ask, Caller};
use enforcer_tests::sandbox::Daemon;
use serde_json::{Value, json};

use crate::support::*;

/// The metered agents `a` and `b`. `a` has `keys` too, and the policy ends in `more`.
fn policy(keys: &str, more: &str) -> String {
    format!(
        "defaults: {{mode: metered, limits: {{requests-per-minute: unlimited}}}}\n\
         agents:\n  a: {{cgroup: ~/a, {keys}}}\n  b: {{cgroup: ~/b}}\n{more}"
    )
}

/// A daemon on that policy, and a client in `a` that trusts it.
fn start(sandbox: &Sandbox, keys: &str, more: &str) -> Result<(Daemon, Caller)> {
    let daemon = sandbox.enforce(&["a", "b"], &policy(keys, more))?;
    sandbox.trust_enforcer()?;
    Ok((daemon, Caller::new(sandbox, "a")?))
}

fn hello() -> Ask {
    Ask::chat(json!({}))
}

/// What the stand-in has served to `key`, at the price of `gpt-4o`.
pub fn billed(sandbox: &Sandbox, key: &str) -> f64 {
    sandbox.provider.tally(key).usd()
}

/// The agent's stats once no call of its is under way.
fn settled(sandbox: &Sandbox, agent: &str) -> Result<Value> {
    wait_for("the holds to go", || {
        sandbox.stats(agent).ok().filter(|stats| stats["held_usd"] == 0.0)
    })
}

#[track_caller]
pub fn assert_exact(sandbox: &Sandbox, agent: &str) {
    let (tally, stats) = (sandbox.provider.tally(agent), settled(sandbox, agent).unwrap());
    let tokens = json!({"input": tally.input_tokens, "cache_read": tally.cached_tokens, "cache_write": 0, "output": tally.output_tokens});
    assert!(
        tally.requests != 0 && stats["tokens"] == tokens && stats["estimated"] == false,
        "{tally:?}\n{stats:#}"
    );
}

fn is_metered(answer: &Answer) -> bool {
    answer.status == 200 && answer.issuer.starts_with("enforcer CA")
}

/// It has come from the stand-in's own TLS.
fn is_untouched(answer: &Answer) -> bool {
    answer.status == 200 && answer.issuer == "stand-in ca"
}
