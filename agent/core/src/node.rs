//! What the node says of itself.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_formats::names::is_extended_resource;
use holdfast_formats::quantity::Quantity;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::housekeeping::pressure::Signal;
use crate::model::{Amounts, Condition, Strings, api_struct, whole_seconds};
use crate::settings::Settings;

const CSI_NODE_IDS: &str = "csi.volume.kubernetes.io/nodeid";
const MANAGED_ATTACH: &str = "volumes.kubernetes.io/controller-managed-attach-detach";

api_struct! {
    /// The API server's copy of this node.
    pub struct Node { pub metadata: NodeMetadata, pub spec: NodeSpec, pub status: NodeStatus }

    pub struct NodeMetadata { pub uid: String, pub labels: Strings, pub annotations: Strings }

    pub struct NodeSpec {
        #[serde(rename = "podCIDRs")]
        pub pod_cidrs: Vec<String>,
        pub taints: Vec<crate::model::NodeTaint>,
    }

    pub struct NodeStatus {
        pub addresses: Vec<NodeAddress>,
        pub capacity: Amounts,
        pub conditions: Vec<Condition>,
        pub volumes_in_use: BTreeSet<String>,
    }

    pub struct NodeAddress { pub address: String, #[serde(rename = "type")] pub kind: String }
}

/// How much of something there is, and how much of it is left.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Supply {
    pub total: i64,
    pub available: i64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Readings {
    pub cores: i64,
    pub memory: Supply,
    pub disk: Supply,
    pub pids: Supply,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pressure {
    pub memory: bool,
    pub disk: bool,
    pub pids: bool,
}

impl Readings {
    /// The capacity, and what is left of it for pods.
    pub fn amounts(&self, settings: &Settings) -> (Amounts, Amounts) {
        let by_cores = Some(self.cores * i64::from(settings.pods_per_core)).filter(|pods| *pods > 0);
        let pods = by_cores.unwrap_or(i64::MAX).min(settings.max_pods.into());
        let rows = [
            ("cpu", self.cores, 0),
            ("memory", self.memory.total, settings.housekeeping.margin(Signal::Memory, self.memory.total)),
            ("ephemeral-storage", self.disk.total, settings.housekeeping.margin(Signal::NodeBytes, self.disk.total)),
            ("pods", pods, 0),
        ];
        let both = |(name, total, margin): (&str, i64, i64)| {
            let reserved =
                [&settings.kube_reserved, &settings.system_reserved].into_iter().filter_map(|it| it.get(name));
            let left = match name {
                "cpu" => {
                    Quantity::from_milli(reserved.fold(total * 1000, |left, it| left.saturating_sub(it.milli())).max(0))
                }
                _ => Quantity::from_value(
                    reserved.fold(total - margin, |left, it| left.saturating_sub(it.value())).max(0),
                ),
            };
            ((name.to_owned(), Quantity::from_value(total)), (name.to_owned(), left))
        };
        rows.into_iter()
            .filter(|(name, ..)| *name != "ephemeral-storage" || settings.housekeeping.storage_limits)
            .map(both)
            .unzip()
    }
}

/// Adds the resources of device plugins, as (all, healthy), and those that an operator put on the Node.
pub fn add_extended(
    capacity: &mut Amounts,
    allocatable: &mut Amounts,
    devices: &BTreeMap<String, (usize, usize)>,
    node: &Node,
) {
    let count = |count: usize| Quantity::from_value(count.try_into().unwrap_or(i64::MAX));
    for (name, amount) in node.status.capacity.iter().filter(|(name, _)| is_extended_resource(name)) {
        allocatable.insert(name.clone(), *amount);
    }
    for (name, (all, healthy)) in devices {
        capacity.insert(name.clone(), count(*all));
        allocatable.insert(name.clone(), count(*healthy));
    }
}

/// The node's conditions. Tools match on the kubelet's reasons, so these are the same.
pub fn conditions(
    pressure: Pressure,
    ready: Result<(), &str>,
    previous: &[Condition],
    now: Timestamp,
) -> Vec<Condition> {
    let pressures = [
        ("MemoryPressure", pressure.memory, "KubeletHasInsufficientMemory", "KubeletHasSufficientMemory", "memory"),
        ("DiskPressure", pressure.disk, "KubeletHasDiskPressure", "KubeletHasNoDiskPressure", "disk space"),
        ("PIDPressure", pressure.pids, "KubeletHasInsufficientPID", "KubeletHasSufficientPID", "process ids"),
    ];
    let pressures = pressures.map(|(kind, pressed, bad, good, what)| match pressed {
        true => (kind, true, bad, format!("the node is short of {what}")),
        false => (kind, false, good, format!("the node has enough {what}")),
    });
    let ready = match ready {
        Ok(()) => ("Ready", true, "KubeletReady", "the runtime and the network are ready".to_owned()),
        Err(why) => ("Ready", false, "KubeletNotReady", why.to_owned()),
    };
    let condition = |(kind, holds, reason, message): (&str, bool, &str, String)| {
        let status = if holds { "True" } else { "False" };
        let since =
            previous.iter().find(|it| it.kind == kind && it.status == status).and_then(|it| it.last_transition_time);
        Condition {
            kind: kind.into(),
            status: status.into(),
            reason: Some(reason.into()),
            message: Some(message),
            last_transition_time: since.or(Some(whole_seconds(now))),
            observed_generation: 0,
        }
    };
    pressures.into_iter().chain([ready]).map(condition).collect()
}

/// Kubernetes' name for a processor architecture.
pub fn architecture(rust_name: &str) -> &str {
    match rust_name {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "x86" => "386",
        "powerpc64" => "ppc64le",
        other => other,
    }
}

fn own_labels(name: &str, settings: &Settings) -> impl Iterator<Item = (String, String)> {
    let host = settings.node_labels.get("kubernetes.io/hostname").map_or(name, String::as_str);
    let machine = [("os", "linux"), ("arch", architecture(std::env::consts::ARCH))];
    let machine = ["", "beta."]
        .into_iter()
        .flat_map(move |prefix| machine.map(|(key, it)| (format!("{prefix}kubernetes.io/{key}"), it.into())));
    machine.chain([("kubernetes.io/hostname".into(), host.into())])
}

/// The labels that the node registers with. Those from its settings are the operator's to change afterwards.
pub fn first_labels(name: &str, settings: &Settings) -> Strings {
    own_labels(name, settings).chain(settings.node_labels.clone()).collect()
}

/// The labels and annotations that the node keeps up; `null` is one that must go.
pub fn metadata<'a>(
    name: &str,
    settings: &Settings,
    drivers: impl Iterator<Item = (&'a str, &'a str, &'a Strings)>,
) -> BTreeMap<&'static str, BTreeMap<String, Value>> {
    let mut labels: BTreeMap<_, _> = own_labels(name, settings).map(|(key, value)| (key, json!(value))).collect();
    let mut ids = BTreeMap::new();
    for (driver, id, topology) in drivers {
        ids.insert(driver, id);
        labels.extend(topology.iter().map(|(key, value)| (key.clone(), json!(value))));
    }
    let given: Vec<String> =
        settings.node_ips.iter().filter(|ip| !ip.is_unspecified()).map(ToString::to_string).collect();
    let annotations = [
        (CSI_NODE_IDS, (!ids.is_empty()).then(|| json!(ids).to_string())),
        (MANAGED_ATTACH, settings.enable_controller_attach_detach.then(|| "true".into())),
        (
            "alpha.kubernetes.io/provided-node-ip",
            (settings.cloud_provider_external && !given.is_empty()).then(|| given.join(",")),
        ),
    ];
    [("labels", labels), ("annotations", annotations.map(|(key, value)| (key.to_owned(), json!(value))).into())].into()
}

/// The patch that brings the Node's labels and annotations in line, if they are not.
pub fn metadata_patch(mut wanted: BTreeMap<&'static str, BTreeMap<String, Value>>, node: &Node) -> Option<Value> {
    for (kind, entries) in &mut wanted {
        let held = if *kind == "labels" { &node.metadata.labels } else { &node.metadata.annotations };
        entries.retain(|key, value| value.as_str() != held.get(key).map(String::as_str));
    }
    wanted.retain(|_, entries| !entries.is_empty());
    (!wanted.is_empty()).then(|| json!({"metadata": wanted}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservations_and_the_eviction_margin_come_off_the_allocatable() {
        let reserved = |cpu: &str, memory: &str| {
            [("cpu".into(), cpu.parse().unwrap()), ("memory".into(), memory.parse().unwrap())].into()
        };
        let settings = Settings {
            kube_reserved: reserved("250m", "400Mi"),
            system_reserved: reserved("0", "12Mi"),
            pods_per_core: 10,
            ..Settings::default()
        };
        let readings = Readings { cores: 2, memory: Supply { total: 1 << 30, available: 1 }, ..Readings::default() };
        let (capacity, left) = readings.amounts(&settings);
        assert_eq!((capacity["cpu"].value(), capacity["pods"].value()), (2, 20));
        assert_eq!((left["cpu"].milli(), left["memory"].value()), (1750, 512 << 20));
    }

    #[test]
    fn only_metadata_that_differs_is_patched() {
        let mut node = Node::default();
        let topology = Strings::from([("zone".into(), "a".into())]);
        let wanted =
            |with: bool| metadata("n", &Settings::default(), [("d", "id", &topology)].into_iter().filter(|_| with));
        node.metadata =
            serde_json::from_value(metadata_patch(wanted(true), &node).unwrap()["metadata"].take()).unwrap();
        assert_eq!(node.metadata.annotations[CSI_NODE_IDS], r#"{"d":"id"}"#);
        assert_eq!(metadata_patch(wanted(true), &node), None);
        assert_eq!(
            metadata_patch(wanted(false), &node),
            Some(json!({"metadata": {"annotations": {CSI_NODE_IDS: null}}}))
        );
    }
}
