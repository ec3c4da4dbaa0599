//! The records of the Kubernetes DNS specification, 1.1.0. Names are in lower case, with no final dot.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub use domain::base::iana::{Rcode, Rtype};

use crate::edge::zone::{Port, Service, ServiceName, Shape, Zone};

const SPECIFICATION: &str = "1.1.0";
/// ExternalName Services can name each other in a ring.
const MAX_ALIASES: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Data {
    Address(IpAddr),
    Alias(String),
    Server {
        port: u16,
        target: String,
    },
    Pointer(String),
    Text(&'static str),
    /// The SOA record, which tells caches how long a miss holds.
    Origin,
}

impl Data {
    pub fn kind(&self) -> Rtype {
        match self {
            Self::Address(IpAddr::V4(_)) => Rtype::A,
            Self::Address(IpAddr::V6(_)) => Rtype::AAAA,
            Self::Alias(_) => Rtype::CNAME,
            Self::Server { .. } => Rtype::SRV,
            Self::Pointer(_) => Rtype::PTR,
            Self::Text(_) => Rtype::TXT,
            Self::Origin => Rtype::SOA,
        }
    }
}

/// An owner's name, and what it holds.
pub type Record = (String, Data);

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub code: Rcode,
    pub records: Vec<Record>,
    pub authority: Option<Record>,
    /// Left out where they do not fit.
    pub extra: Vec<Record>,
    /// More records exist than are here.
    pub truncated: bool,
}

impl Answer {
    pub fn bare(code: Rcode) -> Self {
        Self { code, records: Vec::new(), authority: None, extra: Vec::new(), truncated: false }
    }
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Known(Answer),
    /// The answer ends in an alias of this name outside the cluster. Clients do not follow one themselves.
    Follow(Answer, String),
    AskNodeResolvers,
    AskClusterDns,
}

/// `zone` is `None` while the node does not know the cluster's Services.
pub fn lookup(zone: Option<&Zone>, domain: &str, name: &str, kind: Rtype) -> Outcome {
    if let Some(address) = reversed(name) {
        let Some(zone) = zone else { return Outcome::AskClusterDns };
        let names = names_of(zone, domain, address);
        if names.is_empty() {
            return Outcome::AskNodeResolvers;
        }
        let records = names.into_iter().map(|it| (name.to_owned(), Data::Pointer(it)));
        let records = records.filter(|_| matches!(kind, Rtype::PTR | Rtype::ANY)).collect();
        return Outcome::Known(Answer { records, ..Answer::bare(Rcode::NOERROR) });
    }
    match (within(name, domain), zone) {
        (Some(_), Some(zone)) => resolve(zone, domain, name, kind),
        (Some(_), None) => Outcome::AskClusterDns,
        // A pod tries a full name with the node's search domains first. Offline that would fail, and musl then
        // never tries the name itself.
        (None, _) if ["svc", "pod"].iter().any(|it| name.contains(&format!(".{it}.{domain}."))) => {
            Outcome::Known(Answer::bare(Rcode::NXDOMAIN))
        }
        (None, _) => Outcome::AskNodeResolvers,
    }
}

fn resolve(zone: &Zone, domain: &str, name: &str, kind: Rtype) -> Outcome {
    let mut answer = Answer::bare(Rcode::NOERROR);
    let mut name = name.to_owned();
    for _ in 0..=MAX_ALIASES {
        let Some(labels) = within(&name, domain) else {
            let wants_address = matches!(kind, Rtype::A | Rtype::AAAA);
            return if wants_address { Outcome::Follow(answer, name) } else { Outcome::Known(answer) };
        };
        let found = held(zone, domain, &labels);
        if let Some(Data::Alias(target)) = found.iter().flatten().next().filter(|_| kind != Rtype::CNAME) {
            answer.records.push((std::mem::replace(&mut name, target.clone()), Data::Alias(target.clone())));
            continue;
        }
        answer.code = if found.is_some() { Rcode::NOERROR } else { Rcode::NXDOMAIN };
        let wanted: Vec<_> = found.into_iter().flatten().filter(|it| kind == Rtype::ANY || it.kind() == kind).collect();
        answer.authority = wanted.is_empty().then(|| (domain.to_owned(), Data::Origin));
        answer.extra = addresses_of_targets(zone, domain, &labels, &wanted);
        answer.records.extend(wanted.into_iter().map(|data| (name.clone(), data)));
        return Outcome::Known(answer);
    }
    Outcome::Known(Answer::bare(Rcode::SERVFAIL))
}

/// The labels of a name before the domain.
fn within<'a>(name: &'a str, domain: &str) -> Option<Vec<&'a str>> {
    match name.strip_suffix(domain)? {
        "" => Some(Vec::new()),
        start => Some(start.strip_suffix('.')?.split('.').collect()),
    }
}

/// All that a name holds. `None` where it does not exist, and nothing where only names below it do.
fn held(zone: &Zone, domain: &str, labels: &[&str]) -> Option<BTreeSet<Data>> {
    match labels {
        [] => Some([Data::Origin].into()),
        ["dns-version"] => Some([Data::Text(SPECIFICATION)].into()),
        ["svc" | "pod"] | [_, "pod"] => Some([].into()),
        [dashed, _, "pod"] => {
            let address = dashed.replace('-', ".").parse().or_else(|_| dashed.replace('-', ":").parse());
            Some([Data::Address(address.ok()?)].into())
        }
        [namespace, "svc"] => {
            let first = zone.services().range((namespace.to_string(), String::new())..).next();
            first.filter(|(name, _)| name.0 == *namespace).map(|_| [].into())
        }
        [below @ .., service, namespace, "svc"] => {
            let name = (namespace.to_string(), service.to_string());
            if let (Shape::Alias(target), []) = (&zone.services().get(&name)?.shape, below) {
                return Some([Data::Alias(target.clone())].into());
            }
            held_by_service(&members(zone, domain, &name), &full_name(&name, domain), below)
                .or_else(|| held_by_unit(zone, &name, below))
        }
        _ => None,
    }
}

