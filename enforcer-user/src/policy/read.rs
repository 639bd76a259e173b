//! The policy file as a whole.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::Read as _;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use enforcer_common::layout::{MAX_CGROUPS, MAX_LIMITS, MAX_LISTINGS, MAX_RULES, MAX_WINDOWS};
use enforcer_common::limit::Shape;
use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::TimeZone;

use super::agent::Settings;
use super::amount::{Portion, read_portion};
use super::ceiling::Ceiling;
use super::field::{Field, Read};
use super::hosts::{HostPattern, NameTable};
use super::price::{PriceTable, Prices, list_price};
use super::provider::{read_proxy, read_range};
use super::tree::{self, Node};
use super::{
    AlertRule, Algorithm, CgroupPath, Kind, Limits, Name, Policy, PolicyError, Provider, Retention,
    Runtime, Schedules, Scope, StoreRule, Users, builtin, nearest,
};

const MAX_FILE: u64 = 16 << 20;
/// Leaves room in the maps for agents that `run` adds, and for those that a reload removes.
const MAX_AGENTS: usize = 12_000;
const HTTPS: u16 = 443;
const UNKNOWN_WAIT: Duration = Duration::from_secs(10);

/// In the order in which they are read, since the later ones refer to the earlier.
const KEYS: [&str; 26] = [
    "roots",
    "discovery",
    "timezone",
    "unknown-wait",
    "store",
    "alerts",
    "ledger",
    "direct",
    "proxies",
    "upstream-ca-file",
    "prices-file",
    "prices",
    "schedules",
    "org",
    "teams",
    "users",
    "headroom",
    "providers",
    "tools",
    "profiles",
    "defaults",
    "dry-run",
    "resolvers",
    "ceiling",
    "namespaces",
    "agents",
];

/// The text of a policy file.
pub(crate) fn read_file(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= MAX_FILE, "{} is larger than 16 MiB", path.display());
    String::from_utf8(bytes).with_context(|| format!("{} must be saved as UTF-8", path.display()))
}

impl Policy {
    /// The policy of a daemon that was given none.
    pub(crate) const NONE: &str = "{}";

    pub(crate) fn parse(text: &str) -> Result<Self, PolicyError> {
        Self::parse_with(text, list_price)
    }

    pub(crate) fn parse_with(text: &str, prices: PriceTable) -> Result<Self, PolicyError> {
        let text = text.trim_start_matches('\u{feff}');
        let tree: Node = serde_yaml::from_str(text).map_err(|error| not_yaml(text, &error))?;
        let root = Field::root(&tree);
        if root.is_empty() {
            // More often a failed write than a wish to stop limiting every agent.
            return Err(PolicyError::whole("the policy is empty; write {} if that is meant"));
        }
        Self::read(&root, prices).map_err(|error| PolicyError {
            place: (!error.route.is_empty()).then(|| tree::locate(text, &error.route)).flatten(),
            ..error
        })
    }

