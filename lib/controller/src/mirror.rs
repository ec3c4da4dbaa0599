//! A collection of whole objects, each with the time of its last change.

use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::api::{Api, Kind, of_type, text, title};
use crate::collection::{Arrival, Collection, Item, Snapshot, Tolerance, Watcher};
use crate::monitor::Unready;
use crate::watch::Selection;

pub type Objects = Snapshot<Entry>;

#[derive(Clone)]
pub struct Entry {
    pub object: Arc<Value>,
    /// When it was first seen as it is now.
    pub since: Instant,
    /// Whether a watch told of that change. Of one that a list brought, nobody knows how long ago it was.
    pub was_watched: bool,
}

/// Which objects, and how much of each.
pub struct Scope<'a> {
    /// Empty for all.
    pub namespace: &'a str,
    pub labels: &'a str,
    /// Drops what is of no use. A change to that alone wakes nobody.
    pub trim: fn(Value) -> Value,
}

pub const EVERYTHING: Scope<'static> = Scope { namespace: "", labels: "", trim: |it| it };

#[derive(Clone)]
pub struct Mirror {
    collection: Arc<Collection<Entry>>,
    trim: fn(Value) -> Value,
}

impl Mirror {
    pub fn follow(api: &Api, kind: Kind, scope: &Scope, wake: &Arc<Notify>) -> Self {
        let watcher = Watcher { api: api.clone(), wake: wake.clone() };
        let selection =
            Selection { namespace: scope.namespace.into(), labels: scope.labels.into(), fields: String::new() };
        let trim = scope.trim;
        let collection = watcher.follow(kind, selection, Tolerance::default(), move |it| Entry::new(it, trim));
        Self { collection: Arc::new(collection), trim }
    }

    pub fn objects(&self) -> Result<Objects, Unready> {
        self.collection.all()
    }

    /// Takes in the answer to a write of an object that it holds, ahead of the watch.
    pub fn note(&self, object: Value) {
        self.collection.note(title(&object), Entry::new(object, self.trim));
    }
}

impl Entry {
    fn new(mut object: Value, trim: fn(Value) -> Value) -> Self {
        // A list's items do not name their kind, and an event's do.
        object.as_object_mut().map(|all| ["apiVersion", "kind"].map(|key| all.remove(key)));
        object.get_mut("metadata").and_then(Value::as_object_mut).map(|all| all.remove("managedFields"));
        Self { object: Arc::new(trim(object)), since: Instant::now(), was_watched: false }
    }

    fn version(&self) -> &Value {
        &self.object["metadata"]["resourceVersion"]
    }
}

/// A change of the version alone is no news, and an older version never replaces a newer, but by a list.
impl Item for Entry {
    fn after(self, old: Option<&Self>, by: Arrival) -> Option<(Self, bool)> {
        let number = |it: &Self| text(it.version()).parse::<u64>().ok();
        // The answer to a write must not bring back an object that has been deleted since.
        let is_stale = old.map_or(by == Arrival::Write, |old| by != Arrival::List && number(old) > number(&self));
        let is_same = |old: &&Self| {
            let mut before = Value::clone(&old.object);
            before["metadata"]["resourceVersion"] = self.version().clone();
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

pub fn values(all: &Objects) -> impl Iterator<Item = &Value> + Clone {
    all.values().map(|it| &*it.object)
}

/// A Node with no more of its status than its addresses, and whether it is ready.
pub fn slim_node(mut node: Value) -> Value {
    let status = node["status"].take();
    let ready = json!({"type": "Ready", "status": of_type(&status["conditions"], "Ready")["status"]});
    node["status"] = json!({"addresses": status["addresses"], "conditions": [ready]});
    node
}
