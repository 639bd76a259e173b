//! The people or customers whom agents work for.

use std::collections::BTreeMap;

use super::{Kind, Limits, Name, Scope};

/// The entry for each user who has none of their own.
const ANY: &str = "*";

#[derive(Clone, Debug, Default)]
pub(crate) struct Users(pub(super) BTreeMap<Name, Limits>);

impl Users {
    /// The scope of `user` as the agent `name` means it, if they have limits.
    ///
    /// Teams make up their own ids, so an unlisted user is one team's, or else one namespace's.
    pub(crate) fn find(
        &self,
        user: &str,
        name: &Name,
        team: Option<&Name>,
    ) -> Result<Option<(Scope, &Limits)>, String> {
        if let Some((user, limits)) = self.0.get_key_value(user).filter(|_| user != ANY) {
            return Ok(Some((Scope::new(Kind::User, user), limits)));
        }
        let Some(limits) = self.limits_of_any() else { return Ok(None) };
        let owner = team.cloned().or_else(|| name.namespace()).unwrap_or(Scope::org().name);
        Ok(Some((Scope::within(Kind::User, &owner, user)?, limits)))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn limits_of_any(&self) -> Option<&Limits> {
        self.0.get(ANY)
    }

    pub(super) fn listed(&self) -> impl Iterator<Item = (Scope, &Limits)> {
        let listed = self.0.iter().filter(|(name, _)| name.as_str() != ANY);
        listed.map(|(name, limits)| (Scope::new(Kind::User, name), limits))
    }
}
