//! The CPU, memory and topology policies: which CPUs and NUMA nodes a container gets.
//!
//! What pods hold is the only state. The shared pool and each node's free memory are worked out from it.

mod cpu;
mod devices;
#[cfg(test)]
mod fixture;
mod hint;
pub mod ids;
mod machine;
mod memory;
mod packing;
mod place;
mod recover;
pub mod state;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use holdfast_formats::{Invalid, invalid};

pub use self::devices::{DeviceStock, Earmark};
use self::ids::Ids;
pub use self::machine::{Cpu, Machine, NumaNode};
use self::memory::Banks;
pub use self::memory::Block;
pub use self::place::{Placement, Refusal};
pub use self::recover::Live;
use crate::model::{Container, Pod, Qos};
use crate::settings::{Policies, Settings};

/// Hints are worked out for every subset of the NUMA nodes, on the thread that runs the agent.
pub const MOST_NODES: usize = 16;

/// What one pod's containers hold, by their names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Holding {
    pub cpus: BTreeMap<String, Ids>,
    pub memory: BTreeMap<String, Vec<Block>>,
}

/// By the pod's UID.
pub type Holdings = BTreeMap<String, Holding>;

/// Where a container may run. An empty set leaves that to the runtime.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pins {
    pub cpus: Ids,
    pub mems: Ids,
    /// Whether the CPUs are its alone, which makes a quota needless.
    pub exclusive: bool,
}

/// The settings, applied to one machine.
#[derive(Clone, Debug)]
pub struct Policy {
    settings: Policies,
    machine: Machine,
    reserved: Ids,
    /// With nothing assigned. Empty without the Static memory policy.
    banks: Banks,
}

impl Policy {
    /// `memory` is the node's capacity. The error names the setting that does not suit the machine.
    pub fn new(settings: &Settings, machine: Machine, memory: i64) -> Result<Self, Invalid> {
        let own = settings.policies.clone();
        let nodes = machine.nodes.len();
        if let Some(most) = own.topology.as_ref().map(|it| it.most_nodes).filter(|most| nodes > *most) {
            return Err(invalid!(
                "topologyManagerPolicy: the machine has {nodes} NUMA nodes, and max-allowable-numa-nodes is {most}"
            ));
        }
        if nodes > MOST_NODES && (own.topology.is_some() || own.memory.is_some()) {
            return Err(invalid!(
                "topologyManagerPolicy and memoryManagerPolicy: the machine has {nodes} NUMA nodes; the limit is {MOST_NODES}"
            ));
        }
        let reserved = cpu::reserved(settings, &machine)?;
        let banks = memory::banks(settings, &machine, memory)?;
        Ok(Self { settings: own, machine, reserved, banks })
    }

    pub fn pins(&self, all: &Holdings, pod: &str, container: &str) -> Pins {
        let own = all.get(pod).and_then(|it| it.cpus.get(container));
        let blocks = all.get(pod).and_then(|it| it.memory.get(container)).into_iter().flatten();
        Pins {
            cpus: own.cloned().unwrap_or_else(|| self.shared_pool(all)),
            mems: blocks.flat_map(|it| &it.nodes).copied().collect(),
            exclusive: own.is_some(),
        }
    }
}

impl Holding {
    pub fn is_empty(&self) -> bool {
        self.cpus.is_empty() && self.memory.is_empty()
    }
}

/// A pod with resources of its own shares them among its containers, so none of those is pinned.
fn is_eligible(pod: &Pod) -> bool {
    pod.qos() == Qos::Guaranteed && !pod.has_own_resources()
}

/// Whether it is an init container that ends, so that later containers may reuse what it had.
fn is_transient(pod: &Pod, name: &str) -> bool {
    pod.spec.init_containers.iter().any(|it| it.name == name && !it.is_sidecar())
}

/// The containers that are yet to run or are running, in order. A pod is `initialized` once an app container has run.
fn members(pod: &Pod, initialized: bool) -> impl Iterator<Item = &Container> {
    pod.spec.init_containers.iter().filter(move |it| it.is_sidecar() || !initialized).chain(&pod.spec.containers)
}