    fn read(root: &Field, prices: PriceTable) -> Read<Self> {
        let mut policy = Self {
            roots: Vec::new(),
            discovery: BTreeSet::new(),
            timezone: TimeZone::UTC,
            unknown_wait: UNKNOWN_WAIT,
            store: None,
            alerts: AlertRule::default(),
            retention: Retention::USUAL,
            schedules: Schedules::default(),
            org: Limits::default(),
            users: Users::default(),
            teams: BTreeMap::new(),
            providers: builtin::providers().map_err(PolicyError::whole)?,
            tools: BTreeMap::new(),
            names: NameTable::default(),
            direct: Vec::new(),
            proxy_ports: Vec::new(),
            upstream_ca_file: None,
            prices_file: None,
            agents: BTreeMap::new(),
            written: BTreeMap::new(),
            profiles: BTreeMap::new(),
            defaults: Settings::default(),
            ceiling: Ceiling::default(),
            namespaces: BTreeMap::new(),
            prices: Prices::new(prices),
        };
        let (mut entries, mut headroom) = (root.entries()?, Portion::ALL);
        entries.sort_by_key(|entry| KEYS.iter().position(|&key| key == entry.key));
        for entry in entries {
            match entry.key {
                "roots" => policy.roots = entry.each(CgroupPath::new)?,
                "timezone" => policy.timezone = entry.parse(read_timezone)?,
                "unknown-wait" => policy.unknown_wait = entry.duration()?,
                "direct" => policy.direct = entry.each(read_range)?,
                "proxies" => policy.proxy_ports = entry.each(read_proxy)?,
                "upstream-ca-file" => policy.upstream_ca_file = Some(entry.text()?.into()),
                "prices-file" => policy.prices_file = Some(entry.text()?.into()),
                "prices" => policy.prices.read(&entry)?,
                "schedules" => policy.schedules = Schedules::read(&entry)?,
                "org" => policy.org = policy.read_group(&entry)?,
                "teams" => policy.teams = policy.read_groups(&entry)?,
                "users" => policy.users = Users::read(&entry, &policy)?,
                "headroom" => headroom = entry.parse(read_portion)?,
                "profiles" => policy.read_profiles(&entry)?,
                "providers" => policy.read_providers(&entry)?,
                "tools" => policy.read_tools(&entry)?,
                "defaults" => policy.defaults = Settings::read_shared(&entry, &policy)?,
                "dry-run" => drop(policy.defaults.dry_run.get_or_insert(entry.switch()?)),
                "resolvers" if policy.defaults.allowlist.resolvers.is_some() => {
                    return Err(entry.error("is already set under `defaults`"));
                }
                "resolvers" => policy.defaults.allowlist.read_resolvers(&entry)?,
                "agents" => policy.read_agents(&entry)?,
                "discovery" => policy.discovery = Runtime::read_all(&entry)?,
                "ceiling" => policy.ceiling = Ceiling::read(&entry, &policy)?,
                "namespaces" => {
                    for (name, namespace) in entry.named()? {
                        policy.read_namespace(name, &namespace)?;
                    }
                }
                "store" => policy.store = Some(StoreRule::read(&entry)?),
                "alerts" => policy.alerts = AlertRule::read(&entry)?,
                "ledger" => policy.retention = Retention::read(&entry)?,
                "retention" => return Err(entry.error("belongs under `ledger`")),
                key if Settings::is_key(key) && key != "limits" => {
                    return Err(entry.error("belongs under `defaults` or an agent"));
                }
                "limits" => return Err(entry.error("belongs under `defaults`, `org` or an agent")),
                _ => return Err(entry.unknown_key(&KEYS)),
            }
        }

        for provider in policy.providers.values_mut() {
            let headroom = provider.accounts.headroom.unwrap_or(headroom);
            provider.limits.keep_to(headroom);
            provider.accounts.keep_to(headroom);
        }
        // Nobody has told a stranger to trust the CA, so it is never metered.
        let strangers = policy.written.entry(Name::unclassified()).or_default();
        strangers.is_metered = Some(false);
        // Every new container and service is one at first, and must not lose its network with the daemon.
        if !policy.discovery.is_empty() {
            strangers.has_allowlist.get_or_insert(false);
        }
        let unclassified = policy.agent_with(&Name::unclassified(), [])?;
        policy.agents.insert(Name::unclassified(), unclassified);
        let providers = policy.destinations().enumerate();
        let hosts = providers.flat_map(|(at, (_, p))| p.hosts.iter().map(move |host| (host, at)));
        policy.names = NameTable::compile(hosts.collect()).map_err(PolicyError::whole)?;
        policy.check_size()?;
        policy.check_minimums()?;
        Ok(policy)
    }

    /// The ports on which every connection of a metered agent goes to the daemon.
    pub(crate) fn steered_ports(&self) -> BTreeSet<u16> {
        let providers = self.destinations().flat_map(|(_, provider)| &provider.ports);
        providers.chain(&self.proxy_ports).chain(&[HTTPS]).copied().collect()
    }

    fn read_group(&self, field: &Field) -> Read<Limits> {
        read_group(field, |it| Limits::read(it, Algorithm::TokenBucket, Some(&self.schedules)))
    }

    fn read_groups(&self, field: &Field) -> Read<BTreeMap<Name, Limits>> {
        field
            .named()?
            .into_iter()
            .map(|(name, group)| Ok((name, self.read_group(&group)?)))
            .collect()
    }

