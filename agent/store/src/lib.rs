//! The local store. Workers read only this; the sources and the uplink only refresh it.

#[cfg(any(test, feature = "testing"))]
pub mod broken;
pub mod clock;
pub mod disk;
mod error;
mod hold;
pub mod local;
mod objects;
mod record;
pub mod recovery;
pub mod settings;
#[cfg(test)]
mod tests;
pub mod tpm;
pub mod unread;
pub mod vault;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use holdfast_core::model::{Entry, Key, Object, Objects, Origin, Pod, PodStatus, PodUid};
use holdfast_core::node::Node;
use holdfast_core::pod::decode::decode_from_api;
use holdfast_core::pod::needs;
use holdfast_core::pod::roster::Roster;
use holdfast_core::volume::declared::{Declaration, History};
use holdfast_core::volume::id::{CsiId, Form};
use holdfast_host::task::{lock, publish};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};

use self::disk::{Disk, Shelf};
pub use self::error::Error;
pub use self::objects::secrets_in;
use self::vault::Vault;

const NODE: &str = "node";
const HISTORY: &str = "volumes";

/// The file that says which volume each claim of a standalone node has.
pub fn history_file(own: &Path) -> PathBuf {
    disk::file_of_one(own, HISTORY)
}

/// Whether any record may be sealed. One that cannot be read may be. Blocks.
fn has_sealed_records(disk: &Disk) -> bool {
    let is_sealed = |it: Value| it["manifest"].get("sealed").is_some();
    disk.load::<IgnoredAny>(Shelf::Secrets).count() > 0
        || disk.load(Shelf::LocalObjects).any(is_sealed)
        || disk.is_partial(&[Shelf::Secrets, Shelf::LocalObjects])
}

pub struct Store {
    pub disk: Disk,
    pub vault: Vault,
    /// The Node as it was last heard of before this process.
    pub last_node: Option<Arc<Node>>,
    pub roster: watch::Sender<Roster>,
    /// The pods that the API server is known to want here at this moment. With no uplink there are none.
    pub confirmed: watch::Sender<BTreeSet<PodUid>>,
    /// The keys that some pod needs, for the uplink to keep fresh. A key that is dropped and wanted again
    /// gets a new number, since its entry went with it.
    pub wanted: watch::Sender<BTreeMap<Key, u64>>,
    /// What a standalone node's manifests declare beside pods, and the local objects.
    pub declared: watch::Sender<BTreeMap<Origin, Vec<Declaration>>>,
    pub history: Mutex<History>,
    /// Why some of each source's manifests are not in force.
    pub faults: Mutex<BTreeMap<Origin, Vec<String>>>,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    objects: Objects,
    readers: BTreeMap<PodUid, Reader>,
    /// The stored statuses that no worker has taken yet.
    statuses: BTreeMap<PodUid, PodStatus>,
    /// News that a hold keeps from pods.
    deferred: BTreeMap<Key, Entry>,
    round: u64,
}

#[derive(Default)]
struct Reader {
    keys: BTreeSet<Key>,
    wake: Arc<Notify>,
}

