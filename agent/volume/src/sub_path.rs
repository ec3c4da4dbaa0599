//! `subPath` mounts.
//!
//! A container can swap any name in its volume for a link at any moment. So the runtime is never given a
//! path inside the volume: it gets a bind mount, out of every container's reach, of a file already opened.

use std::io;
use std::path::Path;

use holdfast_sys::file::{At, make_folder};
use holdfast_sys::{beneath, mount};

/// Mounts `relative`, within `volume`, at `target`.
pub fn prepare(volume: &Path, relative: &str, target: &Path) -> io::Result<()> {
    let handle = beneath::open_or_make(volume, Path::new(relative))?;
    // An earlier run's mount may be of a file that has since been replaced.
    mount::remove_tree(target)?;
    if handle.is_folder()? {
        make_folder(target, 0o750)?;
    } else {
        make_folder(target.parent().unwrap_or(target), 0o750)?;
        std::fs::File::create(target).at(target)?;
    }
    mount::bind(&handle.path(), target)
}
