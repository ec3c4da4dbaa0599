//! What a node must ask the cluster in order to guard its own pods, and the answers that it holds.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::spec::{Direction, Peer, Policy, Ports, Rule};
use crate::edge::services::route::Protocol;
use crate::edge::zone::text;
use crate::local;
use crate::model::{self, LabelSelector, Pod, Strings, api_struct};
use crate::pod::observed::Sandbox;

/// Under this, each node tells the others of its own pods. See `deploy/pod-addresses.yaml`.
pub const GROUP: &str = "holdfast.local/v1";
pub const RESOURCE: &str = "podaddresses";

api_struct! {
    /// A PodAddress's spec. With its labels, it is all that one node learns of another's pod.
    #[derive(Serialize)]
    pub struct PodAddress { pub node_name: String, pub addresses: Vec<IpAddr>, pub ports: Vec<NamedPort> }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamedPort {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
}

/// A pod of this node, with a network of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub namespace: String,
    pub name: String,
    pub labels: Strings,
    /// It has no addresses until it has a sandbox.
    pub address: PodAddress,
    /// The id of that.
    pub sandbox: Option<String>,
}

/// One watch. Selectors are as the API server takes them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Query {
    Policies(String),
    Namespaces(String),
    Pods { namespace: Option<String>, labels: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Fact {
    Policy(Policy),
    Namespace,
    Pod(PodAddress),
}

/// By their names.
pub type Facts = BTreeMap<String, Fact>;

#[derive(Debug, Default)]
pub struct Known(pub BTreeMap<Query, Facts>);

impl PodAddress {
    pub fn port(&self, protocol: Protocol, name: &str) -> Option<u16> {
        self.ports.iter().find(|it| it.protocol == protocol && it.name == name).map(|it| it.port)
    }
}

impl Member {
    pub fn of(pod: &Pod, node: &str, sandbox: Option<&Sandbox>) -> Option<Self> {
        let named = |it: &model::Port| {
            let protocol = match it.protocol {
                model::Protocol::Tcp => Protocol::Tcp,
                model::Protocol::Udp => Protocol::Udp,
                model::Protocol::Sctp => Protocol::Sctp,
            };
            (!it.name.is_empty()).then(|| NamedPort { name: it.name.clone(), protocol, port: it.container_port })
        };
        let ports = pod.serving_containers().flat_map(|it| &it.ports).filter_map(named).collect();
        let addresses = sandbox.iter().flat_map(|it| &it.ips).flat_map(|it| it.parse()).collect();
        (!pod.spec.host_network).then(|| Self {
            namespace: pod.metadata.namespace.clone(),
            name: pod.metadata.name.clone(),
            labels: pod.metadata.labels.clone(),
            address: PodAddress { node_name: node.into(), addresses, ports },
            sandbox: sandbox.map(|it| it.id.to_string()),
        })
    }

    pub fn title(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// No policy of the cluster can name one that is not.
    pub fn is_clusters(&self) -> bool {
        !local::is_namespace(&self.namespace)
    }

    /// It goes by the pod's UID, as a name may pass to a pod of another node. Its owner takes it along.
    pub fn object(&self, uid: &str, owner: &Value) -> Value {
        let metadata =
            json!({"namespace": self.namespace, "name": uid, "labels": self.labels, "ownerReferences": [owner]});
        json!({"apiVersion": GROUP, "kind": "PodAddress", "metadata": metadata, "spec": self.address})
    }
}

impl Query {
    pub fn path(&self) -> String {
        let escaped = |text: &str| String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()));
        match self {
            Self::Policies(namespace) => {
                format!("/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies", escaped(namespace))
            }
            Self::Namespaces(labels) => format!("/api/v1/namespaces?labelSelector={}", escaped(labels)),
            Self::Pods { namespace, labels } => {
                let within = namespace.as_ref().map(|it| format!("/namespaces/{}", escaped(it))).unwrap_or_default();
                format!("/apis/{GROUP}{within}/{RESOURCE}?labelSelector={}", escaped(labels))
            }
        }
    }

    /// The field selector. A node knows its own pods better, and also with no uplink.
    pub fn fields(&self, node: &str) -> String {
        if matches!(self, Self::Pods { .. }) { format!("spec.nodeName!={node}") } else { String::new() }
    }

    pub fn read(&self, object: &Value) -> (String, Fact) {
        let fact = match self {
            Self::Policies(_) => Fact::Policy(Policy::read(object)),
            Self::Namespaces(_) => Fact::Namespace,
            Self::Pods { .. } => Fact::Pod(PodAddress::deserialize(&object["spec"]).unwrap_or_default()),
        };
        (text(&object["metadata"]["name"]).into(), fact)
    }
}