impl Store {
    /// Opens the store with what it held last. Without a cluster, what came from one is left unread.
    pub fn open(own: &Path, clustered: bool, credentials: &[Vec<u8>]) -> Result<Self, Error> {
        let disk = Disk::open(own);
        let vault = Vault::open(&disk, credentials, || has_sealed_records(&disk))?;
        let mut roster = Roster::default();
        let mut held = Held { statuses: disk.load(Shelf::Statuses).collect(), ..Held::default() };
        let last_node = clustered.then(|| disk.load_one(Shelf::Node, NODE)).flatten();
        if clustered {
            let pods = disk.load::<Value>(Shelf::Pods).map(|mut value| Arc::new(decode_from_api(&mut value)));
            roster.api = pods
                .filter(|pod| holdfast_formats::names::is_uid(pod.uid().as_str()))
                .map(|pod| (pod.uid().clone(), pod))
                .collect();
            roster.held = hold::load(&disk);
            held.objects = objects::load(&disk, &vault);
        }
        for pod in roster.api.values().filter(|pod| pod.mirror_of().is_none()).chain(roster.held.values()) {
            held.readers
                .insert(pod.uid().clone(), Reader { keys: needs::keys(pod, &held.objects), ..Reader::default() });
        }
        let history = Mutex::new(disk.load_one(Shelf::Node, HISTORY).unwrap_or_default());
        let roster = watch::Sender::new(roster);
        let held = Mutex::new(held);
        let store = Self {
            disk,
            vault,
            last_node,
            roster,
            confirmed: Default::default(),
            wanted: Default::default(),
            declared: Default::default(),
            history,
            faults: Default::default(),
            held,
        };
        store.settle(&mut lock(&store.held));
        Ok(store)
    }

    /// Keeps the parts of the API server's Node that a boot with no uplink needs. They seldom change.
    pub fn store_node(&self, node: &Value) {
        let metadata = &node["metadata"];
        let status = &node["status"];
        let or = |value: &Value, empty| Some(value.clone()).filter(|it| !it.is_null()).unwrap_or(empty);
        let record = json!({
            "metadata": {"labels": or(&metadata["labels"], json!({}))},
            "spec": {"podCIDRs": or(&node["spec"]["podCIDRs"], json!([]))},
            "status": {"addresses": or(&status["addresses"], json!([])), "capacity": or(&status["capacity"], json!({}))},
        });
        self.disk.set(Shelf::Node, NODE, Some(&record));
    }

    /// Changes what a standalone node has decided of its claims.
    pub fn remember(&self, change: impl FnOnce(&mut History)) {
        let mut history = lock(&self.history);
        change(&mut history);
        if self.check_history().is_ok() {
            self.disk.set(Shelf::Node, HISTORY, Some(&*history));
        }
    }

    /// Fails while it is unknown which volume each claim was given. No claim may be given one then.
    pub fn check_history(&self) -> std::io::Result<()> {
        self.disk.check_loaded(Shelf::Node, HISTORY)
    }

    /// The file of the key, without which no sealed record is of use.
    pub fn key_record(&self) -> PathBuf {
        self.disk.path(Shelf::Node, vault::RECORD)
    }

    /// Stores the Secrets that have been kept in memory for want of the key, as soon as that can be read.
    async fn seal_if_mended(&self) {
        let Some(vault) = self.vault.mended(&self.disk).await else { return };
        let held = lock(&self.held);
        let secrets = held.objects.0.iter().filter(|(key, _)| key.is_secret());
        secrets.for_each(|(key, entry)| objects::save(&self.disk, &vault, key, entry));
    }

    /// Returns once a power cut would leave all that this pod needs to come back.
    pub async fn flush_pod(&self, pod: &Pod) -> Result<(), Error> {
        self.seal_if_mended().await;
        let mut records = vec![(Shelf::Pods, pod.uid().to_string()), (Shelf::Statuses, pod.uid().to_string())];
        for key in self.read(|objects| needs::keys(pod, objects)) {
            match key {
                _ if key.is_secret() => records.push((Shelf::Node, vault::RECORD.into())),
                Key::Claim(_) => records.push((Shelf::Node, HISTORY.into())),
                _ => {}
            }
            records.push(objects::place(&key));
        }
        let mut paths = Vec::from_iter(records.iter().map(|(shelf, key)| self.disk.path(*shelf, key)));
        paths.extend(pod.is_static().then(|| self.disk.shelf(Shelf::Manifests)));
        self.disk.flush_only(&paths).await
    }

