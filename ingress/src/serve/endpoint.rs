//! One endpoint: its connections and its health. Both outlast changes of the table.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use holdfast_http::pem::authorities;
use holdfast_proxy::{Body, Place, Pool, tls};
use http::{Request, StatusCode};
use rustls::pki_types::ServerName;

use crate::objects::route::HealthCheck;
use crate::table::Link;

const UNHEALTHY: u8 = 0;
const UNCHECKED: u8 = 1;
const HEALTHY: u8 = 2;

pub struct Endpoint {
    pub address: SocketAddr,
    pub pool: Arc<Pool>,
    rank: AtomicU8,
}

/// The rank, and how many checks in a row have spoken against it.
#[derive(Clone, Copy)]
struct Health(u8, u32);

impl Health {
    fn after(self, check: &HealthCheck, answer: Option<StatusCode>) -> Self {
        let (said, needed) = match answer {
            Some(StatusCode::OK) => (HEALTHY, check.healthy_threshold_count),
            Some(StatusCode::SERVICE_UNAVAILABLE) => (UNHEALTHY, 1),
            _ => (UNHEALTHY, check.unhealthy_threshold_count),
        };
        if self.0 == UNCHECKED || self.0 == said || self.1 + 1 >= needed {
            Self(said, 0)
        } else {
            Self(self.0, self.1 + 1)
        }
    }
}

impl Endpoint {
    pub fn start(address: SocketAddr, link: &Link) -> anyhow::Result<Arc<Self>> {
        let tls = match &link.validation {
            Some((pem, name)) => {
                let name = ServerName::try_from(name.clone())?;
                Some((tls::client(Some(authorities(pem.as_bytes())?), None)?, name))
            }
            None if link.protocol.is_tls => Some((tls::client(None, None)?, address.ip().into())),
            None => None,
        };
        // gRPC servers hang up on a client that pings often.
        let pool = Pool::new(Place { address: address.to_string(), tls, is_http2: link.protocol.is_http2, ping: None });
        let endpoint =
            Arc::new(Self { address, pool, rank: if link.health.is_some() { UNCHECKED } else { HEALTHY }.into() });
        link.health.clone().map(|it| tokio::spawn(watch_health(Arc::downgrade(&endpoint), it)));
        Ok(endpoint)
    }

    /// One that is healthy goes before one that has not been checked. `None` for one that has failed.
    pub fn rank(&self) -> Option<u8> {
        Some(self.rank.load(Relaxed)).filter(|it| *it != UNHEALTHY)
    }

    async fn ask(&self, check: &HealthCheck) -> Option<StatusCode> {
        let request = Request::get(&check.path).body(Body::default()).ok()?;
        let mut response = self.pool.send(Box::new(request), &check.host.parse().ok()?).await.ok()?;
        let _ = response.body_mut().whole(16 << 10).await;
        Some(response.status())
    }
}

async fn watch_health(endpoint: Weak<Endpoint>, check: Box<HealthCheck>) {
    let [interval, patience] = [check.interval_seconds, check.timeout_seconds].map(|it| Duration::from_secs(it.into()));
    let mut health = Health(UNCHECKED, 0);
    let mut has_passed = false;
    while let Some(endpoint) = endpoint.upgrade() {
        let answer = tokio::time::timeout(patience, endpoint.ask(&check)).await.ok().flatten();
        // One pass is enough for an endpoint that is starting.
        health = if has_passed { health } else { Health(UNCHECKED, 0) }.after(&check, answer);
        has_passed |= health.0 == HEALTHY;
        match (endpoint.rank.swap(health.0, Relaxed), health.0) {
            (UNHEALTHY, HEALTHY) => tracing::info!("endpoint {} passes its health check again", endpoint.address),
            (UNCHECKED | HEALTHY, UNHEALTHY) => tracing::warn!("endpoint {} fails its health check", endpoint.address),
            _ => {}
        }
        drop(endpoint);
        tokio::time::sleep(interval).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_a_run_of_checks_to_change_but_only_one_503() {
        let check = HealthCheck { unhealthy_threshold_count: 3, healthy_threshold_count: 2, ..HealthCheck::default() };
        let mut health = Health(UNCHECKED, 0);
        let ranks = [200, 500, 0, 200, 500, 404, 0, 200, 500, 200, 200, 503].map(|it| {
            health = health.after(&check, StatusCode::from_u16(it).ok());
            health.0
        });
        assert_eq!(ranks, [2, 2, 2, 2, 2, 2, 0, 0, 0, 0, 2, 0]);
    }
}
