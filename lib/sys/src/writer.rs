//! Telling whether a file is still being written.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::errno::Errno;
use nix::libc;

/// From the kernel's `asm-generic/fcntl.h`; the libc crate leaves it out.
const F_SETSIG: libc::c_int = 10;

/// Whether some process has this file open for writing. Where the filesystem cannot tell, no.
pub fn is_being_written(path: &Path) -> bool {
    let Ok(file) = File::open(path) else { return false };
    // The kernel refuses a read lease on a file that is open for writing. A writer that arrives before
    // `file` is closed raises a signal, so choose one that is ignored by default.
    // SAFETY: both commands take an integer and touch no memory, and the descriptor is open.
    let leased = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) == 0
    };
    // NFS answers the same for any file that it holds no delegation for.
    !leased
        && Errno::last() == Errno::EAGAIN
        && nix::sys::statfs::fstatfs(&file).is_ok_and(|it| it.filesystem_type() != nix::sys::statfs::NFS_SUPER_MAGIC)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_being_written_until_its_writer_closes_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("pod.yaml");
        let writer = File::create(&path).unwrap();
        assert!(is_being_written(&path));
        drop(writer);
        assert!(!is_being_written(&path));
    }
}
