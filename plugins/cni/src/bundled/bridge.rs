//! `bridge`: joins a pod to a bridge on the host, which may be its gateway.

use ipnet::IpNet;
use nix::errno::Errno;

use super::firewall::{self, Place};
use super::interface::{self, Ends};
use super::ipam::{self, Ipam};
use super::outcome::{self, Interface, Outcome};
use super::request::Request;
use super::vlan::{self, Vlans};
use super::{Program, masquerade, range};
use crate::error::{Context, Error, OTHER};
use crate::json::Object;
use crate::kernel::link::{Kind, Link, Mac, PROMISCUOUS, Settings, Stack, UP};
use crate::kernel::namespace::set_sysctl;
use crate::kernel::netlink::unless;
use crate::kernel::nftables::{BRIDGE, Hook};
use crate::kernel::route::{NO_DAD, Route, everywhere};
use crate::kernel::rule::{Rule, Test};
use crate::record::{Key, is_interface_name};

pub const PROGRAM: Program =
    Program { name: "bridge", add, check, del, read: |it| Config::read(it).map(drop), calls_ipam: true, gc };

const SPOOF_CHECK: Place =
    Place { family: BRIDGE, name: "spoof_check", hook: Hook { kind: "filter", number: 0, priority: -300 } };

struct Config {
    bridge: String,
    is_gateway: bool,
    is_default_gateway: bool,
    force_address: bool,
    masquerade: bool,
    mtu: Option<u32>,
    hairpin: bool,
    promiscuous: bool,
    isolated: bool,
    spoof_check: bool,
    dad: bool,
    stays_down: bool,
    has_ipam: bool,
    vlans: Vlans,
    mac: Option<Mac>,
    dns: Option<Object>,
}

impl Config {
    fn read(request: &Request) -> Result<Config, Error> {
        let mut top = request.fields();
        let is_default_gateway = top.or_default("isDefaultGateway")?;
        let macs = [request.runtime_config()?.parsed("mac")?, request.conventional_args()?.parsed("mac")?];
        let config = Config {
            bridge: top.parsed("bridge")?.unwrap_or("cni0".into()),
            is_gateway: top.or_default::<bool>("isGateway")? || is_default_gateway,
            is_default_gateway,
            force_address: top.or_default("forceAddress")?,
            masquerade: masquerade::is_wanted(&mut top)?,
            mtu: top.positive("mtu")?,
            hairpin: top.or_default("hairpinMode")?,
            promiscuous: top.or_default("promiscMode")?,
            isolated: top.or_default("portIsolation")?,
            spoof_check: top.or_default("macspoofchk")?,
            dad: top.or_default("enabledad")?,
            stays_down: top.or_default("disableContainerInterface")?,
            has_ipam: Ipam::named_in(request)?.is_some(),
            vlans: Vlans::read(&mut top)?,
            mac: macs.into_iter().flatten().next().or(request.mac_argument()?),
            dns: outcome::dns(&mut top)?,
        };
        if !is_interface_name(&config.bridge) {
            return Err(top.bad("bridge", format!("{:?} is not an interface name", config.bridge)));
        }
        if config.vlans.gateway_name(&config.bridge).is_some_and(|name| config.is_gateway && !is_interface_name(&name))
        {
            return Err(top.bad("bridge", format!("{:?} is too long to name its VLAN's gateway after", config.bridge)));
        }
        if config.hairpin && config.promiscuous {
            return Err(top.bad("hairpinMode", "cannot be set together with promiscMode"));
        }
        if config.has_ipam && config.stays_down {
            return Err(top.bad("disableContainerInterface", "cannot be set together with ipam"));
        }
        top.skip(&["ipam"]);
        top.finish();
        Ok(config)
    }
}

fn add(request: &Request) -> Result<Outcome, Error> {
    let config = Config::read(request)?;
    let ends = Ends::vacant(request)?;
    let bridge = ensure_bridge(&ends.host, &config)?;
    // `dhcp` asks for its address through the interface.
    let (port, link) = plug_in(request, &config, &ends, &bridge).map_err(|error| error.undone(detach(request)))?;
    ipam::with_addresses(request, detach, |given| join(request, &config, &ends, [&bridge, &port, &link], given))
}