    /// Whether pods, or links from a pod to what it needs, may be missing because their records could not be read.
    /// Nothing is pruned then, until the API server's list makes up for it.
    pub fn may_lack_pods(&self) -> bool {
        let own = [Shelf::Held, Shelf::LocalPods, Shelf::Manifests];
        let is_listed = self.roster.borrow().is_synced(Origin::Api);
        self.disk.is_partial(&own) || (!is_listed && self.disk.is_partial(&[Shelf::Pods, Shelf::Objects]))
    }

    /// Whether no pod is missing from the roster. With no uplink, the API server's are those that it listed last.
    pub fn knows_every_pod(&self) -> bool {
        let roster = self.roster.borrow().clone();
        // A status that no worker has taken is that of a pod whose record is lost.
        let is_stored = self.last_node.is_some() && self.untaken_statuses().is_empty();
        let is_known = |origin| roster.is_synced(origin) || (origin == Origin::Api && is_stored);
        Origin::ALL.into_iter().all(is_known) && !self.may_lack_pods()
    }

    /// The CSI volumes that are stored, by the names of their PersistentVolumes.
    pub fn csi_volumes(&self) -> BTreeMap<String, CsiId> {
        let named = |(key, entry): (&Key, &Entry)| {
            let (Key::Volume(name), Entry::Found(Object::Volume(volume))) = (key, entry) else { return None };
            let source = volume.spec.csi.clone()?;
            Some((name.clone(), CsiId { driver: source.driver, handle: source.volume_handle, form: Form::Files }))
        };
        self.read(|objects| objects.0.iter().filter_map(named).collect())
    }

    /// The status that this pod's worker last had in an earlier process.
    pub fn take_status(&self, uid: &PodUid) -> Option<PodStatus> {
        lock(&self.held).statuses.remove(uid)
    }

    /// The pods that have a stored status and no worker.
    pub fn untaken_statuses(&self) -> Vec<PodUid> {
        lock(&self.held).statuses.keys().cloned().collect()
    }

    /// The runtime's own records may not outlast a power cut or a collection, and the API server may not hear for long.
    pub fn store_status(&self, uid: &PodUid, status: Option<&PodStatus>) {
        self.disk.set(Shelf::Statuses, uid.as_str(), status.map(|status| (uid, status)).as_ref());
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
            matches!(key, Key::Attachment(_) | Key::Attached(_))
                && held.readers.get(uid).is_some_and(|it| it.keys.contains(key))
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
        if self.defer(&mut held, key, &entry) {
            return;
        }
        let old = held.objects.0.get(key);
        let demotes = matches!((&entry, old), (Entry::Unknown(_), Some(Entry::Found(_) | Entry::Absent)));
        if demotes || old == Some(&entry) || !self.wanted.borrow().contains_key(key) {
            return;
        }
        objects::save(&self.disk, &self.vault, key, &entry);
        held.objects.0.insert(key.clone(), entry);
        held.readers.values().filter(|it| it.keys.contains(key)).for_each(|it| it.wake.notify_one());
    }

    /// Takes in what the node itself has found, for which a failure says more than an absence.
    pub fn put_own(&self, key: &Key, entry: Entry) {
        if matches!(entry, Entry::Unknown(_)) {
            lock(&self.held).objects.0.retain(|other, old| other != key || *old != Entry::Absent);
        }
        self.put(key, entry);
    }

    /// Drops what no pod needs, and tells the uplink what is wanted.
    fn settle(&self, held: &mut Held) {
        held.round += 1;
        let number = |key: &Key| (key.clone(), self.wanted.borrow().get(key).copied().unwrap_or(held.round));
        let wanted: BTreeMap<Key, u64> = held.readers.values().flat_map(|it| &it.keys).map(number).collect();
        let may_prune = !self.may_lack_pods();
        for (key, _) in held.objects.0.extract_if(.., |key, _| may_prune && !wanted.contains_key(key)) {
            objects::remove(&self.disk, &key);
        }
        held.deferred.retain(|key, _| wanted.contains_key(key));
        publish(&self.wanted, wanted);
    }
}
