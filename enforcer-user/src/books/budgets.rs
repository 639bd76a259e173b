//! Refills allowances from the ledger.

use std::collections::BTreeMap;

use anyhow::Result;
use enforcer_common::limit::Shape;
use enforcer_common::{AccountId, LimitId, Period};

use super::Books;
use crate::policy::Scope;
use crate::quota::{Calendar, Now};

impl Books<'_> {
    /// Grants each allowance among `limits` what is left of its budget, unless it was already
    /// granted that for this window. On one host nothing more is needed until the window ends.
    /// `only_of` is the owner of them all, if they have one that counts its own usage.
    pub(super) fn refill(
        &self,
        limits: impl Iterator<Item = LimitId>,
        only_of: Option<&Scope>,
        calendar: &Calendar,
        now: Now,
    ) -> Result<()> {
        let Some(records) = self.records else {
            return Ok(());
        };
        // Read before the usage, so that a call in between is counted twice rather than never.
        let mut due = BTreeMap::<Period, Vec<_>>::new();
        for id in limits {
            let limit = records.limit(id)?;
            let end = calendar.window(limit.period()).map(|window| window.end.as_second());
            let is_current = end == Some(limit.allowance.renews_at.get().cast_signed());
            if limit.shape() == Shape::Allowance && !is_current {
                due.entry(limit.period()).or_default().push((limit, limit.allowance.spent()));
            }
        }

        for (period, limits) in due {
            // Any other period has an allowance only for a rate of 0, which stays empty.
            let Some(window) = calendar.window(period) else {
                continue;
            };
            let usage = self.usage(window.start, only_of, now)?;
            for (limit, spent) in limits {
                let owner = records.scope_of(AccountId(limit.owner.get()))?;
                let used =
                    owner.and_then(|owner| usage.get(&owner)).map_or(0, |u| u.on(limit.meter()));
                let left = limit.rate.get().cast_signed().saturating_sub_unsigned(used);
                limit.allowance.refill(spent, left);
                limit.allowance.renews_at.set(window.end.as_second().cast_unsigned());
            }
        }
        Ok(())
    }
}
