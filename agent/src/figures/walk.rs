//! Adds up a tree that a pod may shape as it likes, and change meanwhile.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use nix::NixPath;
use nix::dir::Dir;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, openat};
use nix::sys::stat::{FileStat, Mode, SFlag, fstat, fstatat};

/// The unit of `st_blocks`.
const BLOCK: u64 = 512;
/// The most folders that wait their turn, and the most linked files that are remembered. A pod decides how
/// many there are, and must not decide how much memory the agent takes.
const MAX_KEPT: usize = 50_000;

struct Walk {
    root: FileStat,
    bytes: u64,
    inodes: u64,
    pending: usize,
    /// The files with several names that have been counted.
    linked: BTreeSet<nix::libc::ino_t>,
}

/// Measuring must write nothing, not even a time of access.
fn open(at: impl AsFd, name: &(impl NixPath + ?Sized)) -> nix::Result<OwnedFd> {
    openat(at, name, OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC | OFlag::O_NOATIME, Mode::empty())
}

/// Blocks. The bytes and inodes that a folder takes on its own filesystem. No link is followed, and no depth
/// hides anything: only the current folder is open, and the way back is checked.
pub fn usage(folder: &Path) -> Option<(u64, u64)> {
    let mut here = open(AT_FDCWD, folder).ok()?;
    let root = fstat(&here).ok()?;
    let mut walk = Walk { root, bytes: 0, inodes: 0, pending: 0, linked: BTreeSet::new() };
    walk.add(&root);
    let mut trail = vec![(root.st_ino, walk.list(&here))];
    while let Some((_, pending)) = trail.last_mut() {
        if let Some(name) = pending.pop() {
            walk.pending -= 1;
            let Ok(below) = open(&here, name.as_c_str()) else { continue };
            let (inode, folders) = (fstat(&below).ok()?.st_ino, walk.list(&below));
            if !folders.is_empty() {
                trail.push((inode, folders));
                here = below;
            }
            continue;
        }
        trail.pop();
        let Some((expected, _)) = trail.last() else { break };
        // Where the folder was moved meanwhile, what has been counted is still there.
        let Some(above) = open(&here, c"..").ok().filter(|it| fstat(it).is_ok_and(|it| it.st_ino == *expected)) else {
            break;
        };
        here = above;
    }
    Some((walk.bytes, walk.inodes))
}

impl Walk {
    fn add(&mut self, stat: &FileStat) {
        self.bytes = self.bytes.saturating_add(u64::try_from(stat.st_blocks).unwrap_or(0).saturating_mul(BLOCK));
        self.inodes += 1;
    }

    /// Counts a folder's entries, and returns those that are folders.
    fn list(&mut self, folder: &OwnedFd) -> Vec<CString> {
        let mut folders = Vec::new();
        let Ok(entries) = open(folder, c".").and_then(Dir::from_fd) else { return folders };
        for entry in entries.into_iter().map_while(Result::ok) {
            let name: &CStr = entry.file_name();
            let stat = fstatat(folder, name, AtFlags::AT_SYMLINK_NOFOLLOW).ok();
            let Some(stat) = stat.filter(|it| it.st_dev == self.root.st_dev && name != c"." && name != c"..") else {
                continue;
            };
            let is_folder = stat.st_mode & SFlag::S_IFMT.bits() == SFlag::S_IFDIR.bits();
            if is_folder && self.pending < MAX_KEPT {
                self.pending += 1;
                folders.push(name.to_owned());
            }
            if !self.linked.contains(&stat.st_ino) {
                self.linked
                    .extend((!is_folder && stat.st_nlink > 1 && self.linked.len() < MAX_KEPT).then_some(stat.st_ino));
                self.add(&stat);
            }
        }
        folders
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_tree_with_links_holes_and_paths_too_long_to_name_adds_up_as_du_has_it() {
        let folder = tempfile::tempdir().unwrap();
        let run = |script: &str| {
            let output = Command::new("bash").args(["-ec", script]).current_dir(&folder).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            String::from_utf8(output.stdout).unwrap().split_whitespace().next().map(|it| it.parse::<u64>().unwrap())
        };
        run("head -c 70000 /dev/urandom >a; ln a b; ln -s /usr out; truncate -s 1G hole; name=$(printf %0200d 0)
             for _ in $(seq 30); do mkdir -p $name beside/below; cd $name; done; head -c 90000 /dev/urandom >deep");
        assert_eq!(usage(folder.path()), run("du -s -B1").zip(run("du -s --inodes")));
        assert_eq!(usage(&folder.path().join("out")), None);
    }
}
