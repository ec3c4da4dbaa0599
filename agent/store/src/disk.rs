//! The store's shelves of records, which are written behind the caller.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_formats::sha256_hex;
use holdfast_host::layout::file_name;
use holdfast_host::task::{Complaint, Retry, blocking, lock};
use holdfast_sys::file::children;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::record::{self, Content, DAMAGED};
use super::unread;
use crate::Error;

/// The format's version is the name of its folder.
const VERSION: &str = "v1";
/// Records that are written together, each with a descriptor.
const GROUP: usize = 32;
/// A starting pod changes several times within this, and is then written once.
const GATHER: Duration = Duration::from_millis(500);
/// How long a disk that hangs may hold up whoever waits for a record.
const PATIENCE: Duration = Duration::from_secs(20);
/// The same for a status or a stop, which go on without the disk.
const SHORT_PATIENCE: Duration = Duration::from_secs(3);

/// A folder of records of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shelf {
    /// The few records of which a node has one. Their keys are our own words, and are the files' names.
    Node,
    Pods,
    Statuses,
    StopRecords,
    Objects,
    Secrets,
    Manifests,
    Pulls,
    Dns,
    NetworkPolicy,
    /// The pods of a hold, as they were.
    Held,
    LocalPods,
    LocalObjects,
}

#[derive(Clone)]
pub struct Disk(Arc<Inner>);

struct Inner {
    folder: PathBuf,
    /// A record stays here until a power cut would keep it.
    pending: Mutex<BTreeMap<PathBuf, Pending>>,
    /// A record that is written only along with others.
    rider: Mutex<Option<(PathBuf, Content)>>,
    dirty: Notify,
    /// Writers of one file share a draft.
    writing: Arc<tokio::sync::Mutex<()>>,
    /// When the write that is under way began.
    busy_since: Mutex<Option<Instant>>,
}

#[derive(Clone)]
struct Pending {
    content: Content,
    /// After a write that failed at its last sync, the file reads as it should and may still be lost.
    has_failed: bool,
}

impl Shelf {
    fn name(self) -> &'static str {
        match self {
            Self::Node => "node",
            Self::Pods => "pods",
            Self::Statuses => "statuses",
            Self::StopRecords => "sentences",
            Self::Objects => "objects",
            Self::Secrets => "secrets",
            Self::Manifests => "manifests",
            Self::Pulls => "pulls",
            Self::Dns => "dns",
            Self::NetworkPolicy => "network-policy",
            Self::Held => "held",
            Self::LocalPods => "local-pods",
            Self::LocalObjects => "local-objects",
        }
    }
}

impl Disk {
    pub fn open(own: &Path) -> Self {
        let (pending, rider, dirty, writing, busy_since) = Default::default();
        let disk = Self(Arc::new(Inner { folder: folder(own), pending, rider, dirty, writing, busy_since }));
        tokio::spawn(disk.clone().write_behind());
        disk
    }

    pub fn shelf(&self, shelf: Shelf) -> PathBuf {
        self.0.folder.join(shelf.name())
    }

    pub fn path(&self, shelf: Shelf, key: &str) -> PathBuf {
        self.shelf(shelf).join(if shelf == Shelf::Node { key.to_owned() } else { sha256_hex(key.as_bytes()) } + ".json")
    }

    fn set_aside_if_no_folder(&self, shelf: Shelf) {
        if self.shelf(shelf).is_file() {
            record::set_aside(&self.shelf(shelf), &"it is not a folder");
        }
    }

    /// Reads a shelf, for start-up. See [`record::load`] for what becomes of a bad record.
    pub fn load<T: DeserializeOwned>(&self, shelf: Shelf) -> impl Iterator<Item = T> + use<T> {
        self.set_aside_if_no_folder(shelf);
        let paths = unread::list(&self.shelf(shelf)).unwrap_or_default().into_iter();
        paths.filter(|path| file_name(path).ends_with(".json")).filter_map(|path| record::load(&path))
    }

    /// Reads one record, for start-up.
    pub fn load_one<T: DeserializeOwned>(&self, shelf: Shelf, key: &str) -> Option<T> {
        self.set_aside_if_no_folder(shelf);
        record::load(&self.path(shelf, key))
    }

    /// Fails if this record may exist, and was not loaded.
    pub fn check_loaded(&self, shelf: Shelf, key: &str) -> std::io::Result<()> {
        unread::guard(&self.path(shelf, key))
    }

    /// Whether any of these shelves may hold a record that was not loaded.
    pub fn is_partial(&self, shelves: &[Shelf]) -> bool {
        shelves.iter().any(|shelf| unread::guard(&self.shelf(*shelf)).is_err())
    }

