//! Admission of a new pod, and of a running pod's new requests.

use std::sync::Arc;
use std::time::Duration;

use holdfast_core::cgroup::Version;
use holdfast_core::model::{Amounts, Pod};
use holdfast_core::node::{self, Node};
use holdfast_core::pod::admission::{self, Decision, Room, Tenant};
use holdfast_core::pod::pause::Cause;
use holdfast_core::pod::resize;
use holdfast_state::pods::{Eviction, PodView};
use tokio::time::Instant;

use super::worker::Worker;

/// The scheduler may have seen a change to the Node that our watch has yet to bring, and a static pod's predecessor
/// may be about to go.
const NODE_LAG: Duration = Duration::from_secs(1);

pub enum Standing {
    Admitted,
    Waiting(String),
    Rejected,
}

impl Worker {
    /// The other pods that hold resources, and whether each is leaving. Just after a start, some are known
    /// only by their status.
    fn tenants(&self) -> Vec<(Arc<Pod>, bool)> {
        let (views, roster) = (self.handles.pods.all(), self.handles.store.roster.borrow());
        let unpublished = roster.api.values().filter(|pod| {
            let holds = pod.status.start_time.is_some() && !pod.status.phase.is_terminal() && pod.mirror_of().is_none();
            holds && views.iter().all(|it| it.pod.uid() != pod.uid())
        });
        let unpublished = unpublished.map(|pod| (pod.clone(), pod.metadata.deletion_timestamp.is_some()));
        // A deletion and the pod that replaces it can arrive together, before the first one's worker has woken.
        let statics = roster.static_pods();
        let deleted = |pod: &Pod| match pod.is_static() {
            true => statics.iter().all(|it| it.pod.uid() != pod.uid()),
            false => roster.api.get(pod.uid()).is_none_or(|it| it.metadata.deletion_timestamp.is_some()),
        };
        let published =
            views.iter().filter(|it| it.active).map(|it: &PodView| (it.pod.clone(), it.leaving || deleted(&it.pod)));
        published.chain(unpublished).filter(|(pod, _)| *pod.uid() != self.uid).collect()
    }

    /// Devices are left out: a pod waits for those, since their plugin may come late.
    fn allocatable(&self, node: Option<&Node>) -> Amounts {
        let mut allocatable = self.handles.node.facts.borrow().allocatable.clone();
        node.inspect(|node| node::add_extended(&mut Amounts::new(), &mut allocatable, &Default::default(), node));
        allocatable.retain(|name, _| !self.handles.devices.knows(name));
        allocatable
    }

    /// The caller must publish the pod before it next waits, so that no other is admitted into the same room.
    pub(super) fn admit(&mut self, pod: &Pod) -> Standing {
        let handles = self.handles.clone();
        if *handles.node.shutting_down.borrow() {
            let (reason, message) = holdfast_core::shutdown::REJECTED;
            self.fail(pod, reason, message.into());
            return Standing::Rejected;
        }
        let node = handles.node.registered.borrow().as_ref().map(|it| it.0.clone());
        let labels = handles.node.labels();
        let tenants = self.tenants();
        let room = Room {
            name: &handles.node.name,
            labels: &labels,
            taints: node.as_ref().map_or(&[], |it| &it.spec.taints),
            allocatable: &self.allocatable(node.as_deref()),
            pressure: handles.node.facts.borrow().pressure,
            tenants: &tenants.iter().map(|(pod, leaving)| Tenant { pod, leaving: *leaving }).collect::<Vec<_>>(),
        };
        match self.place_new(pod, admission::decide(pod, &room), room.tenants) {
            Err(why) => Standing::Waiting(why),
            Ok(Decision::Admit) => Standing::Admitted,
            Ok(Decision::Await { preempt, why }) => {
                let is_held = |uid| handles.store.roster.borrow().held.contains_key(uid);
                if !pod.is_static() && preempt.iter().any(is_held) {
                    return Standing::Waiting(format!("waiting for the hold on running pods to end: {why}"));
                }
                for uid in preempt {
                    let message = format!("Preempted in order to admit critical pod {}", pod.title());
                    handles.pods.evict(&uid, Eviction { cause: Cause::Preemption, message, grace_seconds: None });
                }
                Standing::Waiting(format!("waiting for other pods to stop: {why}"))
            }
            Ok(Decision::Reject { reason, why }) => {
                let by_node = matches!(reason.as_str(), "NodeAffinity" | "TaintToleration") || reason.contains('/');
                let sure = *self.doubted.get_or_insert_with(Instant::now) + NODE_LAG;
                let may_lag = by_node && handles.api.is_some();
                if (may_lag && node.is_none()) || ((may_lag || pod.is_static()) && Instant::now() < sure) {
                    self.ring_at(Instant::now() + NODE_LAG);
                    return Standing::Waiting(why);
                }
                self.fail(pod, &reason, format!("Pod was rejected: {why}"));
                Standing::Rejected
            }
        }
    }

    /// The pod with the resources that the node grants it, which are the earlier ones while new ones do not fit.
    pub(super) fn granted(&mut self, pod: Arc<Pod>) -> Arc<Pod> {
        let Some(earlier) = resize::as_granted(&pod, &self.status).filter(|_| self.admitted) else {
            self.resizing.pending = None;
            return pod;
        };
        let tenants = self.tenants();
        let settings = &self.handles.settings;
        let swaps = settings.cgroups.limited_swap && holdfast_resources::cgroup::tree::version() == Version::V2;
        let pending = resize::permit(&pod, &earlier, &settings.policies, swaps)
            .and_then(|()| resize::judge(&pod, &self.allocatable(None), tenants.iter().map(|(pod, _)| &**pod)))
            .err();
        if let Some(new) =
            pending.as_ref().filter(|it| self.resizing.pending.as_ref().is_none_or(|old| old.reason != it.reason))
        {
            self.handles.events.warning(
                holdfast_apiserver::events::Subject::pod(&pod),
                &format!("Resize{}", new.reason),
                new.message.clone(),
            );
        }
        self.resizing.pending = pending;
        if self.resizing.pending.is_some() { Arc::new(earlier) } else { pod }
    }
}
