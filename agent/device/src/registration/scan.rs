//! Finds the sockets in the registry's folder.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use holdfast_sys::file::{children, make_folder};

/// One life of a socket: binding the same path again makes another. The newer sorts last.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Socket {
    /// A filesystem may give the new socket the old one's inode number.
    bound_at: (i64, i64),
    pub path: PathBuf,
    inode: u64,
}

#[derive(Default)]
pub struct Found {
    pub sockets: BTreeSet<Socket>,
    /// Folders that could not be read, with the cause.
    pub unreadable: BTreeMap<PathBuf, String>,
}

/// Blocks. Skips hidden names, and follows a link to a socket but not one to a folder.
/// With `make`, first makes the folder, which plugins' pods expect to find.
pub fn sockets(top: &Path, make: bool) -> Found {
    let mut found = Found::default();
    if make && let Err(error) = make_folder(top, 0o750) {
        tracing::warn!("cannot make the folder for plugins: {error}");
    }
    let mut unread = vec![top.to_owned()];
    while let Some(folder) = unread.pop() {
        let paths = children(&folder).unwrap_or_else(|error| {
            found.unreadable.insert(folder, error.to_string());
            Vec::new()
        });
        for path in paths {
            let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
            match path.metadata() {
                _ if hidden => {}
                Ok(file) if file.file_type().is_socket() => {
                    found.sockets.insert(Socket {
                        bound_at: (file.mtime(), file.mtime_nsec()),
                        path,
                        inode: file.ino(),
                    });
                }
                Ok(file) if file.is_dir() && !path.is_symlink() => unread.push(path),
                _ => {}
            }
        }
    }
    found
}
