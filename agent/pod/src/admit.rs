//! Admission of a new pod, and of a running pod's new requests.

use std::sync::Arc;
use std::time::Duration;

use holdfast_core::blocker::{Blocker, Stage};
use holdfast_core::cgroup::Version;
use holdfast_core::model::{Amounts, Pod};
use holdfast_core::node::{self, Node};
use holdfast_core::pod::admission::{self, Circumstances, Decision, NODE_LAG, Room, Standing, Tenant};
use holdfast_core::pod::pause::{Cause, Eviction};
use holdfast_core::pod::plan::Goal;
use holdfast_core::pod::resize;
use tokio::time::Instant;

use super::worker::Worker;

impl Worker {
    /// The other pods that hold resources, and whether each is leaving. Just after a start, some are known
    /// only by their status.
    fn tenants(&self) -> Vec<(Arc<Pod>, bool)> {
        let views = self.handles.pods.all();
        let roster = self.handles.store.roster.borrow();
        let unpublished = roster.admitted().filter(|pod| views.iter().all(|it| it.pod.uid() != pod.uid()));
        let unpublished = unpublished.map(|pod| (pod.clone(), pod.metadata.deletion_timestamp.is_some()));
        // A deletion and the pod that replaces it can arrive together, before the first one's worker has woken.
        let published = views.iter().filter(|it| it.active);
        let published = published.map(|it| (it.pod.clone(), it.leaving || roster.has_dropped(&it.pod)));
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
    pub(super) fn admit(&mut self, pod: &Pod) -> (Goal, Option<Blocker>) {
        let blocker = match self.judge(pod) {
            Standing::Admitted => {
                self.standing.is_admitted = true;
                return (Goal::Run, None);
            }
            Standing::Rejected(ruling) => {
                self.fail(pod, ruling);
                return (Goal::Stop, None);
            }
            Standing::InDoubt(blocker) => {
                self.standing.doubted.get_or_insert_with(Instant::now);
                self.retries.ring_in(NODE_LAG);
                blocker
            }
            Standing::Waiting(blocker, victims) => {
                for uid in victims {
                    let message = format!("Preempted in order to admit critical pod {}", pod.title());
                    self.handles.pods.evict(
                        &uid,
                        Eviction {
                            cause: Cause::Preemption,
                            message,
                            grace_seconds: None,
                            annotations: Default::default(),
                        },
                    );
                }
                blocker
            }
        };
        (Goal::Run, Some(self.tell(pod, Stage::Admission, blocker)))
    }

    fn judge(&self, pod: &Pod) -> Standing {
        let handles = &self.handles;
        let node = handles.node.registered.borrow().as_ref().map(|it| it.0.clone());
        let tenants = self.tenants();
        let tenants = Vec::from_iter(tenants.iter().map(|(pod, leaving)| Tenant { pod, leaving: *leaving }));
        let pressure = handles.node.facts.borrow().pressure;
        let room = Room {
            name: &handles.node.name,
            labels: &handles.node.labels(),
            taints: node.as_ref().map_or(&[], |it| &it.spec.taints),
            allocatable: &self.allocatable(node.as_deref()),
            pressure,
            tenants: &tenants,
        };
        let circumstances = Circumstances {
            is_clustered: handles.api.is_some(),
            knows_node: node.is_some(),
            doubted_for: self.standing.doubted.map_or(Duration::ZERO, |since| since.elapsed()),
            is_held: &|uid| handles.store.roster.borrow().held.contains_key(uid),
        };
        let waiting = |blocker| Standing::Waiting(blocker, Vec::new());
        let standing = |decision: Decision| admission::standing(pod, decision, &circumstances);
        self.place_new(pod, admission::decide(pod, &room), &tenants).map_or_else(waiting, standing)
    }

    /// The pod with the resources that the node grants it, which are the earlier ones while new ones do not fit.
    pub(super) fn granted(&mut self, pod: Arc<Pod>) -> Arc<Pod> {
        let Some(earlier) = resize::as_granted(&pod, &self.status).filter(|_| self.standing.is_admitted) else {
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
            self.warn(&pod, &format!("Resize{}", new.reason), new.message.clone());
        }
        self.resizing.pending = pending;
        if self.resizing.pending.is_some() { Arc::new(earlier) } else { pod }
    }
}
