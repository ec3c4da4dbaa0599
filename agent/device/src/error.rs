//! Why a plugin could not be registered or served.

use std::io;
use std::path::PathBuf;

use holdfast_formats::Invalid;
use holdfast_host::grpc;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Call(#[from] grpc::Error),
    #[error("cannot reach {}: {}", .0.display(), .1)]
    Unreachable(PathBuf, #[source] io::Error),
    #[error("failed to get device plugin options: {0}")]
    NoOptions(#[source] grpc::Error),
}
