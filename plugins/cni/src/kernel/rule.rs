//! The expressions of one nftables rule. The numbers are those of `linux/netfilter/nf_tables.h`.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::link::Mac;
use super::netlink::{Body, family, octets};
use super::nftables::IPV4;

/// Bits of a connection's status.
pub const ANSWERED: u32 = 1 << 1;
pub const REDIRECTED: u32 = 1 << 5;

const VERDICT: u32 = 0;
const FIRST: u32 = 1;
const SECOND: u32 = 2;
const LINK_HEADER: u32 = 0;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;
/// The same registers, counted in four bytes each.
const WORDS: u32 = 8;
const META_MARK: u32 = 3;
const META_INPUT_NAME: u32 = 6;
const META_OUTPUT_NAME: u32 = 7;
const META_FAMILY: u32 = 15;
const META_TRANSPORT: u32 = 16;
const CT_STATE: u32 = 0;
const ESTABLISHED_OR_RELATED: u32 = 0b110;
const CT_DIRECTION: u32 = 1;
const CT_STATUS: u32 = 2;
const CT_DESTINATION_PORT: u32 = 12;
const CT_DESTINATION_V4: u32 = 20;
const CT_DESTINATION_V6: u32 = 22;
const ORIGINAL: u8 = 0;
const SOCKET_CGROUP: u32 = 3;
const REJECT_WITH_ICMP: u32 = 0;
const REJECT_WITH_RESET: u32 = 1;
const FIB_ADDRESS_TYPE: u32 = 3;
const FIB_OF_SOURCE: u32 = 1;
const FIB_OF_DESTINATION: u32 = 2;
const ROUTE_LOCAL: u32 = 2;
const ROUTE_BROADCAST: u32 = 3;
const ROUTE_MULTICAST: u32 = 5;
const NAT_DESTINATION: u32 = 1;
const NAT_FULLY_RANDOM: u32 = 1 << 4;
const RANDOM: u32 = 1;
const ADD_OR_RENEW: u32 = 1;
const DROP: u32 = 0;
const ACCEPT: u32 = 1;
const JUMP: u32 = (-3_i32).cast_unsigned();
const RETURN: u32 = (-5_i32).cast_unsigned();
const GOTO: u32 = (-4_i32).cast_unsigned();

#[derive(Clone, Copy)]
pub enum Test {
    Is = 0,
    IsNot = 1,
}

/// A part of the key that a rule looks up.
#[derive(Clone, Copy)]
pub enum Key {
    Source,
    Destination,
    Protocol,
    Port,
    /// One of this many numbers, from the first on.
    Random {
        first: u32,
        count: u32,
    },
}

/// Matches, in order, and then one action. Each match loads the first register and compares it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule(pub(super) Body);

fn fields() -> Body {
    Body::default()
}

fn value(bytes: &[u8]) -> Body {
    fields().bytes(1, bytes)
}

pub(super) fn goto_data(chain: &str) -> Body {
    fields().nest(2, fields().big(1, GOTO).text(2, chain))
}

fn address_words(family: u8) -> u32 {
    if family == IPV4 { 1 } else { 4 }
}

impl Rule {
    fn then(self, name: &str, data: Body) -> Rule {
        Rule(self.0.nest(1, fields().text(1, name).nest(2, data)))
    }

    fn payload(self, header: u32, offset: u32, length: usize) -> Rule {
        self.payload_into(FIRST, header, offset, length as u32)
    }

    fn payload_into(self, register: u32, header: u32, offset: u32, length: u32) -> Rule {
        self.then("payload", fields().big(1, register).big(2, header).big(3, offset).big(4, length))
    }

    fn meta(self, key: u32) -> Rule {
        self.then("meta", fields().big(1, FIRST).big(2, key))
    }

    fn masked(self, mask: &[u8]) -> Rule {
        self.masked_and_flipped(mask, &vec![0; mask.len()])
    }

    fn masked_and_flipped(self, mask: &[u8], flipped: &[u8]) -> Rule {
        let registers = fields().big(1, FIRST).big(2, FIRST).big(3, mask.len() as u32);
        self.then("bitwise", registers.nest(4, value(mask)).nest(5, value(flipped)))
    }

    fn compare(self, test: Test, bytes: &[u8]) -> Rule {
        self.then("cmp", fields().big(1, FIRST).big(2, test as u32).nest(3, value(bytes)))
    }

    fn load(self, register: u32, data: Body) -> Rule {
        self.then("immediate", fields().big(1, register).nest(2, data))
    }

    fn address(self, [v4_offset, v6_offset]: [u32; 2], test: Test, net: IpNet) -> Rule {
        let offset = if net.addr().is_ipv4() { v4_offset } else { v6_offset };
        let wanted = octets(net.network());
        let loaded = self.payload(NETWORK_HEADER, offset, wanted.len());
        let is_whole = net.prefix_len() == net.max_prefix_len();
        if is_whole { loaded } else { loaded.masked(&octets(net.netmask())) }.compare(test, &wanted)
    }

