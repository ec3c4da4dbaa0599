//! What pods hold, where the record is lost: first a guess from the runtime alone, since a pod's spec may be long in
//! coming, and then that guess held against each spec.

use super::ids::Ids;
use super::memory::blocks;
use super::{Holding, Holdings, Pins, Policy, is_transient, members};
use crate::model::Pod;
use crate::pod::cgroup::cpu_shares;

/// A running container, as the runtime shows it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Live {
    pub pod: String,
    pub container: String,
    /// `exclusive` here is whether its quota is lifted.
    pub pins: Pins,
    pub cpu_shares: i64,
    pub memory_limit: u64,
}

impl Live {
    /// Whether it must be updated to run with these.
    pub fn strays_from(&self, wanted: &Pins) -> bool {
        let differs = |wanted: &Ids, own| !wanted.is_empty() && wanted != own;
        differs(&wanted.cpus, &self.pins.cpus) || differs(&wanted.mems, &self.pins.mems)
    }
}

impl Policy {
    /// A container is taken to own its CPUs if they could be given to one, and are as many as it asked for.
    pub fn recover_cpus<'a>(&self, all: &mut Holdings, live: impl Iterator<Item = &'a Live>) {
        let mut live = Vec::from_iter(live);
        let mut free = self.allocatable_cpus();
        // With a strict reservation the shared pool can look the same, but for the quota.
        live.sort_by_key(|it| !it.pins.exclusive);
        for Live { pod, container, pins: Pins { cpus, .. }, cpu_shares: shares, memory_limit } in live {
            let whole = !cpus.is_empty() && *shares == cpu_shares(cpus.len() as i64 * 1000);
            if whole && *memory_limit > 0 && cpus.is_subset(&free) {
                free = &free - cpus;
                all.entry(pod.clone()).or_default().cpus.insert(container.clone(), cpus.clone());
            }
        }
    }

    /// Only the Static policy binds a container to nodes.
    pub fn recover_memory<'a>(&self, all: &mut Holdings, live: impl Iterator<Item = &'a Live>) {
        for it in
            live.filter(|it| !it.pins.mems.is_empty() && it.pins.mems.iter().all(|id| self.banks.contains_key(id)))
        {
            let held = blocks(&it.pins.mems, [("memory".into(), it.memory_limit)].into());
            all.entry(it.pod.clone()).or_default().memory.insert(it.container.clone(), held);
        }
    }

    /// As much of a holding as the pod's spec bears out. Init containers keep their CPUs to the pod's end, and their
    /// memory until it is initialized, as under the kubelet.
    pub fn confirm(&self, held: &Holding, pod: &Pod, initialized: bool) -> Holding {
        let mut kept = Holding::default();
        for it in members(pod, false) {
            let cpus = held.cpus.get(&it.name).filter(|cpus| cpus.len() == self.wanted_cpus(pod, it));
            kept.cpus.extend(cpus.map(|cpus| (it.name.clone(), cpus.clone())));
        }
        for it in members(pod, initialized) {
            let wanted = self.wanted_memory(pod, it);
            let had = held.memory.get(&it.name);
            let Some((had, first)) = had.and_then(|had| Some((had, had.first()?))).filter(|_| !wanted.is_empty())
            else {
                continue;
            };
            // An init container's blocks lack what later ones reuse.
            let is_right = had.len() == wanted.len()
                && (is_transient(pod, &it.name)
                    || had.iter().all(|block| wanted.get(&block.kind) == Some(&block.size)));
            kept.memory.insert(it.name.clone(), if is_right { had.clone() } else { blocks(&first.nodes, wanted) });
        }
        kept
    }
}
