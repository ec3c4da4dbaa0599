//! Rules that the reference plugins made for a sandbox, through `nft` or through iptables on nftables.

use super::firewall::{commented, remove};
use super::request::{Request, digest};
use crate::error::Error;
use crate::kernel::netlink::Message;
use crate::kernel::nftables::{Chain, INET, IPV4, IPV6, Nftables};

/// The longest name of a chain in iptables.
const NAME_LENGTH: usize = 28;

fn own_chain(request: &Request, prefix: &str) -> String {
    request.reference_name(prefix, NAME_LENGTH)
}

/// The removal of a chain in iptables' `nat`, with the jumps to it from `entry`.
fn unhook(kernel: &Nftables, family: u8, entry: &str, name: &str) -> nix::Result<Vec<Message>> {
    let [entry, own] = [entry, name].map(|name| Chain { family, table: "nat", name });
    if !kernel.has(own)? {
        return Ok(Vec::new());
    }
    let jumps = kernel.rules(entry)?.into_iter().filter(|rule| rule.jumps_to.as_deref() == Some(name));
    Ok(jumps.map(|rule| entry.delete(&rule)).chain([own.flush(), own.remove()]).collect())
}

pub fn remove_host_ports(request: &Request) -> Result<(), Error> {
    remove(|kernel| {
        let mut changes = Vec::new();
        for family in [IPV4, IPV6] {
            changes.extend(unhook(kernel, family, "CNI-HOSTPORT-DNAT", &own_chain(request, "CNI-DN-"))?);
            for name in ["hostports", "hostip_hostports", "masquerading"] {
                let chain = Chain { family, table: "cni_hostport", name };
                changes.extend(commented(kernel, chain, &|comment| comment == request.call.container_id)?);
            }
        }
        Ok(changes)
    })
}

/// Whether the reference `portmap` has rules for this sandbox.
pub fn has_host_ports(request: &Request) -> bool {
    let (Ok(kernel), name) = (Nftables::open(), &own_chain(request, "CNI-DN-")) else { return false };
    [IPV4, IPV6].into_iter().any(|family| {
        let rules = kernel.rules(Chain { family, table: "cni_hostport", name: "hostports" }).unwrap_or_default();
        kernel.has(Chain { family, table: "nat", name }) == Ok(true)
            || rules.iter().any(|rule| rule.comment == request.call.container_id)
    })
}

fn masquerade(request: &Request, kernel: &Nftables) -> nix::Result<Vec<Message>> {
    let instance = format!("{}:{}", request.call.ifname, request.call.container_id);
    let mark = format!("{}-{}", digest(&request.network, 16), digest(&instance, 16));
    let chain = Chain { family: INET, table: "cni_plugins_masquerade", name: "masq_checks" };
    let mut changes = commented(kernel, chain, &|comment| comment.starts_with(&mark))?;
    for family in [IPV4, IPV6] {
        changes.extend(unhook(kernel, family, "POSTROUTING", &own_chain(request, "CNI-"))?);
    }
    Ok(changes)
}

pub fn remove_masquerade(request: &Request) -> Result<(), Error> {
    remove(|kernel| masquerade(request, kernel))
}

pub fn has_masquerade(request: &Request) -> bool {
    Nftables::open().and_then(|kernel| masquerade(request, &kernel)).is_ok_and(|rules| !rules.is_empty())
}
