//! What each pod of this node may do, by addresses and port numbers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::known::{Fact, Known, Member, PodAddress, Selection};
use super::spec::{Block, Direction, Peer, Ports, Rule};
use crate::edge::services::route::Protocol;

#[derive(Clone, Debug, PartialEq)]
pub struct Guard {
    pub addresses: Vec<IpAddr>,
    /// For each [`Direction`].
    pub isolation: [Isolation; 2],
}

#[derive(Clone, Debug, PartialEq)]
pub enum Isolation {
    /// No policy selects the pod.
    Open,
    /// Its namespace's policies have not been heard, so nothing passes.
    Unheard,
    /// Each policy that selects it, and what that allows.
    By(Vec<(String, Vec<Allowance>)>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Allowance {
    pub peers: Peers,
    /// `None` is any, of any protocol.
    pub ports: Option<(Protocol, RangeInclusive<u16>)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Peers {
    Any,
    Block(Block),
    Pods(Arc<BTreeSet<IpAddr>>),
}

impl Guard {
    pub fn is_open(&self) -> bool {
        self.isolation == [Isolation::Open, Isolation::Open]
    }

    /// Whether a connection passes, and why in words. `peer` has the other side's address, and the port that is called.
    pub fn judge(&self, direction: Direction, protocol: Protocol, peer: SocketAddr) -> (bool, String) {
        let allows = |it: &Allowance| {
            let has_port =
                it.ports.as_ref().is_none_or(|(own, ports)| *own == protocol && ports.contains(&peer.port()));
            has_port
                && match &it.peers {
                    Peers::Any => true,
                    Peers::Block(block) => block.contains(&peer.ip()),
                    Peers::Pods(all) => all.contains(&peer.ip()),
                }
        };
        match &self.isolation[direction as usize] {
            Isolation::Open => (true, "no policy isolates it".into()),
            _ if self.addresses.contains(&peer.ip()) => (true, "a pod can always reach itself".into()),
            Isolation::Unheard => (false, "the policies of its namespace have not been heard".into()),
            Isolation::By(policies) => match policies.iter().find(|it| it.1.iter().any(allows)) {
                Some((name, _)) => (true, format!("policy {name} allows it")),
                None => {
                    let names = Vec::from_iter(policies.iter().map(|it| it.0.as_str())).join(", ");
                    (false, format!("no rule allows it in the policies that isolate it: {names}"))
                }
            },
        }
    }
}

/// `members` are all the pods of this node.
pub fn guard(known: &Known, members: &[&Member], member: &Member) -> Guard {
    let selecting = known.selecting(member);
    let isolation = |direction: Direction| {
        let Some(selecting) = &selecting else { return Isolation::Unheard };
        let side = Side { known, members, member, direction };
        let by = Vec::from_iter(selecting.iter().filter_map(|(name, policy)| {
            let rules = policy.rules[direction as usize].as_ref()?;
            Some((format!("{}/{name}", member.namespace), rules.iter().flat_map(|it| side.allowances(it)).collect()))
        }));
        if by.is_empty() { Isolation::Open } else { Isolation::By(by) }
    };
    Guard {
        addresses: member.address.addresses.clone(),
        isolation: [Direction::Ingress, Direction::Egress].map(isolation),
    }
}

/// One pod, in one direction.
struct Side<'a> {
    known: &'a Known,
    members: &'a [&'a Member],
    member: &'a Member,
    direction: Direction,
}

impl Side<'_> {
    fn pods(&self, selection: &Selection) -> Vec<&PodAddress> {
        let facts = selection.queries().into_iter().flat_map(|it| self.known.0.get(&it)).flat_map(BTreeMap::values);
        let remote = facts.filter_map(|it| if let Fact::Pod(it) = it { Some(it) } else { None });
        self.members.iter().filter(|it| selection.has(it)).map(|it| &it.address).chain(remote).collect()
    }

    fn selected(&self, peer: Option<&Peer>) -> Vec<&PodAddress> {
        match peer {
            Some(Peer::Pods { namespaces, pods }) => {
                self.pods(&self.known.selection(&self.member.namespace, namespaces.as_ref(), pods))
            }
            _ => self.pods(&Selection::everyone()),
        }
    }

    fn allowances(&self, rule: &Rule) -> Vec<Allowance> {
        let listed = rule.peers.as_ref().map_or(vec![None], |all| all.iter().map(Some).collect());
        let mut all = Vec::new();
        for peer in listed {
            let peers = match peer {
                None => Peers::Any,
                Some(Peer::Block(block)) => Peers::Block(block.clone()),
                Some(_) => {
                    Peers::Pods(Arc::new(self.selected(peer).iter().flat_map(|it| it.addresses.clone()).collect()))
                }
            };
            let Some(ports) = &rule.ports else {
                all.push(Allowance { peers, ports: None });
                continue;
            };
            for &(protocol, ref ports) in ports {
                let allow = |peers, first, last| Allowance { peers, ports: Some((protocol, first..=last)) };
                match (ports, self.direction) {
                    (&Ports::Range(first, last), _) => all.push(allow(peers.clone(), first, last)),
                    (Ports::Named(name), Direction::Ingress) => {
                        all.extend(self.member.address.port(protocol, name).map(|it| allow(peers.clone(), it, it)));
                    }
                    (Ports::Named(name), Direction::Egress) => {
                        let by_number = self.by_number(peer, protocol, name).into_iter();
                        all.extend(by_number.map(|(it, pods)| allow(Peers::Pods(pods.into()), it, it)));
                    }
                }
            }
        }
        all
    }

    /// A peer's pods that have this port, by the number that they have for it.
    fn by_number(&self, peer: Option<&Peer>, protocol: Protocol, name: &str) -> BTreeMap<u16, BTreeSet<IpAddr>> {
        let is_within = |ip: &&IpAddr| !matches!(peer, Some(Peer::Block(block)) if !block.contains(ip));
        let mut all = BTreeMap::<_, BTreeSet<_>>::new();
        for pod in self.selected(peer) {
            if let Some(number) = pod.port(protocol, name) {
                all.entry(number).or_default().extend(pod.addresses.iter().filter(is_within));
            }
        }
        all
    }
}
