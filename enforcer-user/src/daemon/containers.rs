//! Makes agents of labelled containers, and says what is wrong with their labels.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use enforcer_common::Nanos;
use tracing::{info, warn};

use crate::discovery::{Census, News, Registry, Workload};
use crate::kernel::Cgroups;
use crate::ledger::Ledger;
use crate::policy::{Agent, CgroupPath, Labelling, Name, Policy, Ruling, Runtime};
use crate::text::{list, span};

/// In the ledger's memory. The number is the format's version.
const KEY: &str = "containers-v1";
/// A runtime tells of a container's end a while after its cgroup has gone.
const GRACE: Nanos = Nanos::from_secs(15);
/// No event tells when a sandbox enters its pod's network, so for this long it is looked for often.
const STARTING: Nanos = Nanos::from_secs(30);

#[derive(Default)]
pub(super) struct Containers {
    pub(super) registry: Registry,
    is_stored: bool,
    pub(super) census: Census,
    /// Under the policy in force, for the containers that there are.
    rulings: BTreeMap<Labelling, Ruling>,
    /// What each labelled container was last logged as.
    logged: BTreeMap<CgroupPath, (Name, Vec<String>)>,
    /// About agents whose containers disagree.
    disputes: Vec<String>,
    unseen_since: BTreeMap<String, Nanos>,
    pub(super) starting_until: Nanos,
}

impl Containers {
    pub(super) fn recall(ledger: &Ledger) -> Result<Self> {
        Ok(Self {
            registry: ledger.recall(KEY)?.unwrap_or_default(),
            is_stored: true,
            ..Self::default()
        })
    }

    pub(super) fn store(&mut self, ledger: &Ledger) -> Result<()> {
        if !self.is_stored {
            ledger.remember(KEY, &self.registry)?;
        }
        self.is_stored = true;
        Ok(())
    }

    /// Call it whenever the policy changes.
    pub(super) fn adopt(&mut self, policy: &Policy) {
        self.registry.cover(&policy.discovery);
        self.rulings.clear();
    }

    /// Returns whether it was new.
    pub(super) fn hear(&mut self, runtime: &Runtime, news: News) -> bool {
        let is_new = self.registry.hear(runtime, news);
        self.is_stored &= !is_new;
        is_new
    }

    /// Looks at the cgroups again. Returns whether anything has changed that the hooks have to know.
    pub(super) fn recount(
        &mut self,
        cgroups: &Cgroups,
        policy: &Policy,
        runs: impl Iterator<Item = CgroupPath>,
        now: Nanos,
    ) -> bool {
        let runs: Vec<_> = runs.collect();
        let agents =
            policy.agents.values().flat_map(|agent| agent.cgroups.iter().chain(&agent.sidecars));
        let gateways = policy.destinations().flat_map(|(_, provider)| &provider.cgroups);
        let is_wanted = !policy.discovery.is_empty();
        let taken = agents.chain(gateways).chain(&runs).take_while(|_| is_wanted).collect();
        let mut census = Census::take(cgroups, &self.registry, &policy.roots, &taken);
        // A root keeps its hooks between containers, or the next one would start ahead of them.
        let kept = self.census.roots.iter().filter(|root| census.groupings.contains(*root));
        let kept: Vec<_> = kept
            .filter(|root| !policy.roots.contains(root) && cgroups.id(root).is_some())
            .cloned()
            .collect();
        census.roots.extend(kept);

        let is_new = |path| !self.census.labelled.contains_key(path);
        if census.labelled.iter().any(|(path, workload)| workload.is_sandboxed && is_new(path)) {
            self.starting_until = now + STARTING;
        }
        let since = |title: &String| (title.clone(), *self.unseen_since.get(title).unwrap_or(&now));
        self.unseen_since = census.unseen.iter().map(since).collect();
        let before = std::mem::replace(&mut self.census, census);
        let Census { roots, labelled, bystanders, .. } = &self.census;
        (&before.roots, &before.labelled, &before.bystanders) != (roots, labelled, bystanders)
    }

