//! What the nodes of a site see of each other's pods, while the cluster cannot tell them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::edge::zone::Endpoint;
use crate::report::status::Part;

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

/// The line of the link's other nodes in `status`. `sightings` are given while they are being asked.
pub fn line(peers: &BTreeSet<String>, answering: &BTreeSet<String>, sightings: Option<&Sightings>) -> Option<Part> {
    let named = |is_so: &dyn Fn(&String) -> bool| {
        Vec::from_iter(peers.iter().filter(|it| is_so(it)).map(String::as_str)).join(", ")
    };
    let dead = named(&|name| sightings.and_then(|it| it.0.get(name)).is_some_and(|it| it.is_dead()));
    let strangers = named(&|name| !answering.contains(name));
    let problem = match (dead.as_str(), strangers.as_str()) {
        ("", "") => None,
        ("", _) => Some(format!(
            "{strangers} never answered on the port of /healthz, so offline a death there would go unnoticed"
        )),
        _ => Some(format!("{dead} cannot be reached, so Services leave out the pods there")),
    };
    let state = if sightings.is_some() { "asked which pods are ready" } else { "to be asked when the uplink is down" };
    (!peers.is_empty()).then(|| Part::new(format!("{}: {state}", named(&|_| true)), problem))
}
