//! `host-local`: gives addresses from ranges, and keeps a lease for each in the reference plugin's folder.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use holdfast_sys::file::{make_folder_durably, read_bounded};
use ipnet::IpNet;
use serde_json::Value;

use super::fields::Fields;
use super::leftovers::Leftovers;
use super::outcome::{self, Outcome};
use super::range::{self, Range, Set};
use super::request::Request;
use super::{Program, bandwidth, ipam, portmap};
use crate::error::{BAD_CONFIG, Error, OTHER};
use crate::json::{MAX_BYTES, Object};
use crate::kernel::route::Route;
use crate::lease::{self, Leases, Owner};
use crate::record::Key;

// A full range does not fail STATUS: pods that hold a reservation in it must still start.
pub const PROGRAM: Program = Program {
    name: lease::PROGRAM,
    add,
    check,
    del,
    read: |request| Config::read(request).map(drop),
    calls_ipam: false,
    gc,
};

struct Config {
    sets: Vec<Set>,
    routes: Vec<Route>,
    resolv_conf: Option<PathBuf>,
}

impl Config {
    fn read(request: &Request) -> Result<Config, Error> {
        let one = |mut fields: Fields| {
            let range = Range::read(fields.required("subnet")?, &mut fields)?;
            fields.finish();
            Ok(range)
        };
        let set = |group: Vec<Fields>| group.into_iter().map(one).collect::<Result<Set, Error>>();
        let mut ipam = request.fields().section("ipam")?;
        // The order numbers the sets, and so the files that hold each one's latest address.
        let mut sets: Vec<Set> =
            request.runtime_config()?.groups("ipRanges")?.into_iter().map(set).collect::<Result<_, _>>()?;
        if let Some(subnet) = ipam.parsed("subnet")? {
            sets.push(vec![Range::read(subnet, &mut ipam)?]);
        }
        for group in ipam.groups("ranges")? {
            sets.push(set(group)?);
        }
        range::validate(&sets)?;
        let config = Config { sets, routes: outcome::routes(&mut ipam)?, resolv_conf: ipam.parsed("resolvConf")? };
        ipam.skip(&["type", "dataDir"]);
        ipam.finish();
        Ok(config)
    }
}

fn folder(request: &Request) -> Result<PathBuf, Error> {
    let given: Option<PathBuf> = request.fields().section("ipam")?.parsed("dataDir")?;
    Ok(given.unwrap_or(lease::DATA_DIR.into()).join(&request.network))
}

fn wanted(request: &Request) -> Result<Vec<IpAddr>, Error> {
    let mut texts = Vec::from_iter(request.argument("IP").map(String::from));
    texts.extend(request.conventional_args()?.or_default::<Vec<String>>("ips")?);
    texts.extend(request.runtime_config()?.or_default::<Vec<String>>("ips")?);
    let parse = |text: &String| {
        let ip = text.parse::<IpAddr>().or(text.parse().map(|net: IpNet| net.addr()));
        ip.map(|ip| ip.to_canonical()).map_err(|_| Error::new(BAD_CONFIG, format!("ips: {text:?} is not an address")))
    };
    texts.iter().map(parse).collect()
}

fn add(request: &Request) -> Result<Outcome, Error> {
    let Config { sets, routes, resolv_conf } = Config::read(request)?;
    let key = request.key()?;
    if sets.is_empty() {
        return Err(Error::new(BAD_CONFIG, "ipam: needs a subnet or ranges"));
    }
    ipam::fit_version(request, sets.iter().filter_map(|set| set.first()).map(Range::is_ipv4))?;
    let dns = resolv_conf.as_deref().map(resolver).transpose()?.filter(|dns| !dns.is_empty());
    let wanted = wanted(request)?;
    let folder = folder(request)?;

    make_folder_durably(&folder, 0o755)?;
    let leases = Leases::lock(&folder)?;
    let is_asked_for = |set: &&Set| wanted.iter().any(|&ip| range::holds(set, ip));
    let is_second = |&ip: &IpAddr| sets.iter().filter(|set| !is_asked_for(set)).any(|set| range::holds(set, ip));
    if let Some(ip) = leases.of(&key)?.into_iter().find(is_second) {
        return Err(Error::new(OTHER, format!("{key} has the address {ip} already")));
    }
    // A lease that cannot be read is taken. Only those that are listed are read, so a failing disk ends the search.
    let listed = BTreeSet::from_iter(leases.addresses()?);
    // Nobody is writing a lease while we hold the lock, so an empty one is the remains of a crash.
    let is_free = |ip| !listed.contains(&ip) || matches!(leases.owner(ip), Owner::Free | Owner::Nobody);
    let ips = range::choose(&sets, &wanted, |set| leases.latest(set), is_free)?;
    if let Err(error) = ips.iter().enumerate().try_for_each(|(set, ip)| leases.grant(ip.address.addr(), &key, set)) {
        let _ = leases.revoke(ips.iter().map(|ip| ip.address.addr()));
        return Err(error.into());
    }
    Ok(Outcome { ips, routes, dns, ..Outcome::default() })
}

