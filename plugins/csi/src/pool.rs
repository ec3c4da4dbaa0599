//! The folder of volumes and snapshots, and its free space.
//!
//! Each is a folder with an image and a record. It is built in `drafts/` and renamed into place, and is renamed back
//! to be deleted, so it is there whole or not at all. A start empties `drafts/`.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use holdfast_formats::pool::{DRAFTS, IMAGE, INLINE, SHELVES, SNAPSHOTS, VOLUMES};
use holdfast_sys::file::{At, children, if_present, make_folder_durably, read_bounded, sync_parent, write_durably};
use holdfast_sys::mount::remove_tree;
use nix::sys::statvfs::statvfs;
use serde::{Deserialize, Serialize};
use tonic::Code;

use crate::error::{Error, Result, fail, required};
use crate::handle::Handle;
use crate::image::{self, Extent};
use crate::terms::{BLOCK, Format};
use crate::turns::{Turn, Turns};

const RECORD: &str = "record.json";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shelf {
    Volumes,
    Inline,
    Snapshots,
}

impl Shelf {
    fn folder(self) -> &'static str {
        match self {
            Self::Volumes => VOLUMES,
            Self::Inline => INLINE,
            Self::Snapshots => SNAPSHOTS,
        }
    }

    pub fn missing(self, id: &str) -> Error {
        let noun = if self == Self::Snapshots { "snapshot" } else { "volume" };
        Error { code: Code::NotFound, message: format!("there is no {noun} {id:?} on this node") }
    }

    /// The handle of something that must exist.
    pub fn handle(self, field: &str, id: &str) -> Result<Handle> {
        Handle::parse(required(field, id)?).ok_or_else(|| self.missing(id))
    }
}

/// What an image was copied from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Volume(Handle),
    Snapshot(Handle),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub format: Format,
    /// How much of the image its filesystem is known to span.
    pub formatted: u64,
    pub origin: Option<Origin>,
    pub created: SystemTime,
    /// Made for a claim, and so far neither seen in a PersistentVolume nor staged: it holds nothing of its own.
    pub provisional: bool,
}

impl Record {
    pub fn save(&self, folder: &Path) -> io::Result<()> {
        write_durably(&folder.join(RECORD), &serde_json::to_vec(self)?, 0o600)
    }
}

/// A volume or snapshot as it is on the disk.
#[derive(Debug)]
pub struct Entry {
    pub handle: Handle,
    pub folder: PathBuf,
    pub size: u64,
    pub record: Record,
}

impl Entry {
    pub fn image(&self) -> PathBuf {
        image_in(&self.folder)
    }

    /// From now on, only a request to delete it removes it.
    pub fn settle(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.record.provisional) { self.record.save(&self.folder) } else { Ok(()) }
    }
}

pub fn image_in(folder: &Path) -> PathBuf {
    folder.join(IMAGE)
}

#[derive(Clone, Copy)]
pub struct Limits {
    /// The most that the pool may hold.
    pub capacity: Option<u64>,
    /// How much of the disk it leaves free.
    pub reserve_percent: u8,
}

/// In bytes.
#[derive(Default)]
struct Usage {
    disk: u64,
    free: u64,
    held: u64,
    /// Blocks that volumes gave back by discarding, and may write again.
    owed: u64,
}

fn room(limits: Limits, usage: &Usage) -> u64 {
    let reserve = usage.disk / 100 * u64::from(limits.reserve_percent);
    let on_disk = usage.free.saturating_sub(usage.owed).saturating_sub(reserve);
    on_disk.min(limits.capacity.map_or(u64::MAX, |most| most.saturating_sub(usage.held))) / BLOCK * BLOCK
}

pub struct Pool {
    root: PathBuf,
    limits: Limits,
    turns: Turns,
    /// Held from a look at the free space until the blocks are taken.
    space: Mutex<()>,
    _lock: File,
}

impl Pool {
    /// Takes the pool for this process alone, and removes what an earlier one left unfinished.
    pub fn open(root: &Path, limits: Limits) -> io::Result<Self> {
        for folder in SHELVES {
            make_folder_durably(&root.join(folder), 0o700)?;
        }
        let root = root.canonicalize().at(root)?;
        let lock = File::open(root.join(DRAFTS)).at(&root)?;
        match lock.try_lock() {
            Err(fs::TryLockError::WouldBlock) => Err(io::Error::other("another driver is using this pool")).at(&root),
            other => other.at(&root),
        }?;
        for draft in children(&root.join(DRAFTS))? {
            drop(Draft(draft));
        }
        Ok(Self { root, limits, turns: Turns::default(), space: Mutex::default(), _lock: lock })
    }

    pub fn folder(&self, shelf: Shelf, handle: &Handle) -> PathBuf {
        self.root.join(shelf.folder()).join(handle.as_str())
    }

