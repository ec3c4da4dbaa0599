//! The nftables table that enforces NetworkPolicy.
//!
//! Its chains run after Services' addresses have been translated, and before masquerading, so they see the two pods' own.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use holdfast_cni::built_in::BRIDGE;
use holdfast_cni::kernel::netlink::{Message, family, octets};
use holdfast_cni::kernel::nftables::{self, Hook, INET, Table};
use holdfast_cni::kernel::rule::{Key, Rule, Test};
use holdfast_cni::kernel::set::{Datum, Field, Holds};
use holdfast_core::edge::network_policy::guard::{Allowance, Guard, Isolation, Peers};
use holdfast_core::edge::network_policy::spec::Direction;
use holdfast_core::edge::services::route::Protocol;
use ipnet::IpNet;

use crate::netfilter::Owned;

pub const TABLES: Owned = Owned { name: "holdfast-policy", families: &[INET, nftables::BRIDGE], is_counted: |_| true };
const TABLE: Table<'static> = Table { family: INET, name: TABLES.name };
const INPUT: u32 = 1;
const FORWARD: u32 = 2;
pub const ICMP_V6: u8 = 58;
const FAMILIES: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::UNSPECIFIED)];

#[derive(Default)]
struct Builder {
    /// Chains and sets, which come before the rules that name them.
    declarations: Vec<Message>,
    rules: Vec<Message>,
    sets: BTreeMap<BTreeSet<IpAddr>, String>,
}

/// The changes that replace the table in one step, and how many rules and elements it then has. Every pod may call `exempt`.
pub fn replacement(guards: &[Guard], exempt: &[SocketAddr]) -> (Vec<Message>, usize) {
    let any = Rule::default;
    let mut builder = Builder { declarations: TABLE.remove().into(), ..Builder::default() };
    let from_pods = any().arrives_on(Test::Is, BRIDGE).jump("egress");
    let to_own_services = exempt.iter().flat_map(|it| {
        let to = any().family_of(it.ip()).destination(Test::Is, it.ip());
        [Protocol::Tcp, Protocol::Udp].map(|protocol| to.clone().protocol(protocol as u8).port(it.port()).accept())
    });
    for (name, number, rules) in [
        ("forward", FORWARD, vec![from_pods.clone(), any().leaves_on(BRIDGE).jump("ingress")]),
        ("input", INPUT, to_own_services.chain([from_pods]).collect()),
    ] {
        builder.declarations.extend(TABLE.chain(name).declare(Hook { kind: "filter", number, priority: 0 }));
        // These do for IPv6 what ARP does.
        let neighbours = any().family_of(FAMILIES[1]).protocol(ICMP_V6).icmp_type_within(135, 136).accept();
        builder.fill(name, [any().established().accept(), neighbours].into_iter().chain(rules));
    }
    builder.direction("ingress", Direction::Ingress, guards);
    builder.direction("egress", Direction::Egress, guards);
    let size = builder.rules.len() + builder.sets.keys().map(BTreeSet::len).sum::<usize>();
    (builder.declarations.into_iter().chain(builder.rules).collect(), size)
}

/// Matches the address of the peer, who is the source of ingress.
fn peer(rule: Rule, direction: Direction, range: impl Into<IpNet>) -> Rule {
    if direction == Direction::Ingress { rule.source(Test::Is, range) } else { rule.destination(Test::Is, range) }
}

impl Builder {
    fn fill(&mut self, chain: &str, rules: impl IntoIterator<Item = Rule>) {
        self.rules.extend(rules.into_iter().map(|it| TABLE.chain(chain).append(&it, "")));
    }

    fn chain(&mut self, name: &str, rules: Vec<Rule>) {
        self.declarations.push(TABLE.chain(name).declare_target());
        self.fill(name, rules);
    }

    /// An address that is no known pod's is dropped, as it may be that of a pod whose rules are yet to come.
    fn direction(&mut self, name: &str, direction: Direction, guards: &[Guard]) {
        let any = Rule::default;
        let opposite = if direction == Direction::Ingress { Direction::Egress } else { Direction::Ingress };
        let mut dispatch = Vec::new();
        for guard in guards {
            let Some(first) = guard.addresses.first() else { continue };
            let own = guard.addresses.iter().map(|&ip| peer(any().family_of(ip), opposite, ip));
            let allowances = match &guard.isolation[direction as usize] {
                Isolation::Open => {
                    dispatch.extend(own.map(Rule::back));
                    continue;
                }
                Isolation::Unheard => Vec::new(),
                Isolation::By(policies) => policies.iter().flat_map(|it| &it.1).collect(),
            };
            let chain = format!("{name}-{}", first.to_string().replace(':', "-"));
            let mut allowed =
                Vec::from_iter(guard.addresses.iter().map(|&ip| peer(any().family_of(ip), direction, ip)));
            allowed.extend(allowances.into_iter().flat_map(|it| self.matches(it, direction)));
            self.chain(&chain, allowed.into_iter().map(Rule::back).chain([any().discard()]).collect());
            dispatch.extend(own.map(|it| it.goto(&chain)));
        }
        // Here nothing tells which pod a copy of a broadcast is for.
        if direction == Direction::Ingress
            && guards.iter().all(|it| it.isolation[direction as usize] == Isolation::Open)
        {
            dispatch.extend(any().bound_for_many().map(Rule::back));
        }
        dispatch.push(any().discard());
        self.chain(name, dispatch);
    }

    fn matches(&mut self, allowance: &Allowance, direction: Direction) -> Vec<Rule> {
        let any = Rule::default;
        let peers = match &allowance.peers {
            Peers::Any => vec![any()],
            Peers::Block(block) => {
                // A rule holds only so many steps, and the API bounds no list of exceptions.
                block.ranges().into_iter().map(|it| peer(any().family_of(it.addr()), direction, it)).collect()
            }
            Peers::Pods(all) => {
                let key = if direction == Direction::Ingress { Key::Source } else { Key::Destination };
                let of_family = |like: IpAddr| {
                    let set = self.set(all.iter().copied().filter(|it| it.is_ipv4() == like.is_ipv4()).collect())?;
                    Some(any().family_of(like).key(family(like), &[key]).found_in(&set))
                };
                FAMILIES.into_iter().filter_map(of_family).collect()
            }
        };
        let with_ports = |rule: Rule| match &allowance.ports {
            Some((protocol, ports)) => rule.protocol(*protocol as u8).port_within(ports),
            None => rule,
        };
        peers.into_iter().map(with_ports).collect()
    }

    /// The name of a set with these addresses, which are of one family. `None` for no address.
    fn set(&mut self, addresses: BTreeSet<IpAddr>) -> Option<String> {
        let field = if addresses.first()?.is_ipv4() { Field::Ipv4 } else { Field::Ipv6 };
        let name = format!("peers-{}", self.sets.len());
        let name = self.sets.entry(addresses).or_insert_with_key(|addresses| {
            self.declarations.push(TABLE.set(&name).declare(&[field], Holds::Nothing));
            self.declarations.extend(
                TABLE.set(&name).add(&Vec::from_iter(addresses.iter().map(|it| (octets(*it), Datum::Nothing)))),
            );
            name
        });
        Some(name.clone())
    }
}
