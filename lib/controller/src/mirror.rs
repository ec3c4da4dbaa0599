//! A collection of whole objects, each with the time of its last change.

use std::sync::Arc;
use std::time::Instant;

use holdfast_kube::{Api, Object, Selection, readiness, text, title};
use k8s_openapi::api::core::v1::{Node, NodeCondition, NodeStatus};
use tokio::sync::Notify;

use crate::collection::{Arrival, Collection, Item, Snapshot, Tolerance, Watcher};
use crate::monitor::Unready;

pub type Objects<K> = Snapshot<Entry<K>>;

#[derive(Clone)]
pub struct Entry<K> {
    pub object: Arc<K>,
    /// When it was first seen as it is now.
    pub since: Instant,
    /// Whether a watch told of that change. Of one that a list brought, nobody knows how long ago it was.
    pub was_watched: bool,
}

/// Which objects, and how much of each. The default is all of all.
pub struct Scope<'a, K> {
    pub namespace: &'a str,
    pub labels: &'a str,
    /// Drops what is of no use. A change to that alone wakes nobody.
    pub trim: fn(K) -> K,
}

impl<K> Default for Scope<'_, K> {
    fn default() -> Self {
        Self { namespace: "", labels: "", trim: |it| it }
    }
}

#[derive(Clone)]
pub struct Mirror<K> {
    collection: Arc<Collection<Entry<K>>>,
    trim: fn(K) -> K,
}

impl<K: Object + PartialEq> Mirror<K> {
    pub fn follow(api: &Api, scope: Scope<K>, wake: &Arc<Notify>) -> Self {
        let watcher = Watcher { api: api.clone(), wake: wake.clone() };
        let selection =
            Selection { namespace: scope.namespace.into(), labels: scope.labels.into(), fields: String::new() };
        let trim = scope.trim;
        let collection = watcher.follow(selection, Tolerance::default(), move |it| Entry::new(it, trim));
        Self { collection: Arc::new(collection), trim }
    }

    pub fn objects(&self) -> Result<Objects<K>, Unready> {
        self.collection.all()
    }

    /// Takes in the answer to a write of an object that it holds, ahead of the watch.
    pub fn note(&self, object: K) {
        self.collection.note(title(&object), Entry::new(object, self.trim));
    }
}

impl<K: Object> Entry<K> {
    fn new(mut object: K, trim: fn(K) -> K) -> Self {
        object.meta_mut().managed_fields = None;
        Self { object: Arc::new(trim(object)), since: Instant::now(), was_watched: false }
    }

    fn version(&self) -> &Option<String> {
        &self.object.meta().resource_version
    }
}

/// A change of the version alone is no news, and an older version never replaces a newer, but by a list.
impl<K: Object + PartialEq> Item for Entry<K> {
    fn after(self, old: Option<&Self>, by: Arrival) -> Option<(Self, bool)> {
        let number = |it: &Self| text(it.version()).parse::<u64>().ok();
        // The answer to a write must not bring back an object that has been deleted since.
        let is_stale = old.map_or(by == Arrival::Write, |old| by != Arrival::List && number(old) > number(&self));
        let is_same = |old: &&Self| {
            let mut before = K::clone(&old.object);
            before.meta_mut().resource_version.clone_from(self.version());
            before == *self.object
        };
        match old.filter(is_same) {
            _ if is_stale => None,
            Some(old) => Some((Self { object: self.object, ..*old }, false)),
            // A list is taken in when its last page has come.
            None => Some((Self { since: Instant::now(), was_watched: by != Arrival::List, ..self }, true)),
        }
    }
}

pub fn values<K>(all: &Objects<K>) -> impl Iterator<Item = &K> + Clone {
    all.values().map(|it| &*it.object)
}

/// A Node with no more of its status than its addresses, and whether it is ready.
pub fn slim_node(node: Node) -> Node {
    let ready = NodeCondition { type_: "Ready".into(), status: readiness(&node).into(), ..NodeCondition::default() };
    let addresses = node.status.and_then(|it| it.addresses);
    Node { status: Some(NodeStatus { addresses, conditions: Some(vec![ready]), ..NodeStatus::default() }), ..node }
}
