//! What the nodes of a site see of each other's pods, while the cluster cannot tell them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::edge::zone::Endpoint;

/// A peer is taken for dead after this many questions in a row that meet silence.
const SILENCES: u8 = 2;

/// Whether each pod of a node is ready, by its addresses. Pods on the host's network share theirs, and are left out.
pub type Readiness = BTreeMap<IpAddr, bool>;

/// By the nodes' names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sightings(pub BTreeMap<String, Sighting>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sighting {
    readiness: Readiness,
    silences: u8,
}

/// What came of one question to a peer.
pub enum Heard {
    Pods(Readiness),
    /// Its host answers and its agent does not, as during an upgrade. Its pods run on.
    Host,
    Silence,
}

impl Sighting {
    pub fn note(&mut self, heard: Heard) {
        match heard {
            Heard::Pods(readiness) => *self = Self { readiness, silences: 0 },
            // A host that was dead has only just booted, and has no pods yet.
            Heard::Host if self.is_dead() => {}
            Heard::Host => self.silences = 0,
            Heard::Silence => self.silences = (self.silences + 1).min(SILENCES),
        }
    }

    pub fn is_dead(&self) -> bool {
        self.silences == SILENCES
    }
}

impl Sightings {
    /// `None` where the cluster's last word stands.
    pub fn is_ready(&self, endpoint: &Endpoint) -> Option<bool> {
        let sighting = self.0.get(endpoint.node.as_deref()?)?;
        if sighting.is_dead() { Some(false) } else { sighting.readiness.get(&endpoint.address).copied() }
    }
}
