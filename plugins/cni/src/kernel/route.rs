//! Addresses and routes. The numbers are those of `linux/if_addr.h` and `linux/rtnetlink.h`.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use nix::errno::Errno;
use nix::libc::{
    IPPROTO_TCP, RTM_DELADDR, RTM_DELROUTE, RTM_DELRULE, RTM_GETADDR, RTM_GETROUTE, RTM_NEWADDR, RTM_NEWROUTE,
    RTM_NEWRULE,
};
use serde::{Deserialize, Serialize};

use super::link::{Link, Stack};
use super::netlink::{Attributes, Body, CREATE, EXCLUSIVE, REPLACE, at, family, unless};
use crate::error::{Context, Error};

pub const NO_DAD: u32 = 0x2;
pub const DAD_FAILED: u32 = 0x8;
pub const TENTATIVE: u32 = 0x40;
pub const NO_PREFIX_ROUTE: u32 = 0x200;
pub const MAIN_TABLE: u32 = 254;
pub const SCOPE_LINK: u8 = 253;
pub const SCOPE_HOST: u8 = 254;

const ADDRESS_PEER: u16 = 1;
const ADDRESS_LOCAL: u16 = 2;
const ADDRESS_BROADCAST: u16 = 4;
const ADDRESS_LIFE: u16 = 6;
const ADDRESS_FLAGS: u16 = 8;
const DESTINATION: u16 = 1;
const DEVICE: u16 = 4;
const GATEWAY: u16 = 5;
const PRIORITY: u16 = 6;
const SOURCE: u16 = 7;
const METRICS: u16 = 8;
const TABLE: u16 = 15;
const VIA: u16 = 18;
const METRIC_MTU: u16 = 2;
const METRIC_ADVMSS: u16 = 8;
const PROTOCOL_BOOT: u8 = 3;
const UNICAST: u8 = 1;
const LOCAL: u8 = 2;
/// These are of `linux/fib_rules.h`, where the destination, the priority and the table have a route's numbers.
const RULE_INPUT_NAME: u16 = 3;
const RULE_PROTOCOL: u16 = 22;
const RULE_PORTS: u16 = 24;
const LOOK_IN_TABLE: u8 = 1;

pub struct Address {
    pub link: u32,
    pub net: IpNet,
    pub flags: u32,
}

/// A route, with the fields that CNI gives one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub dst: IpNet,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gw: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mtu: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advmss: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub table: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scope: Option<u8>,
}

impl Route {
    pub fn to(dst: IpNet, gw: Option<IpAddr>) -> Route {
        Route { dst, gw, ..Route::default() }
    }

    pub fn table(&self) -> u32 {
        self.table.filter(|&table| table != 0).unwrap_or(MAIN_TABLE)
    }
}

/// A route of the main table, of any type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub dst: IpNet,
    pub gw: Option<IpAddr>,
    /// None for one that leads nowhere, or has several next hops.
    pub link: Option<u32>,
    /// The number by which its maker knows it.
    pub protocol: u8,
}

impl Entry {
    fn body(&self) -> Body {
        let header =
            [family(self.dst.addr()), self.dst.prefix_len(), 0, 0, MAIN_TABLE as u8, self.protocol, 0, UNICAST];
        Body::after(&[&header, &[0; 4]])
            .ip(DESTINATION, self.dst.addr())
            .with(self.gw, |body, ip| body.ip(GATEWAY, ip))
            .with(self.link, |body, link| body.number(DEVICE, link))
    }
}

/// The destination of a route that the kernel lists, if it is of IPv4 or IPv6.
fn destination(body: &[u8]) -> Option<IpNet> {
    let [family, prefix] = at(body, 0)?;
    let any = match family {
        2 => IpAddr::from([0_u8; 4]),
        10 => IpAddr::from([0_u8; 16]),
        _ => return None,
    };
    IpNet::new(Attributes::after(12, body).ip(DESTINATION).unwrap_or(any), prefix).ok()
}

/// The prefix that holds every address of one's family.
pub fn everywhere(ip: IpAddr) -> IpNet {
    IpNet::new(ip, 0).map(|net| net.trunc()).unwrap_or_default()
}

/// A rule that sends packets to a table. Its priority is the table's number.
fn rule_body(ip: IpAddr, prefix: u8, table: u32) -> Body {
    let header = [family(ip), prefix, 0, 0, 0, 0, 0, LOOK_IN_TABLE];
    Body::after(&[&header, &[0; 4]]).number(PRIORITY, table).number(TABLE, table)
}

