//! The store's files: one JSON record each, replaced whole, written behind the caller.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_core::model::sha256_hex;
use holdfast_sys::file::{children, if_present, make_folder, read_bounded, remove_durably, write_durably};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use crate::layout::file_name;
use crate::task::{Complaint, Retry, blocking, lock};

/// The format's version is the name of its folder.
const VERSION: &str = "v1";
const MAX_RECORD: usize = 16 << 20;
/// A starting pod changes several times within this, and is then written once.
const GATHER: Duration = Duration::from_millis(500);

/// A folder of records of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shelf {
    Pods,
    Objects,
    Manifests,
}

#[derive(Clone)]
pub struct Disk(Arc<Inner>);

struct Inner {
    folder: PathBuf,
    /// What each file is to become; `None` is gone.
    pending: Mutex<BTreeMap<PathBuf, Option<Vec<u8>>>>,
    dirty: Notify,
    /// Writers of one file share a draft.
    writing: tokio::sync::Mutex<()>,
}

impl Disk {
    pub fn open(own: &Path) -> Self {
        let folder = own.join("store").join(VERSION);
        let disk = Self(Arc::new(Inner {
            folder,
            pending: Mutex::default(),
            dirty: Notify::new(),
            writing: Default::default(),
        }));
        tokio::spawn(disk.clone().write_behind());
        disk
    }

    fn shelf(&self, shelf: Shelf) -> PathBuf {
        self.0.folder.join(match shelf {
            Shelf::Pods => "pods",
            Shelf::Objects => "objects",
            Shelf::Manifests => "manifests",
        })
    }

    /// Reads a shelf, for start-up. A record that cannot be read is set aside and reported.
    pub fn load<T: DeserializeOwned>(&self, shelf: Shelf) -> impl Iterator<Item = T> + use<T> {
        let paths = children(&self.shelf(shelf)).inspect_err(|error| tracing::warn!("cannot read the store: {error}"));
        let records = paths.unwrap_or_default().into_iter().filter(|path| file_name(path).ends_with(".json"));
        records.filter_map(|path| {
            let record = read_bounded(&path, MAX_RECORD).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
            let set_aside = |error: &io::Error| {
                tracing::warn!("setting the damaged record {} aside: {error}", path.display());
                let _ = std::fs::rename(&path, path.with_extension("damaged"));
            };
            record.inspect_err(set_aside).ok()
        })
    }

    fn path(&self, shelf: Shelf, key: &str) -> PathBuf {
        self.shelf(shelf).join(sha256_hex(key.as_bytes()) + ".json")
    }

    /// A record as it was last set, whether or not it has been written.
    pub async fn get(&self, shelf: Shelf, key: &str) -> Result<Option<Vec<u8>>, String> {
        // A record that is being written is neither pending nor in its file.
        let (path, _turn) = (self.path(shelf, key), self.0.writing.lock().await);
        if let Some(pending) = lock(&self.0.pending).get(&path) {
            return Ok(pending.clone());
        }
        blocking(move || if_present(read_bounded(&path, MAX_RECORD))).await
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

    /// Writes all that is pending. What fails stays pending.
    pub async fn flush(&self) -> Result<(), String> {
        let _turn = self.0.writing.lock().await;
        let inner = self.0.clone();
        blocking(move || {
            let mut outcome = Ok(());
            let batch = std::mem::take(&mut *lock(&inner.pending));
            for (path, bytes) in batch {
                if let Err(error) = apply(&path, bytes.as_deref()) {
                    lock(&inner.pending).entry(path).or_insert(bytes);
                    outcome = Err(error.kind());
                }
            }
            outcome
        })
        .await
    }

    async fn write_behind(self) {
        let (mut complaint, mut retry) =
            (Complaint::default(), Retry::new(Duration::from_secs(1), Duration::from_secs(60)));
        loop {
            self.0.dirty.notified().await;
            tokio::time::sleep(GATHER).await;
            while let Err(why) = self.flush().await {
                complaint.raise(format!("cannot write the store in {}: {why}", self.0.folder.display()));
                retry.pause().await;
            }
            complaint.clear();
            retry.reset();
        }
    }
}

fn apply(path: &Path, bytes: Option<&[u8]>) -> io::Result<()> {
    match bytes {
        None => remove_durably(path),
        // A relist hands every record over again, and flash wears out.
        Some(bytes) if read_bounded(path, MAX_RECORD).is_ok_and(|old| old == bytes) => Ok(()),
        Some(bytes) => {
            make_folder(path.parent().unwrap_or(path), 0o700)?;
            write_durably(path, bytes, 0o600)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_damaged_record_is_set_aside_and_the_others_load() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::open(folder.path());
        for (key, value) in [("../a", 1), ("b", 2), ("c", 3)] {
            disk.set(Shelf::Pods, key, Some(&value));
        }
        disk.remove(Shelf::Pods, "c");
        disk.flush().await.unwrap();
        let damaged = disk.shelf(Shelf::Pods).join(sha256_hex(b"b") + ".json");
        std::fs::write(&damaged, "").unwrap();
        assert_eq!(disk.load::<u32>(Shelf::Pods).collect::<Vec<_>>(), [1]);
        assert!(damaged.with_extension("damaged").exists());
    }
}
