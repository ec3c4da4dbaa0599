//! Our nftables table. Each rule's comment names its attachment, so nothing else needs to be remembered.

use std::collections::BTreeMap;

use nix::errno::Errno;

use super::request::Request;
use crate::error::{Context, Error, OTHER};
use crate::kernel::netlink::Message;
use crate::kernel::nftables::{self, Chain, Hook, Nftables};
use crate::kernel::rule::Rule;
use crate::record::Key;

const TABLE: &str = "holdfast_cni";

/// A chain of our table that a hook runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub family: u8,
    pub name: &'static str,
    pub hook: Hook,
}

impl Place {
    fn chain(&self) -> Chain<'static> {
        Chain { family: self.family, table: TABLE, name: self.name }
    }

    pub fn in_both_families(name: &'static str, hook: Hook) -> [Place; 2] {
        [nftables::IPV4, nftables::IPV6].map(|family| Place { family, name, hook })
    }
}

pub const PREROUTING: Hook = Hook { kind: "nat", number: 0, priority: -100 };
pub const OUTPUT: Hook = Hook { kind: "nat", number: 3, priority: -100 };
pub const POSTROUTING: Hook = Hook { kind: "nat", number: 4, priority: 100 };

fn change(plan: impl Fn(&Nftables) -> nix::Result<Vec<Message>>) -> Result<(), Error> {
    Nftables::open().and_then(|kernel| kernel.commit(|| plan(&kernel))).context("changing nftables")
}

/// Makes the removals that `plan` gives. A kernel without netfilter holds nothing to remove.
pub fn remove(plan: impl Fn(&Nftables) -> nix::Result<Vec<Message>>) -> Result<(), Error> {
    match Nftables::open() {
        Err(Errno::EPROTONOSUPPORT) => Ok(()),
        kernel => kernel.and_then(|kernel| kernel.commit(|| plan(&kernel))).context("removing nftables rules"),
    }
}

/// The removal of each rule in a chain whose comment is `doomed`.
pub fn commented(kernel: &Nftables, chain: Chain, doomed: &dyn Fn(&str) -> bool) -> nix::Result<Vec<Message>> {
    Ok(kernel.rules(chain)?.iter().filter(|rule| doomed(&rule.comment)).map(|rule| chain.delete(rule)).collect())
}

fn labelled(kernel: &Nftables, places: &[Place], doomed: &dyn Fn(&str) -> bool) -> nix::Result<Vec<Message>> {
    let mut changes = Vec::new();
    for place in places {
        changes.extend(commented(kernel, place.chain(), doomed)?);
    }
    Ok(changes)
}

/// Makes `rules` the attachment's only ones in their chains. They go first, ahead of any whose DEL was lost.
pub fn install(request: &Request, rules: &[(Place, Rule)]) -> Result<(), Error> {
    install_by(Chain::insert, request, rules)
}

/// The same, for rules whose order does not matter, and which must stay behind the chain's exceptions.
pub fn install_last(request: &Request, rules: &[(Place, Rule)]) -> Result<(), Error> {
    install_by(Chain::append, request, rules)
}

type Put = fn(&Chain<'static>, &Rule, &str) -> Message;

fn install_by(put: Put, request: &Request, rules: &[(Place, Rule)]) -> Result<(), Error> {
    let label = request.label()?;
    let places = places_of(rules);
    change(|kernel| {
        let mut changes = labelled(kernel, &places, &|comment| comment == label)?;
        for place in &places {
            changes.extend(declaration(kernel, place)?);
        }
        changes.extend(rules.iter().rev().map(|(place, rule)| put(&place.chain(), rule, &label)));
        Ok(changes)
    })
}

/// Declaring a chain again would make the kernel wait out a grace period.
fn declaration(kernel: &Nftables, place: &Place) -> nix::Result<Vec<Message>> {
    Ok(if kernel.has(place.chain())? { Vec::new() } else { place.chain().declare(place.hook).into() })
}

/// Makes `wanted` the only rules of a chain whose comments begin with `mark`. Each is known by the rest of its comment,
/// and goes first.
pub fn install_marked(place: Place, mark: &str, wanted: &BTreeMap<String, Rule>) -> Result<(), Error> {
    let chain = place.chain();
    let plan = |kernel: &Nftables| {
        let mut missing = wanted.clone();
        let mut changes = Vec::new();
        for rule in kernel.rules(chain)? {
            if rule.comment.strip_prefix(mark).is_some_and(|name| missing.remove(name).is_none()) {
                changes.push(chain.delete(&rule));
            }
        }
        if !missing.is_empty() {
            changes.extend(declaration(kernel, &place)?);
        }
        changes.extend(missing.iter().map(|(name, rule)| chain.insert(rule, &format!("{mark}{name}"))));
        Ok(changes)
    };
    if wanted.is_empty() { remove(plan) } else { change(plan) }
}

/// Makes sure of a chain with one rule that belongs to no attachment.
pub fn install_shared(place: Place, rule: &Rule, comment: &str) -> Result<(), Error> {
    let chain = place.chain();
    change(|kernel| match kernel.rules(chain)?.is_empty() {
        true => Ok(chain.declare(place.hook).into_iter().chain([chain.flush(), chain.insert(rule, comment)]).collect()),
        false => Ok(Vec::new()),
    })
}

fn places_of(rules: &[(Place, Rule)]) -> Vec<Place> {
    let mut places: Vec<Place> = rules.iter().map(|(place, _)| *place).collect();
    places.sort_by_key(|place| (place.family, place.name));
    places.dedup();
    places
}

/// Fails where a chain holds fewer of the attachment's rules than `rules` has for it.
pub fn check(request: &Request, rules: &[(Place, Rule)]) -> Result<(), Error> {
    let label = request.label()?;
    for place in places_of(rules) {
        let listed = Nftables::open().and_then(|kernel| kernel.rules(place.chain())).context("reading nftables")?;
        let found = listed.iter().filter(|rule| rule.comment == label).count();
        let wanted = rules.iter().filter(|(it, _)| *it == place).count();
        if found < wanted {
            let cause = format!("chain {} of table {TABLE} has {found} of the pod's {wanted} rules", place.name);
            return Err(Error::new(OTHER, cause));
        }
    }
    Ok(())
}

pub fn uninstall(request: &Request, places: &[Place]) -> Result<(), Error> {
    uninstall_labelled(&request.label()?, places)
}

pub fn uninstall_labelled(label: &str, places: &[Place]) -> Result<(), Error> {
    remove(|kernel| labelled(kernel, places, &|comment| comment == label))
}

pub fn collect(request: &Request, places: &[Place], valid: &[Key]) -> Result<(), Error> {
    let is_garbage = request.is_garbage(valid);
    remove(|kernel| labelled(kernel, places, &is_garbage))
}