fn ensure_bridge(host: &Stack, config: &Config) -> Result<Link, Error> {
    let name = &config.bridge;
    let filters_vlans = config.vlans.are_used();
    if host.find(name)?.is_none() {
        // With no address of its own, a bridge takes its lowest port's, which changes as pods come and go.
        let settings = Settings { mtu: config.mtu, mac: Some(Mac::random()), ..Settings::default() };
        let made = host.create(name, Kind::Bridge { filters_vlans }, settings);
        let with = if filters_vlans { " with VLAN filtering" } else { "" };
        unless(Errno::EEXIST, made).context(format_args!("making {name}{with}"))?;
    }
    let bridge = host.link(name)?;
    if bridge.kind != "bridge" {
        return Err(Error::new(OTHER, format!("bridge: the interface {name} is not a bridge")));
    }
    // Turning that on could cut off the bridge's other ports, and with it off no VLAN keeps pods apart.
    if filters_vlans && !bridge.filters_vlans {
        return Err(Error::new(OTHER, format!("bridge: {name} exists with vlan_filtering off, so it has no VLANs")));
    }
    // The setting is missing where there is no IPv6.
    let _ = set_sysctl(&format!("ipv6/conf/{name}/accept_ra"), "0");
    let raise = UP | if config.promiscuous { PROMISCUOUS } else { 0 };
    if bridge.flags & raise != raise {
        host.set(&bridge, Settings { raise, ..Settings::default() })?;
    }
    Ok(bridge)
}

/// Returns the bridge's port, which is up, and the pod's interface, which is down.
fn plug_in(request: &Request, config: &Config, ends: &Ends, bridge: &Link) -> Result<(Link, Link), Error> {
    let settings = Settings { mtu: config.mtu, master: Some(bridge.index), ..Settings::default() };
    let port = ends.make_veth(request, settings, config.mac)?;
    let link = ends.pod.link(ends.ifname)?;
    if config.hairpin || config.isolated {
        ends.host.set_bridge_port(&port, config.hairpin, config.isolated)?;
    }
    if config.spoof_check {
        firewall::install(request, &spoof_rules(&port, &link))?;
    }
    config.vlans.admit(&ends.host, &port)?;
    ends.host.set(&port, Settings::up())?;
    if config.has_ipam {
        let dad = if config.dad { "1" } else { "0" };
        ends.prefer(&[("ipv6", "accept_dad", dad), ("ipv4", "arp_notify", "1")])?;
    }
    if config.dad {
        // A port in hairpin mode sends the pod's own probes back to it.
        ends.prefer(&[("ipv6", "enhanced_dad", "1")])?;
    }
    Ok((port, link))
}

fn join(
    request: &Request,
    config: &Config,
    ends: &Ends,
    [bridge, port, link]: [&Link; 3],
    mut outcome: Outcome,
) -> Result<Outcome, Error> {
    let mut in_vlan = None;
    if config.is_gateway && config.has_ipam {
        in_vlan = vlan::ensure_gateway(&ends.host, bridge, &config.vlans)?;
        name_gateways(&mut outcome, config.is_default_gateway);
        serve_as_gateway(&ends.host, in_vlan.as_ref().unwrap_or(bridge), &outcome, config.force_address)?;
    }
    if !config.stays_down {
        ends.address(link, &outcome, if config.dad { 0 } else { NO_DAD })?;
        ends.route(link, &outcome)?;
        ends.await_carrier(port)?;
    }
    let on_host = [&ends.host.link(&bridge.name)?, port].map(|it| Interface::of(it, ""));
    outcome.attach(on_host.into_iter().chain([Interface::of(link, request.call.netns)]).collect());
    outcome.interfaces.extend(in_vlan.map(|it| Interface::of(&it, "")));
    if config.masquerade {
        masquerade::add(request, &outcome)?;
    }
    Ok(Outcome { dns: config.dns.clone().or(outcome.dns), ..outcome })
}

