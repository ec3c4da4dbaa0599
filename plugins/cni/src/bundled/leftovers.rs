//! Rules that the reference plugins made for an attachment, through `nft` or through iptables on nftables.
//!
//! Most are labelled with the sandbox alone, so only their addresses tell one of its attachments from another.

use std::net::IpAddr;

use super::firewall::{commented, remove};
use super::request::{Request, digest};
use crate::error::Error;
use crate::kernel::netlink::Message;
use crate::kernel::nftables::{Chain, INET, IPV4, IPV6, Listed, Nftables};

/// The longest name of a chain in iptables.
const NAME_LENGTH: usize = 28;

pub struct Leftovers<'a> {
    pub request: &'a Request<'a>,
    pub container_id: &'a str,
    pub ifname: &'a str,
    /// Empty where they are not known.
    pub addresses: Vec<IpAddr>,
}

impl<'a> Leftovers<'a> {
    /// Those of the attachment that the runtime names.
    pub fn of(request: &'a Request) -> Self {
        let previous = request.previous().unwrap_or_default();
        let call = request.call;
        let addresses = previous.ips_of(call.ifname).map(|ip| ip.address.addr()).collect();
        Leftovers { request, container_id: call.container_id, ifname: call.ifname, addresses }
    }

    fn own_chain(&self, prefix: &str) -> String {
        self.request.reference_name(self.container_id, prefix, NAME_LENGTH)
    }

    fn may_own(&self, rule: &Listed) -> bool {
        self.addresses.is_empty() || self.addresses.iter().any(|&ip| rule.names(ip))
    }

    /// With no address to go by, rules that do not even name the network are taken only if it `has_mappings`.
    pub fn remove_host_ports(&self, has_mappings: bool) -> Result<(), Error> {
        let name = &self.own_chain("CNI-DN-");
        let can_tell = has_mappings || !self.addresses.is_empty();
        remove(|kernel| {
            let mut changes = Vec::new();
            for family in [IPV4, IPV6] {
                let [entry, own] = ["CNI-HOSTPORT-DNAT", name].map(|name| Chain { family, table: "nat", name });
                let rules = kernel.rules(own)?;
                // A family that has no mapping gets the chain and no rule.
                if rules.is_empty() || rules.iter().any(|rule| self.may_own(rule)) {
                    changes.extend(unhook(kernel, entry, own, |_| true)?);
                }
                for name in ["hostports", "hostip_hostports", "masquerading"].into_iter().filter(|_| can_tell) {
                    let chain = Chain { family, table: "cni_hostport", name };
                    let is_own = |rule: &Listed| rule.comment == self.container_id && self.may_own(rule);
                    changes.extend(kernel.rules(chain)?.into_iter().filter(is_own).map(|rule| chain.delete(&rule)));
                }
            }
            Ok(changes)
        })
    }

    pub fn has_host_ports(&self) -> bool {
        let (Ok(kernel), name) = (Nftables::open(), &self.own_chain("CNI-DN-")) else { return false };
        [IPV4, IPV6].into_iter().any(|family| {
            let rules = kernel.rules(Chain { family, table: "cni_hostport", name: "hostports" }).unwrap_or_default();
            kernel.has(Chain { family, table: "nat", name }) == Ok(true)
                || rules.iter().any(|rule| rule.comment == self.container_id)
        })
    }

    fn masquerade(&self, kernel: &Nftables) -> nix::Result<Vec<Message>> {
        let instance = format!("{}:{}", self.ifname, self.container_id);
        let name = &self.own_chain("CNI-");
        let mark = format!("{}-{}", digest(&self.request.network, 16), digest(&instance, 16));
        let chain = Chain { family: INET, table: "cni_plugins_masquerade", name: "masq_checks" };
        let mut changes = commented(kernel, chain, &|comment| comment.starts_with(&mark))?;
        for family in [IPV4, IPV6] {
            let [entry, own] = ["POSTROUTING", name].map(|name| Chain { family, table: "nat", name });
            changes.extend(unhook(kernel, entry, own, |jump| self.may_own(jump))?);
        }
        Ok(changes)
    }

    pub fn remove_masquerade(&self) -> Result<(), Error> {
        remove(|kernel| self.masquerade(kernel))
    }

    pub fn has_masquerade(&self) -> bool {
        Nftables::open().and_then(|kernel| self.masquerade(&kernel)).is_ok_and(|rules| !rules.is_empty())
    }
}

/// The removal of the `doomed` jumps from `entry` to `own`, and of that chain if no other is left.
fn unhook(kernel: &Nftables, entry: Chain, own: Chain, doomed: impl Fn(&Listed) -> bool) -> nix::Result<Vec<Message>> {
    if !kernel.has(own)? {
        return Ok(Vec::new());
    }
    let jumps = kernel.rules(entry)?.into_iter().filter(|rule| rule.jumps_to.as_deref() == Some(own.name));
    let (gone, kept): (Vec<_>, Vec<_>) = jumps.partition(doomed);
    let chain = kept.is_empty().then(|| [own.flush(), own.remove()]);
    Ok(gone.iter().map(|rule| entry.delete(rule)).chain(chain.into_iter().flatten()).collect())
}