    /// Adds each labelled container to its agent. Where one agent's disagree, the strictest wins.
    pub(super) fn join(
        &mut self,
        agents: &mut BTreeMap<Name, Agent>,
        policy: &Policy,
        cgroups: &Cgroups,
    ) {
        let (mut rulings, mut disputed) = (BTreeMap::new(), BTreeMap::<_, BTreeSet<_>>::new());
        for (path, workload) in &self.census.labelled {
            let labelling = &workload.labelling;
            let ruling: &Ruling = rulings.entry(labelling.clone()).or_insert_with(|| {
                self.rulings.remove(labelling).unwrap_or_else(|| policy.rule_on(labelling))
            });
            let (name, mut own) = (&ruling.name, ruling.agent.clone());
            let agent = agents.entry(name.clone()).or_insert_with(|| own.clone());
            if !agent.is_placed() {
                agent.clone_from(&own);
            }
            let both_ways =
                [policy.tighten(name, &mut own, agent), policy.tighten(name, agent, &ruling.agent)];
            for outcome in both_ways {
                disputed
                    .entry(name.clone())
                    .or_default()
                    .extend(outcome.unwrap_or_else(|fault| vec![fault]));
            }
            agent.cgroups.push(path.clone());
            agent.sidecars.extend(Census::containers(cgroups, path, workload, &ruling.sidecars));
        }
        self.rulings = rulings;
        let disputed = disputed.into_iter().filter(|(_, keys)| !keys.is_empty());
        let dispute = |(name, keys)| {
            format!(
                "the containers of agent {name} share one quota but differ, so the strictest holds: {}",
                list(keys)
            )
        };
        self.disputes = disputed.map(dispute).collect();
    }

    /// Logs the containers that are new, have changed or have left.
    pub(super) fn log(&mut self) {
        let mut before = std::mem::take(&mut self.logged);
        let mut logged = BTreeMap::new();
        for (path, workload, Ruling { name, faults, .. }) in self.all() {
            let entry = (name.clone(), faults.clone());
            if before.remove(path).as_ref() != Some(&entry) {
                info!("{workload} is agent {name}");
                faults.iter().for_each(|fault| warn!("{workload}: {fault}"));
            }
            logged.insert(path.clone(), entry);
        }
        before
            .iter()
            .for_each(|(path, (name, _))| info!("agent {name} has left the cgroup {path}"));
        self.logged = logged;
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&CgroupPath, &Workload, &Ruling)> {
        let labelled = self.census.labelled.iter();
        labelled.filter_map(|(path, one)| Some((path, one, self.rulings.get(&one.labelling)?)))
    }

    pub(super) fn unreachable(&self, policy: &Policy) -> Option<String> {
        let lost = self.registry.lost().map(|(runtime, why)| format!("{runtime} ({why})"));
        Some(list(lost)).filter(|lost| !lost.is_empty()).map(|lost| {
            let fate = match self.census.roots.is_empty() && policy.roots.is_empty() {
                true => "are not limited".into(),
                false => {
                    format!("wait {}, and then run as `unclassified`", span(policy.unknown_wait))
                }
            };
            format!("cannot follow {lost}; known containers keep their limits, and new ones {fate}")
        })
    }

    pub(super) fn unseen(&self, now: Nanos) -> Option<String> {
        let unseen = self.unseen_since.iter().filter(|&(_, &since)| now - since > GRACE);
        Some(list(unseen.map(|(title, _)| title))).filter(|all| !all.is_empty()).map(|all| {
            format!(
                "{all}: labelled and running, but not limited, since no cgroup can be found; the \
                 daemon needs the host's PID and cgroup namespaces, and an unusual parent under `roots`"
            )
        })
    }

    pub(super) fn warnings(&self, policy: &Policy) -> Vec<String> {
        let (mut warnings, mut late) = (Vec::new(), BTreeSet::new());
        for (path, workload, ruling) in self.all() {
            warnings.extend(ruling.faults.iter().map(|fault| format!("{workload}: {fault}")));
            if !policy.roots.iter().chain(&self.census.roots).any(|root| root.holds(path.as_str()))
            {
                late.insert(path.ancestors().next().unwrap_or_else(|| path.clone()));
            }
        }
        warnings.extend((!late.is_empty()).then(|| {
            format!(
                "containers in {} are limited only a moment after they start; add that to `roots`",
                list(late)
            )
        }));
        warnings.extend((!self.census.overruled.is_empty()).then(|| {
            format!(
                "{}: the labels do not count, since the policy gives that cgroup to an agent",
                list(&self.census.overruled)
            )
        }));
        warnings.extend_from_slice(&self.disputes);
        warnings
    }
}