/// The pods that a peer selects.
pub(super) struct Selection<'a> {
    /// `None` is all.
    pub namespaces: Option<Vec<&'a str>>,
    pub pods: &'a LabelSelector,
}

impl Selection<'_> {
    pub fn everyone() -> Selection<'static> {
        static ANY: LabelSelector = LabelSelector { match_labels: Strings::new(), match_expressions: Vec::new() };
        Selection { namespaces: None, pods: &ANY }
    }

    pub fn queries(&self) -> Vec<Query> {
        let query = |namespace: Option<&str>| {
            Some(Query::Pods { namespace: namespace.map(Into::into), labels: self.pods.query()? })
        };
        match &self.namespaces {
            Some(all) => all.iter().filter_map(|it| query(Some(it))).collect(),
            None => Vec::from_iter(query(None)),
        }
    }

    pub fn has(&self, member: &Member) -> bool {
        let is_within = self.namespaces.as_ref().is_none_or(|all| all.contains(&member.namespace.as_str()));
        is_within && member.is_clusters() && self.pods.matches(&member.labels)
    }
}

/// Only pods have names for ports, so egress to such a port of any address is egress to pods.
pub(super) fn names_ports(rule: &Rule, direction: Direction) -> bool {
    direction == Direction::Egress && rule.ports.iter().flatten().any(|it| matches!(it.1, Ports::Named(_)))
}

impl Known {
    /// The policies that select a pod, by their names. `None` while those of its namespace have not been heard.
    pub fn selecting(&self, member: &Member) -> Option<Vec<(&str, &Policy)>> {
        if !member.is_clusters() {
            return Some(Vec::new());
        }
        let all = self.0.get(&Query::Policies(member.namespace.clone()))?.iter();
        let policies =
            all.filter_map(|(name, it)| if let Fact::Policy(it) = it { Some((name.as_str(), it)) } else { None });
        Some(policies.filter(|it| it.1.pods.matches(&member.labels)).collect())
    }

    pub(super) fn selection<'a>(
        &'a self,
        own: &'a str,
        namespaces: Option<&LabelSelector>,
        pods: &'a LabelSelector,
    ) -> Selection<'a> {
        let namespaces = match namespaces.map(namespace_query) {
            None => Some(vec![own]),
            Some(None) => None,
            Some(Some(query)) => {
                Some(self.0.get(&query).into_iter().flat_map(Facts::keys).map(String::as_str).collect())
            }
        };
        Selection { namespaces, pods }
    }

    /// All that these pods' rules depend on, as far as the answers so far show.
    pub fn wanted<'a>(&self, members: impl IntoIterator<Item = &'a Member>) -> BTreeSet<Query> {
        let mut all = BTreeSet::new();
        for member in members.into_iter().filter(|it| it.is_clusters()) {
            all.insert(Query::Policies(member.namespace.clone()));
            for (_, policy) in self.selecting(member).unwrap_or_default() {
                for direction in [Direction::Ingress, Direction::Egress] {
                    for rule in policy.rules[direction as usize].iter().flatten() {
                        all.extend(self.wanted_by(rule, direction, &member.namespace));
                    }
                }
            }
        }
        all
    }

    fn wanted_by(&self, rule: &Rule, direction: Direction, own: &str) -> Vec<Query> {
        let everyone = || if names_ports(rule, direction) { Selection::everyone().queries() } else { Vec::new() };
        let of_peer = |peer: &Peer| match peer {
            Peer::Block(_) => everyone(),
            Peer::Pods { namespaces, pods } => {
                let mut all = self.selection(own, namespaces.as_ref(), pods).queries();
                all.extend(namespaces.as_ref().and_then(namespace_query));
                all
            }
        };
        rule.peers.as_ref().map_or_else(everyone, |all| all.iter().flat_map(of_peer).collect())
    }
}

/// `None` for a selector of every namespace.
fn namespace_query(selector: &LabelSelector) -> Option<Query> {
    selector.query().filter(|it| !it.is_empty()).map(Query::Namespaces)
}
