//! The daemon's state, and what each kind of event does to it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context as _, Result, bail};
use enforcer_common::layout::Event;
use enforcer_common::{AccountId, Meter, Nanos};
use tracing::{error, info, warn};

use super::closer::{Closer, Job};
use super::containers::Containers;
use super::memory::Memory;
use super::metering::Metering;
use super::monitor::Monitors;
use super::overlap::Overlap;
use super::source::Source;
use crate::books::{self, Accounts};
use crate::control::Run;
use crate::discovery::{
    Answers, Census, Fences, Guarding, Layout, News, Placement, Providers, Resolved, Roster,
};
use crate::folders::Folders;
use crate::kernel::sockets::Flows;
use crate::kernel::{Cgroups, Hooks, Lookups, Pins, Records, process};
use crate::ledger::Ledger;
use crate::policy::{
    Agent, CgroupPath, Flags, Kind, LimitKey, Name, Policy, Runtime, Scope, show_amount,
};
use crate::proxy::Proxy;
use crate::quota::Now;
use crate::text::{dollars, list, suspension};

/// Work that the daemon repeats, and that can fail for a while.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Duty {
    Policy,
    Ledger,
    Hooks,
    Addresses,
    Budgets,
    Listeners,
    Guards,
    Runtimes,
}

impl Duty {
    fn recovered(self) -> &'static str {
        match self {
            Self::Policy => "the policy file is in force again",
            Self::Ledger => "the ledger is up to date again",
            Self::Hooks => "the hooks are in place again",
            Self::Addresses => "addresses are listed again",
            Self::Budgets => "budgets and breakers are kept again",
            Self::Listeners => "metered connections are steered again",
            Self::Guards => "the guards are in place again",
            Self::Runtimes => "containers are followed again",
        }
    }
}

pub(super) struct Engine {
    pub(super) accounts: Accounts,
    pub(super) placement: Placement,
    pub(super) closer: Closer,
    pub(super) metering: Metering,
    pub(super) containers: Containers,
    pub(super) overlap: Overlap,
    /// A daemon that has been replaced may still have calls under way.
    pub(super) is_overlapping: bool,
    pub(super) source: Source,
    pub(super) runs: Vec<Run>,
    /// The policy's agents and those of the runs and the containers.
    pub(super) agents: BTreeMap<Name, Agent>,
    pub(super) layout: Layout,
    pub(super) roster: Roster,
    pub(super) fences: Fences,
    pub(super) guarding: Guarding,
    pub(super) problems: BTreeMap<Duty, String>,
    pub(super) unresolved: Vec<String>,
    pub(super) over_soft_budget: BTreeMap<(Name, LimitKey), String>,
    pub(super) lookups: Lookups,
    resolved: Resolved,
    monitors: Monitors,
    /// The end of the suspension that was last logged.
    suspended_until: Nanos,
}

