//! Why a step of a volume failed.

use std::io;

use holdfast_core::blocker::{Blocker, Symptom};
use holdfast_formats::Invalid;
use holdfast_host::{grpc, program};
use tonic::Code;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Program(#[from] program::Error),
    #[error(transparent)]
    Driver(#[from] grpc::Error),
    #[error(transparent)]
    Blocked(#[from] Blocker),
    /// The volume's spec, its device or its driver's answer is not as it must be.
    #[error(transparent)]
    Unfit(#[from] Invalid),
    #[error("cannot {0}: {1}")]
    Cluster(&'static str, #[source] Box<holdfast_apiserver::Error>),
    #[error("{0}: {1}")]
    Within(String, #[source] Box<Error>),
}

impl Error {
    pub(crate) fn within(self, thing: impl Into<String>) -> Self {
        Self::Within(thing.into(), Box::new(self))
    }

    /// The code of a driver's call, if that is what failed.
    pub(crate) fn code(&self) -> Option<Code> {
        if let Self::Driver(error) = self { Some(error.code()) } else { None }
    }
}

impl From<Error> for Blocker {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error.into(),
            Error::Program(error) => Self::Failed(error.symptom(), error.to_string()),
            // To a request to attach, the same code means that the node has too many volumes.
            Error::Driver(error @ grpc::Error::Failed(method, _))
                if error.code() == Code::ResourceExhausted && method != "ControllerPublishVolume" =>
            {
                Self::Failed(Symptom::StorageExhausted, error.to_string())
            }
            Error::Driver(error) => error.into(),
            Error::Blocked(blocker) => blocker,
            Error::Unfit(why) => why.into(),
            Error::Cluster(..) => Self::failed(error),
            Error::Within(thing, cause) => Self::from(*cause).within(thing),
        }
    }
}
