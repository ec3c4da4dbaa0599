//! What is kept of each object: only what is used, as a small box holds them all.

pub mod crds;
pub mod ingress;
pub mod route;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use holdfast_controller::custom::Checked;
use holdfast_formats::site::{TOPOLOGY_KEYS, topology_keys};
use holdfast_kube::{annotation, items, label, metadata, name, namespace, text, uid};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{self, ServicePort};
use k8s_openapi::api::discovery::v1::{self as discovery, EndpointPort, EndpointSlice};
use k8s_openapi::api::networking::v1::IngressClass;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;
use serde::{Deserialize, Serialize};

use self::crds::TLSCertificateDelegation;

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
    pub created: Option<Timestamp>,
    pub uid: String,
    pub generation: Option<i64>,
    /// The namespaces that may add to the hosts that it names, or `*`.
    pub shares_with: Box<[String]>,
    version: Ignored<Option<String>>,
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
    pub state: State,
}

/// From the worst to the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Unready,
    /// It still serves.
    Ending,
    Ready,
}

/// A TLSCertificateDelegation: Secrets as `NAMESPACE/NAME`, each with a namespace that may use it.
#[derive(PartialEq)]
pub struct Delegation(pub Vec<(String, String)>);

pub fn namespace_of(title: &str) -> &str {
    title.split('/').next().unwrap_or_default()
}

fn class_of(object: &impl Resource) -> &str {
    ["contour.heptio.com/ingress.class", "kubernetes.io/ingress.class"]
        .iter()
        .find_map(|it| annotation(object, it))
        .unwrap_or_default()
}

fn is_tcp(protocol: &Option<String>) -> bool {
    matches!(text(protocol), "" | "TCP")
}

/// The items of an annotation that commas divide.
fn listed<'a>(object: &'a impl Resource, key: &str) -> Vec<&'a str> {
    annotation(object, key).unwrap_or_default().split(',').map(str::trim).filter(|it| !it.is_empty()).collect()
}

impl Meta {
    pub fn of(object: &impl Resource) -> Self {
        let metadata = object.meta();
        Self {
            namespace: namespace(object).into(),
            name: name(object).into(),
            created: metadata.creation_timestamp.as_ref().map(|it| it.0),
            uid: uid(object).into(),
            generation: metadata.generation,
            shares_with: listed(object, SHARE).into_iter().map(String::from).collect(),
            version: Ignored(metadata.resource_version.clone()),
        }
    }

    /// Enough of the object to patch it.
    pub fn stub(&self) -> ObjectMeta {
        ObjectMeta { resource_version: self.version.0.clone(), ..metadata(&self.namespace, &self.name) }
    }
}

impl Service {
    pub fn read(object: v1::Service) -> Self {
        let port = |port: &ServicePort| {
            let name = text(&port.name);
            let is_listed = |kind: &str| {
                let list = |domain| listed(&object, &format!("{domain}/upstream-protocol.{kind}"));
                let mut all = ["contour.heptio.com", "projectcontour.io"].into_iter().flat_map(list);
                all.any(|it| it == name || it.parse() == Ok(port.port))
            };
            let named = text(&port.app_protocol).trim_start_matches("kubernetes.io/");
            let is_tls = is_listed("h2") || is_listed("tls") || matches!(named, "https" | "wss");
            let is_http2 = is_listed("h2") || is_listed("h2c") || matches!(named, "h2c" | "grpc");
            Port { name: name.into(), number: port.port.into(), protocol: Protocol { is_tls, is_http2 } }
        };
        let ports = object.spec.iter().flat_map(|it| items(&it.ports)).filter(|it| is_tcp(&it.protocol));
        Self { ports: ports.map(port).collect(), topology_keys: topology_keys(annotation(&object, TOPOLOGY_KEYS)) }
    }
}

impl Slice {
    pub fn read(object: EndpointSlice) -> Self {
        let port = |it: &EndpointPort| Some((text(&it.name).into(), it.port?.try_into().ok()?));
        let endpoint = |it: &discovery::Endpoint| {
            let conditions = it.conditions.clone().unwrap_or_default();
            let state = match (conditions.ready, conditions.serving, conditions.terminating) {
                (None | Some(true), ..) => State::Ready,
                (_, Some(true), _) => State::Ending,
                (.., Some(true)) => return None,
                _ => State::Unready,
            };
            Some(Endpoint { address: it.addresses.first()?.parse().ok()?, node: text(&it.node_name).into(), state })
        };
        let service = label(&object, "kubernetes.io/service-name").unwrap_or_default();
        Self {
            service: format!("{}/{service}", namespace(&object)),
            ports: items(&object.ports).iter().filter(|it| is_tcp(&it.protocol)).filter_map(port).collect(),
            endpoints: object.endpoints.iter().filter_map(endpoint).collect(),
        }
    }
}

impl Delegation {
    pub fn read(object: Checked<TLSCertificateDelegation>) -> Self {
        let grants = object.spec.iter().flat_map(|it| items(&it.delegations)).flat_map(|it| {
            let secret = format!("{}/{}", namespace(&object), text(&it.secret_name));
            items(&it.target_namespaces).iter().map(move |it| (secret.clone(), it.clone()))
        });
        Self(grants.collect())
    }
}

/// The name of an IngressClass that is the cluster's default.
pub fn default_class(object: IngressClass) -> Option<String> {
    (annotation(&object, "ingressclass.kubernetes.io/is-default-class") == Some("true")).then(|| name(&object).into())
}