impl Engine {
    /// Adopts whatever is pinned. With no `source` it carries on with the policy in force there.
    pub(super) fn start(
        source: Option<Source>,
        ledger: Ledger,
        folders: &Folders,
        mut hooks: Hooks,
        cgroups: Cgroups,
        metering: Metering,
        now: Now,
    ) -> Result<Self> {
        let pins = &Pins::at(&folders.pin_dir);
        hooks.replace_the_old()?;
        let records = Records::open(pins)?;
        let serial = &records.config()?.serial;
        serial.replace(0, (now.booted() + now.boot).0);
        let memory = Memory::recall(&ledger)?;
        let source = match source {
            Some(source) => source,
            None if memory.maps == serial.get() => Source::parse(memory.policy, memory.folder)
                .context("cannot read the policy that was in force")?,
            // An empty policy would take those hooks off.
            None if pins.hooked_cgroups()? != 0 => bail!(
                "hooks are in force under a policy that this ledger does not know; use the \
                 --state-dir of the daemon that set them, start a daemon with --policy, or remove \
                 them with `enforcer detach`"
            ),
            None => Source::parse(Policy::NONE.into(), "/".into())?,
        };
        let mut runs = memory.runs;
        for run in &mut runs {
            if let Err(error) = source.policy.agent_with(&run.agent, [&run.flags]) {
                warn!("agent {} goes on with no team or model: {error}", run.agent);
                run.flags.drop_references();
            }
        }

        let lookups = Lookups::open(pins)?;
        let mut resolved = Resolved::default();
        for (key, listing) in lookups.listings().iter().filter(|(_, l)| !l.is_exclusive()) {
            resolved.note(listing.provider, key.start.address(), now.boot);
        }
        let mut engine = Self {
            containers: Containers::recall(&ledger)?,
            overlap: Overlap::in_folder(&folders.run_dir),
            is_overlapping: true,
            suspended_until: Nanos::ZERO,
            accounts: Accounts::adopt(records, ledger, &source.policy.timezone, now)?,
            closer: Closer::start(cgroups.clone(), Flows::open(pins)?)?,
            metering,
            placement: Placement::new(hooks, cgroups),
            source,
            runs,
            agents: BTreeMap::new(),
            layout: Layout::new(),
            roster: Roster::default(),
            fences: Fences::open(pins)?,
            guarding: Guarding::open(pins)?,
            problems: BTreeMap::new(),
            unresolved: Vec::new(),
            over_soft_budget: BTreeMap::new(),
            lookups,
            resolved,
            monitors: Monitors::default(),
        };
        engine.look_for_others(now)?;
        engine.containers.adopt(&engine.source.policy);
        engine.drop_finished_runs();
        engine.apply(now)?;
        Ok(engine)
    }

    /// Starts over from the maps and the ledger, which a successor may have changed before it failed.
    pub(super) fn restart(self, folders: &Folders, now: Now) -> Result<Self> {
        let Self { source, accounts, placement, metering, .. } = self;
        let Placement { hooks, cgroups, .. } = placement;
        Self::start(Some(source), accounts.ledger, folders, hooks, cgroups, metering, now)
    }

    /// Puts `source` in force, or leaves the old policy as it was.
    pub(super) fn reload(&mut self, source: Source, now: Now) -> Result<()> {
        let old = std::mem::replace(&mut self.source, source);
        self.containers.adopt(&self.source.policy);
        if let Err(error) = self.apply(now) {
            self.source = old;
            self.containers.adopt(&self.source.policy);
            // If this fails too, it does so before it has changed anything more.
            let _ = self.apply(now);
            return Err(error);
        }
        // A name that was taken from a provider must not leave its addresses behind.
        let destinations: BTreeMap<_, _> = self.source.policy.destinations().collect();
        for (scope, provider) in old.policy.destinations() {
            let current = destinations.get(&scope);
            let lost_a_name =
                provider.hosts.iter().any(|h| current.is_none_or(|p| !p.hosts.contains(h)));
            let id = self.accounts.directory.find(&scope);
            id.filter(|_| lost_a_name).into_iter().for_each(|id| self.resolved.forget(id));
        }
        self.over_soft_budget.clear();
        self.metering.proxy.iter().for_each(Proxy::forget_notes);
        Ok(())
    }

    /// Enforces on the cgroup of a run, and returns the warnings about its agent.
    pub(super) fn enter(&mut self, run: Run, now: Now) -> Result<Vec<String>> {
        let name = run.agent.clone();
        let mut others =
            self.runs.iter().filter(|other| other.agent == name && other.cgroup != run.cgroup);
        let differs = others.any(|other| other.flags != run.flags);
        self.runs.retain(|other| other.cgroup != run.cgroup);
        self.runs.push(run.clone());
        let applied = self.apply(now).and_then(|()| match self.placement.failures.first() {
            Some(failure) => bail!("{failure}"),
            None if self.placement.missing.contains(&run.cgroup) => {
                bail!("the daemon cannot see the cgroup {}", run.cgroup)
            }
            None => Ok(()),
        });
        if let Err(error) = applied {
            self.runs.pop();
            let _ = self.apply(now);
            return Err(error);
        }
        self.guard(now);
        info!("agent {name} is running in the cgroup {}", run.cgroup);
        let mut warnings =
            self.source.policy.surprises(self.agents.get_key_value(&name).into_iter());
        warnings.extend(differs.then(|| {
            format!("agent {name} is already running with other flags; its runs share one quota, and the latest wins where they set the same limit")
        }));
        let placed = self.source.policy.agents.get(&name).filter(|agent| !agent.cgroups.is_empty());
        if let Some(agent) = placed.filter(|_| run.flags != Flags::default()) {
            let cgroups = list(&agent.cgroups);
            let warning = format!(
                "agent {name} also has {cgroups} in the policy; the limits of this run apply there too while it lasts"
            );
            warn!("{warning}");
            warnings.push(warning);
        }
        Ok(warnings)
    }

