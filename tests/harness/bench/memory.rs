//! What open metered streams take of the daemon's memory.

use std::io::{BufRead as _, BufReader};
use std::process::Stdio;

use anyhow::{Result, ensure};
use enforcer_tests::footprint::resident_kb;
use enforcer_tests::sandbox::Sandbox;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::table::{Row, Target};
use super::{POLICY, load};

const STREAMS: u64 = 5000;

pub(super) fn run() -> Result<Vec<Row>> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let sandbox = Sandbox::new()?;
    let daemon = sandbox.enforce(&["a"], &format!("{POLICY}    mode: metered\n"))?;
    sandbox.trust_enforcer()?;
    load::measure(&sandbox, "a", &["keep-alive"])?;
    let before = resident_kb(&daemon)?;

    let mut client = sandbox.command("a", std::env::current_exe()?);
    client.args(["load", "streams", "--threads", &STREAMS.to_string()]);
    let mut client = client.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    BufReader::new(client.stdout.take().unwrap()).read_line(&mut String::new())?;
    let (open, after) = (sandbox.provider.tally("a").open_streams, resident_kb(&daemon)?);
    client.wait()?;
    ensure!(open == STREAMS, "only {open} streams were open");
    let each = (after - before) as f64 * 1.024 / STREAMS as f64;
    Ok(vec![Row::alone("5,000 open metered streams", "KB each", &[each], Target::AtMost(100.0))])
}
