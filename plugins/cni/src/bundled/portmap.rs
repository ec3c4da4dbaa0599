//! `portmap`: forwards ports of the host to a pod.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU16;

use ipnet::IpNet;
use serde_json::json;

use super::Program;
use super::fields::Fields;
use super::firewall::{self, OUTPUT, POSTROUTING, PREROUTING, Place};
use super::interface::Ends;
use super::leftovers::Leftovers;
use super::outcome::Outcome;
use super::request::Request;
use crate::error::{Context, Error};
use crate::kernel::conntrack::{self, UDP};
use crate::kernel::link::Stack;
use crate::kernel::namespace::set_sysctl;
use crate::kernel::netlink::family;
use crate::kernel::nftables::{Hook, IPV4, IPV6};
use crate::kernel::rule::{ANSWERED, REDIRECTED, Rule, Test};
use crate::record::Key;

pub const PROGRAM: Program =
    Program { name: "portmap", add, check, del, read: |it| Config::read(it).map(drop), calls_ipam: false, gc };

const LOCALNET: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 0)), 8);
const LOCALNET_GUARD: Place =
    Place { family: IPV4, name: "localnet_guard", hook: Hook { kind: "filter", number: 1, priority: 0 } };

/// For each of the three hooks, the chain of each family.
fn places() -> [[Place; 2]; 3] {
    [("hostports_prerouting", PREROUTING), ("hostports_output", OUTPUT), ("hostports_postrouting", POSTROUTING)]
        .map(|(name, hook)| Place::in_both_families(name, hook))
}

struct Mapping {
    protocol: u8,
    host_ip: Option<IpAddr>,
    host_port: u16,
    pod_port: u16,
}

impl Mapping {
    fn all(request: &Request) -> Result<Vec<Mapping>, Error> {
        request.runtime_config()?.sections("portMappings")?.into_iter().map(Mapping::read).collect()
    }

    fn read(mut fields: Fields) -> Result<Mapping, Error> {
        let protocol = match &*fields.or_default::<String>("protocol")?.to_ascii_lowercase() {
            "tcp" | "" => 6,
            "udp" => UDP,
            "sctp" => 132,
            other => return Err(fields.bad("protocol", format!("{other:?} is not tcp, udp or sctp"))),
        };
        let mut port = |name| fields.optional(name)?.map(NonZeroU16::get).ok_or_else(|| fields.bad(name, "missing"));
        let host_port = port("hostPort")?;
        let pod_port = port("containerPort")?;
        let host_ip = fields.parsed("hostIP")?.map(|ip: IpAddr| ip.to_canonical());
        fields.finish();
        Ok(Mapping { protocol, host_ip, host_port, pod_port })
    }

    fn serves_family_of(&self, ip: IpAddr) -> bool {
        self.host_ip.is_none_or(|host| host.is_ipv4() == ip.is_ipv4())
    }

    fn only_address(&self) -> Option<IpAddr> {
        self.host_ip.filter(|ip| !ip.is_unspecified())
    }
}

struct Config {
    mappings: Vec<Mapping>,
    snat: bool,
    masquerade_all: bool,
}

impl Config {
    fn read(request: &Request) -> Result<Config, Error> {
        let mut top = request.fields();
        top.backend("backend")?;
        // These choose how the reference marks a packet for masquerade, which needs no mark here.
        top.skip(&["markMasqBit", "externalSetMarkChain"]);
        for name in ["conditionsV4", "conditionsV6"] {
            top.refuse(name, &[json!([])], "the bundled portmap reads neither iptables' nor nft's language")?;
        }
        let snat = top.optional("snat")?.unwrap_or(true);
        let masquerade_all = top.or_default("masqAll")?;
        top.finish();
        Ok(Config { mappings: Mapping::all(request)?, snat, masquerade_all })
    }

    fn rules(&self, pods: &[IpNet]) -> Vec<(Place, Rule)> {
        let mut rules = Vec::new();
        for pod in pods {
            let ip = pod.addr();
            let [prerouting, output, postrouting] = places().map(|[v4, v6]| if ip.is_ipv4() { v4 } else { v6 });
            for mapping in self.mappings.iter().filter(|it| it.serves_family_of(ip)) {
                let arriving = Rule::default().protocol(mapping.protocol).port(mapping.host_port);
                let arriving = match mapping.only_address() {
                    Some(host) => arriving.destination(Test::Is, host),
                    // IPv6 never routes its loopback address to a link. A refusal lets a client try IPv4 at once.
                    None if ip.is_ipv6() => arriving.destination(Test::IsNot, IpAddr::V6(Ipv6Addr::LOCALHOST)),
                    None => arriving,
                };
                let redirect = arriving.bound_for_this_host().redirect(SocketAddr::new(ip, mapping.pod_port));
                // Only the host itself may use a port on its loopback address.
                let from_outside = mapping.only_address().is_none_or(|host| !host.is_loopback());
                rules.extend(from_outside.then(|| (prerouting, redirect.clone())));
                rules.push((output, redirect));

                let forwarded = Rule::default().destination(Test::Is, ip).status(Test::Is, REDIRECTED);
                let forwarded = forwarded.protocol(mapping.protocol).original_port(mapping.host_port);
                let mut masquerade = |rule: Rule| rules.push((postrouting, rule.masquerade()));
                match (self.snat, self.masquerade_all) {
                    (false, _) => {}
                    (true, true) => masquerade(forwarded),
                    // The pod's answers to these would not pass through the host, which must translate them.
                    (true, false) => std::iter::once(*pod)
                        .chain(ip.is_ipv4().then_some(LOCALNET))
                        .for_each(|sources| masquerade(forwarded.clone().source(Test::Is, sources))),
                }
            }
        }
        rules
    }
}

