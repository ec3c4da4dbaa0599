//! Placing a pod: all of its containers, or none.

use super::hint::{self, Affinity, Hint};
use super::ids::Ids;
use super::memory::Sizes;
use super::{DeviceStock, Earmark, Holding, Holdings, Policy, members};
use crate::blocker::{Blocker, Ground, Ruling};
use crate::model::{Container, Pod};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    /// What the pod held before is part of it.
    pub holding: Holding,
    pub earmarks: Vec<Earmark>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// For devices, which may yet come.
    Wait(Blocker),
    Reject(Ruling),
}

impl Refusal {
    /// With the kubelet's reason and message, which controllers and people search for.
    pub(super) fn reject(reason: &'static str, message: impl Into<String>) -> Self {
        Self::Reject(Ground::Other(reason.into()).with(message))
    }

    pub(super) fn unexpected(cause: &str) -> Self {
        Self::reject("UnexpectedAdmissionError", format!("Allocate failed due to {cause}, which is unexpected"))
    }
}

impl Policy {
    /// Whether [`Self::place`] has anything to do.
    pub fn lacks(&self, all: &Holdings, pod: &Pod, initialized: bool, stock: &DeviceStock) -> bool {
        let held = all.get(pod.uid().as_str()).cloned().unwrap_or_default();
        let lacks = |it: &Container| {
            (self.wanted_cpus(pod, it) > 0 && !held.cpus.contains_key(&it.name))
                || (!self.wanted_memory(pod, it).is_empty() && !held.memory.contains_key(&it.name))
        };
        members(pod, initialized).any(lacks) || stock.lacks(pod.uid().as_str())
    }

    /// Gives each container what it lacks, beside what it has.
    pub fn place(
        &self,
        all: &Holdings,
        pod: &Pod,
        initialized: bool,
        stock: &DeviceStock,
    ) -> Result<Placement, Refusal> {
        let uid = pod.uid().as_str();
        let mut all = all.clone();
        let mut stock = stock.clone();
        let mut earmarks = Vec::new();
        stock.offer(uid, &stock.requests).map_err(Refusal::Wait)?;
        let topology = self.settings.topology.as_ref();
        let whole = topology
            .filter(|it| it.pod_scope)
            .map(|it| hint::merge(&self.machine, it, &self.pod_hints(&all, pod, &stock)));
        let whole = whole.transpose()?;
        for container in members(pod, initialized) {
            let name = &container.name;
            let near = match (&whole, topology) {
                (Some(whole), _) => whole.clone(),
                (None, Some(it)) => {
                    hint::merge(&self.machine, it, &self.container_hints(&all, pod, container, &stock)?)?
                }
                (None, None) => Affinity::default(),
            };
            earmarks.extend(stock.earmark(uid, name, &near.nodes).map_err(Refusal::Wait)?);
            let mut own = all.get(uid).cloned().unwrap_or_default();
            let count = self.wanted_cpus(pod, container);
            let sizes = self.wanted_memory(pod, container);
            if count > 0 && !own.cpus.contains_key(name) {
                own.cpus.insert(name.clone(), self.take_cpus(&all, pod, count, &near.nodes)?);
            }
            if !sizes.is_empty() && !own.memory.contains_key(name) {
                own.add_memory(pod, name, &self.memory_nodes(&all, pod, &sizes, &near)?, sizes);
            }
            all.insert(uid.into(), own);
        }
        Ok(Placement { holding: all.remove(uid).unwrap_or_default(), earmarks })
    }

    fn container_hints(
        &self,
        all: &Holdings,
        pod: &Pod,
        it: &Container,
        stock: &DeviceStock,
    ) -> Result<Vec<Vec<Hint>>, Refusal> {
        let uid = pod.uid().as_str();
        let count = self.wanted_cpus(pod, it);
        let mut hints = stock.container_hints(&self.machine, uid, &it.name).map_err(Refusal::Wait)?;
        let own = all.get(uid).and_then(|held| held.cpus.get(&it.name)).cloned();
        hints.extend(
            (count > 0).then(|| self.cpu_hints(all, &own.unwrap_or_else(|| Self::reusable_cpus(all, pod)), count)),
        );
        let block = all.get(uid).and_then(|held| held.memory.get(&it.name)?.first());
        hints.extend(self.memory_hints(all, pod, block, &self.wanted_memory(pod, it)));
        Ok(hints)
    }

    /// For the most that the containers have at one time.
    fn pod_hints(&self, all: &Holdings, pod: &Pod, stock: &DeviceStock) -> Vec<Vec<Hint>> {
        let peak =
            |amount: &dyn Fn(&Container) -> u64| pod.peak(|it| amount(it).try_into().ok()).unwrap_or(0).unsigned_abs();
        let held = all.get(pod.uid().as_str());
        let mut hints = stock.pod_hints(&self.machine, pod.uid().as_str());
        let count = usize::try_from(peak(&|it| self.wanted_cpus(pod, it) as u64)).unwrap_or(usize::MAX);
        let own: Ids = held.iter().flat_map(|it| it.cpus.values()).flatten().copied().collect();
        hints.extend((count > 0).then(|| self.cpu_hints(all, &own, count)));
        let mut sizes: Sizes = members(pod, false).flat_map(|it| self.wanted_memory(pod, it)).collect();
        for (kind, size) in &mut sizes {
            *size = peak(&|it| it.resources.request(kind).value().unsigned_abs());
        }
        let block = held.and_then(|it| it.memory.values().flatten().next());
        hints.extend(self.memory_hints(all, pod, block, &sizes));
        hints
    }
}
