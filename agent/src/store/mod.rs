//! The local store. Workers read only this; the sources and the uplink only refresh it.

pub mod disk;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex};

use holdfast_core::model::{Entry, Key, Object, Objects, Pod, PodUid};
use holdfast_core::pod::decode::decode_from_api;
use holdfast_core::pod::needs;
use holdfast_core::pod::roster::Roster;
use serde_json::Value;
use tokio::sync::{Notify, watch};

use self::disk::{Disk, Shelf};
use crate::task::{lock, publish};

pub struct Store {
    pub disk: Disk,
    pub roster: watch::Sender<Roster>,
    /// The keys that some pod needs, for the uplink to keep fresh. A key that is dropped and wanted again
    /// gets a new number, since its entry went with it.
    pub wanted: watch::Sender<BTreeMap<Key, u64>>,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    objects: Objects,
    readers: BTreeMap<PodUid, Reader>,
    round: u64,
}

#[derive(Default)]
struct Reader {
    keys: BTreeSet<Key>,
    wake: Arc<Notify>,
}

/// Secrets and tokens are kept in memory alone.
fn record_name(key: &Key) -> Option<String> {
    serde_json::to_string(key).ok().filter(|_| !matches!(key, Key::Secret(_) | Key::Token(_)))
}

impl Store {
    /// Opens the store with what it held last. Without a cluster, what came from one is left unread.
    pub fn open(own: &Path, clustered: bool) -> Self {
        let disk = Disk::open(own);
        let (mut roster, mut held) = (Roster::default(), Held::default());
        if clustered {
            let pods = disk.load::<Value>(Shelf::Pods).map(|mut value| Arc::new(decode_from_api(&mut value)));
            roster.api = pods
                .filter(|pod| holdfast_core::names::is_uid(pod.uid().as_str()))
                .map(|pod| (pod.uid().clone(), pod))
                .collect();
            let records = disk.load::<(Key, Option<Object>)>(Shelf::Objects);
            held.objects.0 = records.map(|(key, object)| (key, object.map_or(Entry::Absent, Entry::Found))).collect();
        }
        for pod in roster.api.values().filter(|pod| pod.mirror_of().is_none()) {
            held.readers
                .insert(pod.uid().clone(), Reader { keys: needs::keys(pod, &held.objects), ..Reader::default() });
        }
        let store =
            Self { disk, roster: watch::Sender::new(roster), wanted: Default::default(), held: Mutex::new(held) };
        store.settle(&mut lock(&store.held));
        store
    }

    /// Notes what a pod needs. `wake` is told of every change to any of it.
    pub fn need(&self, pod: &Pod, wake: &Arc<Notify>) {
        let mut held = lock(&self.held);
        let keys = needs::keys(pod, &held.objects);
        let old = held.readers.insert(pod.uid().clone(), Reader { keys: keys.clone(), wake: wake.clone() });
        if old.is_none_or(|old| old.keys != keys) {
            self.settle(&mut held);
        }
    }

    /// Notes that a pod needs nothing any more.
    pub fn forget(&self, uid: &PodUid) {
        let mut held = lock(&self.held);
        if held.readers.remove(uid).is_some() {
            self.settle(&mut held);
        }
    }

    /// Has the attachments that a pod needs read again. A node may not watch them, and one can be made anew.
    pub fn refresh_attachments(&self, uid: &PodUid) {
        let held = &mut *lock(&self.held);
        held.round += 1;
        let is_own = |key: &Key| {
            matches!(key, Key::Attachment(_)) && held.readers.get(uid).is_some_and(|it| it.keys.contains(key))
        };
        self.wanted.send_if_modified(|wanted| {
            wanted.iter_mut().filter(|(key, _)| is_own(key)).map(|(_, it)| *it = held.round).count() > 0
        });
    }

    pub fn read<T>(&self, look: impl FnOnce(&Objects) -> T) -> T {
        look(&lock(&self.held).objects)
    }

    /// Takes in what the cluster said. A failure to ask never replaces an answer.
    pub fn put(&self, key: &Key, entry: Entry) {
        let mut held = lock(&self.held);
        let old = held.objects.0.get(key);
        let demotes = matches!((&entry, old), (Entry::Unknown(_), Some(Entry::Found(_) | Entry::Absent)));
        if demotes || old == Some(&entry) || !self.wanted.borrow().contains_key(key) {
            return;
        }
        match (&entry, record_name(key)) {
            (Entry::Found(object), Some(name)) => self.disk.set(Shelf::Objects, &name, Some(&(key, Some(object)))),
            (Entry::Absent, Some(name)) => self.disk.set(Shelf::Objects, &name, Some(&(key, None::<Object>))),
            _ => {}
        }
        held.objects.0.insert(key.clone(), entry);
        held.readers.values().filter(|it| it.keys.contains(key)).for_each(|it| it.wake.notify_one());
    }

    /// Drops what no pod needs, and tells the uplink what is wanted.
    fn settle(&self, held: &mut Held) {
        held.round += 1;
        let number = |key: &Key| (key.clone(), self.wanted.borrow().get(key).copied().unwrap_or(held.round));
        let wanted: BTreeMap<Key, u64> = held.readers.values().flat_map(|it| &it.keys).map(number).collect();
        for (key, _) in held.objects.0.extract_if(.., |key, _| !wanted.contains_key(key)) {
            record_name(&key).inspect(|name| self.disk.remove(Shelf::Objects, name));
        }
        publish(&self.wanted, wanted);
    }
}
