//! Where a volume is attached and mounted now.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use holdfast_sys::block::Loop;
use holdfast_sys::file::At;
use holdfast_sys::mount::Table;
use nix::sys::statvfs::{FsFlags, statvfs};

/// The device through which an image can be written. There is never a second.
pub fn writable(image: &Path) -> io::Result<Option<Loop>> {
    Ok(Loop::all_of(image)?.into_iter().find(|it| !it.read_only))
}

fn is_of(device: &Loop, file: &Metadata) -> bool {
    device.number == if file.file_type().is_block_device() { file.rdev() } else { file.dev() }
}

/// Whether a path is this device, or on it.
pub fn shows(path: &Path, device: &Loop) -> bool {
    path.metadata().is_ok_and(|file| is_of(device, &file))
}

pub fn is_read_only(point: &Path) -> io::Result<bool> {
    Ok(statvfs(point).at(point)?.flags().contains(FsFlags::ST_RDONLY))
}

/// Where the device or its filesystem is mounted. Other kinds of filesystem are not touched, as they may hang.
pub fn points(device: &Loop) -> io::Result<Vec<PathBuf>> {
    let mounts = Table::read()?.0.into_iter();
    let local = mounts.filter(|it| matches!(it.filesystem.as_str(), "ext4" | "xfs" | "devtmpfs" | "tmpfs"));
    Ok(local.map(|it| it.point).filter(|point| *point != device.path && shows(point, device)).collect())
}

/// An open folder that is certain to be on this device, whatever is unmounted meanwhile.
pub fn filesystem_on(device: &Loop) -> io::Result<Option<(PathBuf, File)>> {
    Ok(points(device)?.into_iter().filter(|point| point.is_dir()).find_map(|point| {
        let folder = File::open(&point).ok()?;
        (folder.metadata().ok()?.dev() == device.number).then_some((point, folder))
    }))
}

/// Whether two paths name one place. A mount is listed once for each bind mount of a folder above it.
pub fn is_same_place(one: &Path, other: &Path) -> bool {
    let parent = |path: &Path| path.parent()?.metadata().ok().map(|it| (it.dev(), it.ino()));
    one.file_name() == other.file_name() && parent(one) == parent(other)
}
