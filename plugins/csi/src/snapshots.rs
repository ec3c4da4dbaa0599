//! Copies of a volume as it was at one moment.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::SystemTime;

use holdfast_sys::block::{Loop, freeze, thaw};
use holdfast_sys::file::{At, if_present, sync_parent};
use tonic::Code;

use crate::driver::Driver;
use crate::error::{Result, fail};
use crate::handle::Handle;
use crate::image;
use crate::node::sight;
use crate::pool::{Entry, Origin, Record, Shelf};

/// In a volume's folder while its filesystem may be frozen, so that a start after a crash thaws it.
const FROZEN: &str = "frozen";

/// Lends an image while nothing changes it. The caller holds the entry's turn.
pub fn at_rest<T>(entry: &Entry, read: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let image = entry.image();
    let mark = entry.folder.join(FROZEN);
    let Some(device) = sight::writable(&image)? else { return read(&image) };
    let Some((point, root)) = sight::filesystem_on(&device)? else {
        let why = format!("volume {} is in use as a device, which cannot be held still; stop its pods", entry.handle);
        return fail(Code::FailedPrecondition, why);
    };
    File::create(&mark).at(&mark)?;
    let outcome = match freeze(&root).at(&point) {
        Ok(()) => {
            let outcome = read(&image);
            thaw(&root).at(&point)?;
            outcome
        }
        Err(error) => Err(error.into()),
    };
    fs::remove_file(&mark).at(&mark)?;
    outcome
}

fn thaw_if_marked(volume: &Entry) -> io::Result<()> {
    let mark = volume.folder.join(FROZEN);
    if !mark.exists() {
        return Ok(());
    }
    for device in Loop::all_of(&volume.image())? {
        if let Some((point, root)) = sight::filesystem_on(&device)? {
            thaw(&root).at(&point)?;
        }
    }
    if_present(fs::remove_file(&mark)).at(&mark).map(drop)
}

impl Driver {
    /// Lets go the writers that a driver which died during a copy left waiting.
    pub fn thaw_all(&self) -> io::Result<()> {
        for volume in self.pool.list(Shelf::Volumes)? {
            if let Err(error) = thaw_if_marked(&volume) {
                tracing::error!("volume {} may still be frozen: {error}", volume.handle);
            }
        }
        Ok(())
    }

    pub fn snapshot(&self, handle: &Handle, source: &Handle) -> Result<Entry> {
        let _turn = self.pool.turn(Shelf::Snapshots, handle)?;
        let origin = Some(Origin::Volume(source.clone()));
        if let Some(found) = self.pool.find(Shelf::Snapshots, handle)? {
            if found.record.origin != origin {
                return fail(Code::AlreadyExists, format!("snapshot {handle} exists, and is of another volume"));
            }
            sync_parent(&found.folder)?;
            return Ok(found);
        }
        let _source_turn = self.pool.turn(Shelf::Volumes, source)?;
        let volume = self.pool.get(Shelf::Volumes, source)?;
        let (draft, created) = at_rest(&volume, |from| {
            let extents = image::written(from)?;
            let now = SystemTime::now();
            let draft = self.pool.draft(volume.size, &extents)?;
            image::copy(from, &draft.image(), &extents)?;
            Ok((draft, now))
        })?;
        let made = self.pool.commit(
            draft,
            Shelf::Snapshots,
            handle,
            &Record { origin, created, provisional: false, ..volume.record },
        )?;
        tracing::info!("made snapshot {handle} of volume {source}");
        Ok(made)
    }

    pub fn delete_snapshot(&self, handle: &Handle) -> Result<()> {
        let _turn = self.pool.turn(Shelf::Snapshots, handle)?;
        Ok(self.pool.remove(Shelf::Snapshots, handle)?)
    }
}
