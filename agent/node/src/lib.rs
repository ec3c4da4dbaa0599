//! The node itself: what it is, and its Node, Lease and CSINode in the cluster.

mod address;
pub mod certificate;
mod csi_limits;
mod csi_node;
mod error;
pub mod hold;
pub mod host;
mod lease;
mod release;
mod report;
pub mod shutdown;

use std::sync::Arc;

use holdfast_apiserver::Api;
use holdfast_apiserver::events::Events;
use holdfast_core::node::{Node, Pressure};
use holdfast_core::settings::Settings;
use holdfast_cri::Runtime;
use holdfast_device::Devices;
use holdfast_device::registration::CsiDrivers;
use holdfast_host::machine;
use holdfast_host::task::{Complaint, blocking, publish};
use holdfast_network::Network;
use holdfast_state::node::Facts;
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use holdfast_store::Store;
use holdfast_volume::Volumes;
use tokio::sync::watch;

pub use self::error::Error;
use crate::hold::Hold;

/// The other parts that this one uses.
pub struct Handles {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    pub events: Events,
    pub store: Arc<Store>,
    pub runtime: Arc<Runtime>,
    pub pods: Arc<PodRegistry>,
    pub network: Arc<Network>,
    pub volumes: Arc<Volumes>,
    pub devices: Devices,
    pub hold: Arc<Hold>,
    /// What the node's Lease is to carry for peer health.
    pub votes: watch::Sender<Option<String>>,
}

/// Reads the machine now, and again at each status period. The pressure is for the evictor to set.
/// While the host has no address, as with no uplink and no DHCP, pods go on seeing its last.
pub async fn facts(settings: Arc<Settings>, name: &str, last: Option<&Node>) -> Result<watch::Sender<Facts>, Error> {
    let named = address::of_name(name, &settings).await;
    let period = settings.node_status_update_frequency;
    let read = move |earlier: &Facts| {
        let has_had_one = !earlier.addresses.is_empty();
        let settings = settings.clone();
        let named = named.clone();
        blocking(move || {
            let readings = machine::readings(&settings.root_dir)?;
            let (mut capacity, mut allocatable) = readings.amounts(&settings);
            holdfast_core::pod::huge::add_pools(&mut capacity, &mut allocatable, &holdfast_host::machine::huge_pages());
            let addresses =
                address::choose(&settings.node_ips, &named, has_had_one).iter().map(ToString::to_string).collect();
            Ok::<_, std::io::Error>(Facts { addresses, capacity, allocatable, pressure: Pressure::default() })
        })
    };
    let stored = last.iter().flat_map(|it| &it.status.addresses).map(|it| it.address.clone());
    let addresses = stored.filter(|it| it.parse::<std::net::IpAddr>().is_ok()).collect();
    let earlier = Facts { addresses, ..Facts::default() };
    let facts = watch::Sender::new(read(&earlier).await?.after(&earlier));
    let sender = facts.clone();
    tokio::spawn(async move {
        let mut complaint = Complaint::default();
        loop {
            tokio::time::sleep(period).await;
            let reading = read(&sender.borrow());
            match reading.await {
                Ok(facts) => {
                    let facts = facts.after(&sender.borrow());
                    publish(&sender, facts);
                }
                Err(why) => complaint.raise(format!("cannot read the machine's figures: {why}")),
            }
        }
    });
    Ok(facts)
}

/// Starts everything that speaks to the cluster about this node.
pub fn join(handles: &Arc<Handles>, api: &Api, drivers: &CsiDrivers) {
    tokio::spawn(report::run(handles.clone(), api.clone(), drivers.clone()));
    tokio::spawn(lease::run(handles.clone(), api.clone()));
    tokio::spawn(csi_node::run(handles.clone(), api.clone(), drivers.clone()));
}
