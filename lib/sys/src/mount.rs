//! The mount table, and mounting.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::file::At;

const NONE: Option<&str> = None;

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub point: PathBuf,
    pub filesystem: String,
    pub shared: bool,
    /// Whether each file has an SELinux label of its own.
    pub labelled: bool,
}

/// This process's mounts. No query touches the path that it asks about, which may be a dead network mount.
#[derive(Clone, Debug, Default)]
pub struct Table(pub Vec<Mount>);

impl Table {
    pub fn read() -> io::Result<Self> {
        let path = Path::new("/proc/self/mountinfo");
        // The kernel hands the table out in pieces, so a change meanwhile can hide a line.
        let mut text = std::fs::read(path).at(path)?;
        for _ in 0..10 {
            if std::mem::replace(&mut text, std::fs::read(path).at(path)?) == text {
                break;
            }
        }
        Ok(Self::parse(&text))
    }

    fn parse(text: &[u8]) -> Self {
        let line = |line: &[u8]| {
            let fields: Vec<&[u8]> = line.split(|byte| *byte == b' ').collect();
            let dash = fields.iter().skip(6).position(|field| *field == b"-")? + 6;
            Some(Mount {
                point: unescape(fields.get(4)?),
                filesystem: String::from_utf8_lossy(fields.get(dash + 1)?).into_owned(),
                shared: fields[6..dash].iter().any(|field| field.starts_with(b"shared:")),
                labelled: fields.get(dash + 3)?.split(|byte| *byte == b',').any(|option| option == b"seclabel"),
            })
        };
        Self(text.split(|byte| *byte == b'\n').filter_map(line).collect())
    }

    pub fn has(&self, path: &Path) -> bool {
        let path = resolved(path);
        self.0.iter().any(|mount| mount.point == path)
    }

    /// Whether the files of what is mounted at this point can be given SELinux labels.
    pub fn is_labelled(&self, path: &Path) -> bool {
        let path = resolved(path);
        self.0.iter().rfind(|mount| mount.point == path).is_some_and(|mount| mount.labelled)
    }

    /// The mount points at or below a path, the last mounted first.
    pub fn under(&self, path: &Path) -> Vec<&Path> {
        let path = resolved(path);
        self.0.iter().rev().map(|mount| mount.point.as_path()).filter(|point| point.starts_with(&path)).collect()
    }
}

/// The table has real paths, and the way to a folder may pass through a link.
fn resolved(path: &Path) -> PathBuf {
    let real =
        path.parent().zip(path.file_name()).and_then(|(parent, name)| Some(parent.canonicalize().ok()?.join(name)));
    real.unwrap_or_else(|| path.to_owned())
}

/// The kernel writes a space, tab, newline or backslash as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let Some((&first, rest)) = field.split_first() {
        let octal = rest
            .get(..3)
            .filter(|_| first == b'\\')
            .and_then(|it| u8::from_str_radix(str::from_utf8(it).ok()?, 8).ok());
        bytes.push(octal.unwrap_or(first));
        field = &rest[if octal.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(bytes).into()
}

pub fn tmpfs(target: &Path, options: &str) -> io::Result<()> {
    mount(Some("tmpfs"), target, Some("tmpfs"), MsFlags::empty(), Some(options)).at(target)
}

pub fn hugetlbfs(target: &Path, options: &str) -> io::Result<()> {
    mount(Some("nodev"), target, Some("hugetlbfs"), MsFlags::empty(), Some(options)).at(target)
}

pub fn bind(source: &Path, target: &Path) -> io::Result<()> {
    mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE).at(target)
}

/// Makes mounts below a folder reach the namespaces of containers that share it, and theirs reach ours.
pub fn share(folder: &Path) -> io::Result<()> {
    let folder = folder.canonicalize().at(folder)?;
    let table = Table::read()?;
    let holder = table.0.iter().filter(|it| folder.starts_with(&it.point)).max_by_key(|it| it.point.as_os_str().len());
    if holder.is_some_and(|it| it.shared) {
        return Ok(());
    }
    if !table.has(&folder) {
        mount(Some(&folder), &folder, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE).at(&folder)?;
    }
    mount(NONE, &folder, NONE, MsFlags::MS_SHARED | MsFlags::MS_REC, NONE).at(&folder)
}

/// Unmounts a point for good: one that is in use is an error, where [`clear`] would only hide it.
pub fn unmount(point: &Path) -> io::Result<()> {
    while Table::read()?.has(point) {
        umount2(point, MntFlags::UMOUNT_NOFOLLOW).at(point)?;
    }
    Ok(())
}

/// Unmounts everything at or below a path, and confirms that nothing is left.
pub fn clear(path: &Path) -> io::Result<()> {
    let table = Table::read()?;
    let points = table.under(path);
    // A bind mount is a peer of its source, so unmounting what appeared below it would unmount the original too.
    for point in &points {
        let _ = mount(NONE, *point, NONE, MsFlags::MS_PRIVATE, NONE);
    }
    for point in &points {
        match umount2(*point, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW) {
            // It went with a peer or a parent.
            Ok(()) | Err(Errno::EINVAL | Errno::ENOENT) => {}
            Err(error) => return Err(error).at(point),
        }
    }
    let table = if points.is_empty() { Table::default() } else { Table::read()? };
    match table.under(path).first() {
        Some(point) => Err(io::Error::new(ErrorKind::ResourceBusy, "is still mounted")).at(point),
        None => Ok(()),
    }
}

/// Deletes a file, or a folder and all that is in it, but never through a mount: those are unmounted first.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    clear(path)?;
    crate::tree::remove(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_points_and_optional_fields_are_read() {
        let table = Table::parse(
            b"1 0 8:1 / /a\\040b\\134 rw shared:1 master:2 - ext4 /dev/a rw,seclabel\n2 1 0:2 / /c rw - tmpfs - rw\nbad\n",
        );
        let mount = |point: &str, filesystem: &str, shared| Mount {
            point: point.into(),
            filesystem: filesystem.into(),
            shared,
            labelled: filesystem == "ext4",
        };
        assert_eq!(table.0, [mount("/a b\\", "ext4", true), mount("/c", "tmpfs", false)]);
    }
}
