//! What the rules need of a Service and of an endpoint, beyond what DNS does.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::edge::zone::{Port, addresses, items, ports, text};

/// A Service with this label is another proxy's.
const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";
/// The API's default, and its limit.
const USUAL_AFFINITY: u32 = 10_800;
const LONGEST_AFFINITY: u32 = 86_400;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Routing {
    pub node_ports: Vec<Port>,
    pub external_ips: Vec<IpAddr>,
    pub balancer_ips: Vec<IpAddr>,
    /// Who may call the latter. `None` is anyone, so a list of which nothing can be read lets nobody in.
    pub source_ranges: Option<Vec<IpNet>>,
    pub is_internally_local: bool,
    pub is_externally_local: bool,
    pub health_check_port: Option<u16>,
    /// For how many seconds a client keeps its endpoint.
    pub affinity: Option<u32>,
}

impl Routing {
    pub fn of(service: &Value) -> Option<Box<Self>> {
        service["metadata"]["labels"][PROXY_NAME].is_null().then_some(())?;
        let spec = &service["spec"];
        // A balancer that is a proxy must see the connections itself.
        let ingress = items(&service["status"]["loadBalancer"]["ingress"]).filter(|it| it["ipMode"] != "Proxy");
        let ranges = Vec::from_iter(items(&spec["loadBalancerSourceRanges"]).map(|it| text(it).trim().parse().ok()));
        let seconds = spec["sessionAffinityConfig"]["clientIP"]["timeoutSeconds"].as_u64();
        let seconds = seconds.and_then(|it| it.try_into().ok()).unwrap_or(USUAL_AFFINITY).clamp(1, LONGEST_AFFINITY);
        Some(Box::new(Self {
            node_ports: ports(&spec["ports"], "nodePort"),
            external_ips: addresses(&spec["externalIPs"]).collect(),
            balancer_ips: ingress.filter_map(|it| text(&it["ip"]).parse().ok()).collect(),
            source_ranges: (!ranges.is_empty()).then(|| ranges.iter().flatten().map(IpNet::trunc).collect()),
            is_internally_local: spec["internalTrafficPolicy"] == "Local",
            is_externally_local: spec["externalTrafficPolicy"] == "Local",
            health_check_port: spec["healthCheckNodePort"].as_u64().and_then(|it| it.try_into().ok()),
            affinity: (spec["sessionAffinity"] == "ClientIP").then_some(seconds),
        }))
    }
}

/// Who is to prefer an endpoint. The control plane derives it from `trafficDistribution`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Hints {
    pub nodes: Vec<String>,
    pub zones: Vec<String>,
}

impl Hints {
    pub fn of(hints: &Value) -> Option<Box<Self>> {
        let names = |key| Vec::from_iter(items(&hints[key]).map(|it| text(&it["name"]).to_owned()));
        hints.is_object().then(|| Box::new(Self { nodes: names("forNodes"), zones: names("forZones") }))
    }
}
