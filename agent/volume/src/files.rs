//! Replaces all of a volume's files in one step.
//!
//! The layout is the one that programs watch for: each name is a link through `..data`, which is a
//! link to a hidden folder, and an update swaps that one link. Nothing is synced, because the content
//! is compared again after a boot.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown, symlink};
use std::path::Path;

use holdfast_core::volume::files::Files;
use holdfast_host::layout::file_name;
use holdfast_sys::file::{At, children, if_present, make_folder};
use holdfast_sys::tree::{self, Mounts};

const CURRENT: &str = "..data";

pub fn write(folder: &Path, files: &Files) -> io::Result<()> {
    let link = folder.join(CURRENT);
    if !holds(&link, files).unwrap_or(false) {
        let name = format!("..{}.{}", jiff::Timestamp::now().strftime("%Y_%m_%d_%H_%M_%S"), fastrand::u32(..));
        fill(&folder.join(&name), files).inspect_err(|_| drop(tree::remove(&folder.join(&name))))?;
        let draft = folder.join("..data_tmp");
        if_present(fs::remove_file(&draft)).at(&draft)?;
        symlink(&name, &draft).and_then(|()| fs::rename(&draft, &link)).at(&link)?;
    }
    let current = fs::read_link(&link).at(&link)?;
    let mut names: BTreeSet<&str> = files.keys().filter_map(|path| path.split('/').next()).collect();
    // Anything else here is a mount point for a volume inside this one.
    for path in children(folder)? {
        let name = file_name(&path);
        if names.remove(name) || name == CURRENT || Path::new(name) == current {
            continue;
        } else if path.is_symlink() {
            fs::remove_file(&path).at(&path)?;
        } else if name.starts_with("..") {
            tree::remove(&path)?;
        }
    }
    names.into_iter().try_for_each(|name| symlink(Path::new(CURRENT).join(name), folder.join(name)).at(folder))
}

/// A group is inherited from the volume's own folder, which has the set-group-id bit where there is one.
fn fill(version: &Path, files: &Files) -> io::Result<()> {
    make_folder(version, 0o755)?;
    for (name, file) in files {
        let path = version.join(name);
        make_folder(path.parent().unwrap_or(version), 0o755)?;
        let mut out = fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path).at(&path)?;
        out.write_all(&file.content.0).at(&path)?;
        chown(&path, file.owner, None).at(&path)?;
        out.set_permissions(Permissions::from_mode(file.mode)).at(&path)?;
    }
    Ok(())
}

fn holds(version: &Path, files: &Files) -> io::Result<bool> {
    for (name, file) in files {
        let mut found = fs::File::open(version.join(name))?;
        let metadata = found.metadata()?;
        if metadata.mode() & 0o777 != file.mode || metadata.len() != file.content.0.len() as u64 {
            return Ok(false);
        }
        let mut buffer = [0; 16 << 10];
        for wanted in file.content.0.chunks(buffer.len()) {
            found.read_exact(&mut buffer[..wanted.len()])?;
            if buffer[..wanted.len()] != *wanted {
                return Ok(false);
            }
        }
    }
    let mut count = 0;
    tree::walk(&version.join("."), Mounts::Skip, &mut |it| {
        count += usize::from(!it.is_folder);
        Ok(())
    })?;
    Ok(count == files.len())
}

#[cfg(test)]
mod tests {
    use holdfast_core::volume::files::File;

    use super::*;

    fn files(all: &[(&str, &str)]) -> Files {
        all.iter()
            .map(|(path, text)| (path.to_string(), File { content: (*text).into(), mode: 0o640, owner: None }))
            .collect()
    }

    #[test]
    fn an_update_swaps_one_link_and_leaves_nothing_of_the_old_version() {
        let folder = tempfile::tempdir().unwrap();
        let version = || fs::read_link(folder.path().join(CURRENT)).unwrap();
        let folder = folder.path();
        write(folder, &files(&[("a", "1"), ("deep/b", "2")])).unwrap();
        let first = version();
        write(folder, &files(&[("a", "1"), ("deep/b", "2")])).unwrap();
        assert_eq!(version(), first, "the same content is not written again");

        write(folder, &files(&[("a", "3")])).unwrap();
        assert_eq!(fs::read_to_string(folder.join("a")).unwrap(), "3");
        assert_eq!(children(folder).unwrap(), [folder.join(version()), folder.join(CURRENT), folder.join("a")]);
    }

    #[test]
    fn a_file_that_a_power_cut_emptied_is_written_again() {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), &files(&[("a", "1")])).unwrap();
        fs::write(folder.path().join("a"), "").unwrap();
        write(folder.path(), &files(&[("a", "1")])).unwrap();
        assert_eq!(fs::read_to_string(folder.path().join("a")).unwrap(), "1");
    }
}
