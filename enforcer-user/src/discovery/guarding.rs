//! Keeps the guard on the interfaces that agents are behind, as those come and go.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::MetadataExt as _;

use anyhow::Result;
use enforcer_common::guard::Post;
use enforcer_common::layout::AGENTS_CONDUITS;
use enforcer_common::{AccountId, Nanos};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tracing::info;

use super::tenants::{self, Namespace, Tenants};
use crate::kernel::interfaces::{self, Device, Exits};
use crate::kernel::{Cgroups, Guards, Hooks, Interface, Pins, Records};
use crate::policy::{CgroupPath, Name};
use crate::text::list;

const SWEEP: Nanos = Nanos::from_secs(30);

/// Where the agents are, as the policy and the runs have it.
#[derive(Default)]
pub(crate) struct Roster {
    pub(crate) names: BTreeMap<AccountId, Name>,
    /// With the roots, as `unclassified`'s, and gateways, as nobody's.
    pub(crate) cgroups: BTreeMap<CgroupPath, AccountId>,
    pub(crate) interfaces: BTreeMap<String, AccountId>,
}

/// How far the guard covers one agent.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Coverage {
    pub(crate) interfaces: Vec<Interface>,
    /// The network namespaces whose every way out has a guard.
    pub(crate) namespaces: Vec<Namespace>,
    /// What keeps it from being wholly isolated. Each follows "it".
    pub(crate) gaps: BTreeSet<String>,
}

pub(crate) struct Guarding {
    guards: Guards,
    /// The host's interfaces, and the ways out of agents' namespaces, until one of the host's changes.
    devices: Option<BTreeMap<u32, Device>>,
    exits: BTreeMap<Namespace, Exits>,
    /// Where this daemon's programs are on, and where it has tried XDP.
    attached: BTreeSet<u32>,
    cut: BTreeSet<u32>,
    coverage: BTreeMap<AccountId, Coverage>,
    sweep_at: Nanos,
    pub(crate) failures: Vec<String>,
    /// Named, but not there yet.
    pub(crate) missing: Vec<String>,
}

