//! Making a device and its filesystem follow an image that was enlarged.

use std::path::Path;

use holdfast_sys::block::Loop;
use tonic::Code;

use super::sight;
use crate::driver::Driver;
use crate::error::{Result, fail};
use crate::handle::Handle;
use crate::pool::{Entry, Shelf};
use crate::terms::{Format, Range};
use crate::{filesystem, image};

fn lags(volume: &Entry) -> bool {
    volume.record.format != Format::Block && volume.record.formatted < volume.size
}

fn note_grown(volume: &mut Entry) -> Result<()> {
    // The kernel zeroes new inode tables by punching holes; what it punches later is regained at the next staging.
    image::reserve(&volume.image(), 0..volume.size)?;
    volume.record.formatted = volume.size;
    Ok(volume.record.save(&volume.folder)?)
}

pub(super) fn in_place(volume: &mut Entry, device: &Loop) -> Result<()> {
    device.follow_size()?;
    if !lags(volume) {
        return Ok(());
    }
    if !filesystem::grows_mounted(volume.record.format) {
        let why = "a mounted ext4 cannot grow, as the driver lacks CAP_SYS_RESOURCE; it grows when it is next mounted";
        return fail(Code::FailedPrecondition, why);
    }
    let Some((point, _)) = sight::filesystem_on(device)? else {
        return fail(Code::FailedPrecondition, format!("volume {} is attached but not mounted", volume.handle));
    };
    filesystem::grow_mounted(volume.record.format, &device.path, &point)?;
    note_grown(volume)
}

impl Driver {
    /// Grows a volume that is in use, and returns its size. With `seen_at`, it must be mounted there.
    pub fn fill(&self, handle: &Handle, seen_at: Option<&Path>, range: Range) -> Result<u64> {
        let _turn = self.pool.turn(Shelf::Volumes, handle)?;
        let mut volume = self.pool.get(Shelf::Volumes, handle)?;
        let devices = Loop::all_of(&volume.image())?;
        // A block volume has nothing at its staging path.
        let is_at = |path| devices.iter().any(|it| volume.record.format == Format::Block || sight::shows(path, it));
        if let Some(path) = seen_at.filter(|path| !is_at(path)) {
            return fail(Code::NotFound, format!("volume {handle} is not at {}", path.display()));
        }
        if !range.holds(volume.size) {
            let why = format!("volume {handle} has {} bytes; ControllerExpandVolume comes first", volume.size);
            return fail(Code::OutOfRange, why);
        }
        devices.iter().try_for_each(|device| in_place(&mut volume, device))?;
        Ok(volume.size)
    }

    /// For a detached ext4 that could not grow once mounted. `resize2fs` has no journal, so it works on a copy.
    pub(super) fn grow_a_copy_if_needed(&self, volume: &mut Entry) -> Result<()> {
        if !lags(volume) || filesystem::grows_mounted(volume.record.format) {
            return Ok(());
        }
        let image = volume.image();
        let draft = self.pool.full_draft(volume.size)?;
        image::copy(&image, &draft.image(), &image::written(&image)?)?;
        filesystem::grow_unmounted_ext4(&draft.image())?;
        draft.replace(volume)?;
        note_grown(volume)
    }
}
