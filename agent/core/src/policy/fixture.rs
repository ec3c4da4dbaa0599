//! Made-up machines, and a node that places pods on one.

use holdfast_formats::Invalid;
use serde_json::{Value, json};

use super::*;
use crate::device::{self, Assignment, Device};
use crate::settings::{self, Sources};

pub const GI: u64 = 1 << 30;
pub const GPU: &str = "a.example/gpu";

/// Numbered as Linux does: the first thread of every core, then the second. Two cores share a cache. Each node has
/// 10Gi, of which 2Gi are huge pages, and is nearest to the next node but one.
pub fn machine(sockets: u32, nodes: u32, cores: u32, threads: u32) -> Machine {
    let cpu = |id| {
        let core = id % cores;
        Cpu { id, core, cache: core / 2, socket: core * sockets / cores, node: core * nodes / cores }
    };
    let node = |id: u32| NumaNode {
        id,
        memory: 10 * GI,
        huge_pages: [(2 << 20, 2 * GI)].into(),
        distances: (0..nodes).map(|other| [10, 30, 11, 30][id.abs_diff(other).min(3) as usize]).collect(),
    };
    Machine { cpus: (0..cores * threads).map(cpu).collect(), nodes: (0..nodes).map(node).collect() }
}

pub fn policy(machine: Machine, mut config: Value) -> Result<Policy, Invalid> {
    config["kind"] = json!("KubeletConfiguration");
    config["apiVersion"] = json!("kubelet.config.k8s.io/v1beta1");
    let file = settings::File { path: "c".into(), bytes: config.to_string().into() };
    let sources = Sources { config: Some(file), ..Sources::default() };
    let (settings, warnings) = settings::resolve(&sources).map_err(Invalid::of)?;
    assert_eq!(warnings, [""; 0]);
    Policy::new(&settings, machine, 0)
}

/// Both static policies, with CPU 0 and 1Gi of node 0 reserved, and these fields.
pub fn config(fields: Value) -> Value {
    let mut all = json!({
        "cpuManagerPolicy": "static",
        "reservedSystemCPUs": "0",
        "memoryManagerPolicy": "Static",
        "systemReserved": {"memory": "924Mi"},
        "reservedMemory": [{"numaNode": 0, "limits": {"memory": "1Gi"}}],
    });
    all.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    all
}

/// A Guaranteed pod. A container's name begins with `init` or `side` where it is of that kind.
pub fn guaranteed(uid: &str, containers: &[(&str, Value)]) -> Pod {
    let mut spec = json!({"initContainers": [], "containers": []});
    for (name, limits) in containers {
        let mut it = json!({"name": name, "image": "i", "resources": {"limits": {"cpu": "100m", "memory": "1Mi"}}});
        it["resources"]["limits"].as_object_mut().unwrap().extend(limits.as_object().unwrap().clone());
        it["restartPolicy"] = json!(name.starts_with("side").then_some("Always"));
        let list = if name.starts_with("init") || name.starts_with("side") { "initContainers" } else { "containers" };
        spec[list].as_array_mut().unwrap().push(it);
    }
    let mut pod = crate::pod::fixture::pod(spec);
    pod.metadata.uid = uid.into();
    pod
}

/// With two devices on each NUMA node: `0a`, `0b`, `1a` and so on.
pub struct Node {
    pub policy: Policy,
    pub all: Holdings,
    pub devices: Vec<Assignment>,
}

impl Node {
    pub fn new(machine: Machine, fields: Value) -> Self {
        Self { policy: policy(machine, config(fields)).unwrap(), all: Holdings::new(), devices: Vec::new() }
    }

    pub fn stock(&self, pod: &Pod) -> DeviceStock {
        let on =
            |id: u32| ["a", "b"].map(|it| (format!("{id}{it}"), Device { healthy: true, numa_nodes: vec![id.into()] }));
        let inventory = self.policy.machine.nodes.iter().flat_map(|it| on(it.id)).collect();
        DeviceStock {
            requests: device::requests(pod),
            inventories: [(GPU.into(), inventory)].into(),
            held: self.devices.clone(),
        }
    }

    pub fn admit(&mut self, pod: &Pod) -> Result<(), Refusal> {
        let placed = self.policy.place(&self.all, pod, false, &self.stock(pod))?;
        self.all.extend((!placed.holding.is_empty()).then(|| (pod.uid().to_string(), placed.holding)));
        self.devices.extend(placed.earmarks.into_iter().map(|it| it.assignment));
        Ok(())
    }

    /// Each container's own CPUs, `@`, its memory nodes, and its devices; or else why the pod is not admitted.
    pub fn add(&mut self, containers: &[(&str, Value)]) -> String {
        let uid = format!("p{}", self.all.len());
        let one = |node: &Self, name: &str| {
            let pins = node.policy.pins(&node.all, &uid, name);
            let devices =
                node.devices.iter().filter(|it| it.pod == uid && it.container == name).flat_map(|it| it.ids());
            let cpus = if pins.exclusive { ids::spell(&pins.cpus) } else { String::new() };
            format!("{cpus}@{}{}", ids::spell(&pins.mems), devices.map(|id| format!("+{id}")).collect::<String>())
        };
        match self.admit(&guaranteed(&uid, containers)) {
            Ok(()) => containers.iter().map(|(name, _)| one(self, name)).collect::<Vec<_>>().join(" "),
            Err(Refusal::Reject(it)) => it.ground.reason().into(),
            Err(Refusal::Wait(why)) => why.to_string(),
        }
    }

    /// A pod of one container.
    pub fn one(&mut self, limits: Value) -> String {
        self.add(&[("app", limits)])
    }
}
