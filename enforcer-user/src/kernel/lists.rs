//! The maps of the allowlists. The daemon writes the rules; it and the hooks both write addresses.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use aya::Pod;
use aya::maps::lpm_trie::Key;
use aya::maps::{HashMap, LpmTrie, MapData};
use enforcer_common::AccountId;
use enforcer_common::fence::{Claim, HostName, Range, Rule, Sighting, Spot};
use enforcer_common::layout::MAX_LEARNED;

use super::plain::{Plain, write_changes};
use super::{ListingKey, Pins};

/// A [`Rule`] without its length.
type Domain = [u8; size_of::<AccountId>() + HostName::SIZE];

pub(crate) struct Lists {
    range_map: LpmTrie<MapData, Plain<Range>, u32>,
    domain_map: LpmTrie<MapData, Domain, u32>,
    claims: HashMap<MapData, Plain<Claim>, Plain<Sighting>>,
    spots: HashMap<MapData, Plain<Spot>, Plain<Sighting>>,
    strays: HashMap<MapData, Plain<Spot>, u64>,
    stray_names: HashMap<MapData, Plain<Claim>, u64>,
    /// What the first two maps hold.
    ranges: BTreeMap<(AccountId, ListingKey), ()>,
    domains: BTreeMap<(u32, Domain), ()>,
}

impl Lists {
    pub(crate) fn open(pins: &Pins) -> Result<Self> {
        let mut lists = Self {
            range_map: pins.open("RANGES")?,
            domain_map: pins.open("DOMAINS")?,
            claims: pins.open("CLAIMS")?,
            spots: pins.open("SPOTS")?,
            strays: pins.open("STRAYS")?,
            stray_names: pins.open("STRAY_NAMES")?,
            ranges: BTreeMap::new(),
            domains: BTreeMap::new(),
        };
        for key in lists.range_map.keys() {
            let key = key?;
            let (Plain(Range { owner, start }), bits) = (key.data(), key.prefix_len());
            lists.ranges.insert((owner, ListingKey { start, bits: bits - Range::OWNER_BITS }), ());
        }
        for key in lists.domain_map.keys() {
            let key = key?;
            lists.domains.insert((key.prefix_len(), key.data()), ());
        }
        Ok(lists)
    }

    pub(crate) fn set_ranges(&mut self, wanted: Vec<(AccountId, ListingKey)>) -> Result<()> {
        let map = &mut self.range_map;
        let write = |(owner, ListingKey { start, bits }), is_wanted: Option<()>| {
            let key = Key::new(bits + Range::OWNER_BITS, Plain(Range { owner, start }));
            if is_wanted.is_some() { map.insert(&key, 1, 0) } else { map.remove(&key) }
        };
        write_changes(&mut self.ranges, &as_set(wanted), write).context("cannot allow a range")
    }

    pub(crate) fn set_names(&mut self, wanted: Vec<Rule>) -> Result<()> {
        let map = &mut self.domain_map;
        let write = |(bits, domain), is_wanted: Option<()>| {
            let key = Key::new(bits, domain);
            if is_wanted.is_some() { map.insert(&key, 1, 0) } else { map.remove(&key) }
        };
        let keys = wanted.into_iter().map(|Rule { bits, agent, name }| {
            let mut bytes = agent.0.to_ne_bytes().into_iter().chain(name.0);
            (bits, std::array::from_fn(|_| bytes.next().unwrap_or(0)))
        });
        write_changes(&mut self.domains, &as_set(keys), write).context("cannot allow a name")
    }

    pub(crate) fn bind(&mut self, claim: Claim, sighting: Sighting) -> Result<()> {
        self.claims.insert(Plain(claim), Plain(sighting), 0)?;
        // No hook looks for a provider's address here: it is among the listings.
        if claim.spot.agent != AccountId::NONE {
            self.spots.insert(Plain(claim.spot), Plain(sighting), 0)?;
        }
        Ok(())
    }

    pub(crate) fn claims(&self) -> Vec<(Claim, Sighting)> {
        entries(&self.claims).map(|(claim, Plain(sighting))| (claim, sighting)).collect()
    }

    pub(crate) fn spots(&self) -> Vec<(Spot, Sighting)> {
        entries(&self.spots).map(|(spot, Plain(sighting))| (spot, sighting)).collect()
    }

    pub(crate) fn forget_claim(&mut self, claim: Claim) {
        let _ = self.claims.remove(&Plain(claim));
    }

    pub(crate) fn forget_spot(&mut self, spot: Spot) {
        let _ = self.spots.remove(&Plain(spot));
    }

    /// What was not allowed: where, and by what name if it had one.
    pub(crate) fn strays(&self) -> Vec<(Spot, Option<HostName>)> {
        let named =
            entries(&self.stray_names).map(|(claim, _)| (claim.spot, Some(claim.rule.name)));
        entries(&self.strays).map(|(spot, _)| (spot, None)).chain(named).collect()
    }
}

fn as_set<K: Ord>(keys: impl IntoIterator<Item = K>) -> BTreeMap<K, ()> {
    keys.into_iter().map(|key| (key, ())).collect()
}

/// Bounded, since a walk starts over whenever the kernel evicts the entry that it stands on.
fn entries<K, V: Pod>(map: &HashMap<MapData, Plain<K>, V>) -> impl Iterator<Item = (K, V)>
where
    Plain<K>: Pod,
{
    map.iter().take(MAX_LEARNED).flatten().map(|(Plain(key), value)| (key, value))
}
