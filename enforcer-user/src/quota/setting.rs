//! Sets a limit's primitive to what the policy says.

use enforcer_common::limit::{Limit, Shape};

use super::Now;
use crate::policy::{Algorithm, LimitKey, Quota};

/// A limit that is in use keeps its state.
pub(crate) fn configure(limit: &Limit, key: LimitKey, quota: Quota, now: Now) {
    match (quota.shape(key), key.period.length()) {
        (Shape::Bucket, Some(period)) => {
            limit.bucket.configure(quota.rate, period, quota.burst, now.boot)
        }
        (Shape::Window, Some(period)) if quota.algorithm == Algorithm::FixedWindow => {
            limit.window.configure_fixed(quota.rate, period, now.booted());
        }
        (Shape::Window, Some(period)) => limit.window.configure_sliding(quota.rate, period),
        // Due for a refill, which works out the new balance from the ledger.
        _ if limit.rate.get() != quota.rate => limit.allowance.renews_at.set(0),
        _ => {}
    }
    limit.rate.set(quota.rate);
}
