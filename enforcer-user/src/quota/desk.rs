//! Admits metered calls, makes them wait, and settles them.

use std::collections::HashMap;

use enforcer_common::account::{Account, Cause, Counter, Refusal};
use enforcer_common::{AccountId, Meter, Nanos};

use super::holds::{self, Store, is_guarded};
use super::parties::{Parties, Snag, ask};
use super::queue::{Queue, Ticket, Waiter};
use super::{Amount, Bill, Call};

/// A reload, a new day or the kernel can free a limit without the desk hearing of it.
const LOOK_AGAIN: Nanos = Nanos::from_millis(100);
/// What a caller is told to wait for something that no clock frees.
const A_MOMENT: Nanos = Nanos::from_secs(1);

/// An admitted call. It has to be given to [`Desk::settle`].
#[derive(Debug, Default)]
#[must_use]
pub(crate) struct Hold {
    pub(crate) call: Call,
    pub(crate) amount: Amount,
    /// The output limit that the request has to be given.
    pub(crate) lowered_to: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Denial {
    Paused,
    Breaker {
        until: Nanos,
    },
    /// `until` is `FOREVER` for a call that no wait would let in.
    By {
        cause: Cause,
        until: Nanos,
    },
    /// An account could not be read.
    Fault,
}

pub(crate) type Outcome = Result<Hold, Denial>;

#[derive(Clone, Copy, Default)]
struct Share {
    calls: u64,
    held: Amount,
}

#[derive(Default)]
pub(crate) struct Desk {
    concurrency: HashMap<AccountId, u64>,
    /// This desk's part of what the accounts have under way and held.
    own: HashMap<AccountId, Share>,
    queue: Queue,
    last_ticket: Ticket,
    /// When the clock frees the first of the waiting calls.
    frees_at: Nanos,
}

impl Desk {
    pub(crate) fn set_concurrency(&mut self, limits: HashMap<AccountId, u64>) {
        self.concurrency = limits;
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.own.is_empty()
    }

    /// Charges in full the holds that are not this desk's, since their calls may have been served.
    /// For when no other desk is alive. Returns the accounts that had any.
    pub(crate) fn forfeit_the_rest(
        &self,
        store: &impl Store,
        accounts: impl Iterator<Item = AccountId> + Clone,
        now: Nanos,
    ) -> Vec<(AccountId, Amount)> {
        let mut forfeited = Vec::new();
        for (id, account) in accounts.clone().filter_map(|id| Some((id, store.find_account(id)?))) {
            let own = self.own.get(&id).copied().unwrap_or_default();
            account.under_way.set(own.calls);
            let rest = Amount::held_by(account).combine(own.held, u64::saturating_sub);
            if rest != Amount::default() {
                rest.forfeit(store, account, now);
                forfeited.push((id, rest));
            }
        }
        holds::recount(store, accounts);
        forfeited
    }

    /// With no outcome yet, the call waits and [`Self::advance`] gives one later.
    pub(crate) fn arrive(
        &mut self,
        store: &impl Store,
        call: Call,
        now: Nanos,
    ) -> (Ticket, Option<Outcome>) {
        self.last_ticket.0 += 1;
        let ticket = self.last_ticket;
        let Some(parties) = Parties::of(store, &call) else {
            return (ticket, Some(Err(Denial::Fault)));
        };
        let agent = parties.agent;
        let open_until = agent.gate.open_until.get();
        let is_probe = open_until != 0 && agent.paused.get() == 0 && agent.is_enforced(now);
        if is_probe && !agent.gate.take_probe(open_until, now) {
            // An SDK would wait a breaker out, only to hear then that its budget is spent.
            let denial = match parties.output_limit(&call) {
                Err(Snag { cause, .. }) => Denial::By { cause, until: Nanos::FOREVER },
                Ok(_) => Denial::Breaker { until: Nanos(open_until) },
            };
            return (ticket, Some(Err(refuse(agent, &call, denial, now))));
        }
        let deadline = if is_probe { now } else { now + call.max_wait };
        let outcome = self.judge(parties, ticket, call, deadline, now);
        match outcome {
            None => agent.count(Counter::RequestsHeld, 1),
            Some(Ok(_)) if is_probe => agent.gate.probe_passed.set(1),
            Some(_) => {}
        }
        (ticket, outcome)
    }

    /// Forgets a waiting call whose caller has gone.
    pub(crate) fn leave(&mut self, ticket: Ticket) {
        self.queue.leave(ticket);
    }

    /// When to call [`Self::advance`] next, besides after a settlement.
    pub(crate) fn due_at(&self) -> Option<Nanos> {
        self.queue.next_deadline().map(|(deadline, _)| deadline.min(self.frees_at))
    }

