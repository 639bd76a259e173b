//! A limit's name in the store: `LIMIT:VARIANT:KIND:NAME`.

use enforcer_common::Period;
use enforcer_common::limit::{Limit, Shape};
use jiff::civil::Date;
use serde::Serializer;

use crate::policy::{LimitKey, Scope};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Pool(pub(crate) String);

impl Pool {
    /// A budget has another for each day or month.
    pub(crate) fn of(scope: &Scope, limit: &Limit, today: Date) -> Self {
        let variant = match limit.shape() {
            Shape::Bucket => "bucket".into(),
            Shape::Window => "window".into(),
            Shape::Allowance if limit.period() == Period::Day => today.to_string(),
            Shape::Allowance => today.strftime("%Y-%m").to_string(),
        };
        let key = LimitKey::new(limit.meter(), limit.period());
        Self(format!("{key}:{variant}:{}:{}", scope.kind.as_str(), scope.name))
    }

    pub(crate) fn of_concurrency(scope: &Scope) -> Self {
        Self(format!("concurrency::{}:{}", scope.kind.as_str(), scope.name))
    }

    /// Whether it is a budget that has not run out by `today`.
    pub(crate) fn is_current(&self, today: &str) -> bool {
        self.date().is_some_and(|date| date >= today || today.starts_with(date))
    }

    /// The seconds for which the store keeps it after its last use.
    pub(super) fn lifetime<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let days = match self.date() {
            Some(date) if date.len() == "2026-12".len() => 35,
            Some(_) => 3,
            None => 8,
        };
        to.serialize_u32(days * 24 * 3600)
    }

    fn date(&self) -> Option<&str> {
        self.0.split(':').nth(1).filter(|variant| variant.starts_with(|c: char| c.is_ascii_digit()))
    }
}
