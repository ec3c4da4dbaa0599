//! What `holdfast apply` puts on the node: pods, and the objects that they use.
//!
//! Each has a name that no cluster can give: its namespace ends in `.local`, and an object with no namespace has
//! `local_` before its name. So nothing that goes by name, in the store, the server, a metric or a plugin, can take one
//! for the cluster's.

pub mod check;
pub mod item;
#[cfg(test)]
mod tests;

use crate::model::{Key, Origin, Pod};

const SUFFIX: &str = ".local";
const PREFIX: &str = "local_";

/// The local namespace for one that a manifest names, with or without the suffix.
pub fn namespace(written: &str) -> String {
    format!("{}{SUFFIX}", plain(written))
}

/// A namespace without the suffix.
pub fn plain(namespace: &str) -> &str {
    namespace.strip_suffix(SUFFIX).unwrap_or(namespace)
}

pub fn is_namespace(namespace: &str) -> bool {
    namespace.ends_with(SUFFIX)
}

/// The local name of an object that has no namespace.
pub fn name(written: &str) -> String {
    format!("{PREFIX}{written}")
}

impl Pod {
    pub fn is_local(&self) -> bool {
        self.origin == Origin::Local
    }

    /// What this pod means by the name of an object that has no namespace.
    pub fn scoped(&self, written: &str) -> String {
        if self.is_local() { name(written) } else { written.into() }
    }

    /// The namespace as its manifest has it, which is what its programs expect.
    pub fn written_namespace(&self) -> &str {
        plain(&self.metadata.namespace)
    }
}

impl Key {
    /// Whether the node answers for it from what was applied, and never the cluster.
    pub fn is_local(&self) -> bool {
        match self {
            Self::ConfigMap(it) | Self::Secret(it) | Self::Claim(it) | Self::ResourceClaim(it, _) => {
                is_namespace(&it.namespace)
            }
            Self::Token(it) => is_namespace(&it.pod.namespace),
            Self::PodCertificate(it) => is_namespace(&it.pod.namespace),
            Self::Volume(name)
            | Self::Attachment(name)
            | Self::Attached(name)
            | Self::CsiDriver(name)
            | Self::RuntimeClass(name) => name.starts_with(PREFIX),
            Self::FlexDriver(_) | Self::ApiService | Self::Services(_) | Self::TrustBundles(_) => false,
        }
    }
}
