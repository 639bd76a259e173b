//! Calls that wait, in one line for each thing that they wait for.
//!
//! Nobody passes an older call in the line of a limit that they share, so a large hold is not
//! starved by small ones. Calls that share nothing do not wait for each other.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use enforcer_common::account::Cause;
use enforcer_common::{AccountId, Nanos};

use super::Call;

pub(super) const MOST_FOR_AN_AGENT: usize = 4096;
const MOST_IN_ALL: usize = 16_384;

/// A call's place in the order of arrival.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Ticket(pub(super) u64);

pub(super) struct Waiter {
    pub(super) call: Call,
    pub(super) deadline: Nanos,
    pub(super) line: Cause,
}

#[derive(Default)]
pub(super) struct Queue {
    waiters: HashMap<Ticket, Waiter>,
    lines: HashMap<Cause, BTreeSet<Ticket>>,
    deadlines: BTreeSet<(Nanos, Ticket)>,
    per_tenant: BTreeMap<AccountId, usize>,
}

impl Queue {
    pub(super) fn has_room_for(&self, call: &Call) -> bool {
        self.waiters.len() < MOST_IN_ALL && self.length_for(call.tenant()) < MOST_FOR_AN_AGENT
    }

    fn length_for(&self, tenant: AccountId) -> usize {
        self.per_tenant.get(&tenant).copied().unwrap_or(0)
    }

    pub(super) fn join(&mut self, ticket: Ticket, waiter: Waiter) {
        self.lines.entry(waiter.line).or_default().insert(ticket);
        self.deadlines.insert((waiter.deadline, ticket));
        *self.per_tenant.entry(waiter.call.tenant()).or_default() += 1;
        self.waiters.insert(ticket, waiter);
    }

    pub(super) fn leave(&mut self, ticket: Ticket) -> Option<Waiter> {
        let waiter = self.waiters.remove(&ticket)?;
        self.deadlines.remove(&(waiter.deadline, ticket));
        self.per_tenant.entry(waiter.call.tenant()).and_modify(|length| *length -= 1);
        if self.lines.get_mut(&waiter.line).is_some_and(|l| l.remove(&ticket) && l.is_empty()) {
            self.lines.remove(&waiter.line);
        }
        Some(waiter)
    }

    pub(super) fn first_in(&self, line: Cause) -> Option<Ticket> {
        self.lines.get(&line)?.first().copied()
    }

    pub(super) fn firsts(&self) -> BTreeSet<Ticket> {
        self.lines.values().filter_map(BTreeSet::first).copied().collect()
    }

    pub(super) fn next_deadline(&self) -> Option<(Nanos, Ticket)> {
        self.deadlines.first().copied()
    }
}
