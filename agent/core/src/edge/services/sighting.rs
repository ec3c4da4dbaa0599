//! What the nodes of a site see of each other's pods, while the cluster cannot tell them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::edge::zone::Endpoint;

/// A peer is taken for dead after this many questions in a row that meet silence.
const SILENCES: u8 = 2;

/// What a node says of its own pods. Those on the host's network share their addresses, and are left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Readiness {
    /// Whether each is ready.
    pub pods: BTreeMap<IpAddr, bool>,
    /// Within these, an address that is not listed is that of a pod which has gone.
    pub ranges: Vec<IpNet>,
}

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
    /// Its host answers and its agent cannot, as during an upgrade. Its pods run on.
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
        let Readiness { pods, ranges } = &sighting.readiness;
        let is_gone = || ranges.iter().any(|it| it.contains(&endpoint.address)).then_some(false);
        if sighting.is_dead() { Some(false) } else { pods.get(&endpoint.address).copied().or_else(is_gone) }
    }
}
