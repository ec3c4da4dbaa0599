//! The table that holds each pod to its own addresses. Policies know pods by those, and one with `NET_RAW` can send any.

use std::net::{IpAddr, Ipv6Addr};

use holdfast_cni::built_in::Port;
use holdfast_cni::kernel::netlink::Message;
use holdfast_cni::kernel::nftables::{BRIDGE, Hook, Table};
use holdfast_cni::kernel::rule::{Rule, Test};
use ipnet::IpNet;

use super::rules::{ICMP_V6, TABLES};

const TABLE: Table<'static> = Table { family: BRIDGE, name: TABLES.name };
/// Before the bridge learns a source, and before `br_netfilter` translates an address.
const ARRIVAL: Hook = Hook { kind: "filter", number: 0, priority: -300 };
const IPV4: u16 = 0x0800;
const ARP: u16 = 0x0806;
const IPV6: u16 = 0x86dd;
const ADVERTISEMENT: u8 = 136;
/// A pod looks for its neighbours from these. The other table lets nothing else from them pass.
const UNROUTED: [IpNet; 2] = [
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 128),
];

fn rules(port: &Port) -> Vec<Rule> {
    let of_type = |number| Rule::default().ether_type(number);
    let advertisement = || of_type(IPV6).protocol(ICMP_V6).icmp_type_within(ADVERTISEMENT, ADVERTISEMENT);
    let mut all = vec![Rule::default().source_mac(Test::IsNot, port.mac).discard()];
    for &own in &port.addresses {
        all.extend(match own {
            IpAddr::V4(_) => vec![of_type(IPV4).source(Test::Is, own).accept(), of_type(ARP).announces(own).accept()],
            IpAddr::V6(_) => {
                let sources = UNROUTED.into_iter().chain([own.into()]);
                let others = sources.map(|it| of_type(IPV6).source(Test::Is, it).accept());
                [advertisement().announces(own).accept(), advertisement().discard()].into_iter().chain(others).collect()
            }
        });
    }
    all.push(Rule::default().discard());
    all
}

/// The changes that replace the table in one step, and how many rules it then has.
pub fn replacement<'a>(ports: impl Iterator<Item = &'a Port>) -> (Vec<Message>, usize) {
    let entry = TABLE.chain("arrival");
    let mut declarations = Vec::from_iter(TABLE.remove().into_iter().chain(entry.declare(ARRIVAL)));
    let mut all = Vec::new();
    for port in ports {
        let own = TABLE.chain(&port.name);
        declarations.push(own.declare_target());
        all.extend(rules(port).iter().map(|it| own.append(it, "")));
        all.push(entry.append(&Rule::default().arrives_on(Test::Is, &port.name).goto(&port.name), ""));
    }
    let size = all.len();
    (declarations.into_iter().chain(all).collect(), size)
}
