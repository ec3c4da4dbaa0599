//! Why an image could not be had.

use std::io;

use holdfast_core::blocker::{Blocker, Symptom};

pub(crate) const DAMAGED: &str = "the copy on this node may be damaged, as the power went while it was being unpacked";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Runtime(#[from] holdfast_cri::Error),
    #[error(transparent)]
    Store(#[from] holdfast_store::Error),
    #[error("Failed to pull image {0:?}: {1}")]
    Pull(String, #[source] Box<Error>),
    /// One for each login that was tried.
    #[error("{}", distinct(.0))]
    Tries(Vec<Error>),
    #[error("{DAMAGED}; {0}")]
    Damaged(#[source] Box<Error>),
    #[error("the runtime does not have the image that it pulled")]
    Vanished,
    #[error("cannot sync images to the disk: {0}")]
    Sync(#[source] io::Error),
    #[error("cannot keep the record of who may run the image: {0}")]
    Record(#[source] io::Error),
    #[error("cannot read which images were imported: {0}")]
    Imports(#[from] holdfast_store::unread::Error),
    #[error("the runtime does not list {0}; is the archive for this machine's architecture?")]
    NotListed(String),
}

fn distinct(all: &[Error]) -> String {
    let mut messages = Vec::from_iter(all.iter().map(Error::to_string));
    messages.dedup();
    messages.join("; ")
}

impl Error {
    fn symptom(&self) -> Symptom {
        match self {
            Self::Runtime(error) => error.symptom(),
            Self::Store(error) => error.symptom(),
            Self::Pull(_, cause) | Self::Damaged(cause) => cause.symptom(),
            Self::Tries(all) => all.iter().map(Self::symptom).max().unwrap_or(Symptom::Unknown),
            Self::Sync(error) | Self::Record(error) => Symptom::of_io(error),
            Self::Vanished | Self::Imports(_) | Self::NotListed(_) => Symptom::Unknown,
        }
    }
}

impl From<Error> for Blocker {
    fn from(error: Error) -> Self {
        Self::Failed(error.symptom(), error.to_string())
    }
}
