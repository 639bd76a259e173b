//! Keeps a clock that was wrong for a while from spoiling budgets and history for good.

use anyhow::Result;
use jiff::civil::Date;
use jiff::{Timestamp, ToSpan as _};

use super::Ledger;

const SET_BACK: &str = "clock-set-back";
const PRUNED: &str = "pruned-on";

impl Ledger {
    /// Since when it has been known that there is spend from `tomorrow` on, if there is. No row is
    /// changed, since it may be the clock of now that is wrong.
    pub(crate) fn ahead_since(
        &self,
        tomorrow: Timestamp,
        now: Timestamp,
    ) -> Result<Option<Timestamp>> {
        let query = "SELECT 1 FROM usage WHERE last_at >= ? LIMIT 1";
        let ahead: Vec<()> = self.rows(query, [tomorrow.as_millisecond()], |_| Ok(()))?;
        let known = self.recall::<Option<Timestamp>>(SET_BACK)?.flatten();
        let since = ahead.first().map(|()| known.map_or(now, |known| known.min(now)));
        if since != known {
            // On a full disk that spend counts for a day more, and budgets must still be refilled.
            let _ = self.remember(SET_BACK, &since);
        }
        Ok(since)
    }

    /// The day to prune by. It gains at most one each time, so a clock that leaps ahead deletes little.
    pub(super) fn step_towards(&self, today: Date) -> Result<Date> {
        let last = self.recall::<Date>(PRUNED)?;
        let day = last.map_or(today, |last| today.min(last.saturating_add(1.day())));
        if last.is_none_or(|last| day > last) {
            self.remember(PRUNED, &day)?;
        }
        Ok(day)
    }
}