    /// Removes the records that were not loaded and have not been set since, once a complete list has outdated them.
    pub fn remove_unread(&self, shelf: Shelf) {
        let folder = self.shelf(shelf);
        let mut pending = lock(&self.0.pending);
        for path in unread::concerning(&folder).into_keys().filter(|it| it.parent() == Some(&folder)) {
            pending.entry(path).or_insert(Pending { content: None, has_failed: false });
            self.0.dirty.notify_one();
        }
    }

    /// For a record that is whole, and yet of no use.
    pub fn set_aside(&self, shelf: Shelf, key: &str, why: &str) {
        record::set_aside(&self.path(shelf, key), &why);
    }

    /// Where a record goes that is set aside.
    pub fn aside(&self, shelf: Shelf, key: &str) -> PathBuf {
        self.path(shelf, key).with_extension(DAMAGED)
    }

    /// Whether the shelf may lack a record that it once had.
    pub fn has_damage(&self, shelf: Shelf) -> bool {
        let is_aside = |path: &PathBuf| path.extension().is_some_and(|it| it == DAMAGED);
        self.is_partial(&[shelf]) || children(&self.shelf(shelf)).map_or(true, |all| all.iter().any(is_aside))
    }

    /// A record as it was last set, whether or not it has been written.
    pub async fn get(&self, shelf: Shelf, key: &str) -> Result<Option<Vec<u8>>, unread::Error> {
        let path = self.path(shelf, key);
        if let Some(pending) = lock(&self.0.pending).get(&path) {
            return Ok(pending.content.as_deref().map(Vec::from));
        }
        blocking(move || record::read(&path)).await
    }

    /// Writes a record, or removes it. Any text can be its key.
    pub fn set(&self, shelf: Shelf, key: &str, record: Option<&impl Serialize>) {
        self.set_content(self.path(shelf, key), record.and_then(content));
    }

    fn set_content(&self, path: PathBuf, content: Content) {
        let mut pending = lock(&self.0.pending);
        let has_failed = pending.get(&path).is_some_and(|it| it.has_failed);
        pending.insert(path, Pending { content, has_failed });
        self.0.dirty.notify_one();
    }

    pub fn remove(&self, shelf: Shelf, key: &str) {
        self.set_content(self.path(shelf, key), None);
    }

    /// Sets the one record that changes too often to be worth a write of its own. It goes with the next that is made.
    pub fn set_rider(&self, shelf: Shelf, key: &str, record: &impl Serialize) {
        *lock(&self.0.rider) = Some((self.path(shelf, key), content(record)));
    }

    /// Returns once a power cut would keep all that has been set. What fails stays pending.
    pub async fn flush(&self) -> Result<(), Error> {
        self.flush_within(PATIENCE, std::slice::from_ref(&self.0.folder)).await
    }

    /// The same for these records and shelves. Another record that cannot be written is no failure.
    pub async fn flush_only(&self, paths: &[PathBuf]) -> Result<(), Error> {
        self.flush_within(PATIENCE, paths).await
    }

    /// For whoever goes on regardless. It waits for a healthy disk, and not at all for one that has stalled.
    pub async fn flush_briefly(&self) {
        let _ = self.flush_within(SHORT_PATIENCE, std::slice::from_ref(&self.0.folder)).await;
    }

    async fn flush_within(&self, patience: Duration, paths: &[PathBuf]) -> Result<(), Error> {
        let is_meant = |path: &Path| paths.iter().any(|it| path.starts_with(it));
        let is_done = || !lock(&self.0.pending).keys().any(|it| is_meant(it));
        if is_done() {
            return Ok(());
        }
        let work = async {
            // The turn goes with the work, which a caller that gives up does not stop.
            let turn = self.0.writing.clone().lock_owned().await;
            let inner = self.0.clone();
            if is_done() {
                return Ok(());
            }
            *lock(&inner.busy_since) = Some(Instant::now());
            let failures = blocking(move || {
                let failures = inner.write_all();
                *lock(&inner.busy_since) = None;
                drop(turn);
                failures
            });
            failures.await.into_iter().find(|(path, _)| is_meant(path)).map_or(Ok(()), |(_, why)| Err(why))
        };
        // Counted from the write that hangs, so that those who come later do not each wait it out.
        let began = lock(&self.0.busy_since).unwrap_or_else(Instant::now);
        let outcome = timeout_at(began + patience, work).await;
        let outcome = outcome.unwrap_or_else(|_| {
            Err(io::Error::new(io::ErrorKind::TimedOut, format!("the disk has not answered in {patience:?}")))
        });
        outcome.map_err(|source| Error::Unwritten { folder: self.0.folder.clone(), source })
    }

