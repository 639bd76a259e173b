//! One call's account: opened by its admission, and closed with its bill.

use std::sync::Arc;

use enforcer_common::account::Cause;
use enforcer_common::{AccountId, Nanos};
use http::StatusCode;

use super::Shared;
use super::session::Session;
use super::teller::Admitted;
use super::turns::Open;
use super::view::{Seller, Terms, View};
use crate::books::{Block, Reason};
use crate::kernel::{Records, host};
use crate::policy::{self, Name, Scope};
use crate::provider::{Kind, Order, Quote, Refusal, Statement, Why};
use crate::quota::{Bill, Call, Denial};

/// For what a token rate takes before the real count is known.
const USUAL_BYTES_PER_TOKEN: u64 = 4;

/// An agent and a provider, as of one view.
#[derive(Clone, Copy)]
pub(super) struct Payer<'a> {
    pub(super) shared: &'a Arc<Shared>,
    pub(super) view: &'a View,
    pub(super) agent: AccountId,
    pub(super) terms: &'a Terms,
    pub(super) seller: &'a Seller,
}

/// What a call asks for.
pub(super) struct Want {
    pub(super) order: Order,
    pub(super) most_input: u64,
    pub(super) bytes: usize,
    pub(super) opens_a_connection: bool,
}

impl<'a> Payer<'a> {
    /// `None` once a reload has removed either, or has stopped metering the agent.
    pub(super) fn of(session: &'a Session, view: &'a View) -> Option<Self> {
        let &Session { ref shared, ref tenancy, agent, provider, .. } = session;
        let (terms, seller) = view.terms_of(agent, tenancy).zip(view.provider(provider))?;
        Some(Self { shared, view, agent, terms, seller })
    }

    /// Waits for the call's turn, for up to the agent's `max-wait`.
    pub(super) async fn open(self, want: Want) -> Result<Tab, Refusal> {
        let (call, quote) = self.price(want);
        let admitted = self.shared.teller.admit(call).await;
        self.tab(admitted, quote)
    }

    /// For a call that the provider has begun by itself. It is charged even if it is refused.
    pub(super) async fn open_begun(self, want: Want) -> Result<Tab, Refusal> {
        let (call, quote) = self.price(want);
        let admitted =
            self.shared.teller.admit(Call { max_wait: Nanos::ZERO, ..call.clone() }).await;
        if admitted.is_err() {
            self.tab(self.shared.teller.impose(call), quote.clone())?.set_off();
        }
        self.tab(admitted, quote)
    }

    /// Counts bytes that are no part of a call's request.
    pub(super) fn carry(self, sent: usize, received: usize) {
        let call = Call { agent: self.agent, provider: self.seller.id, ..Call::default() };
        self.shared.teller.carry(&call, sent, received);
    }

    fn price(self, want: Want) -> (Call, Quote) {
        let Terms { agent, above: [team, namespace, org], .. } = self.terms;
        let is_free = want.order.kind == Kind::Free;
        let quote = Quote {
            prices: Arc::clone(&self.view.prices),
            seller: self.seller.id_in_table,
            order: want.order,
            at: jiff::Timestamp::now(),
        };
        let call = Call {
            agent: self.agent,
            provider: self.seller.id,
            scopes: [self.agent, *team, *namespace, *org, self.seller.id],
            connection: want.opens_a_connection,
            bytes: want.bytes as u64,
            likely_input: if is_free { 0 } else { want.most_input.div_ceil(USUAL_BYTES_PER_TOKEN) },
            bound: quote.bound(want.most_input, agent.default_max_output, agent.on_short_budget),
            max_wait: agent.max_wait.into(),
        };
        (call, quote)
    }

    fn tab(self, admitted: Result<Admitted, Denial>, quote: Quote) -> Result<Tab, Refusal> {
        let name = &self.terms.name;
        match admitted {
            Ok(admitted) => {
                Ok(Tab { admitted, quote, shared: Arc::clone(self.shared), agent: name.clone() })
            }
            Err(denial) => Err(refusal(&self.shared.teller.records, self.agent, name, denial)),
        }
    }
}