fn address_body(link: &Link, net: IpNet, scope: u8) -> Body {
    let header = [family(net.addr()), net.prefix_len(), 0, scope];
    Body::after(&[&header, &link.index.to_ne_bytes()]).ip(ADDRESS_LOCAL, net.addr()).ip(ADDRESS_PEER, net.addr())
}

impl Stack {
    pub fn addresses(&self) -> Result<Vec<Address>, Error> {
        let read = |body: &[u8]| {
            let [_, prefix, flags] = at(body, 0)?;
            let all = Attributes::after(8, body);
            let net = IpNet::new(all.ip(ADDRESS_LOCAL).or(all.ip(ADDRESS_PEER))?, prefix).ok()?;
            Some(Address { link: u32::from_ne_bytes(at(body, 4)?), net, flags: flags.into() })
        };
        self.0.dump(RTM_GETADDR, Body::after(&[&[0; 8]]), read).context("listing addresses")
    }

    pub fn addresses_of(&self, link: &Link) -> Result<Vec<Address>, Error> {
        Ok(self.addresses()?.into_iter().filter(|it| it.link == link.index).collect())
    }

    pub fn add_address(&self, link: &Link, net: IpNet, flags: u32) -> Result<(), Error> {
        let is_v4 = net.addr().is_ipv4();
        let body = address_body(link, net, 0)
            .number(ADDRESS_FLAGS, if is_v4 { flags & !NO_DAD } else { flags })
            .with((is_v4 && net.prefix_len() < 31).then(|| net.broadcast()), |it, ip| it.ip(ADDRESS_BROADCAST, ip));
        let outcome = self.0.change(RTM_NEWADDR, CREATE | EXCLUSIVE, body);
        unless(Errno::EEXIST, outcome).context(format_args!("adding address {net} to {}", link.name))
    }

    /// Adds an address that the kernel never chooses as a source, so that no other program takes it for its own.
    pub fn add_unchosen_address(&self, link: &Link, ip: IpAddr) -> Result<(), Error> {
        // It is preferred for no time, and valid for ever.
        let deprecated = [0, u32::MAX, 0, 0].map(u32::to_ne_bytes).concat();
        let body = match ip {
            IpAddr::V4(_) => address_body(link, ip.into(), SCOPE_HOST),
            IpAddr::V6(_) => {
                address_body(link, ip.into(), 0).number(ADDRESS_FLAGS, NO_DAD).bytes(ADDRESS_LIFE, &deprecated)
            }
        };
        self.0.change(RTM_NEWADDR, CREATE | REPLACE, body).context(format_args!("adding address {ip} to {}", link.name))
    }

    /// Has the host's own TCP connections to `target` delivered to the host, from `source`, unless a table with a lower
    /// number has a route for them.
    pub fn deliver_here(&self, loopback: &Link, table: u32, target: SocketAddr, source: IpAddr) -> Result<(), Error> {
        let ip = target.ip();
        let prefix = IpNet::from(ip).prefix_len();
        let header = [family(ip), prefix, 0, 0, 0, PROTOCOL_BOOT, SCOPE_HOST, LOCAL];
        let route = Body::after(&[&header, &[0; 4]]).ip(DESTINATION, ip).ip(SOURCE, source);
        let route = route.number(DEVICE, loopback.index).number(TABLE, table);
        self.0.change(RTM_NEWROUTE, CREATE | REPLACE, route).context(format_args!("adding a local route to {ip}"))?;
        let rule = rule_body(ip, prefix, table).ip(DESTINATION, ip).text(RULE_INPUT_NAME, &loopback.name);
        let rule =
            rule.bytes(RULE_PROTOCOL, &[IPPROTO_TCP as u8]).bytes(RULE_PORTS, &target.port().to_ne_bytes().repeat(2));
        self.0.change(RTM_NEWRULE, CREATE, rule).context(format_args!("adding a routing rule for {target}"))
    }

    /// Removes a table's routes, and the rules that [`Self::deliver_here`] made for it.
    pub fn remove_table(&self, table: u32) -> Result<(), Error> {
        for any in [IpAddr::from([0_u8; 4]), IpAddr::from([0_u8; 16])] {
            // Each call removes one, until none is left or the kernel turns out to lack the family.
            while self.0.change(RTM_DELRULE, 0, rule_body(any, 0, table)).is_ok() {}
        }
        let is_its = |body: &[u8]| Attributes::after(12, body).number(TABLE) == Some(table);
        let own =
            self.0.dump(RTM_GETROUTE, Body::after(&[&[0; 12]]), |body| is_its(body).then(|| Body::after(&[body])));
        let remove = |route| unless(Errno::ESRCH, self.0.change(RTM_DELROUTE, 0, route));
        own.and_then(|all| all.into_iter().try_for_each(remove)).context(format_args!("emptying routing table {table}"))
    }

