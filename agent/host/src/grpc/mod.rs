//! gRPC over unix sockets, in both directions, and to the pods that are probed.

pub mod counts;
mod listener;

use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::blocker::{Blocker, Symptom};
pub use holdfast_grpc::{cause, channel, once_listening, watched_channel};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, timeout};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

pub use self::listener::listen;
use crate::http_client::{self, dial};

/// Each has the name of the method.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} failed: {}", .0, cause(.1))]
    Failed(&'static str, #[source] Box<Status>),
    #[error("{0} got no answer within {1:?}")]
    TimedOut(&'static str, Duration),
}

impl Error {
    /// The server's own code, or one that says that no answer came.
    pub fn code(&self) -> Code {
        match self {
            // Only a failure of the connection has a source.
            Self::Failed(_, status) if status.source().is_some() => Code::Unavailable,
            Self::Failed(_, status) => status.code(),
            Self::TimedOut(..) => Code::DeadlineExceeded,
        }
    }

    /// The server's own words, if it answered.
    pub fn said(&self) -> &str {
        if let Self::Failed(_, status) = self { status.message() } else { "" }
    }
}

impl From<Error> for Blocker {
    fn from(error: Error) -> Self {
        Self::Failed(Symptom::of_words(error.said()), error.to_string())
    }
}

/// Waits at most `limit` for a call.
pub async fn ask<T>(
    method: &'static str,
    limit: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Error> {
    let began = Instant::now();
    let outcome = timeout(limit, call).await;
    counts::note(method, began.elapsed(), matches!(outcome, Ok(Ok(_))));
    match outcome {
        Ok(Ok(response)) => Ok(response.into_inner()),
        Ok(Err(status)) => Err(Error::Failed(method, Box::new(status))),
        Err(_) => Err(Error::TimedOut(method, limit)),
    }
}

/// A channel to a server that may show any certificate. It connects at its first call.
pub fn over_unverified_tls(endpoint: &Endpoint) -> Channel {
    endpoint.connect_with_connector_lazy(tower::service_fn(|url: http::Uri| async move {
        let mut tls = Arc::unwrap_or_clone(dial::client_tls(false)?);
        tls.alpn_protocols = vec![b"h2".to_vec()];
        let (io, _) = dial::secure(dial::direct(&url).await?, &url, None, Arc::new(tls)).await?;
        Ok::<_, http_client::Error>(TokioIo::new(io))
    }))
}

#[cfg(test)]
mod tests;