/// Dropped before [`Self::set_off`] it costs nothing, and after that all that was held.
pub(super) struct Tab {
    admitted: Admitted,
    quote: Quote,
    shared: Arc<Shared>,
    agent: Name,
}

impl Tab {
    pub(super) fn lowered_to(&self) -> Option<u64> {
        self.admitted.hold().lowered_to
    }

    /// From here on the provider may have the request.
    pub(super) fn set_off(&mut self) {
        if self.quote.order.kind != Kind::Free {
            self.admitted.bill = Bill::estimated(self.admitted.hold().amount);
        }
    }

    /// The provider is known not to have worked on the request.
    pub(super) fn call_back(&mut self) {
        self.admitted.bill = Bill::default();
    }

    pub(super) fn close(mut self, status: StatusCode, statement: &Statement, received: usize) {
        let (hold, agent) = (self.admitted.hold(), &self.agent);
        self.shared.teller.carry(&hold.call, 0, received);
        let bill = self.quote.bill(status, statement, hold.amount);
        // The name is the agent's own text.
        let model = || {
            let name = self.quote.order.model.as_deref().unwrap_or_default();
            name.chars().take(80).collect::<String>()
        };
        if bill.usd_is_estimated && !bill.tokens_are_estimated && !self.quote.is_priced(statement) {
            self.shared.note(format!(
                "no price is known for the model {:?}, so it is charged at `prices.default`, or else \
                 $15 in and $75 out for a million tokens; add it under `prices`",
                model()
            ));
        }
        if bill.exceeds(hold.amount) {
            self.shared.note(format!(
                "agent {agent}: a call to {:?} used more than its request could show, so a budget can \
                 be passed; it is charged in full, and counted as `overran`",
                model()
            ));
        }
        self.admitted.bill = bill;
    }
}

impl Open for Tab {
    fn held_usd(&self) -> u64 {
        self.admitted.hold().amount.usd
    }

    fn settle(self, statement: &Statement) {
        self.close(StatusCode::OK, statement, 0);
    }

    fn release(mut self) {
        self.call_back();
    }
}

/// `payer` is the account of the agent `name`, or one of its purses.
pub(super) fn refusal(records: &Records, payer: AccountId, name: &Name, denial: Denial) -> Refusal {
    let unread =
        || Refusal::error(name, StatusCode::SERVICE_UNAVAILABLE, "the limits cannot be read");
    explain(records, payer, name, denial).unwrap_or_else(unread)
}

fn explain(records: &Records, agent: AccountId, name: &Name, denial: Denial) -> Option<Refusal> {
    let now = host::now();
    let (block, until, owner) = match denial {
        Denial::Fault => return None,
        Denial::Paused => (Block::paused(name), Nanos::FOREVER, agent),
        Denial::Breaker { until } => (Block::breaker(until, now), until, agent),
        Denial::By { cause, until } => {
            let owner = match cause {
                Cause::Limit(id) | Cause::Holds(id) => {
                    AccountId(records.limit(id).ok()?.owner.get())
                }
                Cause::Concurrency(scope) => scope,
                _ => agent,
            };
            (
                Block::of(records, records.account(agent).ok()?, cause, until, now).ok()?,
                until,
                owner,
            )
        }
    };
    let scope = records.scope_of(owner).ok()?.unwrap_or_else(|| Scope::agent(name));
    let renews_in = || block.lifts_at?.duration_since(now.wall).try_into().ok();
    Some(Refusal {
        why: match block.reason {
            Reason::Protocol | Reason::Rate => Why::Rate,
            Reason::Breaker => Why::Breaker,
            Reason::Budget => Why::Budget,
            Reason::Paused => Why::Paused,
        },
        message: block.sentence(now.wall),
        lifts_in: if until == Nanos::FOREVER {
            renews_in()
        } else {
            Some((until - now.boot).into())
        },
        agent: name.clone(),
        scope: Some(
            scope.as_purse().map_or(scope, |(_, tool)| Scope::new(policy::Kind::Tool, &tool)),
        ),
        limit: block.limit.map(Into::into),
    })
}
