//! Decisions about quotas. Nothing here does I/O or reads a clock.

mod breaker;
mod calendar;
mod call;
mod desk;
mod holds;
mod parties;
mod queue;
#[cfg(test)]
mod tests;
mod usage;

pub(crate) use breaker::{Breaker, Change};
pub(crate) use calendar::{Calendar, Now};
pub(crate) use call::{Amount, Bill, Bound, Call, Tokens, cost_of};
pub(crate) use desk::{Denial, Desk, Hold, Outcome};
pub(crate) use holds::{Store, applied, recount};
pub(crate) use queue::Ticket;
pub(crate) use usage::Usage;
