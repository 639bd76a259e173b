//! What a request says of whom it is for: its key, its user and its priority.

use http::request::Parts;

use super::view::{Seller, Terms, View};
use crate::policy::{Priority, Scope};
use crate::provider::{is_signed, keys_in};

pub(super) const USER: &str = "x-user-id";
pub(super) const PRIORITY: &str = "x-enforcer-priority";

#[derive(Clone, Debug)]
pub(super) struct Caller {
    /// The name of the provider's account, or the hash of the key.
    pub(super) account: String,
    pub(super) has_key: bool,
    /// One who has limits.
    pub(super) user: Option<Scope>,
    pub(super) priority: Priority,
}

impl Caller {
    /// Takes the headers that are meant for the enforcer out of `head`, unless it is signed.
    pub(super) fn take_from(
        head: &mut Parts,
        view: &View,
        terms: &Terms,
        seller: &Seller,
    ) -> Result<Self, String> {
        let text =
            |name| head.headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let priority = text(PRIORITY).map(|text| {
            let found =
                Priority::NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
            found
                .map(|&(_, priority)| priority)
                .ok_or("X-Enforcer-Priority must be interactive, normal or batch")
        });
        let user = text(USER).filter(|user| !user.trim().is_empty()).map(|user| {
            let found = view.users.find(user.trim(), &terms.name, terms.agent.team.as_ref());
            found.map_err(|fault| format!("X-User-Id, with its team in front: {fault}"))
        });
        let keys = keys_in(seller.api, head);
        let caller = Self {
            account: seller.accounts.name_for(&keys),
            has_key: !keys.is_empty(),
            user: user.transpose()?.flatten().map(|(scope, _)| scope),
            // An agent can step back, and never ahead.
            priority: priority
                .transpose()?
                .unwrap_or(Priority::Interactive)
                .min(terms.agent.priority),
        };
        if !is_signed(head) {
            head.headers.remove(PRIORITY);
            // Without `users` it means nothing here, and may to a gateway.
            if !view.users.is_empty() {
                head.headers.remove(USER);
            }
        }
        Ok(caller)
    }
}
