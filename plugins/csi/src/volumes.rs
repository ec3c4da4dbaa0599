//! Making, enlarging and deleting volumes.

use std::time::{Duration, SystemTime};

use holdfast_sys::block::Loop;
use holdfast_sys::file::{At, sync_parent};
use tonic::Code;

use crate::driver::Driver;
use crate::error::{Result, fail};
use crate::handle::Handle;
use crate::pool::{Entry, Origin, Record, Shelf, image_in};
use crate::terms::{Access, Format, Range, format_for};
use crate::{filesystem, image, snapshots};

/// What a new volume is to be.
pub struct Order {
    pub handle: Handle,
    pub range: Range,
    pub uses: Vec<Access>,
    pub origin: Option<Origin>,
    pub provisional: bool,
}

impl Driver {
    pub fn create(&self, order: &Order) -> Result<Entry> {
        let _turn = self.pool.turn(Shelf::Volumes, &order.handle)?;
        self.find_or_make(Shelf::Volumes, order)
    }

    /// The caller holds the volume's turn. This is the only place that formats, so no later call can wipe a volume.
    pub fn find_or_make(&self, shelf: Shelf, order: &Order) -> Result<Entry> {
        let Order { handle, range, uses, origin, provisional } = order;
        if let Some(found) = self.pool.find(shelf, handle)? {
            uses.iter().try_for_each(|it| it.check(found.record.format, Code::AlreadyExists))?;
            if !range.holds(found.size) || found.record.origin != *origin {
                let why = format!("volume {handle} exists, with {} bytes; the size or source differs", found.size);
                return fail(Code::AlreadyExists, why);
            }
            // An earlier call may have ended between its rename and its sync.
            sync_parent(&found.folder)?;
            return Ok(found);
        }
        let (draft, size, format, formatted) = match origin {
            None => {
                let format = format_for(uses, None, self.default_format)?;
                let size = range.size_for(format)?;
                let draft = self.pool.full_draft(size)?;
                filesystem::make(format, &draft.image())?;
                (draft, size, format, size)
            }
            Some(Origin::Volume(source)) if source == handle => return Err(shelf.missing(source.as_str())),
            Some(origin @ (Origin::Volume(source) | Origin::Snapshot(source))) => {
                let from = if matches!(origin, Origin::Volume(_)) { Shelf::Volumes } else { Shelf::Snapshots };
                let _turn = self.pool.turn(from, source)?;
                let source = self.pool.get(from, source)?;
                let format = format_for(uses, Some(source.record.format), self.default_format)?;
                let size = range.size_from(source.size)?;
                let draft = self.pool.full_draft(size)?;
                let mut formatted = source.record.formatted;
                snapshots::at_rest(&source, |from| Ok(image::copy(from, &draft.image(), &image::written(from)?)?))?;
                if format == Format::Ext4 && formatted < size {
                    filesystem::grow_unmounted_ext4(&draft.image())?;
                    formatted = size;
                }
                (draft, size, format, formatted)
            }
        };
        // The tools zero some parts by punching holes.
        image::reserve(&draft.image(), 0..size)?;
        let record =
            Record { format, formatted, origin: origin.clone(), created: SystemTime::now(), provisional: *provisional };
        let made = self.pool.commit(draft, shelf, handle, &record)?;
        tracing::info!("made volume {handle}: {format}, {size} bytes");
        Ok(made)
    }

    /// Enlarges the image. Its device and filesystem follow in [`Self::fill`], or when it is next staged.
    pub fn expand(&self, handle: &Handle, range: Range) -> Result<u64> {
        let _turn = self.pool.turn(Shelf::Volumes, handle)?;
        let volume = self.pool.get(Shelf::Volumes, handle)?;
        let path = volume.image();
        let size = range.size_from(volume.size)?;
        if size > volume.size {
            // An earlier call may have ended with blocks beyond the end, which would count against this one.
            image::open(&path)?.set_len(volume.size).at(&path)?;
            self.pool.spend(size - volume.size, || image::lengthen(&path, volume.size, size))?;
            tracing::info!("enlarged volume {handle} to {size} bytes");
        } else {
            // An earlier call may have ended before its sync.
            image::open(&path)?.sync_all().at(&path)?;
        }
        Ok(size)
    }

    pub fn delete(&self, handle: &Handle) -> Result<()> {
        let _turn = self.pool.turn(Shelf::Volumes, handle)?;
        self.remove_unused(Shelf::Volumes, handle)
    }

    pub fn provisional(&self) -> Result<Vec<Handle>> {
        Ok(self.pool.list(Shelf::Volumes)?.into_iter().filter(|it| it.record.provisional).map(|it| it.handle).collect())
    }

    pub fn settle(&self, handle: &Handle) -> Result<()> {
        let _turn = self.pool.turn(Shelf::Volumes, handle)?;
        Ok(self.pool.find(Shelf::Volumes, handle)?.map_or(Ok(()), |mut it| it.settle())?)
    }

    /// Deletes a volume if it is still provisional.
    pub fn abandon(&self, handle: &Handle) -> Result<()> {
        let _turn = self.pool.turn(Shelf::Volumes, handle)?;
        match self.pool.find(Shelf::Volumes, handle)? {
            Some(volume) if volume.record.provisional => self.remove_unused(Shelf::Volumes, handle),
            _ => Ok(()),
        }
    }

    /// The caller holds the volume's turn.
    pub fn remove_unused(&self, shelf: Shelf, handle: &Handle) -> Result<()> {
        let image = image_in(&self.pool.folder(shelf, handle));
        // The kernel lets a device go a moment after its last unmount.
        for _ in 0..20 {
            if Loop::all_of(&image)?.is_empty() {
                if image.exists() {
                    tracing::info!("deleting volume {handle}");
                }
                return Ok(self.pool.remove(shelf, handle)?);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        fail(Code::FailedPrecondition, format!("volume {handle} is in use"))
    }
}
