//! The decisions behind NetworkPolicy. See `docs/tasks/network-policy.md`.
//!
//! [`spec`] reads a policy, [`known`] holds what the node has heard, and [`guard`] says what each pod may do.

pub mod guard;
pub mod known;
pub mod spec;
#[cfg(test)]
mod tests;

use serde::Deserialize;

/// The section `networkPolicy` of holdfast's own settings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a map")]
pub struct NetworkPolicy {
    pub enabled: bool,
}