    /// Brings the hooks in line with the cgroups as they are now.
    pub(super) fn rescan(&mut self, now: Now) {
        // After a failure the layout may be stale too. New cgroups get their hooks either way.
        let is_stale = self.drop_finished_runs()
            || self.problems.contains_key(&Duty::Hooks)
            || self.recount(now);
        let applied = if is_stale { self.apply(now) } else { Ok(()) };
        let outcome = applied.and(self.place());
        self.report(Duty::Hooks, outcome);
        self.guard(now);
    }

    pub(super) fn hear(&mut self, runtime: &Runtime, news: News) -> bool {
        let is_new = self.containers.hear(runtime, news);
        if self.containers.registry.has_heard_from_all() {
            let lost = self.containers.unreachable(&self.source.policy);
            self.report(Duty::Runtimes, lost.map_or(Ok(()), |lost| Err(anyhow::Error::msg(lost))));
        }
        is_new
    }

    pub(super) fn names_to_resolve(&self) -> BTreeSet<String> {
        let providers = Providers::of(&self.source.policy, &self.accounts.directory);
        &providers.names_to_resolve() | &self.fences.names_to_resolve()
    }

    pub(super) fn learn(&mut self, answers: &Answers, now: Now) {
        let providers = Providers::of(&self.source.policy, &self.accounts.directory);
        let mut unresolved = providers.learn(answers, &mut self.resolved, now.boot);
        let allowed = self.fences.names_to_resolve();
        let lost =
            list(allowed.iter().filter(|&name| answers.get(name).is_some_and(Result::is_err)));
        unresolved.extend((!lost.is_empty()).then(|| {
            format!(
                "allowed names do not resolve ({lost}), so only an agent's own lookup admits them"
            )
        }));
        for warning in unresolved.iter().filter(|warning| !self.unresolved.contains(warning)) {
            warn!("{warning}");
        }
        self.unresolved = unresolved;
        let listings = providers.listings(&self.resolved);
        let outcome = self.lookups.set_listings(&self.accounts.records, &listings);
        let outcome = outcome.and(self.fences.learn(answers, &self.accounts.records, now.boot));
        self.report(Duty::Addresses, outcome);
    }

    /// Has the sockets in `events` ended.
    pub(super) fn end(&self, events: impl Iterator<Item = Event>) {
        let mut by_agent = BTreeMap::<_, Vec<_>>::new();
        events.for_each(|event| by_agent.entry(event.agent).or_default().push(event));
        for (agent, sockets) in by_agent {
            self.closer.end(self.cgroups_of(agent), Job::These(sockets));
        }
    }

    /// Runs the breakers and the calendar.
    pub(super) fn observe(&mut self, now: Now) {
        if self.metering.ca.refresh(now.boot) {
            self.metering.proxy.iter().for_each(Proxy::forget_notes);
            let outcome = self.apply(now);
            self.report(Duty::Hooks, outcome);
        }
        let outcome = self.watch_suspension(now).and_then(|()| self.watch_agents(now));
        let outcome = outcome.and_then(|()| self.accounts.roll_over(now));
        if let Ok(true) = outcome {
            info!("a new day has begun; budgets are refilled");
            self.over_soft_budget.clear();
        }
        self.report(Duty::Budgets, outcome.map(drop));
        if self.metering.beat(&self.accounts.records, now.boot).unwrap_or(true) {
            let outcome = self.listen(now);
            self.report(Duty::Listeners, outcome);
        }
    }

