//! The section `services` of holdfast's own settings.

use std::collections::BTreeSet;

use holdfast_formats::names;
use ipnet::IpNet;
use serde::{Deserialize, Deserializer, de};

use crate::edge::zone::ServiceName;
use crate::settings::section;

/// The API server's own Service, which no scope leaves out.
const API: (&str, &str) = ("default", "kubernetes");

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a map")]
pub struct Services {
    pub enabled: bool,
    /// Where the cluster's pods have their addresses.
    #[serde(deserialize_with = "ranges")]
    pub pod_ranges: Vec<IpNet>,
    /// Node ports open on the host's addresses within these. With none, on the Node's own.
    #[serde(deserialize_with = "ranges")]
    pub node_port_addresses: Vec<IpNet>,
    /// Where load balancers ask for the node's health. 0 is nowhere.
    pub healthz_port: u16,
    #[serde(deserialize_with = "section")]
    pub scope: Scope,
}

impl Default for Services {
    fn default() -> Self {
        let (pod_ranges, node_port_addresses, scope) = Default::default();
        Self { enabled: false, pod_ranges, node_port_addresses, healthz_port: 10256, scope }
    }
}

/// The Services that the node follows, for its rules, DNS and sites.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a map")]
pub struct Scope {
    /// With none, all.
    #[serde(deserialize_with = "namespaces")]
    pub namespaces: BTreeSet<String>,
    /// The control plane copies a Service's labels to its slices, so one selector serves for both.
    #[serde(deserialize_with = "section")]
    pub label_selector: String,
}

/// The Services of one pair of watches. Those of a scope do not overlap.
#[derive(Clone, Debug, PartialEq)]
pub enum Share {
    Whole,
    Api,
    /// But for the API server's.
    Chosen {
        namespace: Option<String>,
        labels: String,
    },
}

impl Scope {
    pub fn shares(&self) -> Vec<Share> {
        let labels = self.label_selector.trim();
        let chosen = |namespace| Share::Chosen { namespace, labels: labels.into() };
        match (self.namespaces.is_empty(), labels) {
            (true, "") => vec![Share::Whole],
            (true, _) => vec![Share::Api, chosen(None)],
            (false, _) => {
                [Share::Api].into_iter().chain(self.namespaces.iter().cloned().map(Some).map(chosen)).collect()
            }
        }
    }
}

impl Share {
    pub fn covers(&self, name: &ServiceName) -> bool {
        let is_api = (&*name.0, &*name.1) == API;
        match self {
            Self::Whole => true,
            Self::Api => is_api,
            Self::Chosen { namespace, .. } => !is_api && namespace.as_ref().is_none_or(|it| *it == name.0),
        }
    }

    /// The path of a resource under an API's prefix, with a query.
    pub fn path(&self, prefix: &str, resource: &str) -> String {
        let (namespace, labels) = match self {
            Self::Whole => (None, ""),
            Self::Api => (Some(API.0), ""),
            Self::Chosen { namespace, labels } => (namespace.as_deref(), labels.as_str()),
        };
        let within = namespace.map(|it| format!("/namespaces/{it}")).unwrap_or_default();
        let labels = String::from_iter(form_urlencoded::byte_serialize(labels.as_bytes()));
        format!("{prefix}{within}/{resource}?labelSelector={labels}")
    }

    /// The field selector. The API server names its one slice as it does its Service.
    pub fn fields(&self) -> String {
        if *self == Self::Api { format!("metadata.name={}", API.1) } else { String::new() }
    }
}

fn ranges<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<IpNet>, D::Error> {
    let texts: Vec<String> = section(deserializer)?;
    let bad = |text| de::Error::custom(format!("{text:?} is not a range, such as 10.244.0.0/16"));
    texts.iter().map(|it| it.trim().parse().map(|it: IpNet| it.trunc()).map_err(|_| bad(it))).collect()
}

fn namespaces<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeSet<String>, D::Error> {
    let all: BTreeSet<String> = section(deserializer)?;
    match all.iter().find(|it| !names::is_label(it)) {
        Some(name) => Err(de::Error::custom(format!("{name:?} is not the name of a namespace"))),
        None => Ok(all),
    }
}
