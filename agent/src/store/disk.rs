//! The store's files: one JSON record each, with a checksum, replaced whole, and written behind the caller.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_core::model::sha256_hex;
use holdfast_sys::file::{Draft, cause, children, if_present, make_folder_durably, read_bounded, sync_parent};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::Notify;

use crate::layout::file_name;
use crate::task::{Complaint, Retry, blocking, lock};

/// The format's version is the name of its folder.
const VERSION: &str = "v1";
const DAMAGED: &str = "damaged";
const MAX_RECORD: usize = 16 << 20;
/// Records that are written together, each with a descriptor.
const GROUP: usize = 32;
/// A starting pod changes several times within this, and is then written once.
const GATHER: Duration = Duration::from_millis(500);
/// How long a disk that hangs may hold up whoever waits for a record.
const PATIENCE: Duration = Duration::from_secs(20);

/// A folder of records of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shelf {
    /// The few records of which a node has one. Their keys are our own words, and are the files' names.
    Node,
    Pods,
    Statuses,
    Sentences,
    Objects,
    Secrets,
    Manifests,
    Pulls,
    Dns,
    /// The pods of a hold, as they were.
    Held,
    LocalPods,
    LocalObjects,
}

#[derive(Clone)]
pub struct Disk(Arc<Inner>);

struct Inner {
    folder: PathBuf,
    /// What each record is to become; `None` is gone.
    pending: Mutex<BTreeMap<PathBuf, Option<Vec<u8>>>>,
    /// A record that is written only along with others.
    rider: Mutex<Option<(PathBuf, Vec<u8>)>>,
    dirty: Notify,
    /// Writers of one file share a draft.
    writing: Arc<tokio::sync::Mutex<()>>,
}

/// A changed digit leaves JSON readable, and only the checksum shows it.
#[derive(Deserialize)]
struct Envelope<'a> {
    sha256: &'a str,
    #[serde(borrow)]
    record: &'a RawValue,
}

impl Shelf {
    fn name(self) -> &'static str {
        match self {
            Self::Node => "node",
            Self::Pods => "pods",
            Self::Statuses => "statuses",
            Self::Sentences => "sentences",
            Self::Objects => "objects",
            Self::Secrets => "secrets",
            Self::Manifests => "manifests",
            Self::Pulls => "pulls",
            Self::Dns => "dns",
            Self::Held => "held",
            Self::LocalPods => "local-pods",
            Self::LocalObjects => "local-objects",
        }
    }
}

impl Disk {
    pub fn open(own: &Path) -> Self {
        let (pending, rider, dirty, writing) = Default::default();
        let disk = Self(Arc::new(Inner { folder: folder(own), pending, rider, dirty, writing }));
        tokio::spawn(disk.clone().write_behind());
        disk
    }

    fn shelf(&self, shelf: Shelf) -> PathBuf {
        self.0.folder.join(shelf.name())
    }

    pub fn path(&self, shelf: Shelf, key: &str) -> PathBuf {
        self.shelf(shelf).join(if shelf == Shelf::Node { key.to_owned() } else { sha256_hex(key.as_bytes()) } + ".json")
    }

    /// Reads a shelf, for start-up. A record that cannot be read is set aside and reported.
    pub fn load<T: DeserializeOwned>(&self, shelf: Shelf) -> impl Iterator<Item = T> + use<T> {
        let folder = self.shelf(shelf);
        if folder.is_file() {
            set_aside(&folder, &"it is not a folder");
        }
        let paths = children(&folder).inspect_err(|error| tracing::warn!("cannot read the store: {error}"));
        paths
            .unwrap_or_default()
            .into_iter()
            .filter(|path| file_name(path).ends_with(".json"))
            .filter_map(|path| load(&path))
    }

    /// Reads one record, for start-up.
    pub fn load_one<T: DeserializeOwned>(&self, shelf: Shelf, key: &str) -> Option<T> {
        load(&self.path(shelf, key))
    }

    /// For a record that is whole, and yet of no use.
    pub fn set_aside(&self, shelf: Shelf, key: &str, why: &str) {
        set_aside(&self.path(shelf, key), &why);
    }

    /// Where a record goes that is set aside.
    pub fn aside(&self, shelf: Shelf, key: &str) -> PathBuf {
        self.path(shelf, key).with_extension(DAMAGED)
    }

    /// Whether the shelf may lack a record that it once had.
    pub fn has_damage(&self, shelf: Shelf) -> bool {
        let is_aside = |path: &PathBuf| path.extension().is_some_and(|it| it == DAMAGED);
        children(&self.shelf(shelf)).map_or(true, |all| all.iter().any(is_aside))
    }