fn spoof_rules(port: &Link, link: &Link) -> Vec<(Place, Rule)> {
    let rule = |mac| Rule::default().arrives_on(Test::Is, &port.name).source_mac(Test::IsNot, mac).discard();
    link.mac.map(|mac| (SPOOF_CHECK, rule(mac))).into_iter().collect()
}

/// Gives each address a gateway, and each family a default route through it if that is wanted.
fn name_gateways(outcome: &mut Outcome, is_default: bool) {
    for ip in &mut outcome.ips {
        let gateway = *ip.gateway.get_or_insert(range::first_host(ip.address));
        let all = everywhere(ip.address.addr());
        if is_default && !outcome.routes.iter().any(|route| route.dst == all && route.gw.is_some()) {
            outcome.routes.push(Route::to(all, Some(gateway)));
        }
    }
}

/// A bridge serves one IPv4 subnet, and any IPv6 subnets that do not overlap.
fn clashes(present: IpNet, wanted: IpNet) -> bool {
    (present.addr().is_ipv4() && wanted.addr().is_ipv4())
        || present.contains(&wanted.addr())
        || wanted.contains(&present.addr())
}

fn serve_as_gateway(host: &Stack, bridge: &Link, outcome: &Outcome, force: bool) -> Result<(), Error> {
    let gateways = outcome.ips.iter().filter_map(|ip| IpNet::new(ip.gateway?, ip.address.prefix_len()).ok());
    let wanted: Vec<IpNet> = gateways.collect();
    let present: Vec<IpNet> = host.addresses_of(bridge)?.iter().map(|it| it.net).collect();
    for &gateway in wanted.iter().filter(|it| !present.contains(it)) {
        for &other in present.iter().filter(|it| !wanted.contains(it) && clashes(**it, gateway)) {
            if !force {
                let cause = format!("{} has the address {other}, not {gateway}; forceAddress replaces it", bridge.name);
                return Err(Error::new(OTHER, cause));
            }
            host.remove_address(bridge, other)?;
        }
        host.add_address(bridge, gateway, NO_DAD)?;
        // Pods remember their gateway's Ethernet address, so one that someone else's bridge borrowed is made its own.
        host.set(bridge, Settings { mac: bridge.mac.filter(|mac| mac.0 != [0; 6]), ..Settings::default() })?;
    }
    wanted.iter().try_for_each(|gateway| interface::enable_forwarding(gateway.addr()))
}

fn check(request: &Request) -> Result<(), Error> {
    let config = Config::read(request)?;
    let previous = request.previous()?;
    let ends = Ends::open(request)?;
    ipam::forward(request)?;
    ends.check("veth", &previous)?;
    let bridge = ends.host.link(&config.bridge)?;
    let port = ends.peer()?;
    if port.master != Some(bridge.index) {
        return Err(Error::new(OTHER, format!("{} is not a port of {}", port.name, bridge.name)));
    }
    config.vlans.check(&ends.host, &bridge, &port)?;
    if config.promiscuous && bridge.flags & PROMISCUOUS == 0 {
        return Err(Error::new(OTHER, format!("{} is not promiscuous", bridge.name)));
    }
    if config.masquerade { masquerade::check(request, &previous) } else { Ok(()) }
}

fn detach(request: &Request) -> Result<(), Error> {
    let link = interface::remove(request, "veth");
    Error::gather([link, masquerade::del(request), firewall::uninstall(request, &[SPOOF_CHECK])])
}

/// The addresses go back last, once nothing uses them.
fn del(request: &Request) -> Result<(), Error> {
    detach(request).and_then(|()| ipam::forward(request))
}

fn gc(request: &Request, valid: &[Key]) -> Result<(), Error> {
    let spoof_checks = firewall::collect(request, &[SPOOF_CHECK], valid);
    Error::gather([spoof_checks, masquerade::gc(request, valid), ipam::forward(request)])
}
