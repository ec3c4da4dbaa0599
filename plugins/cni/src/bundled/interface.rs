//! The pod's interface, as `bridge`, `ptp` and `macvlan` all make, address, check and remove it.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::outcome::Outcome;
use super::request::{Request, digest};
use crate::error::{BAD_ENVIRONMENT, Context, Error, OTHER};
use crate::kernel::link::{Kind, Link, Mac, Settings, Stack};
use crate::kernel::namespace::{Namespace, set_sysctl};
use crate::kernel::route::{DAD_FAILED, NO_DAD, Route, SCOPE_LINK, TENTATIVE};

/// How long a link may take to carry traffic, or an address to prove unique.
const PATIENCE: Duration = Duration::from_secs(10);

/// Both sides of an attachment.
pub struct Ends<'a> {
    pub host: Stack,
    pub pod: Stack,
    pub namespace: Namespace,
    pub ifname: &'a str,
}

/// Derived from the attachment, so that DEL finds the pair when it is given no namespace.
fn veth_name(request: &Request) -> Result<String, Error> {
    Ok(format!("veth{}", digest(&request.label()?, 11)))
}

impl<'a> Ends<'a> {
    pub fn open(request: &Request<'a>) -> Result<Self, Error> {
        let namespace = request.namespace()?;
        Ok(Ends { host: Stack::here()?, pod: namespace.stack()?, namespace, ifname: request.call.ifname })
    }

    /// The same, for an ADD that is about to make the pod's interface.
    pub fn vacant(request: &Request<'a>) -> Result<Self, Error> {
        let ends = Ends::open(request)?;
        match ends.pod.find(ends.ifname)? {
            Some(_) => Err(Error::new(BAD_ENVIRONMENT, format!("CNI_IFNAME: the pod has {} already", ends.ifname))),
            None => Ok(ends),
        }
    }

    /// Returns the host's end. Both are down.
    pub fn make_veth(&self, request: &Request, host: Settings, mac: Option<Mac>) -> Result<Link, Error> {
        let name = veth_name(request)?;
        let settings = Settings { mac, mtu: host.mtu, namespace: Some(&self.namespace), ..Settings::default() };
        // With an address of its own, udev does not give it another after the result has named it.
        let host = Settings { mac: Some(Mac::random()), ..host };
        let made = self.host.create(&name, Kind::Veth { peer: self.ifname, settings }, host);
        made.context(format_args!("making the veth pair {name} and {}", self.ifname))?;
        // A pod must not become the host's router. The setting is missing where there is no IPv6.
        let _ = set_sysctl(&format!("ipv6/conf/{name}/accept_ra"), "0");
        self.host.link(&name)
    }

    /// Sets those that the kernel has and allows, of the interface's sysctls that only tune it.
    pub fn prefer(&self, settings: &[(&str, &str, &str)]) -> Result<(), Error> {
        let ifname = self.ifname;
        self.namespace.enter(|| {
            for (family, name, value) in settings {
                let _ = set_sysctl(&format!("{family}/conf/{ifname}/{name}"), value);
            }
            Ok(())
        })
    }

    /// Puts the addresses on the pod's interface, and brings it up.
    pub fn address(&self, link: &Link, outcome: &Outcome, flags: u32) -> Result<(), Error> {
        let has_ipv6 = outcome.ips.iter().any(|ip| ip.address.addr().is_ipv6());
        if has_ipv6 {
            let settings = [("lo", "disable_ipv6", "0"), (self.ifname, "disable_ipv6", "0")];
            let mut settings = settings.into_iter().chain([(self.ifname, "keep_addr_on_down", "1")]);
            let set = |(link, name, value)| set_sysctl(&format!("ipv6/conf/{link}/{name}"), value);
            self.namespace.enter(|| settings.try_for_each(set))?;
        }
        outcome.ips.iter().try_for_each(|ip| self.pod.add_address(link, ip.address, flags))?;
        self.pod.set(link, Settings::up())?;
        if !has_ipv6 {
            return Ok(());
        }
        // Even with no test for duplicates, the kernel takes a moment to start using an address.
        let is_waited_for = |ip: IpAddr| flags & NO_DAD == 0 || outcome.ips.iter().any(|it| it.address.addr() == ip);
        wait(&format!("the IPv6 addresses of {} are still tentative", link.name), || {
            let all = self.pod.addresses_of(link)?;
            match all.iter().find(|it| it.flags & DAD_FAILED != 0) {
                Some(it) => Err(Error::new(OTHER, format!("another host on the link has the address {}", it.net))),
                None => Ok(!all.iter().any(|it| it.flags & TENTATIVE != 0 && is_waited_for(it.net.addr()))),
            }
        })
    }