    /// A record as it was last set, whether or not it has been written.
    pub async fn get(&self, shelf: Shelf, key: &str) -> Result<Option<Vec<u8>>, String> {
        // A record that is being written is neither pending nor in its file.
        let (path, _turn) = (self.path(shelf, key), self.0.writing.lock().await);
        if let Some(pending) = lock(&self.0.pending).get(&path) {
            return Ok(pending.clone());
        }
        blocking(move || read(&path)).await
    }

    /// Writes a record, or removes it. Any text can be its key.
    pub fn set(&self, shelf: Shelf, key: &str, record: Option<&impl Serialize>) {
        let path = self.path(shelf, key);
        lock(&self.0.pending).insert(path, record.and_then(|record| serde_json::to_vec(record).ok()));
        self.0.dirty.notify_one();
    }

    pub fn remove(&self, shelf: Shelf, key: &str) {
        self.set(shelf, key, None::<&()>);
    }

    /// Sets the one record that changes too often to be worth a write of its own. It goes with the next that is made.
    pub fn set_rider(&self, shelf: Shelf, key: &str, record: &impl Serialize) {
        *lock(&self.0.rider) = serde_json::to_vec(record).ok().map(|bytes| (self.path(shelf, key), bytes));
    }

    /// Returns once a power cut would keep all that has been set. What fails stays pending.
    pub async fn flush(&self) -> Result<(), String> {
        let work = async {
            // The turn goes with the work, which a caller that gives up does not stop.
            let (turn, inner) = (self.0.writing.clone().lock_owned().await, self.0.clone());
            if lock(&inner.pending).is_empty() {
                return Ok(());
            }
            blocking(move || {
                let outcome = inner.write_all();
                drop(turn);
                outcome
            })
            .await
        };
        let outcome = tokio::time::timeout(PATIENCE, work).await;
        let outcome = outcome.unwrap_or_else(|_| Err(format!("the disk has not answered in {PATIENCE:?}")));
        outcome.map_err(|why| format!("cannot write the store in {}: {why}", self.0.folder.display()))
    }

    async fn write_behind(self) {
        let (mut complaint, mut retry) =
            (Complaint::default(), Retry::new(Duration::from_secs(1), Duration::from_secs(60)));
        loop {
            self.0.dirty.notified().await;
            tokio::time::sleep(GATHER).await;
            while let Err(why) = self.flush().await {
                complaint.raise(why);
                retry.pause().await;
            }
            if complaint.clear() {
                tracing::info!("the store is written again");
            }
            retry.reset();
        }
    }
}

impl Inner {
    fn write_all(&self) -> Result<(), String> {
        let mut batch = Vec::from_iter(std::mem::take(&mut *lock(&self.pending)));
        // A relist hands every record over again, and flash wears out.
        batch.retain(|(path, record)| !stands(path, record.as_deref()));
        let rider = lock(&self.rider).take_if(|_| batch.iter().any(|(_, record)| record.is_some()));
        batch.extend(rider.clone().map(|(path, record)| (path, Some(record))));
        // Removals come first, as they make room on a full disk.
        batch.sort_by_key(|(_, record)| record.is_some());
        let (removals, writes) = batch.split_at(batch.partition_point(|(_, record)| record.is_none()));
        let mut outcome = Ok(());
        for group in removals.chunks(GROUP).chain(writes.chunks(GROUP)) {
            for ((path, record), applied) in group.iter().zip(apply(group)) {
                if let Some(why) = applied.err().filter(|_| rider.as_ref().is_none_or(|it| it.0 != *path)) {
                    lock(&self.pending).entry(path.clone()).or_insert_with(|| record.clone());
                    outcome = Err(why);
                }
            }
        }
        outcome
    }
}

fn folder(own: &Path) -> PathBuf {
    own.join("store").join(VERSION)
}

/// A shelf's good records, for a reader that does not own the store and so sets nothing aside.
pub fn peek(own: &Path, shelf: Shelf) -> Vec<serde_json::Value> {
    let paths = children(&folder(own).join(shelf.name())).unwrap_or_default();
    paths.iter().filter(|path| file_name(path).ends_with(".json")).filter_map(|path| peek_at(path)).collect()
}

/// The same for one of the records of which a node has one.
pub fn peek_one(own: &Path, key: &str) -> Option<serde_json::Value> {
    peek_at(&file_of_one(own, key))
}

pub(super) fn file_of_one(own: &Path, key: &str) -> PathBuf {
    folder(own).join(Shelf::Node.name()).join(format!("{key}.json"))
}

fn peek_at(path: &Path) -> Option<serde_json::Value> {
    serde_json::from_slice(&read(path).ok()??).ok()
}

