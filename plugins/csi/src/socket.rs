//! The unix socket that a server listens on.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use holdfast_formats::{Invalid, invalid};
use holdfast_sys::file::{At, make_folder};
use tokio::net::UnixListener;

/// Dropping it removes the socket, unless a successor has put its own there.
pub struct Socket {
    path: PathBuf,
    inode: u64,
}

/// The path in an address, which may start with `unix://`.
pub fn path_of(address: &str) -> Result<PathBuf, Invalid> {
    match address.strip_prefix("unix://").or(address.strip_prefix("unix:")).unwrap_or(address) {
        path if path.is_empty() || path.contains("://") => Err(invalid!("{address:?} is not a unix socket")),
        path => Ok(path.into()),
    }
}

/// Listens for this user alone, in place of a socket that an earlier run left. Any other file is an error.
pub fn listen(path: &Path) -> io::Result<(Socket, UnixListener)> {
    make_folder(path.parent().unwrap_or(path), 0o750)?;
    if path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket()) {
        fs::remove_file(path).at(path)?;
    }
    let listener = UnixListener::bind(path).at(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600)).at(path)?;
    Ok((Socket { path: path.into(), inode: path.metadata().at(path)?.ino() }, listener))
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.path.metadata().is_ok_and(|it| it.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