impl Guarding {
    pub(crate) fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            guards: Guards::open(pins)?,
            devices: None,
            exits: BTreeMap::new(),
            attached: BTreeSet::new(),
            cut: BTreeSet::new(),
            coverage: BTreeMap::new(),
            sweep_at: Nanos::ZERO,
            failures: Vec::new(),
            missing: Vec::new(),
        })
    }

    /// Has the next [`Self::converge`] take nothing for granted.
    pub(crate) fn forget_interfaces(&mut self) {
        self.devices = None;
        self.exits.clear();
        self.attached.clear();
    }

    pub(crate) fn coverage(&self, agent: AccountId, records: &Records) -> Result<Coverage> {
        let interfaces = self.guards.interfaces_of(agent, records.account(agent)?.is_isolated());
        Ok(Coverage { interfaces, ..self.coverage.get(&agent).cloned().unwrap_or_default() })
    }

    pub(crate) fn converge(
        &mut self,
        roster: &Roster,
        hooks: &mut Hooks,
        cgroups: &Cgroups,
        records: &Records,
    ) -> Result<()> {
        let is_fresh = self.devices.is_none();
        let devices = match self.devices.take() {
            Some(devices) => devices,
            None => interfaces::here()?.into_iter().map(|device| (device.index, device)).collect(),
        };
        // On a host with no containers there is nothing to find by looking at every process.
        let is_needed = is_fresh || devices.values().any(Device::can_be_guarded);
        let outcome = is_needed.then(|| {
            self.failures.clear();
            let wanted = self.survey(roster, &devices, cgroups, records);
            self.post(&wanted, roster, &devices, hooks, records)
        });
        self.devices = Some(devices);
        outcome.unwrap_or(Ok(()))
    }

    /// Drops the connections that are over, now and then or when an agent has many.
    pub(crate) fn tend(&mut self, roster: &Roster, records: &Records, now: Nanos) {
        let agents = || roster.names.keys().filter_map(|&id| Some((id, records.account(id).ok()?)));
        if now >= self.sweep_at || agents().any(|(_, a)| a.conduits.get() > AGENTS_CONDUITS / 2) {
            self.sweep_at = now + SWEEP;
            // One that is being opened has no agent yet.
            let left = self.guards.sweep(|conduit| {
                conduit.agent != AccountId::NONE
                    && (conduit.expires_at < now || !roster.names.contains_key(&conduit.agent))
            });
            agents()
                .for_each(|(id, agent)| agent.conduits.set(left.get(&id).copied().unwrap_or(0)));
        }
    }

    /// Works out who is behind each interface.
    fn survey(
        &mut self,
        roster: &Roster,
        devices: &BTreeMap<u32, Device>,
        cgroups: &Cgroups,
        records: &Records,
    ) -> BTreeMap<u32, Post> {
        let (mut wanted, mut everyone) = (BTreeMap::new(), None);
        let hosts = [Pid::this(), Pid::from_raw(1)].map(tenants::namespace_of);
        let found = tenants::find(cgroups, &roster.cgroups);
        self.exits.retain(|namespace, _| found.contains_key(namespace));
        self.coverage.clear();
        for (namespace, tenants) in found {
            let exits = match hosts.contains(&Some(namespace)) {
                true => Err("has processes in the host's own network".into()),
                false => self.exits_of(namespace, &tenants),
            };
            let mut gaps = Vec::from_iter(exits.as_ref().err().cloned());
            let Exits { to_host, others } = exits.unwrap_or_default();
            gaps.extend((!others.is_empty()).then(|| {
                format!("has {}, which is not a veth pair to the host's network", list(others))
            }));
            let is_guarded = gaps.is_empty();
            if !to_host.is_empty() {
                let processes = everyone.get_or_insert_with(tenants::everyone).get(&namespace);
                let (agent, sharer) = self.tenancy(roster, &tenants, processes, &to_host, records);
                let post = Post::new(agent, sharer.is_none());
                wanted.extend(to_host.into_iter().map(|index| (index, post)));
                gaps.extend(sharer.map(|sharer| format!("is in a network that {sharer}")));
            }
            for agent in tenants.keys() {
                let coverage = self.coverage.entry(*agent).or_default();
                coverage.namespaces.extend(is_guarded.then_some(namespace));
                coverage.gaps.extend(gaps.iter().cloned());
            }
        }
        self.add_named(roster, devices, &mut wanted);
        // An agent that is between two processes keeps its guard, so the next one meets no gap.
        for (&index, &post) in self.guards.posts() {
            if devices.contains_key(&index) && roster.cgroups.values().any(|&id| id == post.agent) {
                let is_cut = post.is_own != 0 && is_isolated(records, post.agent);
                wanted.entry(index).or_insert(Post { is_own: is_cut.into(), ..post });
            }
        }
        wanted
    }

    fn exits_of(&mut self, namespace: Namespace, tenants: &Tenants) -> Result<Exits, String> {
        if let Some(exits) = self.exits.get(&namespace) {
            return Ok(exits.clone());
        }
        // A process may have left since it was listed.
        let files =
            tenants.values().flatten().filter_map(|&id| File::open(tenants::link_of(id)).ok());
        let mut files =
            files.filter(|file| file.metadata().is_ok_and(|facts| facts.ino() == namespace));
        let Some(file) = files.next() else {
            return Ok(Exits::default());
        };
        let exits = Exits::of(&file).map_err(|error| {
            self.failures.push(format!("cannot find an agent's interfaces: {error:#}"));
            "is in a network that cannot be inspected".to_owned()
        })?;
        Ok(self.exits.entry(namespace).or_insert(exits).clone())
    }

    /// Who pays for a namespace's frames, and who else uses it.
    fn tenancy(
        &self,
        roster: &Roster,
        tenants: &Tenants,
        processes: Option<&Vec<Pid>>,
        interfaces: &[u32],
        records: &Records,
    ) -> (AccountId, Option<String>) {
        let name = |id: &AccountId| roster.names.get(id).filter(|&n| *n != Name::unclassified());
        let named: Vec<_> = tenants.keys().filter(|id| name(id).is_some()).collect();
        let agent = named.first().copied().or(tenants.keys().next()).copied().unwrap_or_default();
        if named.len() > 1 {
            return (
                agent,
                Some(format!("the agents {} share", list(named.into_iter().filter_map(name)))),
            );
        }
        // Whoever steps in to look at an isolated agent must not let it out by that.
        let own = Post::new(agent, true);
        let is_cut = is_isolated(records, agent)
            && interfaces.iter().any(|index| self.guards.posts().get(index) == Some(&own));
        let is_stranger = |&&id: &&Pid| {
            tenants.get(&agent).is_none_or(|own| !own.contains(&id))
                && tenants::has_a_socket(id)
                && roster.is_strange_to(agent, id)
        };
        let stranger = processes.into_iter().flatten().filter(|_| !is_cut).find(is_stranger);
        (agent, stranger.map(|id| format!("the process {id} uses too")))
    }

    fn add_named(
        &mut self,
        roster: &Roster,
        devices: &BTreeMap<u32, Device>,
        wanted: &mut BTreeMap<u32, Post>,
    ) {
        self.missing.clear();
        for (name, &agent) in &roster.interfaces {
            match devices.values().find(|device| device.name == *name) {
                None => self.missing.push(name.clone()),
                Some(device) if device.can_be_guarded() => {
                    let is_own = wanted.get(&device.index).is_none_or(|found| *found == Post::new(agent, true));
                    let has_hooks = wanted.contains_key(&device.index) || roster.cgroups.values().any(|&id| id == agent);
                    let post = Post { has_no_hooks: (!has_hooks).into(), ..Post::new(agent, is_own) };
                    wanted.insert(device.index, post);
                    let gaps = &mut self.coverage.entry(agent).or_default().gaps;
                    gaps.extend((!is_own).then(|| format!("shares {name} with others")));
                }
                Some(_) => self.failures.push(format!(
                    "{name} is neither a veth nor a tap interface, so others may use it, and it gets no guard"
                )),
            }
        }
    }

    fn post(
        &mut self,
        wanted: &BTreeMap<u32, Post>,
        roster: &Roster,
        devices: &BTreeMap<u32, Device>,
        hooks: &mut Hooks,
        records: &Records,
    ) -> Result<()> {
        let gone: Vec<_> =
            self.guards.posts().keys().filter(|i| !wanted.contains_key(i)).copied().collect();
        for index in gone {
            self.attached.remove(&index);
            self.cut.remove(&index);
            self.guards.remove(index)?;
        }
        for (&index, &post) in wanted {
            let (Some(device), Some(agent)) = (devices.get(&index), roster.names.get(&post.agent))
            else {
                continue;
            };
            let is_new = self.guards.posts().get(&index).is_none_or(|old| old.agent != post.agent);
            self.guards.set_post(index, post)?;
            if !self.attached.contains(&index) {
                if let Err(error) = self.guards.attach(hooks, index) {
                    self.guards.remove(index)?;
                    self.note_failure(post.agent, agent, device, &error);
                    continue;
                }
                self.attached.insert(index);
            }
            if is_new {
                info!("the guard is on {}, for agent {agent}", device.name);
            }
            if post.is_own == 0 || !is_isolated(records, post.agent) {
                self.cut.remove(&index);
                self.guards.mend(index)?;
            } else if self.cut.insert(index) {
                match self.guards.cut(hooks, index) {
                    Ok(()) => info!("XDP isolates {}, for agent {agent}", device.name),
                    Err(error) => info!("TC isolates {}, as XDP cannot ({error:#})", device.name),
                }
            }
        }
        Ok(())
    }

    fn note_failure(
        &mut self,
        id: AccountId,
        agent: &Name,
        device: &Device,
        error: &anyhow::Error,
    ) {
        // A container that ends takes its interface with it.
        if interfaces::here().is_ok_and(|all| all.iter().all(|other| other.index != device.index)) {
            return;
        }
        let coverage = self.coverage.entry(id).or_default();
        coverage.namespaces.clear();
        coverage.gaps.insert(format!("has no guard on {}", device.name));
        self.failures.push(format!("cannot guard {}, for agent {agent}: {error:#}", device.name));
    }
}

impl Roster {
    /// False also for a process that the agent has started since its own were listed.
    fn is_strange_to(&self, agent: AccountId, process: Pid) -> bool {
        Cgroups::home_of(process)
            .is_ok_and(|home| tenants::owner_of(&self.cgroups, &home) != Some(agent))
    }
}

fn is_isolated(records: &Records, agent: AccountId) -> bool {
    records.account(agent).is_ok_and(|account| account.is_isolated())
}
