//! What is kept of each object: only what is used, as a small box holds them all.

pub mod crds;
pub mod ingress;
pub mod route;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use holdfast_controller::api::{items, name, namespace, text};
use holdfast_formats::site::Siting;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const SHARE: &str = "holdfast.local/share-hosts";

/// By `NAMESPACE/NAME`.
pub type All<T> = Arc<BTreeMap<String, Arc<T>>>;

/// A change to it alone is no change.
#[derive(Default)]
pub struct Ignored<T>(pub T);

impl<T> PartialEq for Ignored<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

#[derive(PartialEq)]
pub struct Meta {
    pub namespace: String,
    pub name: String,
    pub created: String,
    pub uid: String,
    pub generation: u64,
    /// The namespaces that may add to the hosts that it names, or `*`.
    pub shares_with: Box<[String]>,
    version: Ignored<String>,
}

#[derive(PartialEq)]
pub struct Service {
    pub ports: Box<[Port]>,
    pub topology_keys: Vec<String>,
}

#[derive(PartialEq)]
pub struct Port {
    pub name: String,
    pub number: i64,
    pub protocol: Protocol,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Protocol {
    pub is_tls: bool,
    pub is_http2: bool,
}

#[derive(PartialEq)]
pub struct Slice {
    /// `NAMESPACE/NAME`
    pub service: String,
    pub ports: Box<[(String, u16)]>,
    /// Those that can serve.
    pub endpoints: Box<[Endpoint]>,
}

#[derive(PartialEq)]
pub struct Endpoint {
    pub address: IpAddr,
    pub node: String,
    /// If not, it is ending.
    pub is_ready: bool,
}

/// A TLSCertificateDelegation: Secrets as `NAMESPACE/NAME`, each with a namespace that may use it.
#[derive(PartialEq)]
pub struct Delegation(pub Vec<(String, String)>);

pub fn namespace_of(title: &str) -> &str {
    title.split('/').next().unwrap_or_default()
}

fn class_of(object: &Value) -> &str {
    let annotations = &object["metadata"]["annotations"];
    ["contour.heptio.com/ingress.class", "kubernetes.io/ingress.class"]
        .iter()
        .find_map(|it| annotations[it].as_str())
        .unwrap_or_default()
}

fn is_tcp(port: &&Value) -> bool {
    matches!(text(&port["protocol"]), "" | "TCP")
}

impl Meta {
    pub fn of(object: &Value) -> Self {
        let [namespace, name, created, uid, version] =
            ["namespace", "name", "creationTimestamp", "uid", "resourceVersion"]
                .map(|it| text(&object["metadata"][it]).to_owned());
        let generation = object["metadata"]["generation"].as_u64().unwrap_or_default();
        let shared = text(&object["metadata"]["annotations"][SHARE]).split(',').map(str::trim);
        let shares_with = shared.filter(|it| !it.is_empty()).map(String::from).collect();
        Self { namespace, name, created, uid, generation, shares_with, version: Ignored(version) }
    }

    /// Enough of the object to write its status, or an event.
    pub fn stub(&self) -> Value {
        json!({"metadata": {"namespace": self.namespace, "name": self.name, "uid": self.uid, "resourceVersion": self.version.0}})
    }
}

impl Service {
    pub fn read(object: Value) -> Self {
        let port = |port: &Value| {
            let name = text(&port["name"]);
            let number = port["port"].as_i64().unwrap_or_default();
            let is_listed = |kind: &str| {
                let list = |domain| {
                    text(&object["metadata"]["annotations"][format!("{domain}/upstream-protocol.{kind}")]).split(',')
                };
                let mut all = ["contour.heptio.com", "projectcontour.io"].into_iter().flat_map(list).map(str::trim);
                all.any(|it| !it.is_empty() && (it == name || it.parse() == Ok(number)))
            };
            let named = text(&port["appProtocol"]).trim_start_matches("kubernetes.io/");
            let is_tls = is_listed("h2") || is_listed("tls") || matches!(named, "https" | "wss");
            let is_http2 = is_listed("h2") || is_listed("h2c") || matches!(named, "h2c" | "grpc");
            Port { name: name.into(), number, protocol: Protocol { is_tls, is_http2 } }
        };
        let topology_keys = Siting::of(&object["metadata"]).map(|it| it.topology_keys).unwrap_or_default();
        Self { ports: items(&object["spec"]["ports"]).iter().filter(is_tcp).map(port).collect(), topology_keys }
    }
}

impl Slice {
    pub fn read(object: Value) -> Self {
        let port = |it: &Value| Some((text(&it["name"]).into(), it["port"].as_u64()?.try_into().ok()?));
        let endpoint = |it: &Value| {
            let is_ready = it["conditions"]["ready"] != false;
            let address =
                text(&it["addresses"][0]).parse().ok().filter(|_| is_ready || it["conditions"]["serving"] == true)?;
            Some(Endpoint { address, node: text(&it["nodeName"]).into(), is_ready })
        };
        Self {
            service: format!(
                "{}/{}",
                namespace(&object),
                text(&object["metadata"]["labels"]["kubernetes.io/service-name"])
            ),
            ports: items(&object["ports"]).iter().filter(is_tcp).filter_map(port).collect(),
            endpoints: items(&object["endpoints"]).iter().filter_map(endpoint).collect(),
        }
    }
}

impl Delegation {
    pub fn read(object: Value) -> Self {
        let grants = items(&object["spec"]["delegations"]).iter().flat_map(|it| {
            let secret = format!("{}/{}", namespace(&object), text(&it["secretName"]));
            items(&it["targetNamespaces"]).iter().map(move |it| (secret.clone(), text(it).into()))
        });
        Self(grants.collect())
    }
}

/// The name of an IngressClass that is the cluster's default.
pub fn default_class(object: Value) -> Option<String> {
    (object["metadata"]["annotations"]["ingressclass.kubernetes.io/is-default-class"] == "true")
        .then(|| name(&object).into())
}
