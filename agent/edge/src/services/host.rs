//! What the rules need of the host, beside themselves.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use holdfast_cni::kernel::link::Stack;
use holdfast_cni::kernel::namespace::set_sysctl;
use holdfast_core::edge::services::route::Place;
use holdfast_host::program::{self, Command};
use ipnet::IpNet;

use super::Handles;
use crate::Error;

const ZONE: &str = "topology.kubernetes.io/zone";

/// An answer from a pod on the caller's own bridge is not routed, so only this gives it the Service's address back.
pub async fn filter_bridges() -> Result<(), Error> {
    if !Path::new("/proc/sys/net/bridge").exists() {
        let mut command = Command::new("modprobe");
        program::check(command.arg("br_netfilter"), Duration::from_secs(5), &[]).await.map_err(Error::Bridges)?;
    }
    Ok(["iptables", "ip6tables"].iter().try_for_each(|it| set_sysctl(&format!("bridge/bridge-nf-call-{it}"), "1"))?)
}

pub fn place(handles: &Handles) -> Result<Place, Error> {
    let own = &handles.settings.own;
    let object = handles.node.object();
    let mut pod_ranges = own.services.pod_ranges.clone();
    // Another network may take its addresses from elsewhere, and its pods would then all be masqueraded.
    if pod_ranges.is_empty() && own.cni.built_in == Some(true) {
        pod_ranges.extend(object.iter().flat_map(|it| &it.spec.pod_cidrs).flat_map(|it| it.parse::<IpNet>()));
    }
    Ok(Place {
        node: handles.node.name.clone(),
        zone: object.and_then(|it| it.metadata.labels.get(ZONE).cloned()).unwrap_or_default(),
        node_port_addresses: node_port_addresses(handles)?,
        pod_ranges,
    })
}

fn node_port_addresses(handles: &Handles) -> Result<BTreeSet<IpAddr>, Error> {
    let ranges = &handles.settings.own.services.node_port_addresses;
    if ranges.is_empty() {
        return Ok(handles.node.facts.borrow().addresses.iter().flat_map(|it| it.parse()).collect());
    }
    let all = Stack::here()?.addresses()?.into_iter().map(|it| it.net.addr());
    let is_routable = |ip: &IpAddr| !ip.is_loopback() && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    Ok(all.filter(|ip| is_routable(ip) && ranges.iter().any(|it| it.contains(ip))).collect())
}