    /// Writes the kernel's counters to the ledger.
    pub(super) fn fold(&mut self, now: Now) {
        let outcome =
            self.look_for_others(now).and_then(|()| self.accounts.fold(now)).and_then(|moved| {
                moved.iter().try_for_each(|scope| self.check_soft_budgets(scope, now))?;
                self.containers.store(&self.accounts.ledger)?;
                self.reclaim(now)
            });
        self.report(
            Duty::Ledger,
            outcome.context("limits hold, but new spend is only in the kernel"),
        );
    }

    /// Keeps a failure for `status`, and logs it when it begins and when it ends.
    pub(super) fn report(&mut self, duty: Duty, outcome: Result<()>) {
        match outcome.map_err(|error| format!("{error:#}")) {
            Ok(()) => {
                if self.problems.remove(&duty).is_some() {
                    info!("{}", duty.recovered());
                }
            }
            Err(problem) => {
                if self.problems.insert(duty, problem.clone()).as_ref() != Some(&problem) {
                    error!("{problem}");
                }
            }
        }
    }

    /// Puts the policy and the runs in force. Running it again changes nothing.
    fn apply(&mut self, now: Now) -> Result<()> {
        self.recount(now);
        let policy = &self.source.policy;
        let mut agents = policy.agents.clone();
        for name in self.runs.iter().map(|run| &run.agent).collect::<BTreeSet<_>>() {
            let runs = self.runs.iter().filter(|run| run.agent == *name);
            let agent = policy.agent_with(name, runs.clone().map(|run| &run.flags));
            let mut agent = agent.with_context(|| format!("the flags of agent {name}"))?;
            agent.cgroups.extend(runs.map(|run| run.cgroup.clone()));
            agents.insert(name.clone(), agent);
        }
        self.containers.join(&mut agents, policy, &self.placement.cgroups);
        self.accounts
            .fleeting
            .extend(self.containers.all().map(|(.., ruling)| ruling.name.clone()));
        let memory = Memory {
            maps: self.accounts.records.config()?.serial.get(),
            policy: self.source.text.clone(),
            folder: self.source.folder.clone(),
            runs: self.runs.clone(),
        };
        memory.store(&self.accounts.ledger)?;
        self.metering.teller.rearrange(|desk| {
            self.accounts.provision(policy, &agents, now)?;
            let limited = policy.limits_of(agents.iter()).filter_map(|(scope, limits)| {
                self.accounts.directory.find(&scope).zip(limits.concurrency())
            });
            desk.set_concurrency(limited.collect());
            anyhow::Ok(())
        })?;
        self.metering.configure(&self.source, &agents, &self.accounts, &mut self.lookups)?;

        let Accounts { records, directory, .. } = &self.accounts;
        let watched = policy.limits_of(agents.iter()).filter_map(|(scope, _)| {
            let rule = match scope.kind {
                Kind::Agent => agents.get(&scope.name)?.breaker,
                Kind::Purse => None,
                _ => return None,
            };
            Some((scope.clone(), directory.find(&scope)?, rule))
        });
        self.monitors.cover(records, watched)?;
        let providers = Providers::of(policy, directory);
        self.lookups.set_purses(&self.accounts.purses())?;
        self.lookups.set_names(records, providers.name_rows(policy))?;
        self.lookups.set_listings(records, &providers.listings(&self.resolved))?;
        self.agents = agents;
        self.lay_out(now)?;
        self.listen(now)?;
        self.place()?;
        self.containers.log();
        Ok(())
    }

    fn recount(&mut self, now: Now) -> bool {
        let runs = self.runs.iter().map(|run| run.cgroup.clone());
        self.containers.recount(&self.placement.cgroups, &self.source.policy, runs, now.boot)
    }

    /// Once no other daemon is alive, whatever is still set aside for their calls is charged.
    fn look_for_others(&mut self, now: Now) -> Result<()> {
        if !self.is_overlapping || self.overlap.goes_on(&self.metering.teller)? {
            return Ok(());
        }
        self.is_overlapping = false;
        for (id, held) in self.metering.teller.forfeit_others(now.boot) {
            if let Some(scope) =
                self.accounts.records.scope_of(id)?.filter(|it| it.kind == Kind::Agent)
            {
                let usd = dollars(books::dollars(held.usd));
                warn!(
                    "{scope} is charged the {usd} that was set aside for its calls when the last daemon died"
                );
            }
        }
        Ok(())
    }

