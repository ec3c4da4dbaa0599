//! What is known of this node: its name, the machine's last reading, and its Node in the cluster.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use holdfast_core::model::{Amounts, Strings};
use holdfast_core::node::{Node, Pressure, first_labels};
use holdfast_core::release::Release;
use holdfast_core::settings::Settings;
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

pub struct NodeState {
    pub name: String,
    pub facts: watch::Receiver<Facts>,
    pub registered: watch::Sender<Option<Registered>>,
    /// The API server's release, once it has been asked.
    pub control_plane: watch::Sender<Option<Release>>,
    /// The other nodes of its link on the built-in network, with an address of each. A node with no such label has none.
    pub link_peers: watch::Sender<BTreeMap<String, IpAddr>>,
    /// Whether logind has announced a shutdown.
    pub shutting_down: watch::Sender<bool>,
    /// Has the Node written again, for a change that no other channel tells of.
    pub outdated: Notify,
    /// Has CSI drivers asked again how many volumes the node can have.
    pub recount_volumes: Notify,
    /// When the agent started.
    pub began: Instant,
    /// The Node as the store had it at the start.
    stored: Option<Arc<Node>>,
    settings: Arc<Settings>,
}

impl NodeState {
    pub fn new(
        name: String,
        settings: Arc<Settings>,
        stored: Option<Arc<Node>>,
        facts: watch::Receiver<Facts>,
    ) -> Self {
        Self {
            name,
            facts,
            registered: watch::Sender::new(None),
            control_plane: watch::Sender::new(None),
            link_peers: watch::Sender::default(),
            shutting_down: watch::Sender::new(false),
            outdated: Notify::new(),
            recount_volumes: Notify::new(),
            began: Instant::now(),
            stored,
            settings,
        }
    }

    /// The API server's Node, or the stored one until that is heard.
    pub fn object(&self) -> Option<Arc<Node>> {
        self.registered.borrow().as_ref().map(|it| it.0.clone()).or_else(|| self.stored.clone())
    }

    /// The Node's labels, or those that it would register with.
    pub fn labels(&self) -> Strings {
        self.object().map_or_else(|| first_labels(&self.name, &self.settings), |it| it.metadata.labels.clone())
    }
}

/// What the machine has, as of the last reading.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub addresses: Vec<String>,
    pub capacity: Amounts,
    pub allocatable: Amounts,
    pub pressure: Pressure,
}

impl Facts {
    /// A reading with no address keeps the earlier one, and only the evictor sets the pressure.
    pub fn after(self, earlier: &Self) -> Self {
        let addresses = if self.addresses.is_empty() { earlier.addresses.clone() } else { self.addresses };
        Self { addresses, pressure: earlier.pressure, ..self }
    }
}

/// The API server's Node.
#[derive(Clone, Debug, PartialEq)]
pub struct Registered(pub Arc<Node>);

impl Registered {
    pub fn owner_reference(&self, name: &str) -> Value {
        json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": self.0.metadata.uid})
    }
}
