//! The nftables tables for Services, and the messages that make an [`Edit`] in them.
//!
//! A connection's first packet finds its frontend in one map and its endpoint in another, so the rules do not grow with the
//! Services. Later packets meet no rule at all.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use holdfast_cni::kernel::netlink::{Message, octets};
use holdfast_cni::kernel::nftables::{Hook, IPV4, IPV6, Table};
use holdfast_cni::kernel::rule::{Key, REDIRECTED, Rule, Test};
use holdfast_cni::kernel::set::{Datum, Field, Holds, joined};
use holdfast_core::digest;
use holdfast_core::edge::services::route::{Action, Affinity, Frontend, Pool, Protocol, Source};
use holdfast_core::edge::services::table::{Edit, Family, Item};

use crate::netfilter::Owned;

pub const TABLES: Owned =
    Owned { name: "holdfast-services", families: &[IPV4, IPV6], is_counted: |it| !it.starts_with("affinity-") };
const FRONTENDS: &str = "frontends";
const ENDPOINTS: &str = "endpoints";
const CLUSTER_IPS: &str = "cluster-ips";
const HAIRPINS: &str = "hairpins";
const FRONTEND: [Key; 3] = [Key::Destination, Key::Protocol, Key::Port];
/// kube-proxy's bit for the same purpose, which network plugins leave alone.
const TO_MASQUERADE: u32 = 0x4000;
/// After the local API's rules, and before any that a kube-proxy has left.
const BEFORE_KUBE_PROXY: i32 = -105;
/// Before the chains in which network plugins masquerade, or exempt from that.
const BEFORE_PLUGINS: i32 = 95;

pub fn table(family: Family) -> Table<'static> {
    Table { family: if family == Family::V4 { IPV4 } else { IPV6 }, name: TABLES.name }
}

/// A chain is named by all that it does, so none is ever changed.
fn chain_name(action: &Action) -> String {
    let hashed = |kind| format!("{kind}-{:016x}", digest(action));
    match action {
        Action::Refuse => "refuse".into(),
        Action::Drop => "discard".into(),
        Action::Spread(Pool::Cluster, count) => format!("spread-{count}"),
        Action::Spread(Pool::Local, count) => format!("spread-local-{count}"),
        Action::Stick(..) => hashed("stick"),
        Action::Masquerade(next) => format!("masq-{}", chain_name(next)),
        Action::BySource(..) => hashed("by-source"),
    }
}

pub fn affinity_name(affinity: &Affinity) -> String {
    format!("affinity-{:016x}-{}", affinity.id, affinity.seconds)
}

/// Both pools of a frontend are in one map.
fn number(pool: Pool, number: usize) -> u32 {
    pool as u32 * 1_000_000 + number as u32
}

fn endpoint_key(first: u32, count: u32) -> Vec<Key> {
    [&FRONTEND[..], &[Key::Random { first, count }]].concat()
}

fn refusal(family: u8, which: &Rule) -> Vec<Rule> {
    // The kernel sends ICMP only so often, and a reset always.
    vec![which.clone().protocol(Protocol::Tcp as u8).reset(), which.clone().refuse(family)]
}

fn rules(family: u8, action: &Action) -> Vec<Rule> {
    let any = Rule::default;
    match action {
        Action::Refuse => refusal(family, &any()),
        Action::Drop => vec![any().discard()],
        Action::Spread(pool, count) => {
            vec![any().key(family, &endpoint_key(number(*pool, 0), *count as u32)).redirect_by(family, ENDPOINTS)]
        }
        Action::Stick(protocol, endpoints) => {
            // Without this match, `nft` could not load a ruleset that it has saved.
            let any = || any().protocol(*protocol as u8);
            let client = |rule: Rule| rule.key(family, &[Key::Source]);
            let send = |rule, (to, affinity): &(SocketAddr, _)| {
                client(rule).remember_in(&affinity_name(affinity)).redirect(*to)
            };
            let known = endpoints.iter().map(|it| send(client(any()).found_in(&affinity_name(&it.1)), it));
            let chances = || (1..=endpoints.len() as u32).rev().map(|left| any().one_in(left)).zip(endpoints);
            let new = chances().map(|(rule, it)| send(rule, it));
            // For when the sets are full.
            known.chain(new).chain(chances().map(|(rule, it)| rule.redirect(it.0))).collect()
        }
        Action::Masquerade(next) => vec![any().mark(TO_MASQUERADE, TO_MASQUERADE).goto(&chain_name(next))],
        Action::BySource(cases, otherwise) => {
            let case = |(source, next): &(Source, std::sync::Arc<Action>)| {
                let rule = match source {
                    Source::Range(range) => any().source(Test::Is, *range),
                    Source::Host => any().sent_by_this_host(),
                };
                rule.goto(&chain_name(next))
            };
            cases.iter().map(case).chain([any().goto(&chain_name(otherwise))]).collect()
        }
    }
}

