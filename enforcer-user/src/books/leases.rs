//! Lists the limits that this host has to lease.

use std::collections::HashSet;

use super::Accounts;
use crate::kernel::Directory;
use crate::policy::{Kind, Name};
use crate::quota::{Desk, Interest, Pool, Source, applied};

impl Accounts {
    /// `here` are the agents that are on this host.
    pub(crate) fn leases(
        &self,
        here: &HashSet<&Name>,
        desk: &Desk,
    ) -> Vec<(Pool, Source, Interest)> {
        let (records, accounts, today) = (&self.records, self.directory.accounts(), self.today());
        let users = accounts.iter().filter(|(scope, _)| match scope.kind {
            Kind::Agent => here.contains(&scope.name),
            kind => !here.is_empty() && matches!(kind, Kind::Provider | Kind::Tool),
        });
        let users = users.filter_map(|(_, &id)| records.account(id).ok());
        let (expected, mut leases) = (HashSet::<_>::from_iter(users.flat_map(applied)), Vec::new());
        for (scope, &owner) in accounts {
            // A policy can have thousands of agents and users, of which a host has a few.
            let is_of_many = !matches!(scope.kind, Kind::Agent | Kind::Purse | Kind::User);
            for id in Directory::own(records, owner).unwrap_or_default() {
                let Some(limit) = records.limit(id).ok().filter(|it| it.lease().is_on()) else {
                    continue;
                };
                let interest = match limit.period().length() {
                    _ if expected.contains(&id) => Interest::Expected,
                    None if is_of_many => Interest::Watched,
                    _ => Interest::None,
                };
                leases.push((Pool::of(scope, limit, today), Source::Limit(id), interest));
            }
            if desk.concurrency(owner).is_some() {
                leases.push((
                    Pool::of_concurrency(scope),
                    Source::Concurrency(owner),
                    Interest::None,
                ));
            }
        }
        leases
    }
}
