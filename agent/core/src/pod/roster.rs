//! Which pods this node should have, from all of its sources.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::manifest::StaticPod;
use crate::model::{Origin, Pod, PodUid};

/// How far a source's list can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    /// It may lack pods: the source has not been heard, or not wholly understood.
    #[default]
    Partial,
    /// It is complete, so a pod that it lacks is not wanted.
    Synced,
}

/// What every source lists. A source that is not configured is synced and empty.
#[derive(Clone, Debug, Default)]
pub struct Roster {
    /// The API server's pods, mirror pods among them.
    pub api: BTreeMap<PodUid, Arc<Pod>>,
    pub statics: BTreeMap<Origin, Vec<Arc<StaticPod>>>,
    pub trust: BTreeMap<Origin, Trust>,
    /// Static pods whose own manifests are known to have gone or changed.
    pub withdrawn: BTreeSet<PodUid>,
    /// During a hold, the API server's running pods as they were. These run, whatever it lists now.
    pub held: BTreeMap<PodUid, Arc<Pod>>,
    /// The pods that were seen to be deleted with no grace period, until their workers have been told.
    pub forced: BTreeSet<PodUid>,
}

/// What one pod's worker is to do.
#[derive(Clone, Debug)]
pub enum Order {
    Run {
        pod: Arc<Pod>,
        /// The API object that takes the status: the pod itself, or its mirror. `None` until it is known.
        target: Option<Arc<Pod>>,
    },
    /// A complete list lacks it. It keeps its last known grace period, unless it was seen to be deleted by force.
    Remove { is_forced: bool },
}

/// Each change of one pod has every order compared, and the others are shared with the roster.
impl PartialEq for Order {
    fn eq(&self, other: &Self) -> bool {
        fn shared(order: &Order) -> [Option<&Arc<Pod>>; 2] {
            match order {
                Order::Run { pod, target } => [Some(pod), target.as_ref()],
                Order::Remove { .. } => [None, None],
            }
        }
        let mut pairs = shared(self).into_iter().zip(shared(other));
        pairs.all(|(one, other)| one.map(Arc::as_ptr) == other.map(Arc::as_ptr) || one == other)
    }
}

impl Roster {
    pub fn is_synced(&self, origin: Origin) -> bool {
        self.trust.get(&origin) == Some(&Trust::Synced)
    }

    /// Whether a pod that no list has may be removed. With its origin unknown, every source must agree.
    pub fn may_remove(&self, uid: &PodUid, origin: Option<Origin>) -> bool {
        self.withdrawn.contains(uid) || origin.map_or(self.is_complete(), |origin| self.is_synced(origin))
    }

    /// Whether every source is synced.
    pub fn is_complete(&self) -> bool {
        Origin::ALL.into_iter().all(|origin| self.is_synced(origin))
    }

    /// The static pods, of which the folder's win over the URL's where they share a name or a UID.
    pub fn static_pods(&self) -> Vec<&Arc<StaticPod>> {
        let mut chosen: Vec<&Arc<StaticPod>> = Vec::new();
        for it in self.statics.values().flatten() {
            if !chosen.iter().any(|other| clash(&other.pod, &it.pod)) {
                chosen.push(it);
            }
        }
        chosen
    }

    /// The mirror pod that stands for this static pod, unless it is being deleted.
    pub fn mirror(&self, pod: &Pod) -> Option<&Arc<Pod>> {
        self.api.values().find(|it| {
            it.mirror_of() == Some(pod.uid().as_str())
                && it.title() == pod.title()
                && it.metadata.deletion_timestamp.is_none()
        })
    }

    /// An order for every pod that a source lists.
    pub fn orders(&self) -> BTreeMap<PodUid, Order> {
        let synced = self.is_synced(Origin::Api);
        let order = |pod: &Arc<Pod>, target: Option<&Arc<Pod>>| {
            (pod.uid().clone(), Order::Run { pod: pod.clone(), target: target.filter(|_| synced).cloned() })
        };
        let statics = self.static_pods().into_iter().map(|it| order(&it.pod, self.mirror(&it.pod)));
        let listed = self.api.values().filter(|it| it.mirror_of().is_none() && !self.is_held_name(it));
        // The API server takes no running status for a pod that it has ended.
        let target = |it: &Pod| self.api.get(it.uid()).filter(|it| !it.status.phase.is_terminal());
        let held = self.held.values().map(|it| order(it, target(it)));
        statics.chain(listed.map(|it| order(it, Some(it)))).chain(held).collect()
    }

    /// Whether it is a held pod, or the successor of one that was deleted by force. Two of one name must not run at once.
    pub fn is_held_name(&self, pod: &Pod) -> bool {
        let namespace = &pod.metadata.namespace;
        let name = &pod.metadata.name;
        self.held.values().any(|it| it.metadata.name == *name && it.metadata.namespace == *namespace)
    }

    /// Whether a pod that has a worker is on its way out. Its worker may not have woken to that yet.
    pub fn has_dropped(&self, pod: &Pod) -> bool {
        match pod.is_static() {
            true => self.static_pods().iter().all(|it| it.pod.uid() != pod.uid()),
            false => self.api.get(pod.uid()).is_none_or(|it| it.metadata.deletion_timestamp.is_some()),
        }
    }

    /// The cluster's pods whose status shows that they were admitted and have not ended.
    pub fn admitted(&self) -> impl Iterator<Item = &Arc<Pod>> {
        let holds_room = |pod: &Pod| pod.status.start_time.is_some() && !pod.status.phase.is_terminal();
        self.api.values().filter(move |pod| holds_room(pod) && pod.mirror_of().is_none())
    }

