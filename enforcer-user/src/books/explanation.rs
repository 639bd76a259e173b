//! What `explain --json` prints. Fields can be added, but never renamed or removed.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use enforcer_common::limit::Shape;
use enforcer_common::{AccountId, LimitId, Meter};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Accounts, AgentStats, Block, TaskStats, blocks};
use crate::kernel::{Directory, Records};
use crate::policy::{Agent, Kind, LimitKey, Limits, Name, Policy, Raisable, Scope};
use crate::quota::{Deed, Now, Order, Source, Store as _, Target};
use crate::text::in_dollars;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Explanation {
    pub(crate) agent: Name,
    pub(crate) team: Option<Name>,
    pub(crate) mode: String,
    pub(crate) state: String,
    pub(crate) dry_run: bool,
    /// The most lasting first.
    pub(crate) blocked_by: Vec<Block>,
    pub(crate) last_refusal: Option<super::LastRefusal>,
    pub(crate) limits: Vec<Term>,
    /// The pauses and grants in force that bear on it.
    pub(crate) orders: Vec<Order>,
    pub(crate) tasks: Option<TaskStats>,
}

/// One limit. Money is in dollars.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Term {
    pub(crate) limit: String,
    pub(crate) scope: String,
    pub(crate) amount: f64,
    /// The part of `amount` that a grant has added.
    pub(crate) granted: f64,
    /// A path in the policy, or else words.
    pub(crate) origin: String,
    /// On all hosts together. `None` for a limit on each task or user, or that only other hosts use.
    pub(crate) left: Option<f64>,
    /// What this host can use of it without asking the store.
    pub(crate) lease: Option<f64>,
    pub(crate) renews_at: Option<Timestamp>,
    pub(crate) blocks: bool,
    pub(crate) lifts_at: Option<Timestamp>,
}

impl Accounts {
    /// `elsewhere` is what other hosts use of each limit.
    pub(crate) fn explain(
        &mut self,
        policy: &Policy,
        name: &Name,
        agent: &Arc<Agent>,
        elsewhere: &HashMap<Source, u64>,
        now: Now,
    ) -> Result<Explanation> {
        let stats = self.books().stats(Some(name), now)?.agents.pop();
        let AgentStats { team, mode, state, dry_run, mut blocked_by, last_refusal, tools, .. } =
            stats.context("it has no account")?;
        let of_tools = tools.into_iter().flat_map(|tool| tool.blocked_by);
        blocked_by.extend(of_tools.filter(|block| block.limit.is_some()));

        let (above, is_metered) = (policy.above(name, agent), agent.mode.is_metered());
        let applies = |scope: &Scope| match scope.kind {
            Kind::Agent | Kind::Purse | Kind::Provider | Kind::Tool => true,
            Kind::Account | Kind::Model | Kind::AccountModel => is_metered,
            _ => above.iter().flatten().any(|it| it == scope),
        };
        let unlisted = self.unlisted_limits(policy);
        let all = policy.limits_of(std::iter::once((name, agent)));
        let all = all.chain(unlisted.iter().map(|(scope, limits)| (scope.clone(), limits)));
        let scopes = Vec::from_iter(all.filter(|(scope, _)| applies(scope)));
        let inquiry = Inquiry { accounts: self, policy, is_metered, elsewhere, now };
        let mut limits = Vec::new();
        for (scope, written) in &scopes {
            limits.extend(inquiry.terms_of(scope, written)?);
        }
        for (key, quota) in
            policy.users.limits_of_any().iter().filter(|_| is_metered).flat_map(|it| it.iter())
        {
            limits.push(Term::new(
                key,
                "each user",
                number(quota.rate, key.meter),
                "users.*.limits",
            ));
        }
        for &(period, amount) in &agent.soft_budgets {
            let (key, origin) = (LimitKey::new(Meter::Usd, period), "built in, and only warns");
            limits.push(Term::new(key, Scope::agent(name), in_dollars(amount), origin));
        }
        for term in &mut limits {
            let is_it = |it: &&Block| {
                it.limit.as_ref() == Some(&term.limit) && it.scope.as_ref() == Some(&term.scope)
            };
            if let Some(block) = blocked_by.iter().find(is_it) {
                (term.blocks, term.lifts_at) = (true, block.lifts_at);
            }
        }

        let mut targets = Vec::from_iter(Target::above(team.as_ref(), agent.is_essential));
        targets.push(Target::Agent(name.clone()));
        let orders = self.orders.in_force(self.dated(now).wall).filter(|order| match &order.deed {
            Deed::Grant { scope, .. } => scopes.iter().any(|(other, _)| other == scope),
            Deed::Pause { target, .. } => targets.contains(target),
            _ => false,
        });
        let (agent, orders) = (name.clone(), orders.cloned().collect());
        Ok(Explanation {
            agent,
            team,
            mode,
            state,
            dry_run,
            blocked_by,
            last_refusal,
            limits,
            orders,
            tasks: None,
        })
    }
}

