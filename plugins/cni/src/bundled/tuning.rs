//! `tuning`: sets sysctls in a pod's namespace, and properties of its interface.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use holdfast_sys::file::{At, children, if_present, make_folder, read_bounded};
use regex_lite::Regex;
use serde_json::json;

use super::Program;
use super::fields::Fields;
use super::outcome::Outcome;
use super::request::Request;
use crate::error::{BAD_CONFIG, Error, OTHER};
use crate::json::{MAX_BYTES, Object};
use crate::kernel::link::{ALL_MULTICAST, Link, Mac, PROMISCUOUS, Settings};
use crate::kernel::namespace::{Namespace, set_sysctl, sysctl};
use crate::record::Key;

pub const PROGRAM: Program =
    Program { name: "tuning", add, check, del, read: |it| Config::read(it).map(drop), calls_ipam: false, gc };

const DATA_DIR: &str = "/run/cni/tuning";
const ALLOWLIST: &str = "/etc/cni/tuning/allowlist.conf";

/// A configuration and a backup spell these alike.
#[derive(Clone, Copy, Default, PartialEq)]
struct Properties {
    mac: Option<Mac>,
    mtu: Option<u32>,
    queue_length: Option<u32>,
    promiscuous: Option<bool>,
    all_multicast: Option<bool>,
}

impl Properties {
    /// Those in `fields`, and for the rest, these.
    fn under(self, fields: &mut Fields) -> Result<Properties, Error> {
        Ok(Properties {
            mac: fields.parsed("mac")?.or(self.mac),
            mtu: fields.positive("mtu")?.or(self.mtu),
            queue_length: fields.optional("txQLen")?.or(self.queue_length),
            promiscuous: fields.optional("promisc")?.or(self.promiscuous),
            all_multicast: fields.optional("allmulti")?.or(self.all_multicast),
        })
    }

    /// What a link has now, of those that are set here.
    fn of(self, link: &Link) -> Properties {
        Properties {
            mac: self.mac.and(link.mac),
            mtu: self.mtu.and(Some(link.mtu)),
            queue_length: self.queue_length.and(Some(link.queue_length)),
            promiscuous: self.promiscuous.and(Some(link.flags & PROMISCUOUS != 0)),
            all_multicast: self.all_multicast.and(Some(link.flags & ALL_MULTICAST != 0)),
        }
    }

    fn settings(self) -> Settings<'static> {
        let flags = [(self.promiscuous, PROMISCUOUS), (self.all_multicast, ALL_MULTICAST)];
        let those = |state| flags.iter().filter(|(it, _)| *it == Some(state)).map(|(_, flag)| flag).sum();
        let Properties { mac, mtu, queue_length, .. } = self;
        Settings { raise: those(true), lower: those(false), mac, mtu, queue_length, ..Settings::default() }
    }

    /// The kernel stops at the first part of a change that it refuses.
    fn one_by_one(self) -> impl Iterator<Item = Properties> {
        let Properties { mac, mtu, queue_length, promiscuous, all_multicast } = self;
        let none = Properties::default();
        let flags = Properties { promiscuous, all_multicast, ..none };
        [Properties { mac, ..none }, Properties { mtu, ..none }, Properties { queue_length, ..none }, flags].into_iter()
    }

    fn spelled(self) -> serde_json::Value {
        json!({"mac": self.mac.map(|mac| mac.to_string()), "mtu": self.mtu, "txQLen": self.queue_length,
            "promisc": self.promiscuous, "allmulti": self.all_multicast})
    }
}

struct Config {
    /// By their paths under `/proc/sys/net`.
    sysctls: Vec<(String, String)>,
    properties: Properties,
}

impl Config {
    fn read(request: &Request) -> Result<Config, Error> {
        let mut top = request.fields();
        let mut args = request.conventional_args()?;
        let mut properties = Properties::default().under(&mut top)?;
        properties.mac = request.runtime_config()?.parsed("mac")?.or(request.mac_argument()?).or(properties.mac);
        properties = properties.under(&mut args)?;
        // As in the reference, false leaves the link as it is.
        properties.promiscuous.take_if(|wanted| !*wanted);

        let mut named: BTreeMap<String, String> = top.or_default("sysctl")?;
        named.extend(args.or_default::<BTreeMap<_, _>>("sysctl")?);
        allow(named.keys())?;
        let locate = |(name, value): (String, String)| match sysctl_path(&name, request.call.ifname) {
            Some(path) => Ok((path, value)),
            None => Err(top.bad("sysctl", format!("{name:?} is not under net"))),
        };
        let sysctls = named.into_iter().map(locate).collect::<Result<_, _>>()?;
        top.skip(&["dataDir"]);
        top.finish();
        Ok(Config { sysctls, properties })
    }
}

/// Dots part a name as slashes do, so none is left to climb with. An interface's own dots go in afterwards.
fn sysctl_path(name: &str, ifname: &str) -> Option<String> {
    let parts: Vec<&str> = name.split(['.', '/']).filter(|part| !part.is_empty()).collect();
    let (&first, rest) = parts.split_first()?;
    (first == "net" && !rest.is_empty()).then(|| rest.join("/").replacen("IFNAME", ifname, 1))
}

