//! Compares what is so with what must be. Each violation begins with its kind.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use serde_json::Value;

use super::script::Kit;
use super::shop::{Role, Shop, WORD};
use super::sight::{Holdings, Pages, Resident};
use crate::api::text;
use crate::objects::{is_ready, main_status};

type Residents = BTreeMap<String, Resident>;

/// With no uplink, only the pods that have run are owed, and those that were deleted meanwhile may stay.
pub fn runtime(shop: &Shop, residents: &Residents, online: bool) -> Vec<String> {
    let mut found = Vec::new();
    for (role, pod) in &shop.wanted {
        let title = &pod.title;
        let resident = residents.get(&pod.title);
        let address = resident.filter(|it| it.main().is_some()).and_then(|it| it.addresses.first());
        match (role, address, &pod.address) {
            (Role::Job, ..) => {}
            (_, None, known) if online || known.is_some() => found.push(format!("pod not back: {title}")),
            (_, Some(now), Some(known)) if now != known => {
                found.push(format!("address changed: {title} had {known}, and has {now}"));
            }
            _ => {}
        }
    }
    for (title, resident) in residents {
        let names = BTreeSet::from_iter(resident.running.iter().map(|(name, _)| name));
        if resident.addresses.len() > 1 || names.len() < resident.running.len() {
            found.push(format!("duplicate: {title} is {resident:?}"));
        }
        if shop.wanted.values().all(|it| it.title != *title) && (online || !shop.leaving.contains(title)) {
            found.push(format!("deleted pod present: {title}"));
        }
    }
    found
}

/// `listed` are the API server's pods on this node, by name.
pub fn cluster(shop: &Shop, residents: &Residents, listed: &BTreeMap<String, Value>) -> Vec<String> {
    let mut found = Vec::new();
    for (role, pod) in &shop.wanted {
        let object = listed.get(&pod.title).unwrap_or(&Value::Null);
        let status = main_status(object);
        let id = residents.get(&pod.title).and_then(Resident::main);
        let is_told = match role {
            Role::Job => object["status"]["phase"] == "Succeeded",
            _ => is_ready(object) && id.is_some_and(|id| text(&status["containerID"]).ends_with(id)),
        };
        if !is_told {
            found.push(format!("status behind: {} shows {}", pod.title, object["status"]));
        } else if status["restartCount"].as_u64() < Some(pod.restarts) {
            found.push(format!("restart count fell: {} had {}, and shows {status}", pod.title, pod.restarts));
        }
    }
    let unwanted = listed.keys().filter(|title| shop.wanted.values().all(|it| it.title != **title));
    found.extend(unwanted.map(|title| format!("status behind: {title} is still listed")));
    found
}

/// `pages` are by address, for the pods that run. `ledger` is the claim's file on the node's disk.
pub fn content(shop: &Shop, pages: &BTreeMap<String, Pages>, ledger: &str, online: bool) -> Vec<String> {
    let lost = |whose: &str, lines: &[String], record: &str| {
        let lost = Vec::from_iter(lines.iter().filter(|line| record.lines().all(|it| it != *line)));
        (!lost.is_empty()).then(|| format!("synced data lost: {whose} lacks {lost:?}"))
    };
    let mut found = Vec::from_iter(lost("the claim", &shop.ledger, ledger));
    let mut sensors = BTreeSet::new();
    for (role, pod) in &shop.wanted {
        let Some(pages) = pod.address.as_ref().and_then(|it| pages.get(it)) else { continue };
        found.extend(lost(&pod.title, if role.has_claim() { &shop.ledger } else { &pod.lines }, &pages.record));
        let is_fresh = pages.edition.parse().is_ok_and(|it: u32| it == shop.edition || !online);
        if *role != Role::Sign && (pages.word != WORD || !is_fresh) {
            found.push(format!("wrong volume: {} serves {pages:?} in edition {}", pod.title, shop.edition));
        }
        if role.has_device() && (pages.sensor.is_empty() || !sensors.insert(&pages.sensor)) {
            found.push(format!("wrong device: {} has {:?}, which is none or another's", pod.title, pages.sensor));
        }
    }
    found
}

/// For a node that is up to date, and on which every wanted pod runs or has finished.
pub fn leaks(
    shop: &Shop,
    residents: &Residents,
    listed: &BTreeMap<String, Value>,
    held: &Holdings,
    kit: Kit,
) -> Vec<String> {
    let uids = |of: fn(Role) -> bool| -> BTreeSet<String> {
        let pods = shop.wanted.iter().filter(|(role, _)| of(**role));
        pods.flat_map(|(_, pod)| residents.get(&pod.title)).map(|it| it.uid.clone()).collect()
    };
    let addresses = BTreeSet::from_iter(shop.wanted.values().flat_map(|it| it.address.clone()));
    let ports = shop.wanted.iter().flat_map(|(role, pod)| role.host_port().zip(pod.address.as_ref()));
    // At a boot CRI-O forgets a pod that has finished, so its UID comes from the cluster.
    let job = shop.wanted.get(&Role::Job).and_then(|it| listed.get(&it.title));
    let job = BTreeSet::from_iter(job.map(|it| text(&it["metadata"]["uid"]).to_owned()));
    let staged = uids(Role::has_claim).len().min(1);
    let bundled = usize::from(kit == Kit::Bundled);
    // The bundled `portmap` redirects in two chains, and masquerades calls from the pod's subnet and from localhost.
    let rules =
        Vec::from_iter(ports.clone().flat_map(|((port, _), address)| vec![format!("{port}>{address}"); 1 + bundled]));
    let masquerades = addresses.iter().chain(ports.flat_map(|(_, address)| [address; 2]));
    let mut masquerades = Vec::from_iter(masquerades.filter(|_| kit == Kit::Bundled).cloned());
    masquerades.sort();
    [
        differ("mount", &held.mounts, &uids(|it| !matches!(it, Role::Job | Role::Sign))),
        differ("staged mount", &held.staged, &staged),
        differ("loop device", &held.loops, &(staged * bundled)),
        differ("address", &held.leases, &addresses),
        differ("link", &held.links, &addresses.len()),
        differ("queue", &held.queues, &(uids(Role::is_limited).len() * bundled)),
        differ("rule", &held.rules, &rules),
        differ("masquerade", &held.masquerades, &masquerades),
        differ("device", &held.devices, &uids(Role::has_device)),
        differ("cgroup", &held.cgroups, &uids(|it| it != Role::Job)),
        differ("folder", &held.folders, &(&uids(|it| it != Role::Job) | &(&held.folders & &job))),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn differ<T: PartialEq + Debug>(kind: &str, held: &T, due: &T) -> Option<String> {
    (held != due).then(|| format!("leaked or missing {kind}: the node has {held:?}, and should have {due:?}"))
}