/// What every limit of one agent is looked at with.
struct Inquiry<'a> {
    accounts: &'a Accounts,
    policy: &'a Policy,
    is_metered: bool,
    elsewhere: &'a HashMap<Source, u64>,
    now: Now,
}

impl Inquiry<'_> {
    fn terms_of(&self, scope: &Scope, written: &Limits) -> Result<Vec<Term>> {
        let Accounts { records, directory, raises, .. } = self.accounts;
        let (limits, id) =
            (self.accounts.in_force(scope, written), directory.find(scope).unwrap_or_default());
        let origin = |key: &str| match limits.origin_of(key) {
            Some(origin) => origin,
            None if scope.kind == Kind::AccountModel => "announced by the provider",
            None => "built in",
        };
        let term = |key: Raisable, amount| {
            let granted = raises.get(scope).and_then(|it| it.get(&key)).copied().unwrap_or(0);
            let less = if has_headroom(self.policy, scope, key) { ", less headroom" } else { "" };
            let origin = format!("{}{less}", origin(&key.to_string()));
            let [granted, amount] = [granted, amount].map(|it| number(it, key.meter()));
            Term { granted, ..Term::new(key, scope, amount, &origin) }
        };
        let mut terms = Vec::new();
        for own in Directory::own(records, id)? {
            let limit = records.limit(own)?;
            let key = Raisable::Limit(Records::key_of(limit));
            terms.push(self.with_state(term(key, limit.rate.get()), own)?);
        }
        if self.is_metered {
            let seats = limits.concurrency().map(|most| term(Raisable::Concurrency, most));
            terms.extend(seats.map(|term| self.with_seats(term, id)));
            terms.extend(limits.caps.iter().map(|(cap, most)| {
                Term::new(cap, scope, number(most, cap.meter()), origin(cap.key()))
            }));
        }
        Ok(terms)
    }

    fn with_state(&self, term: Term, id: LimitId) -> Result<Term> {
        let (records, now) = (&self.accounts.records, self.now);
        let (limit, wait) = (records.limit(id)?, records.wait(id, now.boot)?);
        let taken = match limit.shape() {
            Shape::Allowance => limit.held.get(),
            _ => {
                let free = limit.supply(records.find_ring(id), now.boot, now.boot);
                limit.capacity().saturating_sub(free) + self.used_elsewhere(Source::Limit(id))
            }
        };
        let is_known = !limit.lease().is_on() || self.elsewhere.contains_key(&Source::Limit(id));
        let renews_at = blocks::renewal(limit).filter(|_| limit.shape() == Shape::Allowance);
        Ok(Term {
            left: is_known.then(|| number(limit.reach().saturating_sub(taken), limit.meter())),
            lease: limit.lease().is_on().then(|| number(limit.capacity(), limit.meter())),
            renews_at,
            blocks: wait.is_some(),
            lifts_at: wait.and_then(|wait| now.to_wall(now.boot + wait).or(renews_at)),
            ..term
        })
    }

    fn with_seats(&self, term: Term, id: AccountId) -> Term {
        let here = self.accounts.records.find_account(id).map_or(0, |it| it.under_way.get());
        let left =
            (term.amount - (here + self.used_elsewhere(Source::Concurrency(id))) as f64).max(0.0);
        Term { left: Some(left), blocks: left == 0.0, ..term }
    }

    fn used_elsewhere(&self, source: Source) -> u64 {
        self.elsewhere.get(&source).copied().unwrap_or(0)
    }
}

impl Term {
    fn new(limit: impl ToString, scope: impl ToString, amount: f64, origin: &str) -> Self {
        Self {
            limit: limit.to_string(),
            scope: scope.to_string(),
            amount,
            granted: 0.0,
            origin: origin.into(),
            left: None,
            lease: None,
            renews_at: None,
            blocks: false,
            lifts_at: None,
        }
    }
}

fn has_headroom(policy: &Policy, scope: &Scope, key: Raisable) -> bool {
    let name = scope.name.namespace().unwrap_or_else(|| scope.name.clone());
    matches!(scope.kind, Kind::Provider | Kind::Account | Kind::Model | Kind::AccountModel)
        && key.meter() != Meter::Usd
        && policy.providers.get(&name).is_some_and(|it| it.accounts.headroom.is_some())
}

fn number(amount: u64, meter: Meter) -> f64 {
    if meter == Meter::Usd { in_dollars(amount) } else { amount as f64 }
}
