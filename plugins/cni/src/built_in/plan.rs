//! Which routes lead to other nodes' pods.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::kernel::route::Entry;

/// Marks a route as ours. No routing daemon has this number in `linux/rtnetlink.h`.
pub const PROTOCOL: u8 = 104;

/// By how many bits a peer's prefix may differ from ours. The controller gives every node the same.
const MOST_UNLIKE: u8 = 4;

/// Another node, as far as routes are concerned.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    ranges: Vec<IpNet>,
    /// Internal ones first.
    addresses: Vec<IpAddr>,
}

impl Peer {
    /// The first that its Node lists.
    pub fn address(&self) -> Option<IpAddr> {
        self.addresses.first().copied()
    }

    /// Reads a Node. `None` where it has no pod range.
    pub fn of(node: &Value) -> Option<Peer> {
        let ranges = node["spec"]["podCIDRs"].as_array()?.iter().filter_map(|it| it.as_str()?.parse().ok());
        let listed = || node["status"]["addresses"].as_array().into_iter().flatten();
        let of = |kind: &'static str| listed().filter(move |it| it["type"] == kind);
        let addresses = of("InternalIP").chain(of("ExternalIP")).filter_map(|it| it["address"].as_str()?.parse().ok());
        Some(Peer { ranges: ranges.map(|it: IpNet| it.trunc()).collect(), addresses: addresses.collect() })
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub routes: Vec<Entry>,
    /// What pods reach under their own addresses, whoever's route leads there.
    pub exempt: Vec<IpNet>,
    /// Why a peer has no route, where an operator can do something about it.
    pub refusals: Vec<String>,
}

fn overlap(one: &IpNet, other: &IpNet) -> bool {
    one.contains(other) || other.contains(one)
}

/// Whether the route leads straight onto a link. A default route through a modem has no gateway either.
fn is_direct(route: &Entry) -> bool {
    route.gw.is_none() && route.link.is_some() && route.dst.prefix_len() > 0
}

/// `own` are this node's ranges, and `others` the routes of the main table that are not ours.
pub fn plan(own: &[IpNet], peers: &BTreeMap<String, Peer>, others: &[Entry]) -> Plan {
    let link_of = |ip: IpAddr| {
        let holding = others.iter().filter(|it| it.dst.contains(&ip));
        let best = holding.max_by_key(|it| (it.dst.prefix_len(), is_direct(it)));
        best.filter(|it| is_direct(it) && !own.iter().any(|range| range.contains(&ip)))?.link
    };
    let hosts: BTreeSet<IpAddr> = peers.values().flat_map(|it| it.addresses.clone()).collect();
    let mut plan = Plan::default();
    for (name, peer, range) in peers.iter().flat_map(|(name, it)| it.ranges.iter().map(move |range| (name, it, range)))
    {
        let mut refuse = |cause: String| plan.refusals.push(format!("no route to {range} of node {name}: {cause}"));
        if let Some(ours) = own.iter().find(|it| overlap(it, range)) {
            refuse(format!("it overlaps this node's {ours}"));
            continue;
        }
        let is_alike = |ip: IpAddr| ip.is_ipv4() == range.addr().is_ipv4();
        let Some(ours) = own.iter().find(|it| is_alike(it.addr())) else { continue };
        // Whoever has a node's credentials can register any range, and must not get other hosts' traffic by that.
        let host = hosts.range(range.network()..=range.broadcast()).next();
        let unfit = match (others.iter().find(|it| is_direct(it) && overlap(&it.dst, range)), host) {
            (Some(route), _) => Some(format!("the host has a route of its own to {}", route.dst)),
            (_, Some(ip)) => Some(format!("it holds {ip}, which is a node's address")),
            _ if range.prefix_len().abs_diff(ours.prefix_len()) > MOST_UNLIKE => {
                Some(format!("its size is far from that of this node's {ours}"))
            }
            _ => None,
        };
        if let Some(cause) = unfit {
            refuse(cause);
            continue;
        }
        plan.exempt.push(*range);
        let mut addresses = peer.addresses.iter().copied().filter(|ip| is_alike(*ip));
        let Some((gw, link)) = addresses.find_map(|ip| Some((ip, link_of(ip)?))) else { continue };
        let in_the_way = others.iter().find(|it| it.dst == *range);
        match (in_the_way, plan.routes.iter().find(|it| overlap(&it.dst, range))) {
            (Some(route), _) if route.dst == *range && route.gw == Some(gw) => {}
            (Some(route), _) => refuse(format!("the host has a route of its own to {}", route.dst)),
            (None, Some(route)) => refuse(format!("another node has {}", route.dst)),
            (None, None) => plan.routes.push(Entry { dst: *range, gw: Some(gw), link: Some(link), protocol: PROTOCOL }),
        }
    }
    plan.exempt = IpNet::aggregate(&plan.exempt);
    plan
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The routes, exemptions and refusals for peers that are each written as `RANGE ADDRESS...`.
    fn outcome(peers: &[&str]) -> [String; 3] {
        let route = |(dst, gw, link): (&str, &str, _)| Entry {
            dst: dst.parse().unwrap(),
            gw: gw.parse().ok(),
            link,
            protocol: 2,
        };
        let table = [
            ("0.0.0.0/0", "", Some(9)),
            ("192.168.1.0/24", "", Some(2)),
            ("192.168.1.128/25", "192.168.1.1", Some(2)),
            ("fd00::/64", "", Some(2)),
            ("10.0.7.0/24", "192.168.1.7", Some(2)),
            ("10.0.8.0/24", "", None),
        ];
        let peer = |(index, text): (usize, &&str)| {
            let (range, addresses) = text.split_once(' ').unwrap();
            let addresses: Value =
                addresses.split(' ').map(|it| json!({"type": "InternalIP", "address": it})).collect();
            let node = json!({"spec": {"podCIDRs": [range]}, "status": {"addresses": addresses}});
            (index.to_string(), Peer::of(&node).unwrap())
        };
        let own = ["10.0.1.0/24", "fd01:1::/64"].map(|it| it.parse().unwrap());
        let plan = plan(&own, &peers.iter().enumerate().map(peer).collect(), &table.map(route));
        [
            plan.routes.iter().map(|it| format!("{}>{}", it.dst, it.gw.unwrap())).collect(),
            plan.exempt.iter().map(IpNet::to_string).collect(),
            plan.refusals.iter().map(|it| it.split_once(": ").unwrap().1).collect(),
        ]
    }

    #[test]
    fn a_peer_gets_a_route_only_on_a_link_of_ours_and_where_nothing_is_in_the_way() {
        let foreign = "the host has a route of its own to 10.0.7.0/24";
        let cases: [(&[&str], [&str; 3]); 14] = [
            (&["128.0.0.0/2 8.8.8.8"], ["", "", "its size is far from that of this node's 10.0.1.0/24"]),
            (&["9.9.9.9/32 192.168.1.2"], ["", "", "its size is far from that of this node's 10.0.1.0/24"]),
            (&["8.8.8.0/24 192.168.1.2 8.8.8.8"], ["", "", "it holds 8.8.8.8, which is a node's address"]),
            (&["10.0.2.0/24 fd00::2 8.8.8.8 192.168.1.2"], ["10.0.2.0/24>192.168.1.2", "10.0.2.0/24", ""]),
            (&["fd01:2::/64 192.168.1.2 fd00::2"], ["fd01:2::/64>fd00::2", "fd01:2::/64", ""]),
            (&["10.0.2.0/24 8.8.8.8", "10.0.3.0/24 192.168.1.200"], ["", "10.0.2.0/23", ""]),
            (&["10.0.7.0/24 192.168.1.7"], ["", "10.0.7.0/24", ""]),
            (&["10.0.7.0/24 192.168.1.2"], ["", "10.0.7.0/24", foreign]),
            (&["10.0.8.0/24 192.168.1.2"], ["", "10.0.8.0/24", "the host has a route of its own to 10.0.8.0/24"]),
            (&["192.168.1.0/26 192.168.1.2"], ["", "", "the host has a route of its own to 192.168.1.0/24"]),
            (&["0.0.0.0/0 192.168.1.2"], ["", "", "it overlaps this node's 10.0.1.0/24"]),
            (&["10.0.2.9/24 192.168.1.2"], ["10.0.2.0/24>192.168.1.2", "10.0.2.0/24", ""]),
            (&["rubbish 192.168.1.2", "10.0.2.0/24 rubbish"], ["", "10.0.2.0/24", ""]),
            (
                &["10.0.2.0/24 192.168.1.2", "10.0.2.0/25 192.168.1.3"],
                ["10.0.2.0/24>192.168.1.2", "10.0.2.0/24", "another node has 10.0.2.0/24"],
            ),
        ];
        for (peers, expected) in cases {
            assert_eq!(outcome(peers), expected, "{peers:?}");
        }
    }
}
