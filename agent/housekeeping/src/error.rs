//! Why something could not be collected or rotated.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Runtime(#[from] holdfast_cri::Error),
    #[error(transparent)]
    NotReady(#[from] holdfast_cri::NotReady),
    #[error(transparent)]
    Images(#[from] holdfast_image::Error),
    #[error("not every source of pods has been read, so any image may be wanted")]
    SourcesUnread,
    #[error("each image that is left is in use, pinned, preloaded, new or kept for a rollback")]
    NoSpareImage,
}
