use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context as _, Result};
use enforcer_common::Meter;

use super::print;
use crate::policy::{self, Kind, Name, Policy, Portion, Priority, show_amount};
use crate::text::list;

/// Validate a policy, and show the limits that it comes to
///
/// Needs no root and does not look at this host, so it also runs in CI. Exits 1 if the policy is
/// not valid. Limits that cannot be enforced exactly are warnings.
#[derive(clap::Args)]
pub(super) struct Args {
    /// The policy
    #[arg(value_hint = clap::ValueHint::FilePath)]
    file: PathBuf,
}

pub(super) fn run(args: &Args) -> Result<ExitCode> {
    let text = policy::read_file(&args.file)?;
    let policy = Policy::parse(&text).with_context(|| args.file.display().to_string())?;
    print("The policy is valid.")?;
    for (scope, limits) in policy.limits_of(policy.agents.iter()) {
        let agent = policy.agents.get(&scope.name).filter(|_| scope.kind == Kind::Agent);
        let notes = match agent {
            Some(_) if scope.name == Name::unclassified() && !policy.has_strangers() => continue,
            Some(_) if scope.name == Name::unclassified() && policy.roots.is_empty() => {
                " (containers that are not known yet)".into()
            }
            Some(_) if scope.name == Name::unclassified() => {
                format!(" (the rest of {})", list(&policy.roots))
            }
            Some(agent) => {
                let egress = agent.allowlist.iter().map(|_| ", allowlist".to_owned());
                let team = agent.team.iter().map(|team| format!(", team {team}"));
                let user = agent.user.iter().map(|user| format!(", user {user}"));
                let priority =
                    (agent.priority != Priority::Normal).then(|| format!(", {}", agent.priority));
                let essential = agent.is_essential.then(|| ", essential".to_owned());
                let cgroups = agent.cgroups.iter().map(|path| path.as_str());
                let place = if agent.is_placed() {
                    list(cgroups.chain(agent.interfaces.iter().map(String::as_str)))
                } else if policy.discovery.is_empty() {
                    "only under `run`".into()
                } else {
                    "by label, or under `run`".into()
                };
                format!(
                    " ({place}{})",
                    team.chain(user)
                        .chain(priority)
                        .chain(egress)
                        .chain(essential)
                        .collect::<String>()
                )
            }
            None if scope.kind == Kind::Purse => continue,
            None if scope.kind == Kind::Tool => {
                format!(" (for each agent: {})", policy.tools[&scope.name].limits_per_agent)
            }
            None if limits.is_empty() => continue,
            None if scope.kind == Kind::Provider => {
                let headroom = policy.providers[&scope.name].accounts.headroom;
                headroom
                    .filter(|&it| it != Portion::ALL)
                    .map(|it| format!(" (with headroom {it})"))
                    .unwrap_or_default()
            }
            None => String::new(),
        };
        print(format_args!("  {scope}{notes}: {limits}"))?;
    }
    if let Some(limits) = policy.limits_of_any_namespace() {
        print(format_args!("  each other namespace: {limits}"))?;
    }
    if let Some(limits) = policy.users.limits_of_any() {
        print(format_args!("  each other user: {limits}"))?;
    }
    for (name, provider) in
        policy.providers.iter().filter(|(_, it)| !it.accounts.limits_per_key.is_empty())
    {
        print(format_args!(
            "  each other key of provider {name}: {}",
            provider.accounts.limits_per_key
        ))?;
    }
    for promise in policy.promises() {
        print(format_args!("  {promise}"))?;
    }
    if !policy.discovery.is_empty() {
        print(format_args!("  labels from {}", list(&policy.discovery)))?;
    }
    if let Some(store) = &policy.store {
        print(format_args!("  all hosts share these through {}", store.url))?;
    }
    if let Some(soft) = policy.alerts.soft_usd_per_day {
        print(format_args!(
            "  an emergency at 50% past {} in a day",
            show_amount(soft, Meter::Usd)
        ))?;
    }
    for warning in policy.advice(policy.agents.iter()) {
        print(format_args!("warning: {warning}"))?;
    }
    Ok(ExitCode::SUCCESS)
}
