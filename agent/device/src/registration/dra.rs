//! The registered drivers of dynamically allocated devices.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use holdfast_core::device::health::Health;
use http::Request;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tonic::body::Body;
use tonic::transport::Channel;
use tower::Service;

use crate::Error;

/// HTTP/2's greeting and empty settings. A server drops a connection that says nothing.
const GREETING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

#[derive(Clone, Debug)]
pub struct DraDriver {
    pub channel: Channel,
    /// That of its service.
    pub version: &'static str,
    /// By pool and device, for those of which it has spoken lately.
    pub health: Arc<BTreeMap<(String, String), Health>>,
}

/// Calls another version of a `v1` service. Those of DRA differ in the package's name alone.
pub struct Versioned {
    channel: Channel,
    version: &'static str,
}

impl Versioned {
    pub fn new(channel: Channel, version: &'static str) -> Self {
        Self { channel, version }
    }
}

impl Service<Request<Body>> for Versioned {
    type Response = <Channel as Service<Request<Body>>>::Response;
    type Error = <Channel as Service<Request<Body>>>::Error;
    type Future = <Channel as Service<Request<Body>>>::Future;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.channel.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        if let Ok(uri) = request.uri().path().replace("v1.", &format!("{}.", self.version)).parse() {
            *request.uri_mut() = uri;
        }
        self.channel.call(request)
    }
}

/// The drivers by name.
pub type DraDrivers = watch::Receiver<BTreeMap<String, DraDriver>>;

pub async fn connect(endpoint: &Path) -> Result<UnixStream, Error> {
    UnixStream::connect(endpoint).await.map_err(|error| Error::Unreachable(endpoint.into(), error))
}

/// Ends once the driver no longer listens. One that is killed leaves its sockets, and its devices must not stay on offer.
pub async fn gone(mut stream: UnixStream, endpoint: &Path) -> String {
    loop {
        let soonest = Instant::now() + Duration::from_secs(1);
        if stream.write_all(GREETING).await.is_ok() {
            let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
        }
        sleep_until(soonest).await;
        match connect(endpoint).await {
            Ok(again) => stream = again,
            Err(why) => return why.to_string(),
        }
    }
}
