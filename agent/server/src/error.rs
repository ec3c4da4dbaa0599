//! Why the server cannot start, or cannot have a caller reviewed.

use std::io;

use holdfast_formats::Invalid;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Review(#[from] holdfast_apiserver::Error),
    #[error("cannot serve HTTPS: {0}")]
    Https(#[source] Invalid),
    #[error("cannot review a caller: the node is standalone, and the settings ask for a webhook")]
    NoReviewer,
    #[error("the review took too long")]
    SlowReview,
}
