//! Working inside a folder that someone else can write to, without being led out of it.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, open, openat};
use nix::sys::stat::{Mode, SFlag, fstat, mkdirat};
use nix::unistd::{Gid, fchownat};

use crate::file::At;
use crate::tree::{self, Mounts};

const HANDLE: OFlag = OFlag::O_PATH.union(OFlag::O_NOFOLLOW).union(OFlag::O_CLOEXEC);

/// A file or folder that stays the same one, whatever happens to its name.
#[derive(Debug)]
pub struct Handle(OwnedFd);

impl Handle {
    fn root(path: &Path) -> io::Result<Self> {
        open(path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).map(Self).at(path)
    }

    fn child(&self, name: &OsStr) -> nix::Result<Self> {
        openat(&self.0, name, HANDLE, Mode::empty()).map(Self)
    }

    fn mode(&self) -> io::Result<(SFlag, u32)> {
        let mode = fstat(&self.0)?.st_mode;
        Ok((SFlag::from_bits_truncate(mode) & SFlag::S_IFMT, mode & 0o7777))
    }

    fn set_mode(&self, mode: u32) -> io::Result<()> {
        std::fs::set_permissions(self.path(), PermissionsExt::from_mode(mode))
    }

    pub fn is_folder(&self) -> io::Result<bool> {
        Ok(self.mode()?.0 == SFlag::S_IFDIR)
    }

    /// A path that this process can use for it while the handle lives.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

/// Opens `relative` below `root`, making missing folders with the root's mode. Links are followed only
/// where they stay below the root.
pub fn open_or_make(root: &Path, relative: &Path) -> io::Result<Handle> {
    descend(root, relative, true)
}

/// Reads a regular file below `root`, of at most `limit` bytes. A pipe or a device is never opened.
pub fn read(root: &Path, relative: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let file = descend(root, relative, false)?;
    if file.mode()?.0 != SFlag::S_IFREG {
        return Err(io::Error::new(ErrorKind::InvalidInput, "is not a regular file"));
    }
    let mut bytes = Vec::new();
    std::fs::File::open(file.path())?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        return Err(io::Error::new(ErrorKind::FileTooLarge, format!("is larger than the limit of {limit} bytes")));
    }
    Ok(bytes)
}

fn descend(root: &Path, relative: &Path, may_make: bool) -> io::Result<Handle> {
    let outside = || io::Error::new(ErrorKind::PermissionDenied, "leads out of the volume");
    let root = root.canonicalize().at(root)?;
    let whole = root.join(relative);
    let (existing, real) = whole.ancestors().find_map(|it| Some((it, it.canonicalize().ok()?))).ok_or_else(outside)?;
    let inside = real.strip_prefix(&root).map_err(|_| outside())?;
    let missing = whole.strip_prefix(existing).map_err(|_| outside())?;
    // The links were resolved by name, and names can be swapped, so the walk itself follows none.
    let mut at = Handle::root(&root)?;
    let (_, mode) = at.mode()?;
    for name in inside.iter().chain(missing) {
        let made = may_make && !matches!(name.as_bytes(), b"." | b"..") && matches!(at.child(name), Err(Errno::ENOENT));
        if made {
            mkdirat(&at.0, name, Mode::from_bits_truncate(mode))
                .or_else(|it| if it == Errno::EEXIST { Ok(()) } else { Err(it) })?;
        }
        at = at.child(name)?;
        if name == ".." || at.mode()?.0 == SFlag::S_IFLNK {
            return Err(outside());
        }
        if made {
            at.set_mode(mode)?;
        }
    }
    Ok(at)
}

/// Gives a group a tree: it owns, reads and writes everything, and new files inherit it. A file that cannot be changed
/// stops nothing, and the first such error is returned at the end.
pub fn give_to_group(root: &Path, group: u32) -> io::Result<()> {
    let give = |at: Handle| {
        let (kind, mode) = at.mode()?;
        fchownat(
            at.0.as_fd(),
            "",
            None,
            Some(Gid::from_raw(group)),
            AtFlags::AT_EMPTY_PATH | AtFlags::AT_SYMLINK_NOFOLLOW,
        )?;
        match kind {
            SFlag::S_IFLNK => Ok(()),
            SFlag::S_IFDIR => at.set_mode(mode | 0o2770),
            _ => at.set_mode(mode | 0o660),
        }
    };
    let below = tree::walk(&root.join("."), Mounts::Enter, &mut |it| {
        give(Handle(openat(it.folder, it.name, HANDLE, Mode::empty())?))
    });
    // The root comes last, so one that looks right proves that the walk was finished.
    below.and(give(Handle::root(root)?)).at(root)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    #[test]
    fn a_link_is_followed_only_where_it_stays_inside() {
        let top = tempfile::tempdir().unwrap();
        let root = top.path().join("volume");
        fs::create_dir_all(root.join("real")).unwrap();
        for (link, target) in [("in", "real"), ("up", ".."), ("dangling", "../new"), ("absolute", "/etc")] {
            symlink(target, root.join(link)).unwrap();
        }
        let handle = open_or_make(&root, Path::new("in/a/b")).unwrap();
        assert_eq!(handle.path().canonicalize().unwrap(), root.join("real/a/b").canonicalize().unwrap());
        for relative in ["up", "up/new", "dangling", "dangling/a", "absolute/passwd", "missing/../../new"] {
            let error = open_or_make(&root, Path::new(relative)).unwrap_err();
            assert_eq!(error.to_string(), "leads out of the volume", "{relative}");
        }
        assert!(!top.path().join("new").exists());
    }

    #[test]
    fn a_group_gets_the_tree_and_nothing_that_a_link_points_to() {
        let top = tempfile::tempdir().unwrap();
        let root = top.path().join("volume");
        let outside = top.path().join("outside");
        fs::create_dir(&root).unwrap();
        for file in [&outside, &root.join("file")] {
            fs::write(file, "").unwrap();
            fs::set_permissions(file, PermissionsExt::from_mode(0o600)).unwrap();
        }
        symlink(&outside, root.join("link")).unwrap();
        tree::nest(&root, 1500);
        give_to_group(&root, nix::unistd::getgid().as_raw()).unwrap();
        assert_eq!(fs::metadata(root.join("d/".repeat(1500))).unwrap().mode() & 0o2770, 0o2770);
        let mode = |path: &Path| fs::metadata(path).unwrap().mode() & 0o2770;
        assert_eq!([mode(&root), mode(&root.join("file")), mode(&outside)], [0o2770, 0o660, 0o600]);
    }
}
