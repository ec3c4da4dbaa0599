//! gRPC over unix sockets, for more than one program.

pub mod authority;
mod incoming;

use std::error::Error;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use holdfast_sys::file::At;
use hyper_util::rt::TokioIo;
use tokio::io::Interest;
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

/// A channel that is connected now, and a future that ends when the server closes that connection.
pub async fn watched_channel(socket: &Path) -> io::Result<(Channel, impl Future<Output = ()> + Send + use<>)> {
    let stream = UnixStream::connect(socket).await?.into_std()?;
    let twin = UnixStream::from_std(stream.try_clone()?)?;
    let mut stream = Some(UnixStream::from_std(stream)?);
    let once = move |_| {
        std::future::ready(stream.take().map(TokioIo::new).ok_or(io::Error::from(io::ErrorKind::NotConnected)))
    };
    let channel = Endpoint::from_static("http://localhost").connect_with_connector(tower::service_fn(once)).await;
    let closed = async move {
        // The twin reads nothing, so it takes each arrival as seen.
        while twin.ready(Interest::READABLE).await.is_ok_and(|it| !it.is_read_closed()) {
            let _ = twin.try_io(Interest::READABLE, || Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        }
    };
    Ok((channel.map_err(io::Error::other)?, closed))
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
