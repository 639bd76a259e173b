use std::process::ExitCode;

use anyhow::Result;

use super::{exit_code, exposure, print};
use crate::control::{self, Request, Status, Unreachable};
use crate::folders::Folders;
use crate::kernel::{Pins, host};
use crate::text::count;

/// Say whether the hooks and the current policy are in force
///
/// Exits 0 only if they are. Names that do not resolve, cgroups that do not exist yet, limits
/// that are not exact and ways around them are warnings, and exit 0.
#[derive(clap::Args)]
pub(super) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(folders: &Folders, args: &Args) -> Result<ExitCode> {
    host::require_root()?;
    let mut status: Status = match control::ask(&folders.run_dir, &Request::Status) {
        Err(error) if error.is::<Unreachable>() => without_daemon(folders, &error)?,
        answer => answer?,
    };
    if status.daemon_pid.is_some() {
        status.warnings.extend(exposure::warnings(&exposure::find(folders, None)?));
    }
    if args.json {
        print(serde_json::to_string_pretty(&status)?)?;
        return Ok(exit_code(status.enforcing));
    }
    if let Some(pid) = status.daemon_pid {
        let policy = status
            .policy
            .as_ref()
            .map_or("no policy file".into(), |path| path.display().to_string());
        print(format_args!(
            "{}: {}, hooks on {}, {policy}, daemon {pid}",
            if status.enforcing { "Enforcing" } else { "Not fully in force" },
            count(status.agents as u64, "agent"),
            count(status.hooked_cgroups as u64, "cgroup"),
        ))?;
    }
    for (kind, lines) in [("problem", &status.problems), ("warning", &status.warnings)] {
        lines.iter().try_for_each(|line| print(format_args!("{kind}: {line}")))?;
    }
    Ok(exit_code(status.enforcing))
}

fn without_daemon(folders: &Folders, why: &anyhow::Error) -> Result<Status> {
    let pins = Pins::at(&folders.pin_dir);
    let hooked_cgroups = if pins.exist()? { pins.hooked_cgroups()? } else { 0 };
    let consequence = match hooked_cgroups {
        0 => "nothing is enforced".into(),
        some => format!(
            "limits still hold on {}, but budgets are not refilled and new cgroups are not covered",
            count(some as u64, "cgroup")
        ),
    };
    Ok(Status {
        enforcing: false,
        daemon_pid: None,
        policy: None,
        agents: 0,
        hooked_cgroups,
        problems: vec![format!("{why}; {consequence}")],
        warnings: Vec::new(),
    })
}
