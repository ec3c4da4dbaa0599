//! The two state files on disk.

use std::path::{Path, PathBuf};

use holdfast_core::policy::state::File;
use holdfast_core::policy::{Holdings, Policy};
use holdfast_formats::Invalid;
use holdfast_store::unread;
use holdfast_sys::file::write_durably;

/// A state file whose policy is in force.
pub struct Record {
    file: File,
    path: PathBuf,
    /// What is known to be on disk.
    written: Vec<u8>,
}

#[derive(Default)]
pub struct Loaded {
    pub holdings: Holdings,
    pub records: Vec<Record>,
    /// The files whose content must be rebuilt.
    pub lost: Vec<File>,
}

/// Blocks. Writes nothing, so that a full disk does not stop a start. A file that cannot be used is set aside even
/// where its policy is off, since it would stop the kubelet.
pub fn load(root: &Path, policy: Option<&Policy>) -> Loaded {
    let mut loaded = Loaded::default();
    for file in File::ALL {
        let path = root.join(file.name());
        let read = match unread::read(&path) {
            // It may be whole, so it stays. What it holds is rebuilt from the containers that run.
            Err(unread::Error::Io(error)) => {
                tracing::warn!("cannot read {error}");
                Ok(None)
            }
            other => other.map_err(Invalid::of),
        };
        let decode = |bytes: Vec<u8>| file.decode(policy, &bytes, &mut loaded.holdings).map(|()| bytes);
        let written = read.and_then(|bytes| bytes.map(decode).transpose()).unwrap_or_else(|cause| {
            let aside = path.with_extension("corrupt");
            match std::fs::rename(&path, &aside) {
                Ok(()) => tracing::warn!("{} cannot be used: {cause}; it is now {}", path.display(), aside.display()),
                Err(error) => tracing::warn!("{} cannot be used: {cause}; nor set aside: {error}", path.display()),
            }
            None
        });
        if file.is_kept(policy) {
            loaded.lost.extend(written.is_none().then_some(file));
            loaded.records.push(Record { file, path, written: written.unwrap_or_default() });
        }
    }
    loaded
}

impl Record {
    /// Blocks. Writes only what has changed.
    pub fn save(&mut self, policy: &Policy, holdings: &Holdings) -> std::io::Result<()> {
        let bytes = self.file.encode(policy, holdings).map_err(std::io::Error::other)?;
        if bytes != self.written {
            // A write that fails at its last sync has replaced the file all the same.
            self.written.clear();
            write_durably(&self.path, &bytes, 0o600)?;
            self.written = bytes;
        }
        Ok(())
    }
}
