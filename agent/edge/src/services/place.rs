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
    let own = &settings.own;
    let object = node.object();
    let mut pod_ranges = own.services.pod_ranges.clone();
    // Another network may take its addresses from elsewhere, and its pods would then all be masqueraded.
    if pod_ranges.is_empty() && own.cni.built_in == Some(true) {
        pod_ranges.extend(object.iter().flat_map(|it| &it.spec.pod_cidrs).flat_map(|it| it.parse::<IpNet>()));
    }
    Ok(Place {
        node: node.name.clone(),
        zone: object.and_then(|it| it.metadata.labels.get(ZONE).cloned()).unwrap_or_default(),
        node_port_addresses: node_port_addresses(settings, node)?,
        pod_ranges,
    })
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