fn held_by_service(members: &[Member], service: &str, below: &[&str]) -> Option<BTreeSet<Data>> {
    let servers = |is_wanted: &dyn Fn(&Port) -> bool| -> BTreeSet<Data> {
        let ports = members.iter().flat_map(|it| it.ports.iter().map(move |port| (it, port)));
        let server = |(it, port): (&Member, &Port)| Data::Server { port: port.number, target: it.name.clone() };
        ports.filter(|(_, port)| is_wanted(port)).map(server).collect()
    };
    let is = |label: &str, word: &str| !word.is_empty() && label.strip_prefix('_') == Some(word);
    let found: BTreeSet<Data> = match below {
        // Peer discovery asks for SRV at the Service's own name, as CoreDNS allows.
        [] => members.iter().map(|it| Data::Address(it.address)).chain(servers(&|_| true)).collect(),
        [protocol] if protocol.starts_with('_') => {
            return (!servers(&|port| !port.name.is_empty() && is(protocol, &port.protocol)).is_empty())
                .then(|| [].into());
        }
        [host] => {
            let name = format!("{host}.{service}");
            members.iter().filter(|it| it.name == name).map(|it| Data::Address(it.address)).collect()
        }
        [name, protocol] => servers(&|port| is(name, &port.name) && is(protocol, &port.protocol)),
        _ => return None,
    };
    (!found.is_empty()).then_some(found)
}

/// `GRID-N` under a grid's Service stands for the pod `GRID-UNIT-N` of this node's own unit.
fn held_by_unit(zone: &Zone, name: &ServiceName, below: &[&str]) -> Option<BTreeSet<Data>> {
    let ([host], siting) = (below, zone.services().get(name)?.siting.as_ref()?) else { return None };
    let (grid, ordinal) = host.rsplit_once('-')?;
    let unit = zone.mates.unit(siting.grid_key.as_ref()?)?;
    let pod = format!("{grid}-{unit}-{ordinal}");
    let all = zone.slices(name).flat_map(|it| it.endpoints.iter().chain(&it.unready));
    let found = all.filter(|it| it.hostname.as_deref() == Some(&pod)).map(|it| Data::Address(it.address));
    Some(BTreeSet::from_iter(found)).filter(|it| !it.is_empty())
}

/// One address of a Service, with the name that it goes by.
struct Member<'a> {
    name: String,
    address: IpAddr,
    ports: &'a [Port],
}

fn members<'a>(zone: &'a Zone, domain: &str, name: &ServiceName) -> Vec<Member<'a>> {
    let full = full_name(name, domain);
    match zone.services().get(name).map(|it| &it.shape) {
        Some(Shape::Addressed { addresses, ports }) => {
            addresses.iter().map(|&address| Member { name: full.clone(), address, ports }).collect()
        }
        Some(Shape::Headless) => {
            let scope = zone.scope(name);
            (zone.slices(name).flat_map(|slice| zone.ready(name, slice).map(|it| (it, &slice.ports))))
                .filter(|(it, _)| scope.has(it.node.as_deref().unwrap_or_default()))
                .map(|(it, ports)| Member { name: format!("{}.{full}", it.label()), address: it.address, ports })
                .collect()
        }
        _ => Vec::new(),
    }
}

fn addresses_of_targets(zone: &Zone, domain: &str, labels: &[&str], found: &[Data]) -> Vec<Record> {
    let targets: BTreeSet<_> =
        found.iter().filter_map(|it| if let Data::Server { target, .. } = it { Some(target) } else { None }).collect();
    let ([.., service, namespace, _], false) = (labels, targets.is_empty()) else { return Vec::new() };
    let all = members(zone, domain, &(namespace.to_string(), service.to_string())).into_iter();
    let all: BTreeSet<_> =
        all.filter(|it| targets.contains(&it.name)).map(|it| (it.name, Data::Address(it.address))).collect();
    all.into_iter().collect()
}

fn full_name((namespace, name): &ServiceName, domain: &str) -> String {
    format!("{name}.{namespace}.svc.{domain}")
}

fn names_of(zone: &Zone, domain: &str, address: IpAddr) -> BTreeSet<String> {
    let has_it = |(name, service): &(&ServiceName, &Service)| match &service.shape {
        Shape::Addressed { addresses, .. } => addresses.contains(&address),
        _ => zone.slices(name).flat_map(|it| &it.endpoints).any(|it| it.address == address),
    };
    let all = zone.services().iter().filter(has_it).flat_map(|(name, _)| members(zone, domain, name));
    all.filter(|it| it.address == address).map(|it| it.name).collect()
}

/// The address that a name for reverse lookups stands for.
fn reversed(name: &str) -> Option<IpAddr> {
    if let Some(octets) = name.strip_suffix(".in-addr.arpa") {
        return Some(Ipv4Addr::from_bits(octets.parse::<Ipv4Addr>().ok()?.to_bits().swap_bytes()).into());
    }
    let nibbles = name.strip_suffix(".ip6.arpa")?.rsplit('.');
    let is_whole = nibbles.clone().count() == 32 && nibbles.clone().all(|it| it.len() == 1 && it != "+");
    let bits = u128::from_str_radix(&nibbles.collect::<String>(), 16).ok().filter(|_| is_whole)?;
    Some(Ipv6Addr::from_bits(bits).into())
}
