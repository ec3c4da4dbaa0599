//! What a hold keeps: its term, the running pods as they were, and the news of their objects that has to wait.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use holdfast_core::hold::{self, Term};
use holdfast_core::model::{Entry, Key, Pod, PodUid};
use holdfast_core::pod::decode::decode_from_api;
use holdfast_host::task::lock;
use serde_json::Value;
use serde_json::value::RawValue;

use super::disk::{Disk, Shelf};
use super::{Held, Store};
use crate::Error;

const TERM: &str = "hold";

/// The pods of a hold that has no term are what a power cut left of a release.
pub(super) fn load(disk: &Disk) -> BTreeMap<PodUid, Arc<Pod>> {
    let pods = disk.load::<Value>(Shelf::Held).map(|mut value| Arc::new(decode_from_api(&mut value)));
    let mut pods: BTreeMap<_, _> = pods.map(|pod| (pod.uid().clone(), pod)).collect();
    if disk.load_one::<Term>(Shelf::Node, TERM).is_none() && disk.check_loaded(Shelf::Node, TERM).is_ok() {
        std::mem::take(&mut pods).keys().for_each(|uid| disk.remove(Shelf::Held, uid.as_str()));
    }
    pods
}

impl Store {
    pub fn stored_term(&self) -> Option<Term> {
        self.disk.load_one(Shelf::Node, TERM)
    }

    /// Whether there may be a hold whose term could not be read.
    pub fn is_term_unknown(&self) -> bool {
        self.disk.check_loaded(Shelf::Node, TERM).is_err()
    }

    /// The records of a hold, to wait for.
    pub fn hold_records(&self) -> [PathBuf; 2] {
        [self.disk.shelf(Shelf::Held), self.disk.path(Shelf::Node, TERM)]
    }

    pub fn store_term(&self, term: Option<&Term>) {
        self.disk.set(Shelf::Node, TERM, term);
    }

    /// Holds a pod as the cluster lists it now, unless that is as deleted.
    pub async fn hold_pod(&self, uid: &PodUid) -> Result<(), Error> {
        loop {
            let listed = || self.roster.borrow().api.get(uid).cloned();
            let Some(pod) = listed().filter(|it| it.metadata.deletion_timestamp.is_none()) else { return Ok(()) };
            let bytes = self.disk.get(Shelf::Pods, uid.as_str()).await?;
            // Its worker may have acted on a version that came meanwhile.
            if listed().is_some_and(|it| Arc::ptr_eq(&it, &pod)) {
                let record = bytes.and_then(|it| RawValue::from_string(String::from_utf8(it).ok()?).ok());
                self.disk.set(Shelf::Held, uid.as_str(), record.as_ref());
                self.roster.send_modify(|roster| drop(roster.held.insert(uid.clone(), pod)));
                return Ok(());
            }
        }
    }

    /// Lets these pods follow the cluster again.
    pub async fn release_pods(&self, pods: &[PodUid]) {
        pods.iter().for_each(|uid| self.disk.remove(Shelf::Held, uid.as_str()));
        // Else a power cut could bring back a pod that has been stopped. A full disk must not prolong a hold, though.
        self.disk.flush_briefly().await;
        self.roster.send_modify(|roster| roster.held.retain(|uid, _| !pods.contains(uid)));
        let waiting = std::mem::take(&mut lock(&self.held).deferred);
        waiting.into_iter().for_each(|(key, entry)| self.put(&key, entry));
    }

    /// The objects of which news waits.
    pub fn deferred(&self) -> Vec<Key> {
        lock(&self.held).deferred.keys().cloned().collect()
    }

    /// Returns whether this news has been put by.
    pub(super) fn defer(&self, held: &mut Held, key: &Key, news: &Entry) -> bool {
        if matches!(news, Entry::Unknown(_)) {
            return false;
        }
        held.deferred.remove(key);
        let is_change = held.objects.0.get(key).is_some_and(|old| old != news && !matches!(old, Entry::Unknown(_)));
        let uses = |uid| held.readers.get(uid).is_some_and(|it| it.keys.contains(key));
        let waits = is_change && hold::defers(key, news) && self.roster.borrow().held.keys().any(uses);
        held.deferred.extend(waits.then(|| (key.clone(), news.clone())));
        waits
    }
}
