//! Counts the tasks that are active in each scope that has `concurrent-tasks`.

use std::collections::HashMap;

use enforcer_common::Nanos;

use super::table::Key;
use crate::policy::Scope;

/// What a task is told to wait while all of the active ones have calls under way.
const A_WHILE: Nanos = Nanos::from_secs(5);

#[derive(Default)]
pub(super) struct Crowds(HashMap<Scope, HashMap<Key, Seat>>);

#[derive(Default)]
struct Seat {
    calls: u32,
    /// It stays taken this long, even with no call under way.
    until: Nanos,
}

impl Seat {
    fn is_taken(&self, now: Nanos) -> bool {
        self.calls != 0 || now < self.until
    }
}

impl Crowds {
    /// How long the task would have to wait for a place, if it has to.
    pub(super) fn wait(
        &mut self,
        scope: &Scope,
        most: u64,
        task: Key,
        now: Nanos,
    ) -> Option<Nanos> {
        let Some(seats) = self.0.get_mut(scope) else {
            return (most == 0).then_some(Nanos::FOREVER);
        };
        if (seats.len() as u64) < most || seats.get(&task).is_some_and(|seat| seat.is_taken(now)) {
            return None;
        }
        seats.retain(|_, seat| seat.is_taken(now));
        let waits =
            seats.values().map(|seat| if seat.calls == 0 { seat.until - now } else { A_WHILE });
        (seats.len() as u64 >= most).then(|| waits.min().unwrap_or(Nanos::FOREVER))
    }

    /// The task has gone on under another name.
    pub(super) fn vacate(&mut self, scope: &Scope, task: Key) {
        if let Some(seat) = self.0.get_mut(scope).and_then(|seats| seats.get_mut(&task)) {
            seat.until = Nanos::ZERO;
        }
    }

    pub(super) fn enter(&mut self, scope: &Scope, task: Key) {
        self.0.entry(scope.clone()).or_default().entry(task).or_default().calls += 1;
    }

    /// With `until` the task has gone on, and stays active that long.
    pub(super) fn leave(&mut self, scope: &Scope, task: Key, until: Option<Nanos>, now: Nanos) {
        let Some(seats) = self.0.get_mut(scope) else { return };
        if let Some(seat) = seats.get_mut(&task) {
            *seat = Seat { calls: seat.calls - 1, until: until.unwrap_or(seat.until) };
            if !seat.is_taken(now) {
                seats.remove(&task);
            }
        }
        if seats.is_empty() {
            self.0.remove(scope);
        }
    }

    pub(super) fn tend(&mut self, now: Nanos) {
        self.0.retain(|_, seats| {
            seats.retain(|_, seat| seat.is_taken(now));
            !seats.is_empty()
        });
    }
}
