//! A worker's dealings with the CPU, memory and topology policies.

use holdfast_apiserver::events::Subject;
use holdfast_core::blocker::{Blocker, Shortfall};
use holdfast_core::device::{self, Request};
use holdfast_core::model::Pod;
use holdfast_core::pod::admission::{self, Decision, Tenant};
use holdfast_core::policy::Refusal;

use super::worker::Worker;

impl Worker {
    /// What the pod asks of device plugins. `Err` names a resource that may be a device whose plugin is yet to come.
    pub(super) fn device_requests(&self, pod: &Pod) -> Result<Vec<Request>, Blocker> {
        let devices = &self.handles.devices;
        let node = self.handles.node.object();
        let (served, others): (Vec<_>, _) =
            device::requests(pod).into_iter().partition(|it| devices.knows(&it.resource));
        let counted = |it: &Request| {
            let amount = node.as_ref().and_then(|node| node.status.capacity.get(&it.resource));
            amount.is_some_and(|amount| usize::try_from(amount.value()).is_ok_and(|amount| amount >= it.count))
        };
        match others.iter().find(|it| devices.may_have_forgotten() || !counted(it)) {
            Some(it) => Err(Blocker::Device(it.resource.clone(), Shortfall::Unknown)),
            None => Ok(served),
        }
    }

    /// Adds the policies' word to the rest of admission, and places a pod that both admit. `Err` is what it waits for.
    pub(super) fn place_new(&self, pod: &Pod, decision: Decision, tenants: &[Tenant<'_>]) -> Result<Decision, Blocker> {
        let victims = if let Decision::Await { preempt, .. } = &decision { &preempt[..] } else { &[] };
        let staying = |uid: &str| {
            tenants.iter().any(|it| it.pod.uid().as_str() == uid && !it.leaving && !victims.contains(it.pod.uid()))
        };
        let refusal = match &decision {
            Decision::Admit => {
                if self.handles.settings.policies.topology.is_some() {
                    self.device_requests(pod)?;
                }
                self.handles.policies.place(pod, false, staying).err()
            }
            _ => self.handles.policies.judge(pod, false, staying).err(),
        };
        admission::with_policies(decision, refusal)
    }

    /// An admitted pod lacks something only where a record was lost or a policy is new.
    async fn place_admitted(&self, pod: &Pod) -> Result<(), Blocker> {
        self.handles.policies.recovered().await;
        let has_run = |name: &str| self.status.container(name).is_some_and(|it| !it.container_id.is_empty());
        let initialized = pod.spec.containers.iter().any(|it| has_run(&it.name));
        self.handles.policies.place(pod, initialized, |_| true).map_err(|refusal| match refusal {
            Refusal::Wait(blocker) => blocker,
            Refusal::Reject(ruling) => Blocker::failed(ruling.message),
        })
    }

    /// Before a start. A pod that has begun goes on even with no place or no record of it.
    pub(super) async fn claim_place(&self, pod: &Pod) -> Result<(), Blocker> {
        let mut outcome = self.place_admitted(pod).await;
        if outcome.is_ok() && !self.handles.policies.holding(&self.uid).is_empty() {
            outcome = self.handles.policies.save().await.map_err(Blocker::from);
        }
        outcome.or_else(|why| if self.observer.has_runs() { Ok(()) } else { Err(why) })
    }

    /// On every pass, so that a running pod which has no place gets one when there is room.
    pub(super) async fn retry_place(&mut self, pod: &Pod) {
        let why = self.place_admitted(pod).await.err();
        if let Some(why) = why.as_ref().filter(|_| !self.resizing.unplaced) {
            self.handles.events.warning(
                Subject::pod(pod),
                "FailedAllocation",
                format!("The pod runs on unpinned: {why}"),
            );
        }
        self.resizing.unplaced = why.is_some();
    }
}
