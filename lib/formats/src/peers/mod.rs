//! Peer health: what the nodes of a site and the cloud say to each other. See `docs/tasks/peer-health.md`.

mod settings;
pub mod sight;
pub mod vote;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::settings::{Check, Kind, Settings};
use crate::sha256_hex;

/// Holds two ConfigMaps for each site, which the cloud writes and the nodes read.
pub const NAMESPACE: &str = "holdfast-peers";
/// On those ConfigMaps, with the site's [`id`].
pub const SITE_ID: &str = "holdfast.local/site-id";
/// The key of the one that holds the [`Roster`], and the start of its name.
pub const ROSTER: &str = "roster";
/// The same for the one that holds a [`vote::Question`]. It exists only while a node of the site is missed.
pub const QUESTION: &str = "question";
/// On a Node: its port and its public key, parted by a space.
pub const KEY_ANNOTATION: &str = "holdfast/peer-key";
/// On a node's Lease: its own vote, and some that it carries for others.
pub const VOTES_ANNOTATION: &str = "holdfast/peer-votes";
/// The API server lets no node set a label of this domain, so a stolen box cannot join another site.
pub const SITE_LABEL: &str = "holdfast.node-restriction.kubernetes.io/site";
pub const MAX_MEMBERS: usize = 256;
/// The time between two questions.
pub const ROUND: Duration = Duration::from_secs(10);

/// The members that take part, by name.
pub type Roster = BTreeMap<String, Member>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub address: SocketAddr,
    /// Ed25519, in base64.
    pub key: String,
}

/// Stands for a site in names, where its label's value may not.
pub fn id(site: &str) -> String {
    sha256_hex(site.as_bytes()).chars().take(20).collect()
}
