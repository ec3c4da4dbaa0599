//! Walking a tree that a pod may shape as it likes, and change meanwhile.
//!
//! Nothing here recurses, follows a link or builds a path. One folder is open at a time, each level costs three numbers,
//! and the way back up is checked. So no depth overflows the stack, uses up descriptors or leads out of the tree.

use std::ffi::{CStr, OsStr};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub use rustix::fs::Stat;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, RawDir, SeekFrom, fstat, openat, seek, statat, unlinkat};
use rustix::io::Errno;

use crate::file::{At, if_present};

/// Small, as a listing is taken up again after each folder in it. One entry takes at most 280 bytes.
const BUFFER: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Mounts {
    Enter,
    /// A folder of another filesystem is neither entered nor visited.
    Skip,
}

pub struct Entry<'a> {
    pub folder: BorrowedFd<'a>,
    pub name: &'a CStr,
    pub is_folder: bool,
}

impl Entry<'_> {
    pub fn stat(&self) -> io::Result<Stat> {
        Ok(statat(self.folder, self.name, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// A path that this process can use for it during the visit.
    pub fn path(&self) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}", self.folder.as_raw_fd())).join(OsStr::from_bytes(self.name.to_bytes()))
    }
}

/// A device and an inode.
type Identity = (u64, u64);

fn identity(stat: &Stat) -> Identity {
    (stat.st_dev, stat.st_ino)
}

/// A walk must write nothing, not even a time of access.
fn open(at: impl AsFd, name: impl rustix::path::Arg) -> io::Result<(OwnedFd, Identity)> {
    let folder =
        openat(at, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NOATIME, Mode::empty())?;
    let stat = fstat(&folder)?;
    Ok((folder, identity(&stat)))
}

struct Walk<'a> {
    visit: &'a mut dyn FnMut(&Entry<'_>) -> io::Result<()>,
    /// The only device to enter, if there is one.
    device: Option<u64>,
    /// The first failure.
    outcome: io::Result<()>,
}

/// Blocks. Visits all that is below `root`, each folder after its content. A failure stops nothing, and the first is
/// returned at the end. What is moved or deleted meanwhile may be passed over.
pub fn walk(root: &Path, mounts: Mounts, visit: &mut dyn FnMut(&Entry<'_>) -> io::Result<()>) -> io::Result<()> {
    let (mut here, mut own) = open(CWD, root)?;
    let mut walk = Walk { visit, device: (mounts == Mounts::Skip).then_some(own.0), outcome: Ok(()) };
    // For each folder above: which it is, and where in its listing the walk went down.
    let mut trail: Vec<(Identity, u64)> = Vec::new();
    let mut resume = None;
    loop {
        match walk.list(&here, resume.take()) {
            Ok(Some((below, identity, offset))) => {
                trail.push((own, offset));
                (here, own) = (below, identity);
                continue;
            }
            ended => walk.note(ended.map(drop)),
        }
        let Some((expected, offset)) = trail.pop() else { return walk.outcome };
        let (above, identity) = open(&here, c"..")?;
        if identity != expected {
            return Err(io::Error::other("a folder was moved while it was being walked"));
        }
        resume = Some((offset, own));
        (here, own) = (above, identity);
    }
}

impl Walk<'_> {
    fn note(&mut self, outcome: io::Result<()>) {
        if self.outcome.is_ok() {
            self.outcome = if_present(outcome).map(drop);
        }
    }

    /// Visits entries until one is a folder to enter, and returns that with its place in the listing. `resume` is such a
    /// place, and the folder that has just been left.
    fn list(
        &mut self,
        folder: &OwnedFd,
        resume: Option<(u64, Identity)>,
    ) -> io::Result<Option<(OwnedFd, Identity, u64)>> {
        let mut next = resume.map_or(0, |it| it.0);
        let mut left = resume.map(|it| it.1);
        if resume.is_some() {
            seek(folder, SeekFrom::Start(next))?;
        }
        let mut buffer = [MaybeUninit::uninit(); BUFFER];
        let mut listing = RawDir::new(folder, &mut buffer);
        while let Some(found) = listing.next().transpose()? {
            let offset = std::mem::replace(&mut next, found.next_entry_cookie());
            let name = found.file_name();
            if name == c"." || name == c".." {
                continue;
            }
            let mut entry = Entry { folder: folder.as_fd(), name, is_folder: false };
            let may_be_folder = matches!(found.file_type(), FileType::Directory | FileType::Unknown);
            // The kind is asked for before the folder is opened, since it may be the mount point of a dead server.
            let stat = may_be_folder.then(|| entry.stat().ok()).flatten();
            if let Some(stat) = stat.filter(|it| FileType::from_raw_mode(it.st_mode).is_dir()) {
                if self.device.is_some_and(|it| it != stat.st_dev) {
                    continue;
                }
                entry.is_folder = true;
                if left.take() != Some(identity(&stat)) {
                    match open(folder, name) {
                        Ok((below, identity)) => return Ok(Some((below, identity, offset))),
                        Err(error) => self.note(Err(error)),
                    }
                }
            }
            let outcome = (self.visit)(&entry);
            self.note(outcome);
        }
        Ok(None)
    }
}

