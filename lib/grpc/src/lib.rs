//! gRPC over unix sockets, for more than one program.

pub mod authority;
mod incoming;

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use holdfast_sys::file::At;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

pub use self::incoming::{Connection, connections};

/// A channel that connects at its first call, and again at the first call after a break.
/// Must be made inside the runtime.
pub fn channel(socket: &Path) -> Channel {
    let socket = Arc::<Path>::from(socket);
    Endpoint::from_static("http://localhost").connect_with_connector_lazy(tower::service_fn(move |_| {
        let socket = socket.clone();
        async move { UnixStream::connect(&socket).await.at(&socket).map(TokioIo::new) }
    }))
}

/// Repeats a harmless call for a few seconds while nobody listens: plugins often announce a
/// socket just before they serve it.
pub async fn once_listening<T, F>(mut call: impl FnMut() -> F) -> Result<T, Status>
where
    F: Future<Output = Result<T, Status>>,
{
    let give_up = Instant::now() + Duration::from_secs(8);
    let mut pause = Duration::from_millis(10);
    loop {
        match call().await {
            Err(status) if status.code() == Code::Unavailable && Instant::now() + pause < give_up => sleep(pause).await,
            outcome => return outcome,
        }
        pause = (pause * 2).min(Duration::from_secs(1));
    }
}

/// The most telling part of a status: the transport's innermost error, else what the server said.
pub fn cause(status: &Status) -> String {
    match std::iter::successors(status.source(), |&error| error.source()).last() {
        Some(innermost) => innermost.to_string(),
        None if status.message().is_empty() => format!("{:?}", status.code()),
        None => status.message().to_owned(),
    }
}

#[cfg(test)]
mod tests;
