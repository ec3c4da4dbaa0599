//! This node, as far as the routes of Services depend on it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use holdfast_cni::kernel::link::Stack;
use holdfast_core::edge::services::route::Place;
use holdfast_core::settings::Settings;
use holdfast_state::node::NodeState;
use ipnet::IpNet;

use crate::Error;

const ZONE: &str = "topology.kubernetes.io/zone";

pub fn place(settings: &Settings, node: &NodeState) -> Result<Place, Error> {
    let named = &settings.own.services.pod_ranges;
    let pod_ranges = if named.is_empty() { own_pod_ranges(settings, node) } else { named.clone() };
    Ok(Place {
        node: node.name.clone(),
        zone: node.object().and_then(|it| it.metadata.labels.get(ZONE).cloned()).unwrap_or_default(),
        node_port_addresses: node_port_addresses(settings, node)?,
        pod_ranges,
        lacks_ipv6: !std::path::Path::new("/proc/sys/net/ipv6").exists(),
    })
}

/// None but on the built-in network, as another may take its addresses from elsewhere.
pub fn own_pod_ranges(settings: &Settings, node: &NodeState) -> Vec<IpNet> {
    let object = node.object().filter(|_| settings.own.cni.built_in == Some(true));
    object.iter().flat_map(|it| &it.spec.pod_cidrs).flat_map(|it| it.parse()).collect()
}

fn node_port_addresses(settings: &Settings, node: &NodeState) -> Result<BTreeSet<IpAddr>, Error> {
    let ranges = &settings.own.services.node_port_addresses;
    if ranges.is_empty() {
        return Ok(node.facts.borrow().addresses.iter().flat_map(|it| it.parse()).collect());
    }
    let all = Stack::here()?.addresses()?.into_iter().map(|it| it.net.addr());
    let is_routable = |ip: &IpAddr| !ip.is_loopback() && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    Ok(all.filter(|ip| is_routable(ip) && ranges.iter().any(|it| it.contains(ip))).collect())
}