    pub fn local_pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.statics.get(&Origin::Local).into_iter().flatten().map(|it| &it.pod)
    }

    /// The static pods that lack a mirror, and the mirrors that stand for no static pod. A pod that is
    /// no longer listed keeps its mirror, and so its name, while it is among those `present` on the node.
    pub fn mirror_work(&self, present: &[PodUid]) -> (Vec<Arc<StaticPod>>, Vec<Arc<Pod>>) {
        if !self.is_synced(Origin::Api) {
            return Default::default();
        }
        let statics: Vec<_> = self.static_pods().into_iter().filter(|it| !it.pod.is_local()).collect();
        let origin = |it: &Pod| Origin::parse(it.metadata.annotations.get(crate::model::CONFIG_SOURCE)?);
        let is_leaving = |uid: &str| {
            present.iter().any(|it| it.as_str() == uid) && statics.iter().all(|it| it.pod.uid().as_str() != uid)
        };
        let mirrors = self.api.values().filter(|it| it.mirror_of().is_some());
        let (kept, others): (Vec<_>, Vec<_>) = mirrors.partition(|it| it.mirror_of().is_some_and(is_leaving));
        let stale =
            others.into_iter().filter(|mirror| match statics.iter().find(|it| it.pod.title() == mirror.title()) {
                Some(it) => self.mirror(&it.pod).is_none_or(|good| good.uid() != mirror.uid()),
                None => self.may_remove(&mirror.mirror_of().unwrap_or_default().into(), origin(mirror)),
            });
        let stale = stale.cloned().collect();
        let lacks_one = |pod: &Pod| self.mirror(pod).is_none() && kept.iter().all(|it| it.title() != pod.title());
        (statics.into_iter().filter(|it| lacks_one(&it.pod)).cloned().collect(), stale)
    }
}

/// Whether two pods cannot both be on a node.
pub fn clash(one: &Pod, other: &Pod) -> bool {
    one.uid() == other.uid() || one.title() == other.title()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::CONFIG_MIRROR;
    use crate::pod::fixture::pod_json;
    use crate::pod::manifest::{Host, as_static};

    fn roster(mirror_of: &str, file: Trust) -> Roster {
        let it = as_static(pod_json(json!({})), Origin::File, Host::clustered("n")).unwrap();
        let mut mirror = Pod { origin: Origin::Api, ..(*it.pod).clone() };
        mirror.metadata.uid = "m1".into();
        mirror.metadata.annotations.insert(CONFIG_MIRROR.into(), mirror_of.into());
        Roster {
            api: [(mirror.uid().clone(), Arc::new(mirror))].into(),
            statics: [(Origin::File, vec![Arc::new(it)])].into(),
            trust: [(Origin::Api, Trust::Synced), (Origin::File, file)].into(),
            ..Roster::default()
        }
    }

    fn work(roster: &Roster) -> (usize, usize) {
        let (missing, stale) = roster.mirror_work(&[]);
        (missing.len(), stale.len())
    }

    #[test]
    fn a_mirror_takes_the_status_and_never_runs() {
        let roster = roster("u1", Trust::Synced);
        let orders = roster.orders();
        assert_eq!(orders.len(), 1);
        assert!(matches!(&orders[&"u1".into()], Order::Run { target: Some(it), .. } if it.uid().as_str() == "m1"));
        assert_eq!(work(&roster), (0, 0));
    }

    #[test]
    fn a_held_pod_runs_as_it_was_and_its_namesake_waits() {
        let held = Arc::new(crate::pod::fixture::pod(json!({})));
        let mut edited = (*held).clone();
        let mut namesake = (*held).clone();
        (edited.spec.containers[0].image, namesake.metadata.uid) = ("app:2".into(), "u2".into());
        for (listed, has_target) in [(edited, true), (namesake, false)] {
            let listed = Arc::new(listed);
            let roster = Roster {
                api: [(listed.uid().clone(), listed.clone())].into(),
                held: [(held.uid().clone(), held.clone())].into(),
                trust: [(Origin::Api, Trust::Synced)].into(),
                ..Roster::default()
            };
            let order = Order::Run { pod: held.clone(), target: has_target.then_some(listed) };
            assert_eq!(Vec::from_iter(roster.orders().into_values()), [order]);
        }
    }

    #[test]
    fn the_mirror_of_an_older_manifest_is_replaced() {
        assert_eq!(work(&roster("older", Trust::Synced)), (1, 1));
    }

    #[test]
    fn a_mirror_stays_while_its_edited_or_removed_pod_stops() {
        let edited = roster("older", Trust::Synced);
        let removed = Roster { statics: BTreeMap::new(), ..edited.clone() };
        for roster in [edited, removed] {
            let (missing, stale) = roster.mirror_work(&["older".into()]);
            assert_eq!((missing.len(), stale.len()), (0, 0));
        }
    }

    #[test]
    fn only_a_complete_list_removes_a_pod_or_its_mirror() {
        for (trust, removed) in [(Trust::Partial, false), (Trust::Synced, true)] {
            let roster = Roster { statics: BTreeMap::new(), ..roster("u1", trust) };
            assert_eq!(roster.may_remove(&"u1".into(), Some(Origin::File)), removed);
            assert_eq!(work(&roster), (0, usize::from(removed)));
            assert!(!roster.may_remove(&"u1".into(), None), "the URL has not been heard");
        }
    }
}
