//! Attaching a volume, and mounting its filesystem once for the node.

use std::path::Path;

use holdfast_sys::block::{Lifetime, Loop};
use holdfast_sys::mount::Table;
use tonic::Code;

use super::{grow, sight, unmount};
use crate::driver::Driver;
use crate::error::{Result, fail};
use crate::handle::Handle;
use crate::pool::{Entry, Shelf, image_in};
use crate::terms::{Access, Format};
use crate::{filesystem, image};

impl Driver {
    pub fn stage(&self, handle: &Handle, point: &Path, access: &Access) -> Result<()> {
        let _turn = self.pool.turn(Shelf::Volumes, handle)?;
        let mut volume = self.pool.get(Shelf::Volumes, handle)?;
        access.check(volume.record.format, Code::FailedPrecondition)?;
        volume.settle()?;
        self.bring_up(volume, point, access)
    }

    /// A failure to regain blocks or to grow is only logged: the data matters more to the pod than the size.
    pub(super) fn bring_up(&self, mut volume: Entry, point: &Path, access: &Access) -> Result<()> {
        let image = volume.image();
        let format = volume.record.format;
        let handle = volume.handle.clone();
        let attached = sight::writable(&image)?;
        let is_mounted = format != Format::Block && Table::read()?.has(point);
        if is_mounted && !attached.as_ref().is_some_and(|device| sight::shows(point, device)) {
            return fail(Code::AlreadyExists, format!("something else is mounted at {}", point.display()));
        }
        if is_mounted && access.read_only && !sight::is_read_only(point)? {
            return fail(Code::AlreadyExists, format!("volume {handle} is mounted for writing at {}", point.display()));
        }
        let device = match attached {
            // Its number goes to another volume as soon as its last holder closes it.
            Some(device) if format == Format::Block && device.lifetime == Lifetime::WhileUsed => {
                return fail(
                    Code::Aborted,
                    format!("volume {handle} was unstaged, and something still has its device open"),
                );
            }
            Some(device) => device,
            None => {
                if let Err(error) = image::reserve(&image, 0..volume.size) {
                    tracing::warn!("volume {handle} cannot regain the blocks that it discarded: {error}");
                }
                if let Err(error) = self.grow_a_copy_if_needed(&mut volume) {
                    tracing::warn!("volume {handle} keeps its old size: {error}");
                }
                // A bind mount of a device's node does not hold the device, as a mounted filesystem does.
                let lifetime = if format == Format::Block { Lifetime::UntilDetached } else { Lifetime::WhileUsed };
                Loop::attach(&image, false, lifetime)?
            }
        };
        if format != Format::Block && !is_mounted {
            filesystem::mount(format, &device.path, point, &access.flags, access.read_only)?;
        }
        if let Err(error) = grow::in_place(&mut volume, &device) {
            tracing::warn!("volume {handle} keeps its old size: {error}");
        }
        Ok(())
    }

    /// A volume that is gone counts as unstaged, or its caller could never finish.
    pub fn unstage(&self, handle: &Handle, point: &Path) -> Result<()> {
        let _turn = self.pool.turn(Shelf::Volumes, handle)?;
        let devices = Loop::all_of(&image_in(&self.pool.folder(Shelf::Volumes, handle)))?;
        if devices.is_empty() {
            return Ok(());
        }
        // A filesystem that has shut itself down answers nothing, and must still be unmounted.
        if point.metadata().is_err() || devices.iter().any(|device| sight::shows(point, device)) {
            unmount(point)?;
        }
        for device in devices {
            // The number of a detached device goes to the next volume, which a node left in place would then show.
            if let Some(node) = sight::points(&device)?.iter().find(|it| !it.is_dir() && !it.is_file()) {
                let why = format!("volume {handle} is still published at {}", node.display());
                return fail(Code::FailedPrecondition, why);
            }
            device.detach()?;
        }
        Ok(())
    }
}