    /// Decides the waiting calls that now fit, or have waited long enough.
    pub(crate) fn advance(&mut self, store: &impl Store, now: Nanos) -> Vec<(Ticket, Outcome)> {
        self.frees_at = now + LOOK_AGAIN;
        let mut decided = Vec::new();
        let mut next = self.queue.firsts();
        let overdue = |queue: &Queue| Some(queue.next_deadline().filter(|&(at, _)| at <= now)?.1);
        while let Some(ticket) = next.pop_first().or_else(|| overdue(&self.queue)) {
            let Some(Waiter { call, deadline, line }) = self.queue.leave(ticket) else {
                continue;
            };
            let outcome = match Parties::of(store, &call) {
                Some(parties) => self.judge(parties, ticket, call, deadline, now),
                None => Some(Err(Denial::Fault)),
            };
            decided.extend(outcome.map(|outcome| (ticket, outcome)));
            next.extend(self.queue.first_in(line).filter(|&first| first > ticket));
        }
        decided
    }

    /// Charges `bill` and frees the hold, in an order in which a crash can only charge too much.
    pub(crate) fn settle(&mut self, store: &impl Store, hold: Hold, bill: &Bill, now: Nanos) {
        self.book(store, &hold, u64::wrapping_sub);
        let Some(parties) = Parties::of(store, &hold.call) else { return };
        let (amount, ahead) = (bill.amount(), hold.call.likely_input);
        for account in parties.both() {
            count(account, bill);
            account.count(Counter::RequestsOverran, bill.exceeds(hold.amount).into());
            account.last_spent.set(now.0);
            account.last_active.set(now.0);
        }
        for (id, limit) in parties.limits() {
            let due = amount.on(limit.meter());
            let paid = if limit.meter() == Meter::Tokens && !is_guarded(limit) { ahead } else { 0 };
            holds::charge(store, id, limit, due.saturating_sub(paid), now);
            if paid > due {
                limit.give_back(|| store.find_ring(id), paid - due, now);
            }
        }
        parties.both().into_iter().for_each(|account| hold.amount.release(store, account));
    }

    /// Charges bytes that no request announced, as debt.
    pub(crate) fn carry(store: &impl Store, call: &Call, sent: u64, received: u64, now: Nanos) {
        let Some(parties) = Parties::of(store, call) else { return };
        for account in parties.both() {
            account.count(Counter::BytesSent, sent);
            account.count(Counter::BytesReceived, received);
        }
        for (id, limit) in parties.limits().filter(|(_, limit)| limit.meter() == Meter::Bytes) {
            holds::charge(store, id, limit, sent + received, now);
        }
    }

    /// Admits a call whatever the limits say, because it is under way already.
    pub(crate) fn impose(&mut self, store: &impl Store, call: Call, now: Nanos) -> Outcome {
        let parties = Parties::of(store, &call).ok_or(Denial::Fault)?;
        parties.take_regardless(&call, now);
        let limit = call.bound.output_limit;
        Ok(self.admit(parties, call, limit, now))
    }

    fn judge<S: Store>(
        &mut self,
        parties: Parties<S>,
        ticket: Ticket,
        call: Call,
        deadline: Nanos,
        now: Nanos,
    ) -> Option<Outcome> {
        let agent = parties.agent;
        let (is_paused, is_dry_run) = (agent.paused.get() != 0, !agent.is_enforced(now));
        if is_paused && !is_dry_run {
            return Some(Err(refuse(agent, &call, Denial::Paused, now)));
        }
        let taken = self.examine(parties, ticket, &call, now).and_then(|limit| {
            parties.take(&call, now)?;
            Ok(limit)
        });
        let Snag { cause: line, wait } = match taken {
            Ok(limit) => {
                agent.count(Counter::RequestsWouldRefuse, is_paused.into());
                let limit = if is_dry_run { call.bound.output_limit } else { limit };
                return Some(Ok(self.admit(parties, call, limit, now)));
            }
            Err(snag) => snag,
        };

        let can_wait = now < deadline && now + wait <= deadline;
        let has_room = self.queue.has_room_for(&call);
        let cause = match line {
            _ if can_wait && !has_room => Cause::QueueFull,
            Cause::Limit(id)
                if wait == Nanos::ZERO && parties.store.find_limit(id).is_some_and(is_guarded) =>
            {
                Cause::Holds(id)
            }
            _ => line,
        };
        let until = now + if wait == Nanos::ZERO { A_MOMENT } else { wait };
        agent.note_refusal(Refusal { cause, at: now, until });
        agent.last_active.set(now.0);
        if is_dry_run {
            agent.count(Counter::RequestsWouldRefuse, 1);
            return Some(self.impose(parties.store, call, now));
        }
        if can_wait && has_room {
            let frees_in = if wait == Nanos::ZERO { LOOK_AGAIN } else { wait.min(LOOK_AGAIN) };
            let earlier = self.due_at().map_or(Nanos::FOREVER, |_| self.frees_at);
            self.frees_at = earlier.min(now + frees_in);
            self.queue.join(ticket, Waiter { call, deadline, line });
            return None;
        }
        // A call that has waited as long as it may, perhaps behind another agent's, is not hammering.
        agent.gate.strikes.add((now < deadline || call.max_wait == Nanos::ZERO).into());
        Some(Err(refuse(agent, &call, Denial::By { cause, until }, now)))
    }

