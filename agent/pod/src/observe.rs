//! What a pass begins from: the runtime's view of the pod, with what the worker knows beside it.

use std::time::Duration;

use holdfast_core::addresses;
use holdfast_core::model::Pod;
use holdfast_core::pod::field::Place;
use holdfast_core::pod::observed::Observed;
use holdfast_core::volume::selinux::has_options;
use holdfast_host::task::Retry;

use super::retries::Job;
use super::selinux;
use super::worker::Worker;

impl Worker {
    /// `None` while the runtime cannot tell.
    pub(super) async fn look(&mut self, target: Option<&Pod>) -> Option<Observed> {
        let runtime = self.handles.runtime.clone();
        if runtime.state.borrow().health.is_err() {
            self.observer.interrupt();
            return None;
        }
        // A pod that could not be read has no spec, and its sandbox must not be taken for one that has lost its address.
        let host_network = self.pod.as_ref().is_some_and(|pod| pod.spec.host_network || pod.spec.containers.is_empty());
        self.retries.is_due(&Job::Look).then_some(())?;
        let looked = self.observer.look(&runtime, &self.uid, host_network).await;
        let (mut sandboxes, mut runs) = self.settle(Job::Look, looked).ok()?;
        self.drop_lost_sandbox(&mut sandboxes, &runs);
        self.pod.clone().inspect(|pod| self.seed(pod, target));
        for run in &mut runs {
            run.health = self.probes.health(&run.id);
            (run.resources, run.pod_limits) = self.resizing.applied.get(&run.id).cloned().unzip();
            run.awaits_hook = self.stop_record.hooks.contains(&run.id);
        }
        let observed = Observed::new(sandboxes, runs, &self.status);
        // A call that timed out may have made the sandbox after all.
        if observed.current().is_some() {
            self.retries.forget(&Job::Sandbox);
        }
        let ready = observed.sandboxes.iter().filter(|it| it.ready).map(|it| it.id.to_string());
        let live = observed.runs.iter().filter(|run| run.is_live()).map(|run| run.id.to_string());
        if runtime.exits.follow(&self.uid, ready.chain(live).collect(), &self.wake) {
            let first = Retry::new(Duration::from_millis(2), Duration::from_secs(2));
            self.retries.ring_in(self.sandbox.catching_up.get_or_insert(first).next_pause());
        } else {
            self.sandbox.catching_up = None;
        }
        Some(observed)
    }

    pub(super) fn place(&self, observed: &Observed) -> Place {
        let facts = self.handles.node.facts.borrow();
        let node = self.handles.node.registered.borrow();
        let before = self.status.host_ips.iter().map(|it| it.ip.clone()).collect();
        let host_ips =
            addresses::of_host(&self.handles.settings, &facts.addresses, node.as_ref().map(|it| &*it.0), before);
        let pod_ips = match self.pod.as_ref().is_some_and(|pod| pod.spec.host_network) {
            true => host_ips.clone(),
            false => observed.current().map(|it| it.ips.clone()).unwrap_or_default(),
        };
        let file_context = self.pod.as_deref().filter(|pod| has_options(pod)).and_then(|_| selinux::file_context());
        Place { host_ips, pod_ips, allocatable: facts.allocatable.clone(), file_context }.in_family_order()
    }
}
