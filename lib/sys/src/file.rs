//! Files that a crash or a power cut leaves whole, and reads that cannot run away.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Names the path in an I/O error, which the standard library leaves out.
pub trait At<T> {
    fn at(self, path: &Path) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("{}: {error}", path.display()))
        })
    }
}

/// An error without the path that [`At`] put before it, so that one fault reads the same for every file.
pub fn cause(error: &io::Error) -> String {
    error.to_string().rsplit(": ").next().unwrap_or_default().into()
}

/// Turns "not found" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Replaces `path` with `bytes`. After a power cut it holds the old content or the new; once this
/// returns, the new. Two writers of one path must exclude each other, as they share a hidden draft.
pub fn write_durably(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let mut name = std::ffi::OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    name.push(".draft");
    let draft = path.with_file_name(name);
    let written = (|| {
        let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&draft, path)
    })();
    if written.is_err() {
        let _ = fs::remove_file(&draft);
    }
    written.at(path)?;
    sync_parent(path)
}

/// Removes a file so that a power cut cannot bring it back. A missing file is no error.
pub fn remove_durably(path: &Path) -> io::Result<()> {
    match if_present(fs::remove_file(path)).at(path)? {
        Some(()) => sync_parent(path),
        None => Ok(()),
    }
}

/// Makes a folder and its missing parents.
pub fn make_folder(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(mode).create(path).at(path)
}

/// Makes a folder and its missing parents, so that a power cut keeps them.
pub fn make_folder_durably(path: &Path, mode: u32) -> io::Result<()> {
    let missing: Vec<&Path> = path.ancestors().take_while(|it| !it.as_os_str().is_empty() && !it.is_dir()).collect();
    make_folder(path, mode)?;
    missing.into_iter().try_for_each(sync_parent)
}

/// What a folder holds, sorted. A missing folder holds nothing.
pub fn children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = if_present(fs::read_dir(folder)).at(folder)?.into_iter().flatten();
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>().at(folder)?;
    paths.sort();
    Ok(paths)
}

/// Reads a file, refusing one of more than `limit` bytes without reading the rest.
pub fn read_bounded(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes)).at(path)?;
    if bytes.len() > limit {
        return Err(io::Error::new(ErrorKind::FileTooLarge, format!("larger than the limit of {limit} bytes")))
            .at(path);
    }
    Ok(bytes)
}

/// Makes the presence or absence of this name outlast a power cut.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    File::open(parent).and_then(|folder| folder.sync_all()).at(parent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_durable_write_replaces_the_content_and_leaves_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("record");
        write_durably(&path, b"a longer one", 0o644).unwrap();
        write_durably(&path, b"two", 0o600).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"two");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(children(folder.path()).unwrap(), [path]);
    }

    #[test]
    fn an_endless_file_is_refused_by_name() {
        let error = read_bounded(Path::new("/dev/zero"), 10).unwrap_err();
        assert_eq!(error.to_string(), "/dev/zero: larger than the limit of 10 bytes");
    }
}
