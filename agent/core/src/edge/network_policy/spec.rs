//! A NetworkPolicy, cut down to what it selects and allows. A peer or a port that cannot be read allows nothing.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::edge::services::route::Protocol;
use crate::edge::zone::{items, text};
use crate::model::LabelSelector;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Ingress,
    Egress,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub pods: LabelSelector,
    /// For each [`Direction`]. `None` where it does not isolate its pods.
    pub rules: [Option<Vec<Rule>>; 2],
}

/// `None` is any.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub peers: Option<Vec<Peer>>,
    pub ports: Option<Vec<(Protocol, Ports)>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Peer {
    Block(Block),
    /// With no selector of namespaces, in the policy's own.
    Pods {
        namespaces: Option<LabelSelector>,
        pods: LabelSelector,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Block {
    pub range: IpNet,
    pub except: Vec<IpNet>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Ports {
    /// With the last.
    Range(u16, u16),
    /// Each pod that is called has its own number for it.
    Named(String),
}

impl Block {
    /// The same addresses, with no exceptions.
    pub fn ranges(&self) -> Vec<IpNet> {
        let mut open = vec![self.range];
        let mut all = Vec::new();
        while let Some(range) = open.pop() {
            if self.except.iter().any(|it| it.contains(&range)) {
                continue;
            }
            match range.subnets(range.prefix_len() + 1) {
                Ok(halves) if self.except.iter().any(|it| range.contains(it)) => open.extend(halves),
                _ => all.push(range),
            }
        }
        all
    }

    pub fn contains(&self, ip: &std::net::IpAddr) -> bool {
        self.range.contains(ip) && !self.except.iter().any(|it| it.contains(ip))
    }
}

impl Policy {
    pub fn read(object: &Value) -> Self {
        let spec = &object["spec"];
        // The API server fills in `policyTypes`.
        let rules = |kind: &str, field: &str, peers: &str| {
            let rule = |it: &Value| Rule { peers: listed(&it[peers], peer), ports: listed(&it["ports"], port) };
            items(&spec["policyTypes"]).any(|it| it == kind).then(|| items(&spec[field]).map(rule).collect())
        };
        let pods = selector(&spec["podSelector"]).unwrap_or_default();
        Self { pods, rules: [rules("Ingress", "ingress", "from"), rules("Egress", "egress", "to")] }
    }
}

fn listed<T>(list: &Value, read: fn(&Value) -> Option<T>) -> Option<Vec<T>> {
    items(list).next().map(|_| items(list).filter_map(read).collect())
}

fn selector(selector: &Value) -> Option<LabelSelector> {
    LabelSelector::deserialize(selector).ok().filter(|it| it.query().is_some())
}

/// A newer API server may have added a field that narrows it.
fn has_only(object: &Value, fields: &[&str]) -> Option<()> {
    object.as_object()?.keys().all(|it| fields.contains(&it.as_str())).then_some(())
}

fn peer(peer: &Value) -> Option<Peer> {
    has_only(peer, &["ipBlock", "namespaceSelector", "podSelector"])?;
    let range = |it: &Value| text(it).parse().ok().as_ref().map(IpNet::trunc);
    let optional = |it: &Value| if it.is_null() { Some(None) } else { selector(it).map(Some) };
    match (&peer["ipBlock"], optional(&peer["namespaceSelector"])?, optional(&peer["podSelector"])?) {
        (Value::Null, None, None) => None,
        (Value::Null, namespaces, pods) => Some(Peer::Pods { namespaces, pods: pods.unwrap_or_default() }),
        (block, ..) => {
            let range_itself = range(&block["cidr"])?;
            let mut except: Vec<_> = items(&block["except"]).map(range).collect::<Option<_>>()?;
            except.retain(|it| it.addr().is_ipv4() == range_itself.addr().is_ipv4());
            Some(Peer::Block(Block { range: range_itself, except }))
        }
    }
}

fn port(port: &Value) -> Option<(Protocol, Ports)> {
    has_only(port, &["protocol", "port", "endPort"])?;
    let number = |it: &Value| u16::try_from(it.as_u64()?).ok();
    let ports = match &port["port"] {
        Value::Null => Ports::Range(0, u16::MAX),
        Value::String(name) => Ports::Named(name.clone()),
        first => Ports::Range(number(first)?, number(&port["endPort"]).or(number(first))?),
    };
    Some((Protocol::named(port["protocol"].as_str().unwrap_or("TCP"))?, ports))
}