    /// Whether the packet is of this address's family. In a table for both, it comes before any match of an address.
    pub fn family_of(self, ip: IpAddr) -> Rule {
        self.meta(META_FAMILY).compare(Test::Is, &[family(ip)])
    }

    pub fn source(self, test: Test, net: impl Into<IpNet>) -> Rule {
        self.address([12, 8], test, net.into())
    }

    pub fn destination(self, test: Test, net: impl Into<IpNet>) -> Rule {
        self.address([16, 24], test, net.into())
    }

    pub fn source_mac(self, test: Test, mac: Mac) -> Rule {
        self.payload(LINK_HEADER, 6, 6).compare(test, &mac.0)
    }

    /// Whether the frame carries this protocol, with no VLAN tag before it.
    pub fn ether_type(self, number: u16) -> Rule {
        self.payload(LINK_HEADER, 12, 2).compare(Test::Is, &number.to_be_bytes())
    }

    /// The address for which an ARP message, or an advertisement of an IPv6 neighbour, speaks.
    pub fn announces(self, ip: IpAddr) -> Rule {
        let (header, offset) = if ip.is_ipv4() { (NETWORK_HEADER, 14) } else { (TRANSPORT_HEADER, 8) };
        self.payload(header, offset, octets(ip).len()).compare(Test::Is, &octets(ip))
    }

    pub fn arrives_on(self, test: Test, link: &str) -> Rule {
        self.link(META_INPUT_NAME, test, link)
    }

    pub fn leaves_on(self, link: &str) -> Rule {
        self.link(META_OUTPUT_NAME, Test::Is, link)
    }

    fn link(self, key: u32, test: Test, link: &str) -> Rule {
        let mut name = link.as_bytes().to_vec();
        name.resize(16, 0);
        self.meta(key).compare(test, &name)
    }

    pub fn protocol(self, number: u8) -> Rule {
        self.meta(META_TRANSPORT).compare(Test::Is, &[number])
    }

    pub fn port(self, port: u16) -> Rule {
        self.payload(TRANSPORT_HEADER, 2, 2).compare(Test::Is, &port.to_be_bytes())
    }

    pub fn port_within(self, ports: &RangeInclusive<u16>) -> Rule {
        self.payload(TRANSPORT_HEADER, 2, 2).within(&ports.start().to_be_bytes(), &ports.end().to_be_bytes())
    }

    pub fn icmp_type_within(self, first: u8, last: u8) -> Rule {
        self.payload(TRANSPORT_HEADER, 0, 1).within(&[first], &[last])
    }

    fn within(self, first: &[u8], last: &[u8]) -> Rule {
        self.then("range", fields().big(1, FIRST).big(2, Test::Is as u32).nest(3, value(first)).nest(4, value(last)))
    }

    /// Whether the packet is of a connection that has been answered, or is an error about one.
    pub fn established(self) -> Rule {
        let state = self.then("ct", fields().big(1, FIRST).big(2, CT_STATE));
        state.masked(&ESTABLISHED_OR_RELATED.to_ne_bytes()).compare(Test::IsNot, &[0; 4])
    }

    /// The port that the connection's first packet named, before any translation.
    pub fn original_port(self, port: u16) -> Rule {
        let key = fields().big(1, FIRST).big(2, CT_DESTINATION_PORT).bytes(3, &[ORIGINAL]);
        self.then("ct", key).compare(Test::Is, &port.to_be_bytes())
    }

    /// Whether the packet goes the way of a connection's first, which named this address before any translation.
    pub fn first_bound_for(self, ip: IpAddr) -> Rule {
        let key = if ip.is_ipv4() { CT_DESTINATION_V4 } else { CT_DESTINATION_V6 };
        let forward = self.then("ct", fields().big(1, FIRST).big(2, CT_DIRECTION)).compare(Test::Is, &[ORIGINAL]);
        forward.then("ct", fields().big(1, FIRST).big(2, key).bytes(3, &[ORIGINAL])).compare(Test::Is, &octets(ip))
    }

    /// Whether the socket's cgroup has this ancestor at this level of the v2 hierarchy. Its id is its folder's inode.
    pub fn in_cgroup(self, level: u32, id: u64) -> Rule {
        let ancestor = fields().big(1, SOCKET_CGROUP).big(2, FIRST).big(3, level);
        self.then("socket", ancestor).compare(Test::Is, &id.to_ne_bytes())
    }

    /// Whether the connection has any of these bits.
    pub fn status(self, test: Test, bits: u32) -> Rule {
        let against_zero = if matches!(test, Test::Is) { Test::IsNot } else { Test::Is };
        let loaded = self.then("ct", fields().big(1, FIRST).big(2, CT_STATUS));
        loaded.masked(&bits.to_ne_bytes()).compare(against_zero, &[0; 4])
    }

    pub fn bound_for_this_host(self) -> Rule {
        self.address_type(FIB_OF_DESTINATION, ROUTE_LOCAL)
    }

    pub fn sent_by_this_host(self) -> Rule {
        self.address_type(FIB_OF_SOURCE, ROUTE_LOCAL)
    }

    /// One rule for broadcasts, and one for multicasts.
    pub fn bound_for_many(self) -> [Rule; 2] {
        [ROUTE_BROADCAST, ROUTE_MULTICAST].map(|it| self.clone().address_type(FIB_OF_DESTINATION, it))
    }

