//! `ipMasq`: what a pod sends beyond its subnet leaves with the host's address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::fields::Fields;
use super::firewall::{self, POSTROUTING, Place};
use super::leftovers::Leftovers;
use super::outcome::{Ip, Outcome};
use super::request::Request;
use crate::error::Error;
use crate::kernel::rule::{Rule, Test};
use crate::record::Key;

const MULTICAST_V4: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(224, 0, 0, 0)), 4);
const MULTICAST_V6: IpNet = IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xff00, 0, 0, 0, 0, 0, 0, 0)), 8);

fn places() -> [Place; 2] {
    Place::in_both_families("pods_postrouting", POSTROUTING)
}

pub(super) fn is_wanted(fields: &mut Fields) -> Result<bool, Error> {
    fields.backend("ipMasqBackend")?;
    fields.or_default("ipMasq")
}

fn rules(request: &Request, outcome: &Outcome) -> Vec<(Place, Rule)> {
    let [v4, v6] = places();
    let ips = Vec::from_iter(outcome.ips_of(request.call.ifname));
    let rule = |ip: &&Ip| {
        let own = ip.address.addr();
        let (place, multicast) = if own.is_ipv4() { (v4, MULTICAST_V4) } else { (v6, MULTICAST_V6) };
        let outbound = Rule::default().source(Test::Is, own).destination(Test::IsNot, ip.address);
        (place, outbound.destination(Test::IsNot, multicast).masquerade())
    };
    ips.iter().map(rule).collect()
}

pub(super) fn add(request: &Request, outcome: &Outcome) -> Result<(), Error> {
    firewall::install_last(request, &rules(request, outcome))
}

/// Makes these the only ranges beyond their own that pods reach under their own addresses.
pub fn exempt(ranges: &[IpNet]) -> Result<(), Error> {
    Error::gather(places().into_iter().zip([true, false]).map(|(place, is_v4)| {
        let ranges = ranges.iter().filter(|it| it.addr().is_ipv4() == is_v4);
        let rules = ranges.map(|it| (it.to_string(), Rule::default().destination(Test::Is, *it).accept()));
        firewall::install_marked(place, "pods of other nodes: ", &rules.collect())
    }))
}

pub(super) fn check(request: &Request, previous: &Outcome) -> Result<(), Error> {
    let ours = firewall::check(request, &rules(request, previous));
    ours.or_else(|error| if Leftovers::of(request).has_masquerade() { Ok(()) } else { Err(error) })
}

pub(super) fn del(request: &Request) -> Result<(), Error> {
    Error::gather([firewall::uninstall(request, &places()), Leftovers::of(request).remove_masquerade()])
}

pub(super) fn gc(request: &Request, valid: &[Key]) -> Result<(), Error> {
    firewall::collect(request, &places(), valid)
}
