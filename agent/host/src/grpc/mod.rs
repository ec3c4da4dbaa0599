//! gRPC over unix sockets, in both directions.

pub mod counts;
mod listener;

use std::time::Duration;

pub use holdfast_grpc::{cause, channel, once_listening};
use tokio::time::{Instant, timeout};
use tonic::{Response, Status};

pub use self::listener::listen;

/// Waits at most `limit` for a call. The error is a phrase that names `method` and the cause.
pub async fn ask<T>(
    method: &str,
    limit: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, String> {
    let (began, outcome) = (Instant::now(), timeout(limit, call).await);
    counts::note(method, began.elapsed(), matches!(outcome, Ok(Ok(_))));
    match outcome {
        Ok(Ok(response)) => Ok(response.into_inner()),
        Ok(Err(status)) => Err(format!("{method} failed: {}", cause(&status))),
        Err(_) => Err(format!("{method} got no answer within {limit:?}")),
    }
}

#[cfg(test)]
mod tests;
