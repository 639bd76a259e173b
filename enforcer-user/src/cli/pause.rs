use std::process::ExitCode;

use anyhow::{Context as _, Result};
use enforcer_common::account::Pause;

use super::{ask_or_do, exit_code, exposure, print, say};
use crate::books::Stats;
use crate::control::Request;
use crate::daemon;
use crate::discovery::Coverage;
use crate::folders::Folders;
use crate::kernel::host;
use crate::policy::Name;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The agent
    #[arg(value_parser = Name::new)]
    name: Name,
}

pub(super) fn run(
    folders: &Folders,
    Args { name }: Args,
    paused: bool,
    isolate: bool,
) -> Result<ExitCode> {
    let request = Request::Pause { agent: name.clone(), paused, isolate };
    let mut left_by_daemon = None;
    let stats: Stats = ask_or_do(folders, &request, |mut books| {
        let stored = books.set_paused(&name, Pause::asked_for(paused, isolate));
        if isolate {
            left_by_daemon = Some(daemon::guarded_interfaces(folders, &books, &name)?);
        } else if !paused {
            daemon::mend_interfaces(folders, &books, &name)?;
        }
        let stats = books.stats(Some(&name), host::now())?;
        if stats.agents.iter().any(|agent| agent.state == "paused") {
            daemon::end_connections(folders, &books, &name)
                .context("it is paused, but its open connections could not be ended")?;
        }
        stored.map(|()| stats)
    })?;
    print(format_args!("Agent {name} is {}.", if paused { "paused" } else { "resumed" }))?;
    for agent in &stats.agents {
        if paused && agent.dry_run {
            say(format_args!("warning: agent {name} is in a dry run, so nothing is refused"));
        } else if let Some(until) = stats.suspended_until.filter(|_| paused) {
            say(format_args!("warning: enforcement is {}", crate::text::suspension(until)));
        } else if paused && !agent.in_kernel {
            say("warning: no hooks are in force for it; the pause holds as soon as they are");
        } else if let Some(block) = agent.blocked_by.first().filter(|_| !paused) {
            say(format_args!("it is still held back: {}", block.sentence(host::now().wall)));
        }
    }
    if !isolate || stats.agents.iter().any(|agent| agent.dry_run) {
        return Ok(ExitCode::SUCCESS);
    }
    let guard = match left_by_daemon {
        Some(interfaces) => {
            let gap = "may have interfaces that only a daemon could find".to_owned();
            Coverage { interfaces, gaps: [gap].into(), ..Coverage::default() }
        }
        None => exposure::outlook(folders, Some(&name))?.remove(&name).unwrap_or_default().guard,
    };
    report_isolation(&name, &guard)
}

fn report_isolation(name: &Name, guard: &Coverage) -> Result<ExitCode> {
    let cut = guard.interfaces.iter().filter_map(|i| Some((&i.name, i.isolated_by.as_ref()?)));
    for (interface, by) in cut.clone() {
        print(format_args!("Every frame on {interface} is dropped, by {}.", by.to_uppercase()))?;
    }
    let is_cut = cut.count() != 0;
    let how_far = if is_cut { "warning: it is not wholly isolated" } else { "it is not isolated" };
    guard.gaps.iter().for_each(|gap| say(format_args!("{how_far}: agent {name} {gap}")));
    if !is_cut && guard.gaps.is_empty() {
        say(format_args!(
            "{how_far}: agent {name} has no interface now; one of its own is cut off once it has"
        ));
    }
    Ok(exit_code(is_cut))
}
