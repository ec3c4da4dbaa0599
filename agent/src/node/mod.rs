//! The node itself: what it is, and its Node, Lease and CSINode in the cluster.

mod address;
mod csi_node;
pub mod host;
mod lease;
pub mod machine;
mod report;

use std::sync::Arc;

use holdfast_core::model::Amounts;
use holdfast_core::node::Pressure;
use holdfast_core::settings::Settings;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::agent::Agent;
use crate::api::Api;
use crate::registry::CsiDrivers;
use crate::task::{Complaint, blocking, publish};

/// What the machine has, as of the last reading.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub addresses: Vec<String>,
    pub capacity: Amounts,
    pub allocatable: Amounts,
    pub pressure: Pressure,
}

/// The API server's Node.
#[derive(Clone, Debug, PartialEq)]
pub struct Registered(pub Arc<holdfast_core::node::Node>);

impl Registered {
    pub fn owner_reference(&self, name: &str) -> Value {
        json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": self.0.metadata.uid})
    }
}

/// Reads the machine now, and again at each status period. The pressure is for the evictor to set.
pub async fn facts(settings: Arc<Settings>, name: &str) -> Result<watch::Sender<Facts>, String> {
    let (named, period) = (address::of_name(name, &settings).await, settings.node_status_update_frequency);
    let read = move || {
        let (settings, named) = (settings.clone(), named.clone());
        blocking(move || {
            let readings = machine::readings(&settings.root_dir)?;
            let (mut capacity, mut allocatable) = readings.amounts(&settings);
            holdfast_core::pod::huge::add_pools(&mut capacity, &mut allocatable, &crate::cgroup::stock::huge_pages());
            let addresses = address::choose(&settings.node_ips, &named).iter().map(ToString::to_string).collect();
            Ok::<_, std::io::Error>(Facts { addresses, capacity, allocatable, pressure: Pressure::default() })
        })
    };
    let facts = watch::Sender::new(read().await?);
    let sender = facts.clone();
    tokio::spawn(async move {
        let mut complaint = Complaint::default();
        loop {
            tokio::time::sleep(period).await;
            match read().await {
                Ok(facts) => {
                    let pressure = sender.borrow().pressure;
                    publish(&sender, Facts { pressure, ..facts });
                }
                Err(why) => complaint.raise(format!("cannot read the machine's figures: {why}")),
            }
        }
    });
    Ok(facts)
}

/// Starts everything that speaks to the cluster about this node.
pub fn join(agent: &Arc<Agent>, api: &Api, drivers: &CsiDrivers) {
    tokio::spawn(report::run(agent.clone(), api.clone(), drivers.clone()));
    tokio::spawn(lease::run(agent.clone(), api.clone()));
    tokio::spawn(csi_node::run(agent.clone(), api.clone(), drivers.clone()));
}
