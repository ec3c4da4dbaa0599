//! The expressions of one nftables rule. The numbers are those of `linux/netfilter/nf_tables.h`.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::link::Mac;
use super::netlink::{Body, family, octets};

/// Bits of a connection's status.
pub const ANSWERED: u32 = 1 << 1;
pub const REDIRECTED: u32 = 1 << 5;

const VERDICT: u32 = 0;
const FIRST: u32 = 1;
const SECOND: u32 = 2;
const LINK_HEADER: u32 = 0;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;
const META_INPUT_NAME: u32 = 6;
const META_FAMILY: u32 = 15;
const META_TRANSPORT: u32 = 16;
const CT_DIRECTION: u32 = 1;
const CT_STATUS: u32 = 2;
const CT_DESTINATION_PORT: u32 = 12;
const CT_DESTINATION_V4: u32 = 20;
const CT_DESTINATION_V6: u32 = 22;
const ORIGINAL: u8 = 0;
const SOCKET_CGROUP: u32 = 3;
const REJECT_WITH_RESET: u32 = 1;
const FIB_ADDRESS_TYPE: u32 = 3;
const FIB_OF_DESTINATION: u32 = 2;
const ROUTE_LOCAL: u32 = 2;
const NAT_DESTINATION: u32 = 1;
const DROP: u32 = 0;
const ACCEPT: u32 = 1;
const JUMP: u32 = (-3_i32).cast_unsigned();

#[derive(Clone, Copy)]
pub enum Test {
    Is = 0,
    IsNot = 1,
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

impl Rule {
    fn then(self, name: &str, data: Body) -> Rule {
        Rule(self.0.nest(1, fields().text(1, name).nest(2, data)))
    }

    fn payload(self, header: u32, offset: u32, length: usize) -> Rule {
        self.then("payload", fields().big(1, FIRST).big(2, header).big(3, offset).big(4, length as u32))
    }

    fn meta(self, key: u32) -> Rule {
        self.then("meta", fields().big(1, FIRST).big(2, key))
    }

    fn masked(self, mask: &[u8]) -> Rule {
        let registers = fields().big(1, FIRST).big(2, FIRST).big(3, mask.len() as u32);
        self.then("bitwise", registers.nest(4, value(mask)).nest(5, value(&vec![0; mask.len()])))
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

    pub fn arrives_on(self, test: Test, link: &str) -> Rule {
        let mut name = link.as_bytes().to_vec();
        name.resize(16, 0);
        self.meta(META_INPUT_NAME).compare(test, &name)
    }

    pub fn protocol(self, number: u8) -> Rule {
        self.meta(META_TRANSPORT).compare(Test::Is, &[number])
    }

    pub fn port(self, port: u16) -> Rule {
        self.payload(TRANSPORT_HEADER, 2, 2).compare(Test::Is, &port.to_be_bytes())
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
        let lookup = fields().big(1, FIRST).big(2, FIB_ADDRESS_TYPE).big(3, FIB_OF_DESTINATION);
        self.then("fib", lookup).compare(Test::Is, &ROUTE_LOCAL.to_ne_bytes())
    }

    pub fn redirect(self, to: SocketAddr) -> Rule {
        let ip: IpAddr = to.ip();
        let nat = fields().big(1, NAT_DESTINATION).big(2, family(ip).into()).big(3, FIRST).big(5, SECOND);
        self.load(FIRST, value(&octets(ip))).load(SECOND, value(&to.port().to_be_bytes())).then("nat", nat)
    }

    pub fn masquerade(self) -> Rule {
        self.then("masq", fields())
    }

    /// For TCP.
    pub fn reset(self) -> Rule {
        self.then("reject", fields().big(1, REJECT_WITH_RESET))
    }

    pub fn jump(self, chain: &str) -> Rule {
        self.load(VERDICT, fields().nest(2, fields().big(1, JUMP).text(2, chain)))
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