    /// The output limit with which the call fits now, or else what is longest in its way.
    fn examine<S: Store>(
        &self,
        parties: Parties<S>,
        ticket: Ticket,
        call: &Call,
        now: Nanos,
    ) -> Result<u64, Snag> {
        let output_limit = parties.output_limit(call)?;
        let amount = call.bound.with_limit(output_limit);
        let is_behind = |cause| self.queue.first_in(cause).is_some_and(|first| first < ticket);
        let by_limit = parties.limits().filter_map(|(id, limit)| {
            let cause = Cause::Limit(id);
            let need =
                if is_guarded(limit) { amount.on(limit.meter()) } else { ask(call, limit).need };
            let wait = parties.wait(id, limit, need, now);
            let wait = wait.or((need != 0 && is_behind(cause)).then_some(Nanos::ZERO))?;
            Some(Snag { cause, wait })
        });
        let by_concurrency = call.scopes.iter().filter_map(|scope| {
            let (cause, most) = (Cause::Concurrency(*scope), *self.concurrency.get(scope)?);
            let is_full = parties.store.find_account(*scope)?.under_way.get() >= most;
            let wait = if most == 0 { Nanos::FOREVER } else { Nanos::ZERO };
            (is_full || is_behind(cause)).then_some(Snag { cause, wait })
        });
        // Of equal waits the last wins. So a call queues for its agent's own before anything shared.
        let snags: Vec<_> = by_limit.chain(by_concurrency).collect();
        snags.into_iter().rev().max_by_key(|snag| snag.wait).map_or(Ok(output_limit), Err)
    }

    fn admit<S: Store>(&mut self, parties: Parties<S>, call: Call, limit: u64, now: Nanos) -> Hold {
        let amount = call.bound.with_limit(limit);
        let lowered_to = (limit < call.bound.output_limit).then_some(limit);
        for account in parties.both() {
            amount.hold(parties.store, account);
            account.count(Counter::ConnectionsAdmitted, call.connection.into());
            account.count(Counter::RequestsAdmitted, 1);
            account.count(Counter::RequestsLowered, lowered_to.is_some().into());
            account.count(Counter::BytesSent, call.bytes);
            account.last_spent.set(now.0);
            account.last_active.set(now.0);
        }
        // A budget that was too small for one call does not block an agent whose next one fits.
        let agent = parties.agent;
        if let Some(last) = agent.last_refusal().filter(|last| last.until == Nanos::FOREVER)
            && amount != Amount::default()
            && agent.is_enforced(now)
        {
            agent.note_refusal(Refusal { until: now, ..last });
        }
        let hold = Hold { call, amount, lowered_to };
        self.book(parties.store, &hold, u64::wrapping_add);
        hold
    }

    /// Adds a call to those under way, or takes it off.
    fn book(&mut self, store: &impl Store, hold: &Hold, change: fn(u64, u64) -> u64) {
        for &scope in hold.call.scopes.iter().filter(|&&scope| scope != AccountId::NONE) {
            let own = self.own.entry(scope).or_default();
            own.calls = change(own.calls, 1);
            if [hold.call.agent, hold.call.provider].contains(&scope) {
                own.held = own.held.combine(hold.amount, change);
            }
            if own.calls == 0 {
                self.own.remove(&scope);
            }
            if let Some(account) = store.find_account(scope) {
                account.under_way.add(change(0, 1));
            }
        }
    }
}

fn refuse(agent: &Account, call: &Call, denial: Denial, now: Nanos) -> Denial {
    agent.count(Counter::ConnectionsRefused, call.connection.into());
    agent.count(Counter::RequestsRefused, 1);
    agent.last_active.set(now.0);
    denial
}

fn count(account: &Account, bill: &Bill) {
    let Amount { input, output, usd } = bill.amount();
    if bill.tokens_are_estimated {
        Amount { input, output, usd: 0 }.count_for(account);
    } else {
        account.count(Counter::ExactTokensIn, input);
        account.count(Counter::ExactCacheRead, bill.tokens.cache_read);
        account.count(Counter::ExactCacheWrite, bill.tokens.cache_write);
        account.count(Counter::ExactTokensOut, output);
    }
    account.count(if bill.usd_is_estimated { Counter::Usd } else { Counter::ExactUsd }, usd);
    let is_estimated = bill.tokens_are_estimated || bill.usd_is_estimated;
    account.count(Counter::RequestsEstimated, is_estimated.into());
}