    async fn write_behind(self) {
        let mut complaint = Complaint::default();
        let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(60));
        loop {
            // A record that keeps failing must not put the others off.
            tokio::select! {
                () = self.0.dirty.notified() => tokio::time::sleep(GATHER).await,
                () = retry.pause(), if complaint.standing().is_some() => {}
            }
            match self.flush().await {
                Err(why) => complaint.raise(why.to_string()),
                Ok(()) if complaint.clear() => {
                    tracing::info!("the store is written again");
                    retry.reset();
                }
                Ok(()) => {}
            }
        }
    }
}

impl Inner {
    /// Returns the records that failed, each with the cause.
    fn write_all(&self) -> Vec<(PathBuf, io::Error)> {
        let all = lock(&self.pending).clone();
        let mut batch = Vec::new();
        for (path, Pending { content, has_failed }) in all {
            // A relist hands every record over again, and flash wears out.
            match !(has_failed && content.is_some()) && record::stands(&path, &content) {
                true => self.note(&path, &content, true),
                false => batch.push((path, content)),
            }
        }
        let rider = lock(&self.rider).take_if(|_| batch.iter().any(|(_, content)| content.is_some()));
        batch.extend(rider.clone());
        // Removals come first, as they make room on a full disk.
        batch.sort_by_key(|(_, content)| content.is_some());
        let (removals, writes) = batch.split_at(batch.partition_point(|(_, content)| content.is_none()));
        let mut failures = Vec::new();
        for group in removals.chunks(GROUP).chain(writes.chunks(GROUP)) {
            for ((path, content), outcome) in group.iter().zip(record::write(group)) {
                self.note(path, content, outcome.is_ok());
                let why = outcome.err().filter(|_| rider.as_ref().is_none_or(|it| it.0 != *path));
                failures.extend(why.map(|why| (path.clone(), why)));
            }
        }
        failures
    }

    fn note(&self, path: &Path, written: &Content, has_succeeded: bool) {
        let mut pending = lock(&self.pending);
        if has_succeeded {
            unread::forget(path);
        }
        match pending.get_mut(path) {
            Some(it) if has_succeeded && it.content == *written => drop(pending.remove(path)),
            Some(it) => it.has_failed = !has_succeeded,
            None => {}
        }
    }
}

fn content(record: &impl Serialize) -> Content {
    serde_json::to_vec(record).ok().map(Arc::from)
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
    serde_json::from_slice(&record::read(path).ok()??).ok()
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
    async fn a_record_that_cannot_be_written_fails_only_those_who_wait_for_it() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::open(folder.path());
        let [stuck, other] = ["stuck", "other"].map(|key| disk.path(Shelf::Pods, key));
        // A folder in the way fails the draft's creation, the rename, or the removal.
        let draft = stuck.with_file_name(format!(".{}.draft", file_name(&stuck)));
        for (round, (obstacle, record)) in
            [(&draft, Some(1)), (&stuck, Some(2)), (&stuck, None)].into_iter().enumerate()
        {
            let _ = std::fs::remove_file(&stuck);
            std::fs::create_dir_all(obstacle).unwrap();
            disk.set(Shelf::Pods, "stuck", record.as_ref());
            disk.set(Shelf::Pods, "other", Some(&round));
            disk.flush_only(std::slice::from_ref(&other)).await.unwrap();
            assert_eq!(disk.load_one(Shelf::Pods, "other"), Some(round));
            assert!(
                disk.flush_only(std::slice::from_ref(&stuck)).await.unwrap_err().to_string().contains("Is a directory")
            );
            assert!(disk.flush().await.is_err());
            std::fs::remove_dir(obstacle).unwrap();
            disk.flush().await.unwrap();
            assert_eq!(disk.load_one(Shelf::Pods, "stuck"), record);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_first_to_meet_a_stalled_disk_waits_for_it() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::open(folder.path());
        let began = Instant::now();
        let _stalled = disk.0.writing.lock().await;
        *lock(&disk.0.busy_since) = Some(began);
        disk.set(Shelf::Pods, "a", Some(&1));
        for _ in 0..5 {
            disk.flush_briefly().await;
        }
        assert_eq!(began.elapsed(), SHORT_PATIENCE);
        assert_eq!(disk.get(Shelf::Pods, "a").await.unwrap().unwrap(), b"1");
        assert!(disk.flush().await.is_err() && disk.flush().await.is_err());
        assert_eq!(began.elapsed(), PATIENCE);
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