/// The chains that hooks run.
fn hooks(family: u8) -> [(&'static str, Hook, Vec<Rule>); 3] {
    let any = Rule::default;
    let nat = |number, priority| Hook { kind: "nat", number, priority };
    let mut inward = vec![any().key(family, &FRONTEND).goto_by(FRONTENDS)];
    inward.extend(refusal(family, &any().key(family, &[Key::Destination]).found_in(CLUSTER_IPS)));
    let to_itself = any().status(Test::Is, REDIRECTED).key(family, &[Key::Source, Key::Destination]).found_in(HAIRPINS);
    // The mark would follow the packet into a tunnel's outer one.
    let outward = [any().marked(TO_MASQUERADE).mark(TO_MASQUERADE, 0), to_itself].map(Rule::masquerade_at_random);
    [
        ("prerouting", nat(0, BEFORE_KUBE_PROXY), inward.clone()),
        ("output", nat(3, BEFORE_KUBE_PROXY), inward),
        ("postrouting", nat(4, BEFORE_PLUGINS), outward.into()),
    ]
}

fn address_field(family: Family) -> Field {
    if family == Family::V4 { Field::Ipv4 } else { Field::Ipv6 }
}

fn new_table(family: Family) -> Vec<Message> {
    let table = table(family);
    let ip = address_field(family);
    let hooks = hooks(table.family);
    let mut all = Vec::from_iter(hooks.iter().flat_map(|(name, hook, _)| table.chain(name).declare(*hook)));
    all.extend([
        table.set(FRONTENDS).declare(&[ip, Field::Protocol, Field::Port], Holds::Chains),
        table.set(ENDPOINTS).declare_map(&endpoint_key(0, 1), &[Key::Destination, Key::Port]),
        table.set(CLUSTER_IPS).declare(&[ip], Holds::Nothing),
        table.set(HAIRPINS).declare(&[ip, ip], Holds::Nothing),
    ]);
    all.extend(hooks.iter().flat_map(|(name, _, rules)| rules.iter().map(|it| table.chain(name).append(it, ""))));
    all
}

type Elements = BTreeMap<(Family, &'static str), Vec<(Vec<u8>, Datum)>>;

fn elements(items: &[Item]) -> Elements {
    let key =
        |it: &Frontend, rest: &[u8]| joined(&[&octets(it.ip), &[it.protocol as u8], &it.port.to_be_bytes(), rest]);
    let mut all = Elements::new();
    for item in items {
        let (ip, set, element) = match item {
            Item::ClusterIp(ip) => (*ip, CLUSTER_IPS, (octets(*ip), Datum::Nothing)),
            Item::Hairpin(ip) => (*ip, HAIRPINS, (octets(*ip).repeat(2), Datum::Nothing)),
            Item::Endpoint(at, pool, place, to) => {
                let value = Datum::Value(joined(&[&octets(to.ip()), &to.port().to_be_bytes()]));
                (at.ip, ENDPOINTS, (key(at, &number(*pool, *place).to_ne_bytes()), value))
            }
            Item::Frontend(at, action) => (at.ip, FRONTENDS, (key(at, &[]), Datum::Goto(chain_name(action)))),
            Item::Table(_) | Item::Affinity(..) | Item::Chain(..) => continue,
        };
        all.entry((Family::of(ip), set)).or_default().push(element);
    }
    all
}

/// How many rules and elements these items are.
pub fn size(items: &[Item]) -> usize {
    let size = |item: &Item| match item {
        Item::Table(family) => hooks(table(*family).family).iter().map(|it| it.2.len()).sum(),
        Item::Chain(family, action) => rules(table(*family).family, action).len(),
        Item::Affinity(..) => 0,
        _ => 1,
    };
    items.iter().map(size).sum()
}

/// The kernel takes them in order, so each thing is made before what names it, and removed after.
pub fn changes(Edit { removed, added, .. }: &Edit) -> Vec<Message> {
    let mut all =
        Vec::from_iter(elements(removed).iter().flat_map(|((of, set), some)| table(*of).set(set).delete(some)));
    let mut filling = Vec::new();
    for item in added
        .iter()
        .filter(|it| matches!(it, Item::Table(_) | Item::Affinity(..) | Item::Chain(..)))
        .collect::<BTreeSet<_>>()
    {
        match item {
            Item::Table(family) => all.extend(new_table(*family)),
            Item::Affinity(family, it) => {
                let name = affinity_name(it);
                all.push(table(*family).set(&name).declare(&[address_field(*family)], Holds::Recent(it.seconds)));
            }
            Item::Chain(family, action) => {
                let name = chain_name(action);
                let chain = table(*family).chain(&name);
                all.push(chain.declare_target());
                filling.extend(rules(chain.family, action).iter().map(|it| chain.append(it, "")));
            }
            _ => {}
        }
    }
    all.append(&mut filling);
    all.extend(elements(added).iter().flat_map(|((of, set), some)| table(*of).set(set).add(some)));

    let mut removals = Vec::new();
    let mut tables = Vec::new();
    for item in removed {
        match item {
            Item::Table(family) => tables.extend(table(*family).remove()),
            Item::Affinity(family, it) => removals.push(table(*family).set(&affinity_name(it)).remove()),
            Item::Chain(family, action) => {
                let name = chain_name(action);
                all.push(table(*family).chain(&name).flush());
                removals.push(table(*family).chain(&name).remove());
            }
            _ => {}
        }
    }
    all.into_iter().chain(removals).chain(tables).collect()
}