fn read(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let Some(bytes) = if_present(read_bounded(path, MAX_RECORD))? else { return Ok(None) };
    let Envelope { sha256, record } = serde_json::from_slice(&bytes).map_err(unreadable)?;
    match sha256 == sha256_hex(record.get().as_bytes()) {
        true => Ok(Some(record.get().into())),
        false => Err(io::Error::other("its checksum is wrong")),
    }
}

/// Says where the fault is, and not what stands there.
fn unreadable(error: serde_json::Error) -> io::Error {
    io::Error::other(format!("it is not the JSON expected, at column {}", error.column()))
}

fn load<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let parse = |bytes: Vec<u8>| serde_json::from_slice(&bytes).map_err(unreadable);
    read(path).and_then(|it| it.map(parse).transpose()).inspect_err(|error| set_aside(path, error)).ok().flatten()
}

fn set_aside(path: &Path, why: &impl Display) {
    tracing::warn!("setting the damaged record {} aside: {why}", path.display());
    let _ = std::fs::rename(path, path.with_extension(DAMAGED));
}

/// Whether the file is already as the record says. On a read-only disk, even removing what is not there fails.
fn stands(path: &Path, record: Option<&[u8]>) -> bool {
    record.map_or_else(|| !path.exists(), |record| read(path).is_ok_and(|old| old.as_deref() == Some(record)))
}

/// Takes the records through each step together, so that each folder is synced once. Returns each one's outcome.
fn apply(group: &[(PathBuf, Option<Vec<u8>>)]) -> Vec<Result<(), String>> {
    let draft = |path: &Path, record: &[u8]| {
        let head = format!(r#"{{"sha256":"{}","record":"#, sha256_hex(record));
        make_folder_durably(path.parent().unwrap_or(path), 0o700)?;
        Draft::write(path, &[head.as_bytes(), record, b"}\n"].concat(), 0o600)
    };
    let drafts = Vec::from_iter(group.iter().map(|(path, it)| it.as_ref().map(|it| draft(path, it))));
    let synced = Vec::from_iter(drafts.into_iter().map(|it| it.map(|draft| draft?.synced())));
    let placed = Vec::from_iter(group.iter().zip(synced).map(|((path, _), it)| match it {
        Some(synced) => synced?.replace(),
        None => if_present(std::fs::remove_file(path)).map(drop),
    }));
    let mut folders = BTreeMap::new();
    let each = group.iter().zip(placed).map(|((path, _), placed)| {
        placed.map_err(|error| cause(&error))?;
        folders.entry(path.parent()).or_insert_with(|| sync_parent(path).map_err(|error| cause(&error))).clone()
    });
    each.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_record_that_is_cut_short_or_changed_anywhere_is_set_aside_and_the_others_load() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::open(folder.path());
        for (key, value) in [("../a", 1), ("b", 22), ("c", 3)] {
            disk.set(Shelf::Pods, key, Some(&value));
        }
        disk.remove(Shelf::Pods, "c");
        disk.flush().await.unwrap();
        let path = disk.path(Shelf::Pods, "b");
        let whole = std::fs::read(&path).unwrap();
        for index in 0..whole.len() - 1 {
            let mut changed = whole.clone();
            changed[index] ^= 1;
            for damaged in [&changed, &whole[..index]] {
                std::fs::write(&path, damaged).unwrap();
                assert_eq!(disk.load::<u32>(Shelf::Pods).collect::<Vec<_>>(), [1], "at {index}");
                assert_eq!(std::fs::read(path.with_extension("damaged")).unwrap(), damaged);
            }
        }
    }

    #[tokio::test]
    async fn a_file_in_place_of_a_shelf_is_set_aside() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::open(folder.path());
        std::fs::create_dir_all(&disk.0.folder).unwrap();
        std::fs::write(disk.shelf(Shelf::Pods), "").unwrap();
        assert_eq!(disk.load::<u32>(Shelf::Pods).count(), 0);
        disk.set(Shelf::Pods, "a", Some(&1));
        disk.flush().await.unwrap();
        assert_eq!(disk.load_one(Shelf::Pods, "a"), Some(1));
    }

    #[tokio::test]
    async fn the_rider_is_written_only_with_a_record_that_has_changed() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::open(folder.path());
        for (rider, record, stored) in [(1, "x", 1), (2, "x", 1), (3, "y", 3)] {
            disk.set_rider(Shelf::Node, "clock", &rider);
            disk.set(Shelf::Pods, "a", Some(&record));
            disk.flush().await.unwrap();
            assert_eq!(disk.load_one(Shelf::Node, "clock"), Some(stored));
        }
    }
}
