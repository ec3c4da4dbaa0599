//! Read errors, for tests.

use std::path::{Path, PathBuf};

use crate::unread::forget;

/// Makes each read of a file, or listing of a folder, fail until it is dropped.
pub struct Broken(PathBuf, tempfile::TempDir);

impl Broken {
    #[expect(clippy::unwrap_used, reason = "only tests call it")]
    pub fn new(path: &Path) -> Self {
        let stash = tempfile::tempdir().unwrap();
        // The first page of a process's memory gives EIO, and a link to itself gives ELOOP.
        let target = if path.is_dir() { path } else { Path::new("/proc/self/mem") };
        std::fs::rename(path, stash.path().join("real")).unwrap();
        std::os::unix::fs::symlink(target, path).unwrap();
        Self(path.into(), stash)
    }

    /// Whether nothing has moved or replaced it.
    pub fn stands(&self) -> bool {
        self.0.is_symlink()
    }
}

impl Drop for Broken {
    #[expect(clippy::unwrap_used, reason = "only tests call it")]
    fn drop(&mut self) {
        if self.stands() {
            std::fs::remove_file(&self.0).unwrap();
            std::fs::rename(self.1.path().join("real"), &self.0).unwrap();
        }
        forget(&self.0);
    }
}
