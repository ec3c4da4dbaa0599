//! The registered drivers of dynamically allocated devices.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tonic::transport::Channel;

use crate::Error;

/// HTTP/2's greeting and empty settings. A server drops a connection that says nothing.
const GREETING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

#[derive(Clone, Debug)]
pub struct DraDriver {
    pub channel: Channel,
    /// That of its service.
    pub version: &'static str,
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
