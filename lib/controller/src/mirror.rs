//! A copy of a collection that a watch keeps current.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::api::{Api, Kind, of_type, text, title};
use crate::monitor::Unready;
use crate::part::{Complaints, lock};
use crate::watch::{self, Change, Failure, Selection};

/// By [`title`].
pub type Objects = Arc<BTreeMap<String, Entry>>;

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
pub struct Mirror(Arc<Inner>);

struct Inner {
    /// `Err` says why no whole list has come yet.
    objects: Mutex<Result<Objects, Unready>>,
    trim: fn(Value) -> Value,
    wake: Arc<Notify>,
}

impl Mirror {
    pub fn follow(api: &Api, kind: Kind, scope: &Scope, wake: &Arc<Notify>) -> Self {
        let objects = Mutex::new(Err(Unready::of(format!("waiting for the {}", kind.plural))));
        let mirror = Self(Arc::new(Inner { objects, trim: scope.trim, wake: wake.clone() }));
        let selection =
            Selection { namespace: scope.namespace.into(), labels: scope.labels.into(), fields: String::new() };
        let reader = mirror.clone();
        let own = mirror.clone();
        let mut complaints = Complaints::default();
        let on = move |change| match change {
            Change::Listed(all) => own.relist(all),
            Change::Put(_, one) => own.put(one, true),
            Change::Deleted(title) => own.change(|all| all.remove(&title).is_some()),
            Change::Failed { why, failure } => {
                complaints.set(match failure {
                    Failure::Absent => {
                        Some(format!("the cluster lacks the definition of {}; the command crds prints it", kind.name))
                    }
                    Failure::Forbidden => Some(why.clone()),
                    Failure::Other => None,
                });
                if let Err(cause) = &mut *lock(&own.0.objects) {
                    *cause = Unready::of(why);
                }
            }
        };
        tokio::spawn(watch::follow(api.clone(), kind, selection, move |it| reader.trimmed(it), on));
        mirror
    }

    pub fn objects(&self) -> Result<Objects, Unready> {
        lock(&self.0.objects).clone()
    }

    /// Takes in the answer to a write of an object that it holds, ahead of the watch.
    pub fn note(&self, object: Value) {
        self.put(self.trimmed(object), false);
    }

    fn trimmed(&self, mut object: Value) -> Value {
        // A list's items do not name their kind, and an event's do.
        object.as_object_mut().map(|all| ["apiVersion", "kind"].map(|key| all.remove(key)));
        object.get_mut("metadata").and_then(Value::as_object_mut).map(|all| all.remove("managedFields"));
        (self.0.trim)(object)
    }

    fn change(&self, change: impl FnOnce(&mut BTreeMap<String, Entry>) -> bool) {
        if lock(&self.0.objects).as_mut().is_ok_and(|all| change(Arc::make_mut(all))) {
            self.0.wake.notify_one();
        }
    }

    fn put(&self, object: Value, is_watched: bool) {
        self.change(|all| {
            let key = title(&object);
            let version = |it: &Value| text(&it["metadata"]["resourceVersion"]).parse::<u64>().ok();
            let old = all.get(&key);
            if old.map_or(!is_watched, |old| version(&old.object) > version(&object)) {
                return false;
            }
            let (entry, is_news) = Entry::after(old, object, true);
            all.insert(key, entry);
            is_news
        });
    }

    fn relist(&self, listed: Vec<(String, Value)>) {
        let mut objects = lock(&self.0.objects);
        let old = objects.clone().unwrap_or_default();
        let entry = |(title, object): (String, _)| (title.clone(), Entry::after(old.get(&title), object, false).0);
        *objects = Ok(Arc::new(listed.into_iter().map(entry).collect()));
        self.0.wake.notify_one();
    }
}

impl Entry {
    /// The flag says whether more than the version has changed.
    fn after(old: Option<&Self>, object: Value, was_watched: bool) -> (Self, bool) {
        let is_same = |old: &&Self| {
            let mut before = Value::clone(&old.object);
            before["metadata"]["resourceVersion"] = object["metadata"]["resourceVersion"].clone();
            before == object
        };
        match old.filter(is_same) {
            Some(old) => (Self { object: Arc::new(object), ..*old }, false),
            None => (Self { object: Arc::new(object), since: Instant::now(), was_watched }, true),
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