    fn read_providers(&mut self, field: &Field) -> Read<()> {
        let built_in: Vec<_> = self.providers.keys().cloned().collect();
        let mut owners = Owners::default();
        for (name, entry) in field.named()? {
            let provider = self.providers.entry(name.clone()).or_default();
            provider.adjust(&name, &entry, &self.schedules)?;
            if provider.hosts.is_empty() && provider.addresses.is_empty() {
                let hint = nearest(name.as_str(), &built_in);
                return Err(entry
                    .error(format!("is not built in, so it needs `hosts` or `addresses`{hint}")));
            }
            let claims = claims_of(provider, HostPattern::is_written);
            owners.give(claims, &Scope::new(Kind::Provider, &name), &entry)?;
        }
        Ok(())
    }

    /// Calls to a tool leave an agent's own limits alone, so it may not take a provider's name.
    fn read_tools(&mut self, field: &Field) -> Read<()> {
        let mut owners = Owners::default();
        for (scope, provider) in self.destinations() {
            owners.0.extend(claims_of(provider, |_| true).into_iter().map(|c| (c, scope.clone())));
        }
        for (name, entry) in field.named()? {
            let tool = Provider::read_tool(&entry, &self.schedules)?;
            if name.as_str().contains('/') {
                return Err(entry.error("a tool's name cannot have a `/`"));
            }
            owners.give(claims_of(&tool, |_| true), &Scope::new(Kind::Tool, &name), &entry)?;
            self.tools.insert(name, tool);
        }
        Ok(())
    }

    fn read_agents(&mut self, field: &Field) -> Read<()> {
        let mut owners = Owners::default();
        for (scope, provider) in self.destinations() {
            owners.0.extend(
                provider.cgroups.iter().map(|path| (format!("cgroup {path}"), scope.clone())),
            );
        }
        let entries = field.named()?;
        for (name, entry) in entries.clone() {
            let settings = Settings::read(&entry, Some(self))?;
            owners.give(settings.claims(), &Scope::agent(&name), &entry)?;
            let agent = self.settle(&name, &settings).map_err(|fault| entry.error(fault))?;
            self.users.note_agent(&name, &agent);
            agent.minimum.check_below(&agent.limits).map_err(|fault| entry.error(fault))?;
            self.agents.insert(name.clone(), agent);
            self.written.insert(name, settings);
        }
        // Nothing in a sidecar's cgroup is limited, so it must free nobody else by mistake.
        let agents =
            self.agents.iter().flat_map(|(name, a)| a.cgroups.iter().map(move |p| (p, Some(name))));
        let places: BTreeMap<_, _> =
            self.roots.iter().map(|root| (root, None)).chain(agents).collect();
        for (name, entry) in &entries {
            for sidecar in &self.agents[name].sidecars {
                let from_it = places.range::<&CgroupPath, _>(sidecar..).map(|(&path, _)| path);
                let mut alike =
                    from_it.take_while(|path| path.as_str().starts_with(sidecar.as_str()));
                let host =
                    sidecar.ancestors().find_map(|above| places.get(&above).copied()).flatten();
                if let Some(path) = alike.find(|path| sidecar.holds(path.as_str())) {
                    return Err(entry.error(format!(
                        "its sidecar {sidecar} would take in {path}; name the proxy's own cgroup"
                    )));
                } else if let Some(other) = host.filter(|&other| other != name) {
                    return Err(
                        entry.error(format!("its sidecar {sidecar} lies within agent {other}"))
                    );
                }
            }
        }
        Ok(())
    }

