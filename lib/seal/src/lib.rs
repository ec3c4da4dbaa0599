//! Encrypts what must not lie on the disk in the clear, and reads the systemd credential that may protect its key.

mod cipher;
mod credential;

use std::path::PathBuf;

pub use cipher::{Cipher, random_key};
pub use credential::{CREDENTIAL, credential};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot derive a key")]
    Derivation,
    #[error("the kernel gives no random bytes")]
    NoRandomness,
    /// The cause names the file.
    #[error(transparent)]
    Unreadable(std::io::Error),
    #[error("{}: holds {length} bytes, and a key needs at least 32", path.display())]
    ShortCredential { path: PathBuf, length: usize },
}
