//! Putting a volume where one pod finds it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use holdfast_sys::block::{Lifetime, Loop, bind_read_only};
use holdfast_sys::file::{At, if_present};
use holdfast_sys::mount::{Table, bind};
use tonic::Code;

use super::{sight, unmount};
use crate::driver::Driver;
use crate::error::{Result, fail};
use crate::handle::Handle;
use crate::pool::Shelf;
use crate::terms::{Access, Format, Range, format_for};
use crate::volumes::Order;

/// Where and how a pod wants a volume.
pub struct Target {
    pub path: PathBuf,
    pub access: Access,
}

fn make_point(path: &Path, format: Format) -> io::Result<()> {
    let made = if format == Format::Block { File::create_new(path).map(drop) } else { fs::create_dir(path) };
    match made {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && !path.is_symlink() => Ok(()),
        other => other.at(path),
    }
}

/// Removes only what [`make_point`] makes: an empty folder or an empty file.
fn remove_point(path: &Path) -> io::Result<()> {
    match if_present(path.symlink_metadata()).at(path)? {
        None => Ok(()),
        Some(file) if file.is_file() && file.len() == 0 => fs::remove_file(path).at(path),
        Some(_) => fs::remove_dir(path).at(path),
    }
}

impl Driver {
    pub fn publish(&self, handle: &Handle, staging: &Path, Target { path, access }: &Target) -> Result<()> {
        let _turn = self.pool.turn(Shelf::Volumes, handle)?;
        let volume = self.pool.get(Shelf::Volumes, handle)?;
        let format = volume.record.format;
        let mut devices = Loop::all_of(&volume.image())?;
        access.check(format, Code::FailedPrecondition)?;
        let is_block = format == Format::Block;
        devices.retain(|it| !is_block || it.lifetime == Lifetime::UntilDetached);
        // Without this, a pod would be given the empty staging folder, and write to the node's own disk.
        let Some(staged) = devices.iter().find(|it| !it.read_only && (is_block || sight::shows(staging, it))) else {
            return fail(Code::FailedPrecondition, format!("volume {handle} is not staged at {}", staging.display()));
        };
        if Table::read()?.has(path) {
            let is_as_wanted = match devices.iter().find(|it| sight::shows(path, it)) {
                Some(device) if is_block => device.read_only == access.read_only,
                Some(_) => sight::is_read_only(path)? == (access.read_only || sight::is_read_only(staging)?),
                None => false,
            };
            let why = format!("{} has another volume, or this one with other access", path.display());
            return if is_as_wanted { Ok(()) } else { fail(Code::AlreadyExists, why) };
        }
        for device in devices.iter().filter(|_| access.exclusive) {
            if let Some(other) = sight::points(device)?.iter().find(|it| !sight::is_same_place(it, staging)) {
                let why = format!("volume {handle} is for one pod, and is published at {}", other.display());
                return fail(Code::FailedPrecondition, why);
            }
        }
        make_point(path, format)?;
        match (is_block, access.read_only) {
            (false, false) => bind(staging, path)?,
            (false, true) => bind_read_only(staging, path)?,
            (true, false) => bind(&staged.path, path)?,
            // A read-only mount of a node does not stop writes to its device, so readers get a device of their own.
            (true, true) => match devices.iter().find(|it| it.read_only) {
                Some(device) => bind(&device.path, path)?,
                None => bind(&Loop::attach(&volume.image(), true, Lifetime::UntilDetached)?.path, path)?,
            },
        }
        Ok(())
    }

    /// Makes a volume that lasts until it is unpublished, and mounts it.
    pub fn publish_inline(&self, handle: Handle, size: Option<u64>, Target { path, access }: &Target) -> Result<()> {
        const UNASKED: u64 = 100 << 20;
        let format = format_for(std::slice::from_ref(access), None, self.default_format)?;
        if format == Format::Block {
            return fail(Code::InvalidArgument, "an inline volume must be a filesystem");
        }
        let least = size.unwrap_or(UNASKED.min(self.inline_limit)).max(format.smallest());
        let limit = self.inline_limit;
        if least > limit {
            return fail(Code::OutOfRange, format!("an inline volume may have {limit} bytes, and this needs {least}"));
        }
        let _turn = self.pool.turn(Shelf::Volumes, &handle)?;
        let order = Order {
            handle,
            range: Range { least, most: None },
            uses: vec![access.clone()],
            origin: None,
            provisional: false,
        };
        let is_new = self.pool.find(Shelf::Inline, &order.handle)?.is_none();
        let volume = self.find_or_make(Shelf::Inline, &order)?;
        let mounted = make_point(path, format).map_err(Into::into).and_then(|()| self.bring_up(volume, path, access));
        // A caller that is told of a failure need not unpublish. One that has published before will, and has data there.
        if mounted.is_err() && is_new {
            let _ = self.remove_unused(Shelf::Inline, &order.handle);
        }
        mounted
    }

    /// A volume that is gone counts as unpublished, as an inline one is when the call is repeated.
    pub fn unpublish(&self, handle: &Handle, path: &Path) -> Result<()> {
        let _turn = self.pool.turn(Shelf::Volumes, handle)?;
        let [is_persistent, is_inline] =
            [Shelf::Volumes, Shelf::Inline].map(|it| self.pool.folder(it, handle).exists());
        if !is_persistent && !is_inline && Table::read()?.has(path) {
            return Err(Shelf::Volumes.missing(handle.as_str()));
        }
        unmount(path)?;
        // The point goes last: while it is there, the caller knows that it has something to undo.
        if is_inline {
            // A container with a private copy of the mount may keep the device, until the point is removed.
            self.pool.remove(Shelf::Inline, handle)?;
        }
        Ok(remove_point(path)?)
    }
}
