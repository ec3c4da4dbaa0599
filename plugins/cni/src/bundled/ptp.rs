//! `ptp`: a veth pair for each pod, with the host as the router between them.

use std::net::IpAddr;

use super::interface::{self, Ends};
use super::ipam::{self, Ipam};
use super::outcome::{self, Interface, Outcome};
use super::request::Request;
use super::{Program, masquerade};
use crate::error::{BAD_CONFIG, Error};
use crate::json::Object;
use crate::kernel::link::Settings;
use crate::kernel::namespace::set_sysctl;
use crate::kernel::route::{NO_DAD, NO_PREFIX_ROUTE, Route, SCOPE_HOST, SCOPE_LINK};
use crate::record::Key;

pub const PROGRAM: Program =
    Program { name: "ptp", add, check, del, read: |it| Config::read(it).map(drop), calls_ipam: true, gc };

struct Config {
    masquerade: bool,
    mtu: Option<u32>,
    dns: Option<Object>,
}

impl Config {
    fn read(request: &Request) -> Result<Config, Error> {
        let mut top = request.fields();
        let masquerade = masquerade::is_wanted(&mut top)?;
        let config = Config { masquerade, mtu: top.positive("mtu")?, dns: outcome::dns(&mut top)? };
        Ipam::named_in(request)?.ok_or_else(|| top.bad("ipam.type", "missing"))?;
        top.skip(&["ipam"]);
        top.finish();
        Ok(config)
    }
}

fn add(request: &Request) -> Result<Outcome, Error> {
    let config = Config::read(request)?;
    let ends = Ends::vacant(request)?;
    ipam::with_addresses(request, detach, |given| connect(request, &config, &ends, given))
}

fn connect(request: &Request, config: &Config, ends: &Ends, mut outcome: Outcome) -> Result<Outcome, Error> {
    let host_end = ends.make_veth(request, Settings { mtu: config.mtu, ..Settings::default() }, None)?;
    let link = ends.pod.link(ends.ifname)?;
    // The host forwards no IPv6 to the pod while its own link-local address is being tested.
    let _ = set_sysctl(&format!("ipv6/conf/{}/accept_dad", host_end.name), "0");
    ends.host.set(&host_end, Settings::up())?;
    // The rest of the subnet is behind the gateway, not on this link.
    ends.address(&link, &outcome, NO_DAD | NO_PREFIX_ROUTE)?;
    ends.await_carrier(&host_end)?;
    for ip in &outcome.ips {
        let missing = || Error::new(BAD_CONFIG, format!("ipam: the address {} has no gateway", ip.address));
        let own = ip.address.addr();
        let gateway = ip.gateway.ok_or_else(missing)?;
        let direct = |to: IpAddr, scope| Route { scope: Some(scope), ..Route::to(to.into(), None) };
        ends.pod.add_route(&link, &direct(gateway, SCOPE_LINK), Some(own))?;
        ends.pod.add_route(&link, &Route::to(ip.address, Some(gateway)), Some(own))?;
        ends.host.add_address(&host_end, gateway.into(), NO_DAD)?;
        ends.host.add_route(&host_end, &direct(own, SCOPE_HOST), None)?;
        interface::enable_forwarding(own)?;
    }
    ends.route(&link, &outcome)?;
    outcome.attach(vec![Interface::of(&host_end, ""), Interface::of(&link, request.call.netns)]);
    if config.masquerade {
        masquerade::add(request, &outcome)?;
    }
    Ok(Outcome { dns: config.dns.clone().or(outcome.dns), ..outcome })
}

fn check(request: &Request) -> Result<(), Error> {
    let config = Config::read(request)?;
    let previous = request.previous()?;
    let ends = Ends::open(request)?;
    ipam::forward(request)?;
    ends.check("veth", &previous)?;
    ends.peer()?;
    if config.masquerade { masquerade::check(request, &previous) } else { Ok(()) }
}

fn detach(request: &Request) -> Result<(), Error> {
    Error::gather([interface::remove(request, "veth"), masquerade::del(request)])
}

fn del(request: &Request) -> Result<(), Error> {
    detach(request).and_then(|()| ipam::forward(request))
}

fn gc(request: &Request, valid: &[Key]) -> Result<(), Error> {
    Error::gather([masquerade::gc(request, valid), ipam::forward(request)])
}
