//! Which nodes make each site, and which of them the cloud misses.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use holdfast_controller::mirror::{Entry, Objects, values};
use holdfast_formats::peers;
use holdfast_formats::peers::{KEY_ANNOTATION, MAX_MEMBERS, Member, Roster};
use holdfast_kube::{annotation, internal_ip, label, name, readiness};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;

/// The namespace of nodes' Leases.
pub const LEASES: &str = "kube-node-lease";

/// By their ids.
pub type Sites = BTreeMap<String, Site>;

#[derive(Default)]
pub struct Site {
    pub name: String,
    /// With the members that take no part.
    pub size: usize,
    pub roster: Roster,
    /// In the order of their names.
    pub missed: Vec<String>,
}

pub fn lease_of<'a>(node: &str, leases: &'a Objects<Lease>) -> Option<&'a Entry<Lease>> {
    leases.get(&format!("{LEASES}/{node}"))
}

fn member(node: &Node) -> Option<Member> {
    let (port, key) = annotation(node, KEY_ANNOTATION)?.split_once(' ')?;
    let ip = internal_ip(node)?;
    // One node must not be able to swell the roster that all of its site read.
    (key.len() == 44).then_some(Member { address: SocketAddr::new(ip, port.parse().ok()?), key: key.into() })
}

/// A node is missed at half of its Lease's time, so that there is a verdict before the control plane gives it up.
pub fn take(key: &str, nodes: &Objects<Node>, leases: &Objects<Lease>, now: Instant) -> Sites {
    let mut by_name = BTreeMap::<&str, Site>::new();
    for node in values(nodes) {
        let Some(own) = label(node, key).filter(|it| !it.is_empty()) else { continue };
        let site = by_name.entry(own).or_insert_with(|| Site { name: own.into(), ..Site::default() });
        site.size += 1;
        site.roster.extend(member(node).map(|it| (name(node).into(), it)));
        let is_late = lease_of(name(node), leases).is_some_and(|lease| {
            let seconds = lease.object.spec.as_ref().and_then(|it| it.lease_duration_seconds?.try_into().ok());
            let time = Duration::from_secs(seconds.unwrap_or(40));
            now.saturating_duration_since(lease.since) > time / 2
        });
        if site.roster.contains_key(name(node)) && (is_late || readiness(node) == "Unknown") {
            site.missed.push(name(node).into());
        }
    }
    let sites = by_name.into_values().map(|it| match it.size > MAX_MEMBERS {
        true => Site { name: it.name, size: it.size, ..Site::default() },
        false => it,
    });
    sites.map(|it| (peers::id(&it.name), it)).collect()
}
