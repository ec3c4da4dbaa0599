//! One API server: its connections and its health.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{anyhow, bail};
use holdfast_controller::listen::within;
use holdfast_proxy::{Body, Failure, Place, Pool};
use http::header::AUTHORIZATION;
use http::uri::Authority;
use http::{HeaderValue, Request, Response, StatusCode, Uri};
use tokio::sync::watch;

use super::config::Config;

const CHECKING: Duration = Duration::from_secs(5);
const UNHEALTHY: u8 = 0;
const UNCHECKED: u8 = 1;
const HEALTHY: u8 = 2;

/// Marks a request that is to go on with no credentials, so that the API server decides whether it takes such callers.
#[derive(Clone, Copy)]
pub struct Anonymous;

pub struct Server {
    pub url: Uri,
    pub pool: Arc<Pool>,
    anonymous_pool: Arc<Pool>,
    host: Authority,
    authorization: Option<HeaderValue>,
    health: AtomicU8,
    /// Closes with the server, which goes once no configuration and no unanswered request has it.
    in_use: watch::Sender<()>,
}

impl Server {
    pub fn start(url: &Uri, config: &Config) -> Option<Arc<Self>> {
        let host = url.authority()?.clone();
        let is_secure = config.tls.is_some();
        let address = format!("{}:{}", host.host(), host.port_u16().unwrap_or(if is_secure { 443 } else { 80 }));
        let [pool, anonymous_pool] = [&config.tls, &config.anonymous_tls].map(|tls| {
            Pool::new(Place { address: address.clone(), tls: tls.clone(), is_http2: is_secure, ping: Some(CHECKING) })
        });
        let authorization = config.authorization.clone();
        let health = UNCHECKED.into();
        let in_use = watch::Sender::new(());
        let server = Arc::new(Self { url: url.clone(), pool, anonymous_pool, host, authorization, health, in_use });
        tokio::spawn(watch_health(Arc::downgrade(&server)));
        Some(server)
    }

    /// One that is healthy goes before one that has not been checked. `None` for one that has failed.
    pub fn rank(&self) -> Option<u8> {
        Some(self.health.load(Relaxed)).filter(|it| *it != UNHEALTHY)
    }

    pub fn is_healthy(&self) -> bool {
        self.rank() == Some(HEALTHY)
    }

    pub fn retired(&self) -> impl Future<Output = ()> + use<> {
        let mut in_use = self.in_use.subscribe();
        async move { _ = in_use.changed().await }
    }

    /// Under the gateway's own credentials, unless it is [`Anonymous`].
    pub async fn send(&self, mut request: Request<Body>) -> Result<Response<Body>, Failure> {
        if request.extensions().get::<Anonymous>().is_some() {
            return self.anonymous_pool.send(Box::new(request), &self.host).await;
        }
        request.headers_mut().extend(self.authorization.clone().map(|it| (AUTHORIZATION, it)));
        let outcome = self.pool.send(Box::new(request), &self.host).await;
        outcome.inspect_err(|it| it.unsent.iter().for_each(|_| self.note(Err(anyhow!(it.why.clone())))))
    }

    fn note(&self, outcome: anyhow::Result<()>) {
        let health = if outcome.is_ok() { HEALTHY } else { UNHEALTHY };
        match (self.health.swap(health, Relaxed) == health, outcome) {
            (true, _) => {}
            (false, Ok(())) => tracing::info!("{} is healthy", self.host),
            (false, Err(why)) => tracing::warn!("{} is unhealthy: {why}", self.host),
        }
    }

    /// A server that is shutting down fails only `/readyz`.
    async fn check(&self) -> anyhow::Result<()> {
        for path in ["/healthz", "/readyz"] {
            let request = Request::get(path).body(Body::default())?;
            let mut response = self.send(request).await.map_err(|it| it.why).map_err(anyhow::Error::msg)?;
            let status = response.status();
            let _ = response.body_mut().whole(64 << 10).await;
            if status.is_server_error() || path == "/healthz" && status != StatusCode::OK {
                bail!("{path} answers {status}");
            }
        }
        Ok(())
    }
}

async fn watch_health(server: Weak<Server>) {
    for second in 0_u64.. {
        let Some(server) = server.upgrade() else { return };
        if second % CHECKING.as_secs() == 0 || !server.is_healthy() {
            server.note(within(CHECKING, server.check()).await);
            [&server.pool, &server.anonymous_pool].into_iter().for_each(|it| it.trim());
        }
        drop(server);
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