/// Where the host has an allowlist, each name must match one of its lines.
fn allow<'a>(mut names: impl Iterator<Item = &'a String>) -> Result<(), Error> {
    let Some(bytes) = if_present(read_bounded(ALLOWLIST.as_ref(), MAX_BYTES))? else { return Ok(()) };
    let text = String::from_utf8_lossy(&bytes);
    let patterns: Result<Vec<_>, _> = text.lines().map(str::trim).filter(|it| !it.is_empty()).map(Regex::new).collect();
    let patterns = patterns.map_err(|error| Error::new(BAD_CONFIG, error).within(ALLOWLIST))?;
    match names.find(|name| !patterns.iter().any(|pattern| pattern.is_match(name))) {
        Some(name) => Err(Error::new(BAD_CONFIG, format!("sysctl: {name:?} is not allowed by {ALLOWLIST}"))),
        None => Ok(()),
    }
}

fn folder(request: &Request) -> Result<PathBuf, Error> {
    Ok(request.fields().parsed("dataDir")?.unwrap_or(DATA_DIR.into()))
}

fn backup_path(request: &Request) -> Result<PathBuf, Error> {
    Ok(folder(request)?.join(format!("{}_{}.json", request.call.container_id, request.call.ifname)))
}

/// One that is missing or damaged has nothing to restore.
fn read_backup(path: &Path) -> Object {
    let bytes = path.is_file().then(|| read_bounded(path, MAX_BYTES).ok()).flatten();
    bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
}

fn add(request: &Request) -> Result<Outcome, Error> {
    let Config { sysctls, properties } = Config::read(request)?;
    let mut previous = request.previous()?;
    let namespace = request.namespace()?;
    namespace.enter(|| sysctls.iter().try_for_each(|(path, value)| set_sysctl(path, value)))?;
    if properties == Properties::default() {
        return Ok(previous);
    }
    let pod = namespace.stack()?;
    let path = backup_path(request)?;
    let link = pod.link(request.call.ifname)?;
    let mut backup: Object = serde_json::from_value(properties.of(&link).spelled())?;
    // The folder is shared between networks, and GC must tell whose a backup is.
    backup.insert("label".into(), request.label()?.into());
    make_folder(&folder(request)?, 0o700)?;
    fs::write(&path, serde_json::to_vec(&backup)?).at(&path)?;
    pod.set(&link, properties.settings())?;
    for interface in previous.interfaces.iter_mut().filter(|it| it.is_in_pod(&link.name)) {
        if let Some(mac) = properties.mac {
            interface.mac = mac.to_string();
        }
        if let Some((stated, mtu)) = interface.rest.get_mut("mtu").zip(properties.mtu) {
            *stated = mtu.into();
        }
    }
    Ok(previous)
}

fn check(request: &Request) -> Result<(), Error> {
    let Config { sysctls, properties } = Config::read(request)?;
    let namespace = request.namespace()?;
    namespace.enter(|| {
        sysctls.iter().try_for_each(|(path, wanted)| match sysctl(path)? {
            // The kernel parts the numbers of a list with tabs.
            now if now.split_whitespace().eq(wanted.split_whitespace()) => Ok(()),
            now => Err(Error::new(OTHER, format!("sysctl net/{path} is {now:?}, not {wanted:?}"))),
        })
    })?;
    let now = properties.of(&namespace.stack()?.link(request.call.ifname)?);
    if now != properties {
        let cause = format!("{} has {}, not {}", request.call.ifname, now.spelled(), properties.spelled());
        return Err(Error::new(OTHER, cause));
    }
    Ok(())
}

fn del(request: &Request) -> Result<(), Error> {
    let path = backup_path(request)?;
    let before = Properties::default().under(&mut Fields::top(&read_backup(&path))).unwrap_or_default();
    if let Some(namespace) = Namespace::if_present(request.call.netns)?.filter(|_| before != Properties::default()) {
        let pod = namespace.stack()?;
        if let Some(link) = pod.find(request.call.ifname)? {
            let changed = before.one_by_one().filter(|it| it.of(&link) != *it);
            // No later DEL would do better, and the interface is about to go.
            if let Err(error) = Error::gather(changed.map(|it| pod.set(&link, it.settings()))) {
                let _ = writeln!(std::io::stderr(), "tuning: not everything is restored: {error}");
            }
        }
    }
    discard(&path)
}

fn gc(request: &Request, valid: &[Key]) -> Result<(), Error> {
    let is_garbage = request.is_garbage(valid);
    let is_doomed = |path: &PathBuf| read_backup(path).get("label").and_then(|it| it.as_str()).is_some_and(&is_garbage);
    Error::gather(children(&folder(request)?)?.into_iter().filter(is_doomed).map(|path| discard(&path)))
}

fn discard(path: &Path) -> Result<(), Error> {
    if path.exists() { Ok(if_present(fs::remove_file(path)).at(path).map(drop)?) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sysctl_stays_under_net() {
        for (name, path) in [
            ("net.core.somaxconn", Some("core/somaxconn")),
            ("net/ipv4/conf/IFNAME/arp_filter", Some("ipv4/conf/eth0.7/arp_filter")),
            ("net/../kernel/hostname", Some("kernel/hostname")),
            ("kernel.hostname", None),
            ("network.x", None),
            ("net.", None),
        ] {
            assert_eq!(sysctl_path(name, "eth0.7").as_deref(), path, "{name}");
        }
    }
}
