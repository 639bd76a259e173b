//! What the hooks cost, as throughput with them over throughput with no enforcer at all.

use anyhow::{Result, ensure};
use enforcer_tests::sandbox::{self, Sandbox};
use enforcer_tests::standin::Reply;
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

use super::table::{Row, Target};
use super::{POLICY, in_turns, load};

const ROUNDS: usize = 15;
const BULK: usize = 1 << 20;

const WORKS: [(&str, &str); 3] = [
    ("keep-alive", "Kernel mode, open connections"),
    ("new-connections", "Kernel mode, new connections"),
    ("bulk", "Kernel mode, 1 MiB from another site"),
];

pub(super) fn run() -> Result<Vec<Row>> {
    let sandbox = on_one_core()?;
    sandbox.make_cgroup("a")?;
    let rounds =
        in_turns(
            ROUNDS,
            |side| if side == 0 { measure_enforced(&sandbox) } else { measure(&sandbox) },
        )?;
    let row = |(at, (_, title)): (usize, &(&str, &str))| {
        let pairs = Vec::from_iter(rounds.iter().map(|pair| pair.each_ref().map(|it| it[at])));
        Row::beside(title, "calls/s", "no enforcer", &pairs, Target::AtLeast(0.95))
    };
    Ok(WORKS.iter().enumerate().map(row).collect())
}

/// No idle core can then hide the hooks' cost, and the scheduler's choices add no noise.
pub(super) fn on_one_core() -> Result<Sandbox> {
    let mut core = CpuSet::new();
    core.set(sched_getcpu()?)?;
    sched_setaffinity(Pid::from_raw(0), &core)?;
    let sandbox = Sandbox::new()?;
    for (path, size) in [("/v1/chat/completions", 1000), ("/bulk", BULK)] {
        let reply = Reply { pieces: vec![(vec![b'x'; size].into(), 0)], ..Reply::default() };
        sandbox.provider.script(path, reply);
    }
    Ok(sandbox)
}

fn measure(sandbox: &Sandbox) -> Result<Vec<f64>> {
    let one = |(work, _): &(&str, &str)| load::measure(sandbox, "a", &[work, "--threads", "4"]);
    // The kernel is still busy for a moment after programs are loaded or freed.
    one(&WORKS[0])?;
    WORKS.iter().map(one).collect()
}

fn measure_enforced(sandbox: &Sandbox) -> Result<Vec<f64>> {
    let _daemon = sandbox.enforce(&[], POLICY)?;
    let admitted = || sandbox.stats("a").map(|stats| stats["requests"]["admitted"].as_u64());
    let before = admitted()?;
    let rates = measure(sandbox)?;
    ensure!(admitted()? > before, "the hooks did not see the load");
    sandbox::run(&mut sandbox.enforcer(&["detach"]))?;
    Ok(rates)
}