    fn address_type(self, which: u32, wanted: u32) -> Rule {
        let lookup = fields().big(1, FIRST).big(2, FIB_ADDRESS_TYPE).big(3, which);
        self.then("fib", lookup).compare(Test::Is, &wanted.to_ne_bytes())
    }

    pub fn redirect(self, to: SocketAddr) -> Rule {
        let ip: IpAddr = to.ip();
        let nat = fields().big(1, NAT_DESTINATION).big(2, family(ip).into()).big(3, FIRST).big(5, SECOND);
        self.load(FIRST, value(&octets(ip))).load(SECOND, value(&to.port().to_be_bytes())).then("nat", nat)
    }

    pub fn masquerade(self) -> Rule {
        self.then("masq", fields())
    }

    /// With a port drawn at random, so that two connections which begin at once do not get the same.
    pub fn masquerade_at_random(self) -> Rule {
        self.then("masq", fields().big(1, NAT_FULLY_RANDOM))
    }

    /// Whether the packet's mark has any of these bits.
    pub fn marked(self, bits: u32) -> Rule {
        self.meta(META_MARK).masked(&bits.to_ne_bytes()).compare(Test::IsNot, &[0; 4])
    }

    /// Gives these bits of the packet's mark this value.
    pub fn mark(self, bits: u32, value: u32) -> Rule {
        let changed = self.meta(META_MARK).masked_and_flipped(&(!bits).to_ne_bytes(), &value.to_ne_bytes());
        changed.then("meta", fields().big(2, META_MARK).big(3, FIRST))
    }

    /// Matches one packet in this many.
    pub fn one_in(self, count: u32) -> Rule {
        self.key(IPV4, &[Key::Random { first: 0, count }]).compare(Test::Is, &[0; 4])
    }

    /// Loads a key for the next step, from a packet that is known to be of this family.
    pub fn key(self, family: u8, parts: &[Key]) -> Rule {
        let words = address_words(family);
        let source = if family == IPV4 { 12 } else { 8 };
        let load = |(rule, at): (Rule, u32), part: &Key| match *part {
            Key::Source => (rule.payload_into(at, NETWORK_HEADER, source, 4 * words), at + words),
            Key::Destination => (rule.payload_into(at, NETWORK_HEADER, source + 4 * words, 4 * words), at + words),
            Key::Protocol => (rule.then("meta", fields().big(1, at).big(2, META_TRANSPORT)), at + 1),
            Key::Port => (rule.payload_into(at, TRANSPORT_HEADER, 2, 2), at + 1),
            Key::Random { first, count } => {
                (rule.then("numgen", fields().big(1, at).big(2, count).big(3, RANDOM).big(4, first)), at + 1)
            }
        };
        parts.iter().fold((self, WORDS), load).0
    }

    /// Whether a set has the key.
    pub fn found_in(self, set: &str) -> Rule {
        self.then("lookup", fields().text(1, set).big(2, FIRST))
    }

    /// Adds the key to a set, or renews it there. It does not match where the set is full.
    pub fn remember_in(self, set: &str) -> Rule {
        self.then("dynset", fields().text(1, set).big(3, ADD_OR_RENEW).big(4, FIRST))
    }

    /// Goes to the chain that a map has for the key.
    pub fn goto_by(self, map: &str) -> Rule {
        self.then("lookup", fields().text(1, map).big(2, FIRST).big(3, VERDICT))
    }

    /// Redirects to the address and port that a map has for the key.
    pub fn redirect_by(self, family: u8, map: &str) -> Rule {
        let nat = fields().big(1, NAT_DESTINATION).big(2, family.into()).big(3, FIRST);
        let found = self.then("lookup", fields().text(1, map).big(2, FIRST).big(3, FIRST));
        found.then("nat", nat.big(5, WORDS + address_words(family)))
    }

    /// Answers that the port is unreachable, in a table of one family.
    pub fn refuse(self, family: u8) -> Rule {
        self.then("reject", fields().big(1, REJECT_WITH_ICMP).bytes(2, &[if family == IPV4 { 3 } else { 4 }]))
    }

    /// For TCP.
    pub fn reset(self) -> Rule {
        self.then("reject", fields().big(1, REJECT_WITH_RESET))
    }

    pub fn jump(self, chain: &str) -> Rule {
        self.load(VERDICT, fields().nest(2, fields().big(1, JUMP).text(2, chain)))
    }

    /// A jump with no return.
    pub fn goto(self, chain: &str) -> Rule {
        self.load(VERDICT, goto_data(chain))
    }

    /// Goes on after the last jump.
    pub fn back(self) -> Rule {
        self.verdict(RETURN)
    }

    pub fn discard(self) -> Rule {
        self.verdict(DROP)
    }

    /// Passes over the rest of the chain.
    pub fn accept(self) -> Rule {
        self.verdict(ACCEPT)
    }

    fn verdict(self, code: u32) -> Rule {
        self.load(VERDICT, fields().nest(2, fields().big(1, code)))
    }
}