/// The pod's first address of each family.
fn targets(request: &Request, previous: &Outcome) -> Vec<IpNet> {
    let first = |v4| previous.ips_of(request.call.ifname).map(|ip| ip.address).find(|it| it.addr().is_ipv4() == v4);
    [true, false].into_iter().filter_map(first).collect()
}

fn add(request: &Request) -> Result<Outcome, Error> {
    let config = Config::read(request)?;
    let previous = request.previous()?;
    let pods = targets(request, &previous);
    let rules = config.rules(&pods);
    if rules.is_empty() {
        return Ok(previous);
    }
    if let Some(pod) = pods.iter().find(|pod| config.snat && pod.addr().is_ipv4()) {
        admit_localnet(pod.addr())?;
    }
    if config.snat {
        admit_hairpin(request)?;
    }
    firewall::install(request, &rules)?;
    forget_flows(&config.mappings);
    Ok(previous)
}

/// Lets connections from 127.0.0.1 leave for the pod. That would also let pods reach what listens on the host's
/// loopback addresses, so a rule refuses them first.
fn admit_localnet(pod: IpAddr) -> Result<(), Error> {
    let Some(link) = Stack::here()?.link_towards(pod)? else { return Ok(()) };
    let stray = Rule::default().destination(Test::Is, LOCALNET).arrives_on(Test::IsNot, "lo");
    let guard = stray.status(Test::IsNot, ANSWERED | REDIRECTED).discard();
    firewall::install_shared(LOCALNET_GUARD, &guard, "keeps the loopback addresses to this host")?;
    set_sysctl(&format!("ipv4/conf/{}/route_localnet", link.name), "1")
}

/// Where bridged packets are filtered, a pod's call to its own host port is bridged back, not routed, and a port
/// sends nothing back the way it came unless it is in hairpin mode. Filtering can be turned on at any later time.
fn admit_hairpin(request: &Request) -> Result<(), Error> {
    let ends = Ends::open(request)?;
    // A pod that is attached in any other way needs nothing.
    let Ok(port) = ends.peer() else { return Ok(()) };
    match port.master.map_or(Ok(None), |index| ends.host.numbered(index))? {
        Some(master) if master.kind == "bridge" => ends.host.set_bridge_port(&port, true, false),
        _ => Ok(()),
    }
}

/// A UDP flow keeps the translation of its first packet for as long as its sender goes on. The rules are right
/// without this, so a failure is only reported.
fn forget_flows(mappings: &[Mapping]) {
    let udp: Vec<&Mapping> = mappings.iter().filter(|it| it.protocol == UDP).collect();
    let forget = || {
        let own: Vec<IpAddr> = Stack::here()?.addresses()?.iter().map(|it| it.net.addr()).collect();
        let is_stale = |to: SocketAddr, _| {
            let is_mapped =
                |it: &&Mapping| it.host_port == to.port() && it.only_address().is_none_or(|ip| ip == to.ip());
            udp.iter().any(is_mapped) && (to.ip().is_loopback() || own.contains(&to.ip()))
        };
        [IPV4, IPV6].into_iter().try_for_each(|family| conntrack::forget_udp(family, is_stale)).context("conntrack")
    };
    if let Some(Err(error)) = (!udp.is_empty()).then(forget) {
        report(&error);
    }
}

fn report(error: &Error) {
    let _ = writeln!(std::io::stderr(), "portmap: UDP flows may keep their old destination: {error}");
}

/// Ends all that host ports send to the addresses of an attachment whose DEL never came. The rules go first, or a
/// flow's next packet would bring it back.
pub fn close(left: &Leftovers, label: &str) -> Result<(), Error> {
    firewall::uninstall_labelled(label, places().as_flattened())?;
    left.remove_host_ports(false)?;
    let forget =
        |&pod: &IpAddr| conntrack::forget_udp(family(pod), |to, sent_to| sent_to.ip() == pod && to.ip() != pod);
    left.addresses.iter().try_for_each(forget).context("conntrack").unwrap_or_else(|error| report(&error));
    Ok(())
}

fn check(request: &Request) -> Result<(), Error> {
    let ours = firewall::check(request, &Config::read(request)?.rules(&targets(request, &request.previous()?)));
    ours.or_else(|error| if Leftovers::of(request).has_host_ports() { Ok(()) } else { Err(error) })
}

/// Goes by the rules' labels, so it works when the runtime no longer knows the ports.
fn del(request: &Request) -> Result<(), Error> {
    let ours = firewall::uninstall(request, places().as_flattened());
    let mappings = Mapping::all(request).unwrap_or_default();
    let outcome = Error::gather([ours, Leftovers::of(request).remove_host_ports(!mappings.is_empty())]);
    forget_flows(&mappings);
    outcome
}

fn gc(request: &Request, valid: &[Key]) -> Result<(), Error> {
    firewall::collect(request, places().as_flattened(), valid)
}
