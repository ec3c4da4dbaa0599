//! What the built-in network keeps on the host for all its pods: gateways, forwarding, routes and their exemptions.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use holdfast_sys::file::make_folder;
use ipnet::IpNet;

use super::plan::{PROTOCOL, Peer, plan};
use super::{BRIDGE, NAME};
use crate::bundled::{enable_forwarding, first_host, masquerade};
use crate::error::{Error, OTHER};
use crate::kernel::link::Stack;
use crate::kernel::namespace::{set_sysctl, sysctl};
use crate::kernel::route::NO_DAD;
use crate::record::Records;

/// Says that the network has been in use. Where it never was, routes with our number are someone else's.
const MARK: &str = "built-in";

/// Brings the host in line with this node's ranges and its peers, by name. With no range, it removes whatever no pod
/// uses any more. It changes nothing that is right already, and an error leaves work for the next call.
pub fn tend(state_dir: &Path, ranges: &[IpNet], peers: &BTreeMap<String, Peer>) -> Result<(), Error> {
    let host = Stack::here()?;
    let mark = state_dir.join(MARK);
    if !mark.exists() {
        if !ranges.is_empty() {
            // It needs no sync, since a power cut takes all that it stands for. A full disk must not cost the routes.
            let _ = make_folder(state_dir, 0o700).and_then(|()| fs::write(&mark, ""));
        } else if host.find(BRIDGE)?.is_none() {
            return Ok(());
        }
    }
    let forwarding = Error::gather(ranges.iter().map(|range| forward(&host, range.addr())));
    // A range that the bridge gives up may be a peer's by now.
    Error::gather([forwarding, gateways(&host, state_dir, ranges), routes(&host, ranges, peers)])?;
    if ranges.is_empty() {
        let _ = fs::remove_file(&mark);
    }
    Ok(())
}

fn forward(host: &Stack, like: IpAddr) -> Result<(), Error> {
    if like.is_ipv6() && sysctl("ipv6/conf/all/forwarding")? != "1" {
        // A host that forwards drops the routes that it has from advertisements, except on links that say 2.
        for link in host.links()?.iter().filter(|it| it.master.is_none()) {
            let name = format!("ipv6/conf/{}/accept_ra", link.name);
            if sysctl(&name).is_ok_and(|it| it == "1") {
                set_sysctl(&name, "2")?;
            }
        }
    }
    enable_forwarding(like)
}

/// The first ADD makes the bridge. After a change of range it is the gateway of both, until the old one's last pod goes.
fn gateways(host: &Stack, state_dir: &Path, ranges: &[IpNet]) -> Result<(), Error> {
    let Some(bridge) = host.find(BRIDGE)?.filter(|it| it.kind == "bridge") else { return Ok(()) };
    let wanted = Vec::from_iter(ranges.iter().flat_map(|it| IpNet::new(first_host(*it), it.prefix_len())));
    let present = Vec::from_iter(host.addresses_of(&bridge)?.iter().map(|it| it.net));
    for gateway in wanted.iter().filter(|it| !present.contains(it)) {
        host.add_address(&bridge, *gateway, NO_DAD)?;
    }
    let is_gateway = |it: &&IpNet| match it.addr() {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => false,
        ip => ip == first_host(it.trunc()),
    };
    Error::gather(present.iter().filter(is_gateway).filter(|it| !wanted.contains(it)).map(|earlier| match is_in_use(
        state_dir, earlier, &wanted,
    ) {
        true => Err(Error::new(OTHER, format!("pods still use its earlier range {}", earlier.trunc()))),
        false => host.remove_address(&bridge, *earlier),
    }))?;
    if ranges.is_empty() && host.links()?.iter().all(|it| it.master != Some(bridge.index)) {
        host.remove(BRIDGE, "bridge")?;
    }
    Ok(())
}

/// An ADD that is under way may come to use any gateway.
fn is_in_use(state_dir: &Path, gateway: &IpNet, wanted: &[IpNet]) -> bool {
    let is_served = |ip: &IpAddr| wanted.iter().any(|it| it.addr() == gateway.addr() && it.contains(ip));
    let needs = |ip: IpAddr| gateway.contains(&ip) && !is_served(&ip);
    let records = Records(state_dir);
    let mut live = records.whole().filter(|it| it.chain.network.name == NAME && !it.has_ended());
    live.any(|it| it.result.is_none_or(|result| result.addresses().iter().any(|it| needs(it.ip))))
}

fn routes(host: &Stack, ranges: &[IpNet], peers: &BTreeMap<String, Peer>) -> Result<(), Error> {
    let (ours, others): (Vec<_>, Vec<_>) = host.main_table()?.into_iter().partition(|it| it.protocol == PROTOCOL);
    let plan = plan(ranges, peers, &others);
    let exempted = masquerade::exempt(&plan.exempt);
    let removed = ours.iter().filter(|it| !plan.routes.contains(it)).map(|it| host.remove_entry(it));
    let added = plan.routes.iter().filter(|it| !ours.contains(it)).map(|it| host.add_entry(it));
    let refused = plan.refusals.iter().map(|cause| Err(Error::new(OTHER, cause)));
    Error::gather(removed.chain(added).chain([exempted]).chain(refused))
}
