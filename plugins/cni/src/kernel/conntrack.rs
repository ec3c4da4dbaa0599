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

/// Forgets the UDP flows that `is_stale` picks, by where their first packet was bound and where it was sent instead.
pub fn forget_udp(family: u8, is_stale: impl Fn(SocketAddr, SocketAddr) -> bool) -> nix::Result<()> {
    let socket = Socket::open(SockProtocol::NetlinkNetFilter)?;
    let header = || Body::after(&[&[family, 0, 0, 0]]);
    let removal = |body: &[u8]| {
        let all = Attributes::after(4, body);
        let ips = all.nested(ORIGINAL).nested(TUPLE_IP);
        let ports = all.nested(ORIGINAL).nested(TUPLE_PROTOCOL);
        let ip: IpAddr = ips.ip(V4_DESTINATION).or(ips.ip(V6_DESTINATION))?;
        let port = u16::from_be_bytes(ports.array(DESTINATION_PORT)?);
        let tuple = all.bytes(ORIGINAL).filter(|_| ports.array(PROTOCOL_NUMBER) == Some([UDP]))?;
        let named = || header().nest(ORIGINAL, Body::after(&[tuple])).with(all.bytes(ZONE), |it, z| it.bytes(ZONE, z));
        let answers = all.nested(REPLY).nested(TUPLE_IP);
        let other_port = u16::from_be_bytes(all.nested(REPLY).nested(TUPLE_PROTOCOL).array(SOURCE_PORT)?);
        let sent_to = SocketAddr::new(answers.ip(V4_SOURCE).or(answers.ip(V6_SOURCE))?, other_port);
        is_stale(SocketAddr::new(ip, port), sent_to).then(named)
    };
    let stale = socket.dump(GET, header(), removal)?;
    stale.into_iter().try_for_each(|flow| unless(Errno::ENOENT, socket.change(DELETE, 0, flow)))
}