    pub fn route(&self, link: &Link, outcome: &Outcome) -> Result<(), Error> {
        outcome.routes.iter().try_for_each(|route| self.pod.add_route(link, &with_gateway(route, outcome), None))
    }

    /// Waits for both ends of the pair, whose first packets would be lost before.
    pub fn await_carrier(&self, host_end: &Link) -> Result<(), Error> {
        wait(&format!("{} has no carrier", host_end.name), || {
            Ok(self.host.link(&host_end.name)?.carries_traffic && self.pod.link(self.ifname)?.carries_traffic)
        })
    }

    /// The host's end of the pod's veth pair.
    pub fn peer(&self) -> Result<Link, Error> {
        let link = self.pod.link(self.ifname)?;
        let peer = link.parent.filter(|_| link.kind == "veth").map_or(Ok(None), |index| self.host.numbered(index))?;
        let peer = peer.filter(|peer| peer.kind == "veth" && peer.parent == Some(link.index));
        peer.ok_or_else(|| Error::new(OTHER, format!("{} has no veth peer on the host", self.ifname)))
    }

    /// Holds the pod's interface, addresses and routes against the result of ADD.
    pub fn check(&self, kind: &str, previous: &Outcome) -> Result<Link, Error> {
        let ifname = self.ifname;
        let link = self.pod.link(self.ifname)?;
        let wrong = |cause: String| Err(Error::new(OTHER, cause));
        let Some(stated) = previous.interfaces.iter().find(|it| it.is_in_pod(ifname)) else {
            return wrong(format!("prevResult lacks the pod's {ifname}"));
        };
        if link.kind != kind {
            return wrong(format!("{ifname} is not a {kind}"));
        }
        if !stated.mac.is_empty() && stated.mac.parse().ok() != link.mac {
            return wrong(format!("{ifname} no longer has the Ethernet address {}", stated.mac));
        }
        let addresses = self.pod.addresses_of(&link)?;
        if let Some(ip) = previous.ips_of(ifname).find(|ip| !addresses.iter().any(|it| it.net == ip.address)) {
            return wrong(format!("{ifname} lacks the address {}", ip.address));
        }
        let routes = self.pod.routes()?;
        let is_there = |wanted: &Route| {
            let mut alike =
                routes.iter().filter(|(it, _)| it.dst == wanted.dst.trunc() && it.table() == wanted.table());
            alike.any(|(it, link)| wanted.gw.is_none() || link.is_none() || it.gw == wanted.gw)
        };
        match previous.routes.iter().find(|route| !is_there(route)) {
            Some(route) => wrong(format!("the pod lacks its route to {}", route.dst)),
            None => Ok(link),
        }
    }
}

/// A route that names no gateway takes the first of its family, unless its scope says that it needs none.
fn with_gateway(route: &Route, outcome: &Outcome) -> Route {
    let mut gateways = outcome.ips.iter().filter_map(|ip| ip.gateway);
    let usual = gateways.find(|ip| ip.is_ipv4() == route.dst.addr().is_ipv4());
    Route { gw: route.gw.or(usual.filter(|_| route.scope.is_none_or(|scope| scope < SCOPE_LINK))), ..route.clone() }
}

pub fn wait(complaint: &str, is_done: impl Fn() -> Result<bool, Error>) -> Result<(), Error> {
    let start = Instant::now();
    let mut pause = Duration::from_micros(200);
    while !is_done()? {
        if start.elapsed() > PATIENCE {
            return Err(Error::new(OTHER, format!("{complaint} after {} s", PATIENCE.as_secs())));
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
    Ok(())
}

pub fn enable_forwarding(like: IpAddr) -> Result<(), Error> {
    set_sysctl(if like.is_ipv4() { "ipv4/ip_forward" } else { "ipv6/conf/all/forwarding" }, "1")
}

/// Removes the pod's interface, whoever made it, if it is of this kind.
pub fn remove(request: &Request, kind: &str) -> Result<(), Error> {
    if let Some(namespace) = Namespace::if_present(request.call.netns)? {
        namespace.stack()?.remove(request.call.ifname, kind)?;
    }
    Stack::here()?.remove(&veth_name(request)?, kind)
}
