//! One pod's cgroup, as its spec changes.

use holdfast_core::cgroup::Bounds;
use holdfast_core::model::Pod;
use holdfast_host::machine;
use holdfast_host::task::blocking;

use super::Cgroups;
use super::{driver, make, name_of, tree};
use crate::Error;

/// Remembers only what spares it work, so a new one suits a pod that is already running.
#[derive(Default)]
pub struct PodCgroup {
    /// Without huge pages, which no resize changes.
    given: Option<Bounds>,
}

fn bounds(cgroups: &Cgroups, pod: &Pod, page_sizes: &[i64]) -> Bounds {
    Bounds::of_pod(pod, &cgroups.settings, page_sizes, !cgroups.policies.holding(pod.uid()).cpus.is_empty())
}

impl PodCgroup {
    /// Makes the cgroup with the limits of this spec, before the sandbox.
    pub async fn make(&mut self, cgroups: &Cgroups, pod: &Pod) -> Result<(), Error> {
        let page_sizes: Vec<i64> = machine::huge_pages().into_keys().collect();
        make(driver(cgroups), &name_of(cgroups, pod), &bounds(cgroups, pod, &page_sizes)).await?;
        self.given = Some(bounds(cgroups, pod, &[]));
        Ok(())
    }

    /// Whether the cgroup is known to have the limits of this spec.
    pub fn suits(&self, cgroups: &Cgroups, pod: &Pod) -> bool {
        self.given == Some(bounds(cgroups, pod, &[]))
    }

    /// Sets a running pod's cgroup to a changed spec. Until its containers have their new limits, its own only rise.
    ///
    /// The memory limit is not lowered to what the pod uses, as the kernel would kill it. That is an error.
    pub async fn resize(&mut self, cgroups: &Cgroups, pod: &Pod, containers_are_resized: bool) -> Result<(), Error> {
        let name = name_of(cgroups, pod);
        let wanted = bounds(cgroups, pod, &[]);
        let path = name.path(driver(cgroups));
        let ((quota, limit), used) = blocking(move || (tree::limits(&path), tree::working_set(&path))).await;
        let rises = wanted.rises_from(quota, limit);
        let too_low = wanted.memory.filter(|bytes| rises.memory.is_none() && *bytes <= used);
        if containers_are_resized && too_low.is_none() {
            return self.make(cgroups, pod).await;
        }
        self.given = None;
        make(driver(cgroups), &name, &rises).await?;
        match too_low.filter(|_| containers_are_resized) {
            Some(limit) => Err(Error::AboveLimit { limit, used }),
            None => Ok(()),
        }
    }
}