    fn check_size(&self) -> Read<()> {
        let (mut windows, mut others) = (0, 0);
        for (_, limits) in self.limits_of(self.agents.iter()) {
            let mut shapes = BTreeSet::new();
            for (_, limits) in limits.in_each_case() {
                shapes.extend(limits.iter().map(|(key, quota)| (key, quota.shape(key))));
            }
            let its_windows = shapes.iter().filter(|(_, shape)| *shape == Shape::Window).count();
            windows += its_windows;
            others += shapes.len() - its_windows;
        }
        let listings = self.destinations().map(|(_, p)| p.addresses.len() * p.ports.len().max(1));
        let cgroups = self
            .agents
            .values()
            .map(|agent| agent.cgroups.len() + agent.sidecars.len())
            .sum::<usize>();
        let allowed =
            self.agents.values().filter_map(|agent| Some(agent.allowlist.as_ref()?.len()));
        // Half of some maps is left for resolved addresses, and for runs and reloads.
        let sizes = [
            (listings.sum(), MAX_LISTINGS / 2, "addresses, counting each once a port"),
            (
                self.direct.len() * (self.steered_ports().len() + 1),
                MAX_LISTINGS / 2,
                "`direct` ranges, counting each once a port",
            ),
            (cgroups + self.roots.len(), MAX_CGROUPS / 2, "cgroups"),
            (allowed.sum(), MAX_RULES / 4, "`allow` entries, counting each once an agent"),
            (
                self.limits_of(self.agents.iter()).count(),
                MAX_AGENTS,
                "agents, teams and providers, counting each agent again for each tool",
            ),
            (windows, MAX_WINDOWS - 1, "sliding and fixed windows"),
            (others, MAX_LIMITS - MAX_WINDOWS, "limits"),
        ];
        match sizes.into_iter().find(|(count, most, _)| count > most) {
            Some((count, most, what)) => Err(PolicyError::whole(format!(
                "the policy has {count} {what}, and one host takes at most {most}"
            ))),
            None => Ok(()),
        }
    }
}

fn not_yaml(text: &str, error: &serde_yaml::Error) -> PolicyError {
    let line = error.location().and_then(|place| text.lines().nth(place.line().checked_sub(1)?));
    let hint = match line {
        Some(line) if line.starts_with('\t') => "; indent with spaces, not tabs",
        Some(line) if line.contains("*.") => "; put a wildcard in quotes, as in \"*.example.com\"",
        _ if text.contains("```") => "; remove the Markdown fence around it",
        _ if text.contains('\u{a0}') => "; it holds a non-breaking space, which YAML takes as text",
        _ => "",
    };
    let error = error.to_string().replace(char::is_control, "\u{fffd}");
    PolicyError::whole(format!("not valid YAML: {error}{hint}"))
}

/// A scope that has nothing but `limits`.
pub(super) fn read_group(field: &Field, read: impl Fn(&Field) -> Read<Limits>) -> Read<Limits> {
    let mut limits = Limits::default();
    for entry in field.entries()? {
        match entry.key {
            "limits" => limits = read(&entry)?,
            key if Limits::is_key(key) => return Err(entry.error("belongs under `limits`")),
            _ => return Err(entry.unknown_key(&["limits"])),
        }
    }
    Ok(limits)
}

/// Who has each thing that can have only one owner.
#[derive(Default)]
struct Owners(HashMap<String, Scope>);

impl Owners {
    fn give(
        &mut self,
        claims: impl IntoIterator<Item = String>,
        to: &Scope,
        at: &Field,
    ) -> Read<()> {
        for claim in claims {
            if let Some(other) = self.0.insert(claim.clone(), to.clone()).filter(|o| o != to) {
                return Err(at.error(format!("{claim} already belongs to {other}")));
            }
        }
        Ok(())
    }
}

/// What no second provider or tool may have too.
fn claims_of(provider: &Provider, counts: fn(&HostPattern) -> bool) -> Vec<String> {
    let hosts = provider.hosts.iter().filter(|host| counts(host));
    let mut claims: Vec<_> = hosts.map(|host| host.as_str().to_owned()).collect();
    claims.extend(provider.functions.iter().map(|name| format!("the function {name}")));
    for range in &provider.addresses {
        claims.extend(provider.ports.iter().map(|port| format!("{range} port {port}")));
        claims.extend(provider.ports.is_empty().then(|| range.to_string()));
    }
    claims
}

fn read_timezone(text: &str) -> Result<TimeZone, String> {
    DateTimeParser::new().parse_time_zone(text).map_err(|_| {
        let known: Vec<_> = jiff::tz::db().available().map(|name| name.to_string()).collect();
        format!("unknown time zone {text:?}{}", nearest(text, &known))
    })
}
