//! Why a call fails, with the code that containerd goes by.

use std::io;

use containerd_shim_protos::protobuf;
use containerd_shim_protos::ttrpc::{self, Code};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} does not exist")]
    Unknown(String),
    #[error("process already finished")]
    Finished,
    #[error("{0} exists already")]
    Taken(String),
    #[error("{0}")]
    Untimely(&'static str),
    #[error("the container has {0} execs already")]
    TooManyExecs(usize),
    #[error("a pod that shares its processes cannot have the annotation {}", holdfast_formats::shim::BARE)]
    NoProcesses,
    #[error("OCI runtime {command} failed: {said}")]
    Runtime { command: &'static str, said: String },
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Protobuf(#[from] protobuf::Error),
    #[error(transparent)]
    Ttrpc(#[from] ttrpc::Error),
}

impl From<nix::Error> for Error {
    fn from(errno: nix::Error) -> Self {
        Self::Io(errno.into())
    }
}

impl From<Error> for ttrpc::Error {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Unknown(_) | Error::Finished => Code::NOT_FOUND,
            Error::Taken(_) => Code::ALREADY_EXISTS,
            Error::Untimely(_) => Code::FAILED_PRECONDITION,
            Error::TooManyExecs(_) => Code::RESOURCE_EXHAUSTED,
            _ => Code::UNKNOWN,
        };
        Self::RpcStatus(ttrpc::get_status(code, error))
    }
}
