//! Adds up a tree that a pod may shape as it likes, and change meanwhile.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use holdfast_sys::tree::{self, Mounts};

/// The unit of `st_blocks`.
const BLOCK: u64 = 512;
/// The most linked files that are remembered. A pod decides how many there are, and must not decide how much memory the
/// agent takes.
const MAX_LINKED: usize = 50_000;

/// Blocks. The bytes and inodes that a folder takes on its own filesystem.
pub fn usage(folder: &Path) -> Option<(u64, u64)> {
    let root = folder.symlink_metadata().ok().filter(|it| it.is_dir())?;
    let mut blocks = root.blocks();
    let mut inodes = 1;
    let mut linked = BTreeSet::new();
    // Where a folder was moved meanwhile, what has been counted is still there.
    let _ = tree::walk(folder, Mounts::Skip, &mut |entry| {
        let stat = entry.stat()?;
        if stat.st_dev == root.dev() && !linked.contains(&stat.st_ino) {
            linked.extend((!entry.is_folder && stat.st_nlink > 1 && linked.len() < MAX_LINKED).then_some(stat.st_ino));
            blocks = blocks.saturating_add(u64::try_from(stat.st_blocks).unwrap_or(0));
            inodes += 1;
        }
        Ok(())
    });
    Some((blocks.saturating_mul(BLOCK), inodes))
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
