//! One request's way to the API server, for the agent's own requests and for those that it passes on.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use holdfast_host::http_client::Error;
use holdfast_http::Io;
use holdfast_http::pool::{self, Dialed, Ping, Tuning};
use http::header::HOST;
use http::{HeaderValue, Request, Response, Uri};
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::time::timeout;
use tower::BoxError;

use crate::LinkError;
use crate::route::Route;

/// kube-apiserver allows 100 streams on a connection by default.
const MAX_STREAMS: usize = 90;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A silent connection is pinged no sooner than this, and given up when the ping takes this long.
const SILENCE: Duration = Duration::from_secs(20);

pub type Body = UnsyncBoxBody<Bytes, BoxError>;
pub type Pool = pool::Pool<Body, Arc<Route>>;
pub type Stream = pool::Stream<Body, Arc<Route>>;
/// Just made.
pub type Fresh = Dialed<(Io, Arc<Route>), (Io, Arc<Route>)>;

pub struct Connection(Dialed<Stream, (Io, Arc<Route>)>);

/// `quiet` is the silence after which a connection is pinged.
pub fn pool(window: Option<u32>, quiet: Duration, when_idle: bool) -> Pool {
    let ping = Ping { after: quiet.max(SILENCE), patience: SILENCE, when_idle };
    Pool::new(Tuning { streams: MAX_STREAMS, window, ping: Some(ping) })
}

/// HTTP/2 is offered only with `multiplex`. Behind a balancer that speaks only HTTP/1.1, each request has a connection.
pub(crate) async fn dial(route: Arc<Route>, multiplex: bool) -> Result<Fresh, LinkError> {
    let dialed = timeout(CONNECT_TIMEOUT, Box::pin(route.dial(multiplex))).await;
    let (io, is_http2) = dialed.map_err(|_| Error::NoConnection(CONNECT_TIMEOUT))??;
    Ok(if is_http2 { Dialed::Http2((io, route)) } else { Dialed::Http1((io, route)) })
}

impl Connection {
    /// From the pool, which dials only if it has no room.
    pub async fn of(pool: &Pool, dial: impl Future<Output = Result<Fresh, LinkError>>) -> Result<Self, LinkError> {
        pool.stream(dial).await.map(Self)
    }

    /// For one that was dialed without `multiplex`.
    pub fn alone(fresh: Fresh) -> Self {
        let (Dialed::Http2(fresh) | Dialed::Http1(fresh)) = fresh;
        Self(Dialed::Http1(fresh))
    }

    pub(crate) fn route(&self) -> &Route {
        match &self.0 {
            Dialed::Http2(stream) => &stream.peer,
            Dialed::Http1((_, route)) => route,
        }
    }

    /// `path` is below the server's URL. The stream is to be held until the answer's body has ended.
    pub async fn send(
        self,
        path: &str,
        mut request: Request<Body>,
    ) -> Result<(Response<Incoming>, Option<Stream>), LinkError> {
        let below = |base: &str| Uri::try_from(format!("{}{path}", base.trim_end_matches('/'))).map_err(Error::setup);
        match self.0 {
            Dialed::Http2(stream) => {
                *request.uri_mut() = below(&stream.peer.server.to_string())?;
                Ok((stream.sender.clone().send_request(request).await?, Some(stream)))
            }
            Dialed::Http1((io, route)) => {
                *request.uri_mut() = below(route.server.path())?;
                let host = route.server.authority().and_then(|it| HeaderValue::from_str(it.as_str()).ok());
                request.headers_mut().extend(host.map(|it| (HOST, it)));
                let (mut sender, driver) = http1::handshake(TokioIo::new(io)).await?;
                tokio::spawn(driver.with_upgrades());
                Ok((sender.send_request(request).await?, None))
            }
        }
    }
}