    pub fn remove_address(&self, link: &Link, net: IpNet) -> Result<(), Error> {
        let outcome = self.0.change(RTM_DELADDR, 0, address_body(link, net, 0));
        unless(Errno::EADDRNOTAVAIL, outcome).context(format_args!("removing address {net} from {}", link.name))
    }

    /// Goes beside other routes to the same place. The very same route is no error.
    pub fn add_route(&self, link: &Link, route: &Route, source: Option<IpAddr>) -> Result<(), Error> {
        let dst = route.dst.trunc();
        let scope = route.scope.unwrap_or(0);
        let metrics = Body::default()
            .with(route.mtu, |metrics, mtu| metrics.number(METRIC_MTU, mtu))
            .with(route.advmss, |metrics, size| metrics.number(METRIC_ADVMSS, size));
        let header = [family(dst.addr()), dst.prefix_len(), 0, 0, 0, PROTOCOL_BOOT, scope, UNICAST];
        let body = Body::after(&[&header, &[0; 4]])
            .ip(DESTINATION, dst.addr())
            .number(DEVICE, link.index)
            .number(TABLE, route.table())
            .with(route.gw, |body, ip| body.ip(GATEWAY, ip))
            .with(source, |body, ip| body.ip(SOURCE, ip))
            .with(route.priority, |body, priority| body.number(PRIORITY, priority))
            .with(route.mtu.or(route.advmss), |body, _| body.nest(METRICS, metrics));
        let via = route.gw.map(|ip| format!(" via {ip}")).unwrap_or_default();
        // The kernel would read the first four bytes of an IPv6 gateway as an IPv4 one.
        let outcome = match route.gw.is_some_and(|ip| ip.is_ipv4() != dst.addr().is_ipv4()) {
            true => Err(Errno::EAFNOSUPPORT),
            false => self.0.change(RTM_NEWROUTE, CREATE, body),
        };
        unless(Errno::EEXIST, outcome).context(format_args!("adding a route to {dst}{via} on {}", link.name))
    }

    /// Unicast routes, IPv4 first. One with several next hops has neither a gateway nor a link.
    pub fn routes(&self) -> Result<Vec<(Route, Option<u32>)>, Error> {
        let read = |body: &[u8]| {
            let [kind] = at(body, 7)?;
            let all = Attributes::after(12, body);
            let dst = destination(body).filter(|_| kind == UNICAST)?;
            Some((Route { table: all.number(TABLE), ..Route::to(dst, all.ip(GATEWAY)) }, all.number(DEVICE)))
        };
        self.0.dump(RTM_GETROUTE, Body::after(&[&[0; 12]]), read).context("listing routes")
    }

    pub fn main_table(&self) -> Result<Vec<Entry>, Error> {
        let read = |body: &[u8]| {
            let [table, protocol, _, kind] = at(body, 4)?;
            let all = Attributes::after(12, body);
            let dst = destination(body).filter(|_| u32::from(table) == MAIN_TABLE)?;
            // A gateway of the other family is no less a gateway.
            let link = all.number(DEVICE).filter(|_| kind == UNICAST && all.bytes(VIA).is_none());
            Some(Entry { dst, gw: all.ip(GATEWAY), link, protocol })
        };
        self.0.dump(RTM_GETROUTE, Body::after(&[&[0; 12]]), read).context("listing routes")
    }

    /// Fails where another route has its place.
    pub fn add_entry(&self, entry: &Entry) -> Result<(), Error> {
        let outcome = self.0.change(RTM_NEWROUTE, CREATE | EXCLUSIVE, entry.body());
        outcome.context(format_args!("adding a route to {}", entry.dst))
    }

    /// The kernel matches the protocol too, so it takes nobody else's route.
    pub fn remove_entry(&self, entry: &Entry) -> Result<(), Error> {
        let outcome = self.0.change(RTM_DELROUTE, 0, entry.body());
        unless(Errno::ESRCH, outcome).context(format_args!("removing the route to {}", entry.dst))
    }

    /// The link by which packets for an address leave, if any do.
    pub fn link_towards(&self, ip: IpAddr) -> Result<Option<Link>, Error> {
        let question = Body::after(&[&[family(ip), IpNet::from(ip).prefix_len()], &[0; 10]]).ip(DESTINATION, ip);
        let index = self.0.get(RTM_GETROUTE, question).ok().and_then(|it| Attributes::after(12, &it).number(DEVICE));
        index.map_or(Ok(None), |index| self.numbered(index))
    }
}