    pub fn turn(&self, shelf: Shelf, handle: &Handle) -> Result<Turn<'_>> {
        self.turns.take(self.folder(shelf, handle))
    }

    pub fn find(&self, shelf: Shelf, handle: &Handle) -> io::Result<Option<Entry>> {
        let folder = self.folder(shelf, handle);
        if if_present(folder.symlink_metadata()).at(&folder)?.is_none() {
            return Ok(None);
        }
        let record = folder.join(RECORD);
        let image = image_in(&folder);
        let record = serde_json::from_slice(&read_bounded(&record, 1 << 16)?).at(&record)?;
        Ok(Some(Entry { handle: handle.clone(), size: image.metadata().at(&image)?.len(), folder, record }))
    }

    pub fn get(&self, shelf: Shelf, handle: &Handle) -> Result<Entry> {
        self.find(shelf, handle)?.ok_or_else(|| shelf.missing(handle.as_str()))
    }

    /// In the order of their handles. One that cannot be read is logged and left out.
    pub fn list(&self, shelf: Shelf) -> io::Result<Vec<Entry>> {
        let folders = children(&self.root.join(shelf.folder()))?;
        let handles = folders.iter().filter_map(|folder| Handle::parse(folder.file_name()?.to_str()?));
        let read = |handle| self.find(shelf, &handle).inspect_err(|error| tracing::warn!("{error}")).ok()?;
        Ok(handles.filter_map(read).collect())
    }

    /// The size of the largest volume that could be made now.
    pub fn available(&self) -> io::Result<u64> {
        let disk = statvfs(&self.root).at(&self.root)?;
        let bytes = |blocks| u64::saturating_mul(blocks as _, disk.fragment_size() as _);
        let mut usage = Usage { disk: bytes(disk.blocks()), free: bytes(disk.blocks_available()), ..Usage::default() };
        // A draft comes first: one that is renamed meanwhile is then counted twice, and never missed.
        for (shelf, is_written_to) in [(DRAFTS, false), (VOLUMES, true), (INLINE, true), (SNAPSHOTS, false)] {
            for file in children(&self.root.join(shelf))?.iter().filter_map(|it| image_in(it).metadata().ok()) {
                let taken = file.len().min(file.blocks() * 512);
                let owed = if is_written_to { file.len() - taken } else { 0 };
                usage.held += taken + owed;
                usage.owed += owed;
            }
        }
        Ok(room(self.limits, &usage))
    }

    /// Runs `take`, which uses up `bytes`, if the pool has them.
    pub fn spend<T>(&self, bytes: u64, take: impl FnOnce() -> io::Result<T>) -> Result<T> {
        let _space = self.space.lock().unwrap_or_else(PoisonError::into_inner);
        let available = self.available()?;
        if bytes > available {
            let root = self.root.display();
            let why = format!("the pool {root} is full: {bytes} bytes are needed and {available} are available");
            return fail(Code::ResourceExhausted, why);
        }
        Ok(take()?)
    }

    /// The name is never used again, as a formatter that outlived its driver may still be writing to an old one.
    fn draft_name(&self) -> PathBuf {
        self.root.join(DRAFTS).join(format!("{:032x}", fastrand::u128(..)))
    }

    /// An image of zeros, with blocks for these extents.
    pub fn draft(&self, size: u64, extents: &[Extent]) -> Result<Draft> {
        self.spend(extents.iter().map(|it| it.end - it.start).sum(), || {
            let draft = Draft(self.draft_name());
            let path = draft.image();
            fs::create_dir(&draft.0).at(&draft.0)?;
            File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&path)
                .and_then(|it| it.set_len(size))
                .at(&path)?;
            extents.iter().try_for_each(|extent| image::reserve(&path, extent.clone()))?;
            Ok(draft)
        })
    }

    /// An image of zeros, with all of its blocks.
    pub fn full_draft(&self, size: u64) -> Result<Draft> {
        self.draft(size, std::slice::from_ref(&(0..size)))
    }

    pub fn commit(&self, draft: Draft, shelf: Shelf, handle: &Handle, record: &Record) -> Result<Entry> {
        draft.sync()?;
        record.save(&draft.0)?;
        let folder = self.folder(shelf, handle);
        fs::rename(&draft.0, &folder).at(&folder)?;
        sync_parent(&folder)?;
        self.get(shelf, handle)
    }

    /// It needs no record, so a damaged entry can be removed too.
    pub fn remove(&self, shelf: Shelf, handle: &Handle) -> io::Result<()> {
        let folder = self.folder(shelf, handle);
        let doomed = self.draft_name();
        if_present(fs::rename(&folder, &doomed)).at(&folder)?;
        sync_parent(&folder)?;
        remove_tree(&doomed)
    }
}

/// A folder in `drafts/`, which is removed when this is dropped.
pub struct Draft(PathBuf);

impl Draft {
    pub fn image(&self) -> PathBuf {
        image_in(&self.0)
    }

    fn sync(&self) -> io::Result<()> {
        image::open(&self.image())?.sync_all().at(&self.0)
    }

    /// Puts its image in the place of an entry's.
    pub fn replace(self, entry: &Entry) -> io::Result<()> {
        self.sync()?;
        fs::rename(self.image(), entry.image()).at(&entry.folder)?;
        sync_parent(&entry.image())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Err(error) = remove_tree(&self.0) {
            tracing::warn!("cannot remove a draft: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_room_is_what_both_the_disk_and_the_capacity_leave() {
        let usage = Usage { disk: 1000 * BLOCK, free: 500 * BLOCK, held: 100 * BLOCK, owed: 10 * BLOCK };
        for (capacity, reserve_percent, blocks) in
            [(None, 0, 490), (None, 20, 290), (None, 60, 0), (Some(150), 20, 50), (Some(900), 20, 290), (Some(9), 0, 0)]
        {
            let limits = Limits { capacity: capacity.map(|it| it * BLOCK), reserve_percent };
            assert_eq!(room(limits, &usage), blocks * BLOCK, "{capacity:?}, {reserve_percent}%");
        }
    }
}