/// Blocks. Deletes a file, or a folder and all that is in it. See [`crate::mount::remove_tree`] for one that may hold mounts.
pub fn remove(path: &Path) -> io::Result<()> {
    let remove = || {
        if !path.symlink_metadata()?.is_dir() {
            return std::fs::remove_file(path);
        }
        // Some filesystems number a listing anew as entries go, so that one walk misses a few.
        loop {
            let mut has_removed = false;
            let walked = walk(path, Mounts::Enter, &mut |it| {
                unlinkat(it.folder, it.name, if it.is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() })?;
                has_removed = true;
                Ok(())
            });
            match std::fs::remove_dir(path) {
                Err(error) if has_removed && Errno::from_io_error(&error) == Some(Errno::NOTEMPTY) => {}
                Err(error) => return walked.and(Err(error)),
                Ok(()) => return Ok(()),
            }
        }
    };
    if_present(remove()).at(path).map(drop)
}

/// Makes a chain of this many folders, each with a file.
#[cfg(test)]
pub(crate) fn nest(root: &Path, depth: usize) {
    let mut here = open(CWD, root).unwrap().0;
    for _ in 0..depth {
        rustix::fs::mkdirat(&here, "d", Mode::RWXU).unwrap();
        openat(&here, "f", OFlags::CREATE, Mode::RUSR).unwrap();
        here = open(&here, "d").unwrap().0;
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_deep_and_wide_tree_is_walked_once_and_removed_on_a_small_stack() {
        // The first is on a disk or an overlay, and the second in memory. Their listings are numbered differently.
        for top in [tempfile::tempdir().unwrap(), tempfile::tempdir_in("/dev/shm").unwrap()] {
            let root = top.path().join("volume");
            let outside = top.path().join("outside");
            (0..500).for_each(|it| fs::create_dir_all(root.join(format!("wide/{it}/inner"))).unwrap());
            fs::create_dir_all(outside.join("kept")).unwrap();
            std::os::unix::fs::symlink(&outside, root.join("link")).unwrap();
            nest(&root, 5000);
            let work = move || {
                let mut count = 0;
                walk(&root, Mounts::Skip, &mut |_| {
                    count += 1;
                    Ok(())
                })
                .unwrap();
                remove(&root).unwrap();
                (count, root.exists())
            };
            let done = std::thread::Builder::new().stack_size(64 << 10).spawn(work).unwrap().join().unwrap();
            assert_eq!(done, (1 + 2 * 500 + 1 + 2 * 5000, false));
            assert!(outside.join("kept").exists());
        }
    }

    #[test]
    fn a_folder_that_is_moved_out_meanwhile_does_not_lead_the_walk_out() {
        let top = tempfile::tempdir().unwrap();
        let root = top.path().join("volume");
        let mut seen = Vec::new();
        fs::create_dir_all(root.join("a")).unwrap();
        fs::write(root.join("a/file"), "").unwrap();
        let outcome = walk(&root, Mounts::Enter, &mut |it| {
            seen.push(it.name.to_owned());
            fs::rename(root.join("a"), top.path().join("a"))
        });
        assert!(outcome.unwrap_err().to_string().contains("was moved"));
        assert_eq!(seen, [c"file".to_owned()]);
    }
}
