//! Where each worker posts its pod, for the parts of the agent that look across pods.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use holdfast_core::model::{Pod, PodStatus, PodUid};
use holdfast_core::pod::admission::requests;
use tokio::sync::{Notify, watch};

use crate::task::lock;

#[derive(Default)]
pub struct Board {
    posts: Mutex<BTreeMap<PodUid, Slot>>,
    /// Changes when a pod comes, goes, or changes what it holds.
    pub changes: watch::Sender<()>,
}

#[derive(Clone)]
pub struct Post {
    pub pod: Arc<Pod>,
    /// As the node sees it, which the API server may not have heard yet.
    pub status: Arc<PodStatus>,
    /// Whether it was admitted and has not ended.
    pub active: bool,
    /// Whether it is being stopped for good.
    pub leaving: bool,
}

/// An order to end a pod for good.
#[derive(Clone, Debug)]
pub struct Eviction {
    /// The status's reason, such as `Evicted`.
    pub reason: &'static str,
    pub message: String,
    /// Shortens the pod's own grace period.
    pub grace_seconds: Option<i64>,
}

struct Slot {
    post: Post,
    wake: Arc<Notify>,
    eviction: Option<Eviction>,
}

impl Board {
    pub fn all(&self) -> Vec<Post> {
        lock(&self.posts).values().map(|slot| slot.post.clone()).collect()
    }

    /// The pod stops being `active` once nothing of it runs.
    pub fn evict(&self, uid: &PodUid, eviction: Eviction) {
        if let Some(slot) = lock(&self.posts).get_mut(uid) {
            // The first reason stands, and the shortest grace period.
            let (grace, held) = (eviction.grace_seconds, slot.eviction.get_or_insert(eviction));
            held.grace_seconds = held.grace_seconds.into_iter().chain(grace).min();
            slot.post.leaving = true;
            slot.wake.notify_one();
        }
    }

    pub(super) fn eviction(&self, uid: &PodUid) -> Option<Eviction> {
        lock(&self.posts).get(uid)?.eviction.clone()
    }

    pub(super) fn post(&self, post: Post, wake: &Arc<Notify>) {
        let mut posts = lock(&self.posts);
        let old = posts.remove(post.pod.uid());
        if old
            .as_ref()
            .is_none_or(|old| old.post.active != post.active || requests(&old.post.pod) != requests(&post.pod))
        {
            self.changes.send_replace(());
        }
        posts.insert(
            post.pod.uid().clone(),
            Slot { post, wake: wake.clone(), eviction: old.and_then(|old| old.eviction) },
        );
    }

    pub(super) fn remove(&self, uid: &PodUid) {
        lock(&self.posts).remove(uid);
        self.changes.send_replace(());
    }
}
