//! Bringing volumes to pods. Nothing about a mount is recorded: each call reads the kernel's tables again.

mod grow;
mod publish;
pub mod sight;
mod stage;
mod usage;

use std::io;
use std::path::Path;

use holdfast_sys::file::At;
use holdfast_sys::mount::Table;
use nix::mount::{MntFlags, umount2};

pub use self::publish::Target;

/// Not lazily, as success must mean that the data is written and the device free.
fn unmount(point: &Path) -> io::Result<()> {
    while Table::read()?.has(point) {
        umount2(point, MntFlags::UMOUNT_NOFOLLOW).at(point)?;
    }
    Ok(())
}
