//! The registry in which each worker publishes its pod, for the parts of the agent that look across pods.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use holdfast_core::model::{ContainerId, Pod, PodStatus, PodUid};
use holdfast_core::pod::admission::requests;
use holdfast_core::pod::pause::{Cause, Eviction};
use holdfast_host::task::lock;
use tokio::sync::{Notify, watch};

#[derive(Default)]
pub struct PodRegistry {
    views: Mutex<BTreeMap<PodUid, Slot>>,
    /// Changes when a pod comes, goes, or changes what it holds.
    pub changes: watch::Sender<()>,
    /// Changes when a pod comes, goes, or has another status.
    pub activity: watch::Sender<()>,
}

#[derive(Clone)]
pub struct PodView {
    pub pod: Arc<Pod>,
    /// As the node sees it, which the API server may not have heard yet.
    pub status: Arc<PodStatus>,
    /// Whether it was admitted and has not ended.
    pub active: bool,
    /// Whether it is being stopped for good.
    pub leaving: bool,
    /// Why it has stopped, if it is to run again. It keeps its room meanwhile.
    pub paused: Option<Cause>,
}

struct Slot {
    view: PodView,
    wake: Arc<Notify>,
    eviction: Option<Eviction>,
    /// The runs that `holdfast restart` has asked to replace, until the worker takes them.
    restarts: Vec<ContainerId>,
    /// An address that the node has lost, likewise.
    lost_address: Option<IpAddr>,
}

impl PodView {
    /// Whether any of it may be running.
    pub fn runs(&self) -> bool {
        self.active && self.paused.is_none()
    }
}

impl PodRegistry {
    pub fn all(&self) -> Vec<PodView> {
        lock(&self.views).values().map(|slot| slot.view.clone()).collect()
    }

    /// Its view shows when nothing of it runs.
    pub fn evict(&self, uid: &PodUid, eviction: Eviction) {
        if let Some(slot) = lock(&self.views).get_mut(uid) {
            slot.eviction = Some(eviction.after(slot.eviction.take()));
            slot.view.leaving = true;
            slot.wake.notify_one();
        }
    }

    pub fn eviction(&self, uid: &PodUid) -> Option<Eviction> {
        lock(&self.views).get(uid)?.eviction.clone()
    }

    pub fn restart(&self, uid: &PodUid, runs: Vec<ContainerId>) {
        if let Some(slot) = lock(&self.views).get_mut(uid) {
            slot.restarts.extend(runs);
            slot.wake.notify_one();
        }
    }

    pub fn take_restarts(&self, uid: &PodUid) -> Vec<ContainerId> {
        lock(&self.views).get_mut(uid).map(|slot| std::mem::take(&mut slot.restarts)).unwrap_or_default()
    }

    /// Has the sandbox with this address replaced.
    pub fn give_up_address(&self, uid: &PodUid, address: IpAddr) {
        if let Some(slot) = lock(&self.views).get_mut(uid) {
            slot.lost_address = Some(address);
            slot.wake.notify_one();
        }
    }

    pub fn take_lost_address(&self, uid: &PodUid) -> Option<IpAddr> {
        lock(&self.views).get_mut(uid)?.lost_address.take()
    }

    pub fn lift(&self, uid: &PodUid) {
        lock(&self.views).get_mut(uid).and_then(|slot| slot.eviction.take());
    }

    pub fn publish(&self, view: PodView, wake: &Arc<Notify>) {
        let mut views = lock(&self.views);
        let old = views.remove(view.pod.uid());
        if old.as_ref().is_none_or(|old| {
            (old.view.active, old.view.paused) != (view.active, view.paused)
                || requests(&old.view.pod) != requests(&view.pod)
        }) {
            self.changes.send_replace(());
        }
        if old.as_ref().is_none_or(|old| old.view.status != view.status) {
            self.activity.send_replace(());
        }
        let (eviction, restarts, lost_address) =
            old.map(|old| (old.eviction, old.restarts, old.lost_address)).unwrap_or_default();
        views.insert(view.pod.uid().clone(), Slot { view, wake: wake.clone(), eviction, restarts, lost_address });
    }

    pub fn remove(&self, uid: &PodUid) {
        lock(&self.views).remove(uid);
        self.activity.send_replace(());
        self.changes.send_replace(());
    }
}
