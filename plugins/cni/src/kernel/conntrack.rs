//! Tracked connections. The numbers are those of `linux/netfilter/nfnetlink_conntrack.h`.

use std::net::{IpAddr, SocketAddr};

use nix::errno::Errno;
use nix::sys::socket::SockProtocol;

use super::netlink::{Attributes, Body, Socket, unless};

pub const UDP: u8 = 17;

const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const ZONE: u16 = 18;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const V4_SOURCE: u16 = 1;
const V4_DESTINATION: u16 = 2;
const V6_SOURCE: u16 = 3;
const V6_DESTINATION: u16 = 4;
const PROTOCOL_NUMBER: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;

/// One direction of a connection.
#[derive(Clone, Copy)]
struct Tuple<'a>(Attributes<'a>);

impl Tuple<'_> {
    fn source(self) -> Option<IpAddr> {
        self.0.nested(TUPLE_IP).ip(V4_SOURCE).or(self.0.nested(TUPLE_IP).ip(V6_SOURCE))
    }

    fn destination(self) -> Option<IpAddr> {
        self.0.nested(TUPLE_IP).ip(V4_DESTINATION).or(self.0.nested(TUPLE_IP).ip(V6_DESTINATION))
    }

    fn udp_port(self, which: u16) -> Option<u16> {
        let ports = self.0.nested(TUPLE_PROTOCOL);
        ports.array(which).filter(|_| ports.array(PROTOCOL_NUMBER) == Some([UDP])).map(u16::from_be_bytes)
    }
}

/// Forgets the UDP flows that `is_stale` picks, by where their first packet was bound and where it was sent instead.
pub fn forget_udp(family: u8, is_stale: impl Fn(SocketAddr, SocketAddr) -> bool) -> nix::Result<()> {
    forget(family, |original, reply| {
        let bound_for = SocketAddr::new(original.destination()?, original.udp_port(DESTINATION_PORT)?);
        Some(is_stale(bound_for, SocketAddr::new(reply.source()?, reply.udp_port(SOURCE_PORT)?)))
    })
}

/// Forgets every connection that has one of these addresses at either end.
pub fn forget_all_of(addresses: &[IpAddr]) -> nix::Result<()> {
    const ANY_FAMILY: u8 = 0;
    forget(ANY_FAMILY, |original, reply| {
        Some([original.source()?, reply.source()?].iter().any(|it| addresses.contains(it)))
    })
}

fn forget(family: u8, is_stale: impl Fn(Tuple, Tuple) -> Option<bool>) -> nix::Result<()> {
    let socket = Socket::open(SockProtocol::NetlinkNetFilter)?;
    let header = |family| Body::after(&[&[family, 0, 0, 0]]);
    let removal = |body: &[u8]| {
        let all = Attributes::after(4, body);
        is_stale(Tuple(all.nested(ORIGINAL)), Tuple(all.nested(REPLY)))?.then_some(())?;
        let named = header(*body.first()?).nest(ORIGINAL, Body::after(&[all.bytes(ORIGINAL)?]));
        Some(named.with(all.bytes(ZONE), |it, zone| it.bytes(ZONE, zone)))
    };
    let stale = socket.dump(GET, header(family), removal)?;
    stale.into_iter().try_for_each(|flow| unless(Errno::ENOENT, socket.change(DELETE, 0, flow)))
}
