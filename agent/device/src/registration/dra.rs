//! The registered drivers of dynamically allocated devices.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use holdfast_core::device::health::Health;
use holdfast_host::grpc::watched_channel;
use holdfast_host::task::{Complaint, Retry};
use http::Request;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tonic::body::Body;
use tonic::transport::Channel;
use tower::Service;

use super::dra_health;
use super::list::Listing;
use crate::Error;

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

/// Lists the driver from when it listens, which may be after its registrar does. Ends once it no longer listens: one
/// that is killed leaves its sockets, and its devices must not stay on offer.
pub async fn serve(
    endpoint: PathBuf,
    version: &'static str,
    services: Vec<String>,
    list: impl FnOnce(DraDriver) -> Listing<DraDriver>,
) -> String {
    let mut retry = Retry::new(Duration::from_millis(100), Duration::from_secs(5));
    let mut complaint = Complaint::default();
    let (mut driver, mut closed) = loop {
        match connect(&endpoint, version).await {
            Ok(connected) => break connected,
            Err(why) => complaint.raise(format!("a DRA driver is registered, and not yet of use: {why}")),
        }
        retry.pause().await;
    };
    let listing = list(driver.clone());
    loop {
        let soonest = Instant::now() + Duration::from_secs(1);
        tokio::select! {
            () = closed => {}
            never = dra_health::follow(&driver, &services, &listing) => match never {},
        }
        sleep_until(soonest).await;
        (driver, closed) = match connect(&endpoint, version).await {
            Ok(again) => again,
            Err(why) => return why.to_string(),
        };
        listing.replace(driver.clone());
    }
}

async fn connect(endpoint: &Path, version: &'static str) -> Result<(DraDriver, BoxFuture<'static, ()>), Error> {
    let (channel, closed) = watched_channel(endpoint).await.map_err(|it| Error::Unreachable(endpoint.into(), it))?;
    Ok((DraDriver { channel, version, health: Arc::default() }, Box::pin(closed)))
}
