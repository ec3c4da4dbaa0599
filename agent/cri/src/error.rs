//! Why a call to the runtime failed.

use holdfast_core::blocker::{Blocker, Symptom};
use holdfast_host::{grpc, program};
use tonic::Status;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Call(#[from] grpc::Error),
    #[error(transparent)]
    NotReady(#[from] NotReady),
    #[error(transparent)]
    Sandbox(grpc::Error),
    /// Making a container, or starting it.
    #[error(transparent)]
    Start(grpc::Error),
    #[error("{}", grpc::cause(.0))]
    Pull(#[source] Box<Status>),
    /// With the failure of `ctr`.
    #[error("{0}; {1}")]
    LostTask(grpc::Error, #[source] program::Error),
    #[error("its event stream broke: {}", grpc::cause(.0))]
    EventsBroke(#[source] Box<Status>),
    #[error("its event stream ended")]
    EventsEnded,
}

/// Why the runtime, or its network, cannot be used.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NotReady {
    #[error("the container runtime has not answered yet")]
    Unheard,
    #[error("container runtime is down: {0}")]
    Down(String),
    /// With the runtime's own words.
    #[error("container runtime not ready: {0}")]
    Runtime(String),
    #[error("container runtime network not ready: {0}")]
    Network(String),
}

impl Error {
    pub fn symptom(&self) -> Symptom {
        match self {
            Self::Call(error) | Self::LostTask(error, _) => Symptom::of_words(error.said()),
            Self::Sandbox(error) => Symptom::of_sandbox(error.said()),
            Self::Start(error) => Symptom::of_start(error.said()),
            Self::Pull(status) => Symptom::of_pull(status.message()),
            Self::NotReady(_) | Self::EventsBroke(_) | Self::EventsEnded => Symptom::Unknown,
        }
    }
}

impl From<Error> for Blocker {
    fn from(error: Error) -> Self {
        Self::Failed(error.symptom(), error.to_string())
    }
}
