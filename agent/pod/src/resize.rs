//! Brings running containers to the resources that their pod has been granted.

use std::collections::BTreeMap;

use holdfast_core::blocker::Blocker;
use holdfast_core::model::{Amounts, Container, ContainerId, Pod, Resources};
use holdfast_core::pod::observed::Observed;
use holdfast_core::pod::probe::Failure;
use holdfast_core::pod::resize::{self, Change, Pending};
use holdfast_proto::cri;
use holdfast_resources::cgroup::{PodCgroup, resources};

use super::retries::Job;
use super::worker::Worker;

#[derive(Default)]
pub struct Resizing {
    pub pending: Option<Pending>,
    /// What this process has given each run, and the pod's own limits then. For any other run, the status knows.
    pub applied: BTreeMap<ContainerId, (Resources, Amounts)>,
    pub cgroup: PodCgroup,
    /// It runs without the CPUs or memory nodes that the policies would give it.
    pub unplaced: bool,
}

impl Resizing {
    pub fn note_applied(&mut self, id: &ContainerId, pod: &Pod, container: &Container) {
        let pod_limits = pod.spec.resources.as_ref().map(|it| it.limits.clone()).unwrap_or_default();
        self.applied.insert(id.clone(), (container.resources.clone(), pod_limits));
    }

    /// Whether it matters to this pod when another one gives something up.
    pub fn awaits_room(&self) -> bool {
        self.pending.is_some() || self.unplaced
    }
}

impl Worker {
    /// Returns whether the next pass has something new to see.
    pub(super) async fn resize(&mut self, pod: &Pod, observed: &Observed) -> bool {
        self.retry_place(pod).await;
        self.resizing.applied.retain(|id, _| observed.runs.iter().any(|run| run.id == *id));
        let mut changes = resize::changes(pod, observed);
        if observed.current().is_some_and(|it| it.ready)
            && !self.resizing.cgroup.suits(&self.handles.cgroups, pod)
            && self.retries.is_due(&Job::Resize)
        {
            let outcome = self.resizing.cgroup.resize(&self.handles.cgroups, pod, changes.is_empty()).await;
            // While containers are still to change, their outcome sets the pace.
            if (changes.is_empty() || outcome.is_err())
                && let Err(why) = self.settle(Job::Resize, outcome)
            {
                self.warn(pod, "ResizeError", why);
                return true;
            }
            if changes.is_empty() && self.status.condition("PodResizeInProgress").is_some() {
                return true;
            }
        }
        changes.retain(|it| it.run.health.failed.is_none());
        if changes.is_empty() || !self.retries.is_due(&Job::Resize) {
            return false;
        }
        let mut outcome = Ok(());
        for change in changes {
            if change.needs_restart {
                self.probes.condemn(change.run.id.clone(), Failure::Resize);
            } else if outcome.is_ok() {
                outcome = self.update(pod, &change).await;
            }
        }
        if let Err(why) = self.settle(Job::Resize, outcome) {
            self.warn(pod, "ResizeError", why);
        }
        true
    }

    async fn update(&mut self, pod: &Pod, Change { container, run, .. }: &Change<'_>) -> Result<(), Blocker> {
        let runtime = &self.handles.runtime;
        let container_id = run.id.to_string();
        let limit = pod.limit_of(container, "memory").value();
        let own = run.resources.as_ref().and_then(|it| it.limits.get("memory"));
        let old = own.or(run.pod_limits.as_ref().and_then(|it| it.get("memory")));
        // On cgroup v2 the kernel would meet a limit below the usage by killing the container.
        if limit > 0 && old.is_none_or(|old| old.value() != limit) {
            let request = cri::ContainerStatsRequest { container_id: container_id.clone() };
            let stats = runtime.ask("ContainerStats", runtime.client().container_stats(request)).await?.stats;
            let used = stats.and_then(|it| it.memory?.working_set_bytes).map_or(0, |it| it.value);
            if used >= limit.unsigned_abs() {
                return Err(Blocker::failed(format!(
                    "container {:?} cannot have a memory limit ({limit}) below current usage ({used})",
                    container.name
                )));
            }
        }
        let linux = Some(resources::container(&self.handles.cgroups, pod, container));
        let request = cri::UpdateContainerResourcesRequest { container_id, linux, ..Default::default() };
        runtime.ask("UpdateContainerResources", runtime.client().update_container_resources(request)).await?;
        self.resizing.note_applied(&run.id, pod, container);
        Ok(())
    }
}
