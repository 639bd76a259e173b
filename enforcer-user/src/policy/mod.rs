//! YAML, labels and flags, read into one validated [`Policy`].

mod advice;
mod agent;
mod amount;
mod breakers;
mod builtin;
mod ceiling;
mod discovery;
mod egress;
mod error;
mod field;
mod hosts;
mod labels;
mod limit;
mod name;
mod namespace;
mod price;
mod provider;
mod read;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use jiff::tz::TimeZone;

pub(crate) use agent::{Agent, Flags, OnShortBudget};
pub(crate) use amount::{NANODOLLARS, show_amount};
pub(crate) use breakers::BreakerRule;
pub(crate) use discovery::Runtime;
pub(crate) use egress::Allowlist;
pub(crate) use error::PolicyError;
pub(crate) use field::read_duration;
pub(crate) use hosts::{NameState, NameTable};
pub(crate) use labels::{Labelling, Labels, Ruling};
pub(crate) use limit::{Algorithm, LimitKey, Limits, Quota};
pub(crate) use name::{CgroupPath, Kind, Name, Scope, nearest};
pub(crate) use price::{Price, Rates, WrittenPrices, list_price};
pub(crate) use provider::{Api, Provider};
pub(crate) use read::read_file;

use self::agent::Settings;
use self::ceiling::Ceiling;
use self::namespace::Namespace;
use self::price::Prices;

#[derive(Debug)]
pub(crate) struct Policy {
    pub(crate) roots: Vec<CgroupPath>,
    pub(crate) discovery: BTreeSet<Runtime>,
    pub(crate) timezone: TimeZone,
    pub(crate) unknown_wait: Duration,
    pub(crate) org: Limits,
    pub(crate) teams: BTreeMap<Name, Limits>,
    pub(crate) providers: BTreeMap<Name, Provider>,
    pub(crate) tools: BTreeMap<Name, Provider>,
    /// Matches server names to [`Self::destinations`], by their position.
    pub(crate) names: NameTable,
    /// Where a metered agent's connections are never steered.
    pub(crate) direct: Vec<IpNet>,
    /// The ports of the proxies that metered agents use.
    pub(crate) proxy_ports: Vec<u16>,
    /// These two are as written, and relative to the policy file.
    pub(crate) upstream_ca_file: Option<PathBuf>,
    pub(crate) prices_file: Option<PathBuf>,
    /// Always holds [`Name::unclassified`].
    pub(crate) agents: BTreeMap<Name, Agent>,
    /// What the file says of each agent, for flags to be laid over.
    written: BTreeMap<Name, Settings>,
    defaults: Settings,
    ceiling: Ceiling,
    namespaces: BTreeMap<Name, Namespace>,
    prices: Prices,
}

impl Policy {
    pub(crate) fn written_prices(&self) -> &WrittenPrices {
        &self.prices.written
    }

    /// Whether there can be cgroups under the hooks that no agent claims.
    pub(crate) fn has_strangers(&self) -> bool {
        !self.roots.is_empty() || !self.discovery.is_empty()
    }

    /// The providers, and then the tools.
    pub(crate) fn destinations(&self) -> impl Iterator<Item = (Scope, &Provider)> + Clone {
        let kinds = [(Kind::Provider, &self.providers), (Kind::Tool, &self.tools)].into_iter();
        kinds.flat_map(|(kind, all)| {
            all.iter().map(move |(name, one)| (Scope::new(kind, name), one))
        })
    }

    /// The scopes that agents share, with their limits.
    fn groups(&self) -> impl Iterator<Item = (Scope, &Limits)> {
        let teams = self.teams.iter().map(|(name, limits)| (Scope::new(Kind::Team, name), limits));
        let providers = self.destinations().map(|(scope, provider)| (scope, &provider.limits));
        [(Scope::org(), &self.org)].into_iter().chain(teams).chain(providers)
    }

    /// The limits of `agents`, then theirs on each tool, then those that they share.
    pub(crate) fn limits_of<'a>(
        &'a self,
        agents: impl Agents<'a>,
    ) -> impl Iterator<Item = (Scope, &'a Limits)> {
        let purses = agents.clone().flat_map(|(agent, _)| {
            self.tools
                .iter()
                .map(|(name, tool)| (Scope::purse(agent, name), &tool.limits_per_agent))
        });
        let namespaces = self.namespace_limits(agents.clone());
        agents
            .map(|(name, agent)| (Scope::agent(name), &agent.limits))
            .chain(purses)
            .chain(namespaces)
            .chain(self.groups())
    }
}

/// The policy's own agents, or those that a daemon runs.
pub(crate) trait Agents<'a>: Iterator<Item = (&'a Name, &'a Agent)> + Clone {}

impl<'a, T: Iterator<Item = (&'a Name, &'a Agent)> + Clone> Agents<'a> for T {}
