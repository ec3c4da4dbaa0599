//! Which namespace each host belongs to, and whom it lets in.
//!
//! An object's age does not prove the age of its claim, as a host can be added to an old object. So claims that have
//! been seen keep their order, and only new ones are ranked by their objects.

use std::collections::{BTreeMap, BTreeSet};

use super::covering;
use crate::objects::{Meta, SHARE};

pub struct Owners<'a> {
    /// For [`super::Table::claims`].
    pub claims: Vec<(String, String)>,
    by_host: BTreeMap<&'a str, &'a str>,
    /// By host and namespace, those that the namespace would share it with.
    shares: BTreeMap<(&'a str, &'a str), BTreeSet<&'a str>>,
    /// Empty for all.
    root_namespaces: &'a [String],
}

impl<'a> Owners<'a> {
    pub fn new(
        mut claimants: Vec<(&'a str, &'a Meta)>,
        earlier: &'a [(String, String)],
        root_namespaces: &'a [String],
    ) -> Self {
        let ranks = BTreeMap::from_iter(earlier.iter().zip(0..).map(|(it, rank)| ((&*it.0, &*it.1), rank)));
        claimants.sort_by_cached_key(|&(host, meta)| {
            (ranks.get(&(host, &*meta.namespace)).copied().unwrap_or(usize::MAX), &meta.created, &meta.namespace)
        });
        let mut owners =
            Self { claims: Vec::new(), by_host: BTreeMap::new(), shares: BTreeMap::new(), root_namespaces };
        let mut in_order = Vec::new();
        for (host, meta) in claimants {
            let shares = owners.shares.entry((host, &meta.namespace)).or_insert_with(|| {
                in_order.push((host, meta.namespace.as_str()));
                BTreeSet::new()
            });
            shares.extend(meta.shares_with.iter().map(String::as_str));
        }
        for &(host, namespace) in &in_order {
            // A wildcard that came first holds the names under it.
            let is_open = match owners.wildcard_over(host) {
                Some(wildcard) => owners.admits(wildcard, namespace),
                None => owners.may_claim(namespace),
            };
            if is_open {
                owners.by_host.entry(host).or_insert(namespace);
            }
        }
        owners.claims = in_order.into_iter().map(|(host, namespace)| (host.into(), namespace.into())).collect();
        owners
    }

    fn may_claim(&self, namespace: &str) -> bool {
        self.root_namespaces.is_empty() || self.root_namespaces.iter().any(|it| it == namespace)
    }

    fn wildcard_over(&self, host: &str) -> Option<&'a str> {
        let wildcard = covering(host).nth(1).filter(|it| !it.is_empty())?;
        self.by_host.get_key_value(&*wildcard).map(|it| *it.0)
    }

    pub fn of(&self, host: &str) -> Option<&'a str> {
        self.by_host.get(host).copied()
    }

    /// Whether the host is the namespace's own, or is shared with it.
    pub fn admits(&self, host: &str, namespace: &str) -> bool {
        self.by_host.get_key_value(host).is_some_and(|(host, owner)| {
            let shares = self.shares.get(&(*host, *owner));
            *owner == namespace || shares.is_some_and(|it| it.contains(namespace) || it.contains("*"))
        })
    }

    /// Why a namespace that asks for a host does not own it.
    pub fn refusal(&self, host: &str, namespace: &str) -> String {
        let held = self.of(host).map(|it| (host, it));
        match held.or_else(|| self.wildcard_over(host).and_then(|it| Some((it, self.of(it)?)))) {
            Some(("", owner)) => {
                format!("rules for any host belong to namespace {owner}, which can share them by {SHARE}")
            }
            Some((host, owner)) => format!("host {host} belongs to namespace {owner}, which can share it by {SHARE}"),
            None => format!("namespace {namespace} is not permitted to claim hosts"),
        }
    }
}