fn check(request: &Request) -> Result<(), Error> {
    let config = Config::read(request)?;
    let key = request.key()?;
    let folder = folder(request)?;
    let held = Leases::lock(&folder)?.of(&key)?;
    let previous = request.previous_if_any()?.unwrap_or_default();
    let mut given = previous.ips_of(&key.ifname).map(|ip| ip.address.addr());
    match given.find(|ip| config.sets.iter().any(|set| range::holds(set, *ip)) && !held.contains(ip)) {
        Some(ip) => Err(Error::new(OTHER, format!("{key} has no lease on its address {ip}"))),
        None if held.is_empty() => Err(Error::new(OTHER, format!("{key} has no lease in {}", folder.display()))),
        None => Ok(()),
    }
}

/// The reference `portmap`'s rules may be known only by their addresses, which a runtime need not repeat.
fn del(request: &Request) -> Result<(), Error> {
    with_leases(request, |leases| {
        let addresses = leases.of(&request.key()?)?;
        if !addresses.is_empty() {
            Leftovers { addresses: addresses.clone(), ..Leftovers::of(request) }.remove_host_ports(false)?;
        }
        Ok(leases.revoke(addresses)?)
    })
}

/// A placeholder names a pod and no attachment, so it stays.
fn gc(request: &Request, valid: &[Key]) -> Result<(), Error> {
    with_leases(request, |leases| {
        Error::gather(leases.addresses()?.into_iter().map(|ip| {
            match leases.owner(ip) {
                Owner::Sandbox(key) if !valid.contains(&key) => clear(request, &key, ip, valid)?,
                Owner::Nobody => {}
                _ => return Ok(()),
            }
            Ok(leases.revoke([ip])?)
        }))
    })
}

/// The reference plugins have no GC, and only the lease still says what they named things after. An address is not
/// free while their rules would send its next owner the last one's traffic.
fn clear(request: &Request, key: &Key, ip: IpAddr, valid: &[Key]) -> Result<(), Error> {
    let left = Leftovers { request, container_id: &key.container_id, ifname: &key.ifname, addresses: vec![ip] };
    portmap::close(&left, &request.label_of(key))?;
    left.remove_masquerade()?;
    let is_still_attached = valid.iter().any(|it| it.container_id == key.container_id);
    if is_still_attached { Ok(()) } else { bandwidth::remove_device(request, &key.container_id) }
}

fn with_leases(request: &Request, work: impl FnOnce(&Leases) -> Result<(), Error>) -> Result<(), Error> {
    let folder = folder(request)?;
    if folder.is_dir() { work(&Leases::lock(&folder)?) } else { Ok(()) }
}

fn resolver(path: &Path) -> Result<Object, Error> {
    // Opening a pipe would wait for its writer.
    if path.metadata().is_ok_and(|it| !it.is_file()) {
        return Err(Error::new(BAD_CONFIG, format!("ipam.resolvConf: {} is not a regular file", path.display())));
    }
    let bytes = read_bounded(path, MAX_BYTES).map_err(|error| Error::from(error).within("ipam.resolvConf"))?;
    let mut dns = Object::new();
    for line in String::from_utf8_lossy(&bytes).lines() {
        let words: Vec<&str> = line.split_whitespace().collect();
        let (list, values) = match &words[..] {
            ["domain", name, ..] => {
                dns.insert("domain".into(), (*name).into());
                continue;
            }
            ["nameserver", server, ..] => ("nameservers", std::slice::from_ref(server)),
            [list @ ("search" | "options"), values @ ..] if !values.is_empty() => (*list, values),
            _ => continue,
        };
        if let Value::Array(all) = dns.entry(list).or_insert(Value::Array(Vec::new())) {
            all.extend(values.iter().map(|&it| Value::from(it)));
        }
    }
    Ok(dns)
}
