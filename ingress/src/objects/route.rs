//! An IngressRoute, as it is written.

use holdfast_controller::custom::{self, Checked};
use holdfast_formats::Invalid;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::crds::{self, RouteStatus};
use super::{Ignored, Meta, class_of};

#[derive(PartialEq)]
pub struct IngressRoute {
    pub meta: Meta,
    pub class: String,
    /// In lower case. Even one that cannot be read is a root if it has this, and holds its name.
    pub fqdn: Option<String>,
    pub spec: Result<Spec, Invalid>,
    pub shown: Ignored<RouteStatus>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Spec {
    pub virtualhost: VirtualHost,
    pub routes: Box<[Route]>,
    pub tcpproxy: Option<Box<TcpProxy>>,
    pub strategy: Option<Strategy>,
    pub health_check: Option<Box<HealthCheck>>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VirtualHost {
    fqdn: String,
    pub tls: Option<Box<Tls>>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Tls {
    pub secret_name: String,
    /// YAML makes a number of a bare 1.3.
    pub minimum_protocol_version: Value,
    pub passthrough: bool,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Route {
    #[serde(rename = "match")]
    pub prefix: String,
    #[serde(alias = "service")]
    pub services: Box<[Service]>,
    pub delegate: Option<Delegate>,
    pub permit_insecure: bool,
    pub enable_websockets: bool,
    pub prefix_rewrite: String,
    pub timeout_policy: TimeoutPolicy,
    pub retry_policy: Option<RetryPolicy>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TcpProxy {
    #[serde(alias = "service")]
    pub services: Box<[Service]>,
    pub delegate: Option<Delegate>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Delegate {
    pub name: String,
    pub namespace: String,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TimeoutPolicy {
    pub request: String,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct RetryPolicy {
    pub count: u32,
    pub per_try_timeout: String,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Service {
    pub name: String,
    pub port: i64,
    pub weight: i64,
    pub strategy: Option<Strategy>,
    pub validation: Option<Box<Validation>>,
    pub health_check: Option<Box<HealthCheck>>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Validation {
    pub ca_secret: String,
    pub subject_name: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Strategy {
    WeightedLeastRequest,
    Random,
    Cookie,
    #[default]
    #[serde(other)]
    RoundRobin,
}

/// A zero stands for the default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct HealthCheck {
    pub path: String,
    pub host: String,
    pub interval_seconds: u32,
    pub timeout_seconds: u32,
    pub unhealthy_threshold_count: u32,
    pub healthy_threshold_count: u32,
}

impl IngressRoute {
    pub fn names_a_secret(&self) -> bool {
        self.spec.as_ref().is_ok_and(|spec| {
            let services = spec.routes.iter().flat_map(|it| &it.services);
            spec.virtualhost.tls.as_ref().is_some_and(|it| !it.secret_name.is_empty())
                || services.chain(spec.tcpproxy.iter().flat_map(|it| &it.services)).any(|it| it.validation.is_some())
        })
    }

    pub fn read(object: Checked<crds::IngressRoute>) -> Self {
        let host = object.written.get("virtualhost").filter(|it| !it.is_null());
        Self {
            meta: Meta::of(&object),
            class: class_of(&object).into(),
            fqdn: host.map(|it| holdfast_proxy::front::host_name(it["fqdn"].as_str().unwrap_or_default().trim())),
            spec: custom::read("spec", &object.written),
            shown: Ignored(object.status.unwrap_or_default()),
        }
    }
}
