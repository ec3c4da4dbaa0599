//! Which volume folders, and which prepared claims, were finished in this boot.
//!
//! A mount alone does not prove it: a call may have been cut short, and some filesystems mount themselves
//! again at boot. The marks are kept in memory, away from the kubelet's folders, and losing one costs
//! only a repeated call.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use holdfast_formats::sha256_hex;
use holdfast_sys::file::{At, if_present, make_folder};

use crate::layout::RUN;
use crate::machine::boot_id;
use crate::task::lock;

fn mark(folder: &Path) -> PathBuf {
    Path::new(RUN).join("volumes").join(sha256_hex(folder.as_os_str().as_bytes()))
}

/// The marks that a full `/run` did not take. Without them, this process would repeat its calls for ever.
static UNWRITTEN: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

pub fn is_set(folder: &Path) -> bool {
    lock(&UNWRITTEN).contains(folder) || std::fs::read_to_string(mark(folder)).is_ok_and(|boot| boot == boot_id())
}

pub fn set(folder: &Path) {
    if make_folder(&Path::new(RUN).join("volumes"), 0o700)
        .and_then(|()| std::fs::write(mark(folder), boot_id()))
        .is_err()
    {
        lock(&UNWRITTEN).insert(folder.into());
    }
}

pub fn unset(folder: &Path) -> io::Result<()> {
    lock(&UNWRITTEN).remove(folder);
    let mark = mark(folder);
    if_present(std::fs::remove_file(&mark)).at(&mark).map(drop)
}
