//! Has a pod keep its addresses for as long as it may run again.

use holdfast_apiserver::events::Subject;
use holdfast_core::model::Pod;
use holdfast_core::pod::observed::{Observed, Run, Sandbox};
use holdfast_core::pod::plan::Goal;
use holdfast_core::pod::probe::Failure;

use super::retries::Job;
use super::worker::Worker;

impl Worker {
    /// Comes before any container starts in a sandbox. A disk that cannot take it holds no container back.
    pub(super) async fn reserve_addresses(&mut self, pod: &Pod, observed: &Observed) {
        let fresh =
            observed.current().filter(|it| !it.ips.is_empty() && self.sandbox.reserved.as_ref() != Some(&it.id));
        let Some(sandbox) = fresh.filter(|_| self.retries.is_due(&Job::Addresses)) else { return };
        let outcome = self.handles.network.addresses.reserve(&self.uid, &sandbox.id, &sandbox.ips).await;
        match self.settle(Job::Addresses, outcome) {
            Err(why) => self.complaint.raise(format!("pod {}: cannot reserve its addresses: {why}", pod.title())),
            Ok(lost) => {
                self.sandbox.reserved = Some(sandbox.id.clone());
                if !lost.is_empty() {
                    let lost: Vec<_> = lost.iter().map(ToString::to_string).collect();
                    let lost = lost.join(", ");
                    let now = sandbox.ips.join(", ");
                    let message = format!("The network no longer offers {lost}, so the pod now has {now}");
                    self.handles.events.warning(Subject::pod(pod), "PodAddressChanged", message);
                }
            }
        }
    }

    /// Has a sandbox count as dead once the node has lost its address, so that the plan replaces it.
    pub(super) fn drop_lost_sandbox(&mut self, sandboxes: &mut [Sandbox], runs: &[Run]) {
        if let Some(lost) = self.handles.pods.take_lost_address(&self.uid).map(|it| it.to_string())
            && let Some(sandbox) = sandboxes.iter().find(|it| it.ready && it.ips.contains(&lost))
        {
            let message =
                format!("The node has lost the range of {lost}, so the pod is made again with another address");
            self.pod
                .iter()
                .for_each(|pod| self.handles.events.warning(Subject::pod(pod), "SandboxChanged", message.clone()));
            self.sandbox.lost = Some(sandbox.id.clone());
            runs.iter()
                .filter(|it| it.is_live())
                .for_each(|it| self.probes.condemn(it.id.clone(), Failure::Interrupted));
        }
        sandboxes.iter_mut().filter(|it| self.sandbox.lost.as_ref() == Some(&it.id)).for_each(|it| it.ready = false);
    }

    /// For a pod of which nothing runs. One that has ended for the cluster too never runs again, and finished
    /// Jobs must not use the range up. Returns whether all that is due is done.
    pub(super) async fn release_addresses(&mut self, goal: Goal) -> bool {
        let has_ended = goal == Goal::Remove || self.pod.as_ref().is_some_and(|pod| pod.status.phase.is_terminal());
        if has_ended && !self.cleaned.has_no_addresses {
            let outcome = self.handles.network.addresses.release(&self.uid).await;
            self.cleaned.has_no_addresses = self.settle(Job::Cleanup, outcome).is_ok();
        }
        !has_ended || self.cleaned.has_no_addresses
    }
}
