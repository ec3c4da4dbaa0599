//! Why a cgroup or a CPU or memory policy could not be applied.

use std::io;

use holdfast_core::blocker::{Blocker, Symptom};
use holdfast_formats::Invalid;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Runtime(#[from] holdfast_cri::Error),
    #[error("cgroup {0} does not exist")]
    NoCgroup(String),
    #[error("the cgroup driver is systemd, which failed on {0}: {1}")]
    Systemd(String, #[source] holdfast_host::dbus::Error),
    #[error("the pod cannot have a memory limit ({limit}) below current usage ({used})")]
    AboveLimit { limit: i64, used: i64 },
    #[error("pod {pod}: cannot move container {container:?} to its CPUs: {source}")]
    Unmoved { pod: String, container: String, source: holdfast_host::grpc::Error },
    #[error("cannot record the CPUs and memory that pods hold: {0}")]
    Unrecorded(#[source] io::Error),
}

impl From<Error> for Blocker {
    fn from(error: Error) -> Self {
        match &error {
            Error::Io(cause) | Error::Unrecorded(cause) => Self::Failed(Symptom::of_io(cause), error.to_string()),
            _ => Self::failed(error),
        }
    }
}
