//! Why the store could not do what was asked.

use std::io;
use std::path::PathBuf;

use holdfast_core::blocker::{Blocker, Symptom};
use holdfast_formats::Invalid;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Unread(#[from] crate::unread::Error),
    #[error(transparent)]
    Vault(#[from] holdfast_seal::Error),
    #[error("cannot write the store in {}: {source}", folder.display())]
    Unwritten { folder: PathBuf, source: io::Error },
    #[error("cannot be kept, as {0}; see `holdfast status`")]
    Locked(crate::vault::Lock),
    #[error("the store's key does not open it")]
    WrongKey,
}

impl Error {
    pub fn symptom(&self) -> Symptom {
        if let Self::Unwritten { source, .. } = self { Symptom::of_io(source) } else { Symptom::Unknown }
    }
}

impl From<Error> for Blocker {
    fn from(error: Error) -> Self {
        Self::Failed(error.symptom(), error.to_string())
    }
}
