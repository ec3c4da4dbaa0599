//! Routes the runtime's word that something ended to the worker that owns it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use holdfast_core::digest;
use holdfast_core::model::PodUid;
use holdfast_host::task::lock;
use tokio::sync::Notify;

const REMEMBERED: usize = 256;

#[derive(Default)]
pub struct Exits(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    owners: BTreeMap<PodUid, (Vec<String>, Arc<Notify>)>,
    /// An exit can come before its owner has seen the id, and always comes before CRI shows it.
    recent: VecDeque<u64>,
}

impl Exits {
    /// Sets the sandboxes and containers that a pod believes to be running. Returns whether one of them
    /// is known to have ended, in which case the caller must look again.
    pub fn follow(&self, pod: &PodUid, ids: Vec<String>, wake: &Arc<Notify>) -> bool {
        let mut inner = lock(&self.0);
        let stale = ids.iter().any(|id| inner.recent.contains(&digest(id)));
        match ids.is_empty() {
            true => inner.owners.remove(pod),
            false => inner.owners.insert(pod.clone(), (ids, wake.clone())),
        };
        stale
    }

    pub(super) fn ended(&self, id: String) {
        let mut inner = lock(&self.0);
        inner.owners.values().filter(|(ids, _)| ids.contains(&id)).for_each(|(_, wake)| wake.notify_one());
        inner.recent.push_front(digest(&id));
        inner.recent.truncate(REMEMBERED);
    }

    /// Wakes every pod that follows something which is not among these.
    pub(super) fn retain(&self, running: &std::collections::BTreeSet<String>) {
        let inner = lock(&self.0);
        inner
            .owners
            .values()
            .filter(|(ids, _)| !ids.iter().all(|id| running.contains(id)))
            .for_each(|(_, wake)| wake.notify_one());
    }
}