    /// A draining daemon still knows agents by their old ids, so none is reused meanwhile.
    fn reclaim(&mut self, now: Now) -> Result<()> {
        let named = self.lookups.cgroups();
        let is_needed = |id| self.is_overlapping || named.values().any(|&it| it == id);
        if self.accounts.reclaim(is_needed, now)? {
            self.lookups.set_purses(&self.accounts.purses())?;
            let existing = self.placement.cgroups.all_ids();
            self.lookups.forget_waits(|id| !existing.contains(&id));
            process::release_freed_memory();
        }
        Ok(())
    }

    /// `suspend` writes to the maps itself.
    fn watch_suspension(&mut self, now: Now) -> Result<()> {
        let records = &self.accounts.records;
        let until = Nanos(records.config()?.suspended_until.get());
        let until = if until > now.boot { until } else { Nanos::ZERO };
        if std::mem::replace(&mut self.suspended_until, until) != until {
            match records.suspension(now)? {
                Some(until) => warn!("enforcement is {}", suspension(until)),
                None => info!("the suspension is over"),
            }
        }
        Ok(())
    }

    fn listen(&mut self, now: Now) -> Result<()> {
        let (cgroups, records) = (&self.placement.cgroups, &self.accounts.records);
        self.metering.listen(cgroups, records, &mut self.lookups, now.boot)
    }

    fn watch_agents(&mut self, now: Now) -> Result<()> {
        for agent in self.monitors.observe(&self.accounts.records, now)? {
            self.closer.end(self.cgroups_of(agent), Job::All(agent));
            self.metering.proxy.iter().for_each(|proxy| proxy.end_calls_of(agent));
        }
        Ok(())
    }

    fn place(&mut self) -> Result<()> {
        let Census { labelled, bystanders, .. } = &self.containers.census;
        let is_gone = |path: &_| labelled.contains_key(path) || bystanders.contains(path);
        self.placement.converge(&self.layout, is_gone, &mut self.lookups, &self.accounts.records)
    }

    /// A run lasts until its cgroup is empty, so what its command leaves behind stays limited.
    fn drop_finished_runs(&mut self) -> bool {
        let cgroups = &self.placement.cgroups;
        let finished: Vec<_> =
            self.runs.extract_if(.., |run| !cgroups.has_processes(&run.cgroup)).collect();
        for run in &finished {
            info!("agent {} has left the cgroup {}", run.agent, run.cgroup);
            cgroups.remove(&run.cgroup);
        }
        !finished.is_empty()
    }

    /// Where the agent's sockets can be. For `unclassified` that is below any root.
    fn cgroups_of(&self, agent: AccountId) -> Vec<CgroupPath> {
        let own = self.roster.cgroups.iter().filter(|(_, owner)| **owner == agent);
        own.map(|(path, _)| path.clone()).collect()
    }

    fn check_soft_budgets(&mut self, scope: &Scope, now: Now) -> Result<()> {
        let agent = self.agents.get(&scope.name).filter(|_| scope.kind == Kind::Agent);
        for &(period, amount) in agent.iter().flat_map(|agent| &agent.soft_budgets) {
            let key = LimitKey::new(Meter::Usd, period);
            let since =
                self.accounts.calendar.window(period).map_or(now.wall, |window| window.start);
            let usage = self.accounts.books().usage(since, Some(scope), now)?;
            if usage.get(scope).is_some_and(|usage| usage.on(Meter::Usd) >= amount) {
                self.over_soft_budget.entry((scope.name.clone(), key)).or_insert_with(|| {
                    let warning = format!(
                        "{scope} is past the built-in {key} of {}, by estimate; that only warns, so write a limit to stop it",
                        show_amount(amount, Meter::Usd)
                    );
                    warn!("{warning}");
                    warning
                });
            }
        }
        Ok(())
    }
}
