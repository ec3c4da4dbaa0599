//! Files that a crash or a power cut leaves whole, and reads that cannot run away.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::dir::Dir;
use nix::libc::{EPERM, O_DIRECTORY, O_NOATIME};

/// Names the path in an I/O error, which the standard library leaves out.
pub trait At<T> {
    fn at(self, path: &Path) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), AtPath { path: path.into(), cause: error })
        })
    }
}

/// It gives no source, so that whoever shows only the innermost error shows the path too.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
struct AtPath {
    path: std::path::PathBuf,
    cause: io::Error,
}

/// An error without the path that [`At`] put before it, so that one fault reads the same for every file.
pub fn cause(error: &io::Error) -> io::Error {
    match error.get_ref().and_then(|it| it.downcast_ref()) {
        Some(AtPath { cause: inner, .. }) => cause(inner),
        None => io::Error::new(error.kind(), error.to_string()),
    }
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
    Draft::write(path, bytes, mode)?.synced()?.replace()?;
    sync_parent(path)
}

/// A file's next content, under a hidden name. Drafts that are put in place together share one sync of their folder.
pub struct Draft {
    file: File,
    path: PathBuf,
    /// `None` once it is in place.
    hidden: Option<PathBuf>,
}

impl Draft {
    pub fn write(path: &Path, bytes: &[u8], mode: u32) -> io::Result<Self> {
        let mut name = OsString::from(".");
        name.push(path.file_name().unwrap_or_default());
        name.push(".draft");
        let hidden = path.with_file_name(name);
        let file = OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(&hidden).at(path)?;
        let mut draft = Self { file, path: path.into(), hidden: Some(hidden) };
        draft.file.set_permissions(Permissions::from_mode(mode)).and_then(|()| draft.file.write_all(bytes)).at(path)?;
        Ok(draft)
    }

    pub fn synced(self) -> io::Result<Synced> {
        self.file.sync_all().at(&self.path)?;
        Ok(Synced(self))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.hidden.iter().for_each(|it| drop(fs::remove_file(it)));
    }
}

pub struct Synced(Draft);

impl Synced {
    /// Puts it in place. That outlasts a power cut only after [`sync_parent`].
    pub fn replace(mut self) -> io::Result<()> {
        self.0.hidden.iter().try_for_each(|it| fs::rename(it, &self.0.path)).at(&self.0.path)?;
        self.0.hidden = None;
        Ok(())
    }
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

/// Opens for reading, and spares the disk the write of an access time where the kernel lets this user do so.
fn open_unnoted(path: &Path, flags: i32) -> io::Result<File> {
    let open = |flags| OpenOptions::new().read(true).custom_flags(flags).open(path);
    open(flags | O_NOATIME).or_else(|error| if error.raw_os_error() == Some(EPERM) { open(flags) } else { Err(error) })
}

/// What a folder holds, sorted. A missing folder holds nothing.
pub fn children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let Some(opened) = if_present(open_unnoted(folder, O_DIRECTORY)).at(folder)? else { return Ok(Vec::new()) };
    let mut paths = Vec::new();
    for entry in Dir::from_fd(opened.into()).at(folder)? {
        match entry.at(folder)?.file_name().to_bytes() {
            b"." | b".." => {}
            name => paths.push(folder.join(OsStr::from_bytes(name))),
        }
    }
    paths.sort();
    Ok(paths)
}

/// Reads a file, refusing one of more than `limit` bytes without reading the rest.
pub fn read_bounded(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open_unnoted(path, 0).and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes)).at(path)?;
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

/// Durably, with its folder, unless the copy is the same already.
pub fn copy_program(original: &Path, copy: &Path) -> io::Result<()> {
    if is_executable_copy(original, copy).unwrap_or(false) {
        return Ok(());
    }
    let bytes = fs::read(original).at(original)?;
    make_folder_durably(copy.parent().unwrap_or(copy), 0o755)?;
    write_durably(copy, &bytes, 0o755)
}

/// Compares in pieces, so that the agent's memory does not grow by two programs on each call.
pub fn is_executable_copy(original: &Path, copy: &Path) -> io::Result<bool> {
    let metadata = copy.metadata()?;
    if metadata.len() != original.metadata()?.len() || metadata.permissions().mode() & 0o100 == 0 {
        return Ok(false);
    }
    let mut original = BufReader::new(File::open(original)?);
    let mut copy = File::open(copy)?;
    let mut theirs = Vec::new();
    loop {
        let ours = original.fill_buf()?;
        theirs.resize(ours.len(), 0);
        copy.read_exact(&mut theirs)?;
        if ours.is_empty() || ours != theirs {
            return Ok(ours.is_empty());
        }
        original.consume(theirs.len());
    }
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
    fn reading_leaves_access_times_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("record");
        let long_ago = std::time::UNIX_EPOCH;
        fs::write(&path, "x").unwrap();
        let both = [folder.path(), &path];
        both.iter()
            .for_each(|it| File::open(it).unwrap().set_times(fs::FileTimes::new().set_accessed(long_ago)).unwrap());
        assert_eq!((children(folder.path()).unwrap().len(), read_bounded(&path, 1).unwrap()), (1, b"x".into()));
        assert_eq!(both.map(|it| it.metadata().unwrap().accessed().unwrap()), [long_ago; 2]);
    }

    #[test]
    fn an_endless_file_is_refused_by_name() {
        let error = read_bounded(Path::new("/dev/zero"), 10).unwrap_err();
        assert_eq!(error.to_string(), "/dev/zero: larger than the limit of 10 bytes");
    }
}
