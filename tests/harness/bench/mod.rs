//! What enforcement costs. Each round measures every side of a comparison, in changing order.

mod containers;
mod kernel;
pub mod load;
mod metered;
mod tasks;

use anyhow::Result;

/// A limit on every meter, none of which is reached.
const POLICY: &str = "\
agents:
  a:
    cgroup: ~/a
    estimate: {model: gpt-4o}
    breakers: {token-burn: {tokens: 1000B}}
    limits: {connections-per-second: 1M, requests-per-minute: 100M, bytes-per-second: 100GB,
             tokens-per-day: 1000B, usd-per-day: 100M, usd-per-month: 500M}
";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    Kernel,
    Metered,
    Containers,
    Fleet,
    Tasks,
}

pub fn run(only: Option<Mode>) -> Result<()> {
    // Kernel mode goes last, since it stays on one core.
    let all: [(_, fn() -> _); 5] = [
        (Mode::Tasks, tasks::run),
        (Mode::Fleet, fleet),
        (Mode::Containers, containers::run),
        (Mode::Metered, metered::run),
        (Mode::Kernel, kernel::run),
    ];
    let mut wanted = all.into_iter().filter(|(mode, _)| only.is_none_or(|only| only == *mode));
    wanted.try_for_each(|(_, run)| run())
}

fn fleet() -> Result<()> {
    println!(
        "Ten agents at one call a second, for 10 minutes, on an account that takes 500 a minute:\n"
    );
    println!("| Enforcer | 429s | Of the limit | Largest share over smallest |\n|---|---|---|---|");
    enforcer_tests::fleet::share_an_account(10)?.iter().for_each(|outcome| println!("{outcome}"));
    Ok(())
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[(values.len() - 1) * quarter / 4])
}
