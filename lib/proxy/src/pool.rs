//! The connections to one server.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use holdfast_http::pool::{self, Dialed, Ping, Stream, Tuning};
use holdfast_http::{Io, explain};
use http::header::{COOKIE, HOST};
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Request, Response, Uri, Version};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::runtime::{self, Handle};
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;

use crate::{Body, lock};

/// Shared, as those who waited for one attempt all get its failure.
#[derive(Clone, Debug, thiserror::Error)]
pub enum DialError {
    #[error("dial {0}: {1}")]
    Connect(String, #[source] Arc<std::io::Error>),
    #[error("{}", explain(&**.0))]
    Handshake(#[source] Arc<hyper::Error>),
}

impl From<hyper::Error> for DialError {
    fn from(error: hyper::Error) -> Self {
        Self::Handshake(error.into())
    }
}

const DIALLING: Duration = Duration::from_secs(3);
/// Every server that follows the advice of HTTP/2's specification takes this many. It is kube-apiserver's default.
const STREAMS: usize = 100;
const WINDOW: u32 = 256 << 10;
/// A connection that has had no use for this long is closed by [`Pool::trim`].
const SPARE: Duration = Duration::from_secs(30);
const MAX_IDLE: usize = 256;

#[derive(Clone)]
pub struct Place {
    /// `HOST:PORT`
    pub address: String,
    pub tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
    pub is_http2: bool,
    /// Between pings on a silent HTTP/2 connection that has requests. An answer may take twice that.
    pub ping: Option<Duration>,
}

pub struct Pool {
    place: Place,
    idle: Mutex<Vec<(Own, Instant)>>,
    shared: pool::Pool<Body, ()>,
    /// That of the last dial for `shared`, for those who waited for it.
    failure: Mutex<Option<(Instant, DialError)>>,
    active: AtomicUsize,
}

/// An HTTP/1.1 connection.
struct Own {
    sender: http1::SendRequest<Body>,
    /// The runtime that drives it. A request of another would wake that one's thread, and be woken by it.
    home: runtime::Id,
}

pub struct Failure {
    pub why: String,
    /// The request, where no connection could be made, so that the server cannot have seen it.
    pub unsent: Option<Box<Request<Body>>>,
}

/// A request's use of the pool, until its answer has passed.
pub(crate) struct Lease {
    pool: Arc<Pool>,
    own: Option<Own>,
    stream: Option<Stream<Body, ()>>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.active.fetch_sub(1, Relaxed);
        match self.own.take() {
            Some(own) if own.sender.is_ready() => self.pool.put_back(own),
            Some(mut own) if !own.sender.is_closed() => {
                let pool: Weak<Pool> = Arc::downgrade(&self.pool);
                tokio::spawn(
                    async move { own.sender.ready().await.ok().and(pool.upgrade()).map(|it| it.put_back(own)) },
                );
            }
            _ => {}
        }
    }
}

/// Spells a request for the server's version of HTTP.
fn address(request: &mut Request<Body>, host: &Authority, scheme: Option<Scheme>) -> Option<()> {
    let mut parts = std::mem::take(request.uri_mut()).into_parts();
    *request.version_mut() = if scheme.is_some() { Version::HTTP_2 } else { Version::HTTP_11 };
    let headers = request.headers_mut();
    if scheme.is_some() {
        headers.remove(HOST);
    } else {
        if headers.get(HOST).is_none_or(|it| it != host.as_str()) {
            headers.insert(HOST, HeaderValue::from_str(host.as_str()).ok()?);
        }
        // HTTP/2 may send each cookie apart.
        if headers.get_all(COOKIE).iter().nth(1).is_some() {
            let all = Vec::from_iter(headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes)).join(&b"; "[..]);
            headers.insert(COOKIE, HeaderValue::from_bytes(&all).ok()?);
        }
    }
    (parts.authority, parts.scheme) = (scheme.as_ref().map(|_| host.clone()), scheme);
    *request.uri_mut() = Uri::from_parts(parts).ok()?;
    Some(())
}

impl Pool {
    pub fn new(place: Place) -> Arc<Self> {
        let ping = place.ping.map(|after| Ping { after, patience: after * 2, when_idle: false });
        let shared = pool::Pool::new(Tuning { streams: STREAMS, window: Some(WINDOW), ping });
        Arc::new(Self { place, shared, idle: Mutex::default(), failure: Mutex::default(), active: 0.into() })
    }

    /// The requests whose answers have not yet passed.
    pub fn active(&self) -> usize {
        self.active.load(Relaxed)
    }

    pub fn shared_connections(&self) -> usize {
        self.shared.connections()
    }

    pub fn trim(&self) {
        lock(&self.idle).retain(|(own, since)| !own.sender.is_closed() && since.elapsed() < SPARE);
        self.shared.trim(SPARE);
    }

    fn put_back(&self, own: Own) {
        let mut idle = lock(&self.idle);
        if idle.len() == MAX_IDLE {
            idle.remove(0);
        }
        idle.push((own, Instant::now()));
    }

    fn kept(&self) -> Option<Own> {
        let home = Handle::current().id();
        let mut idle = lock(&self.idle);
        let latest = || idle.iter().rposition(|it| it.0.home == home).map(|at| idle.remove(at).0);
        std::iter::from_fn(latest).find(|it| it.sender.is_ready())
    }

    /// A stream of bytes to the server.
    pub async fn dial(&self, is_http2: bool) -> Result<Io, DialError> {
        let dial = async {
            let stream = TcpStream::connect(&self.place.address).await?;
            stream.set_nodelay(true)?;
            let Some((tls, name)) = &self.place.tls else { return Ok(Box::new(stream) as Io) };
            let protocol = if is_http2 { &b"h2"[..] } else { b"http/1.1" };
            let stream =
                TlsConnector::from(tls.clone()).with_alpn(vec![protocol.into()]).connect(name.clone(), stream).await?;
            if is_http2 && stream.get_ref().1.alpn_protocol() != Some(protocol) {
                return Err(std::io::Error::other("the server does not offer HTTP/2"));
            }
            Ok(Box::new(stream) as Io)
        };
        let outcome = timeout(DIALLING, dial).await.unwrap_or_else(|late| Err(late.into()));
        outcome.map_err(|error| DialError::Connect(self.place.address.to_string(), error.into()))
    }

    async fn dial_own(&self) -> Result<Own, DialError> {
        let mut http = http1::Builder::new();
        let made = http.max_buf_size(128 << 10).handshake(TokioIo::new(self.dial(false).await?));
        let (sender, connection) = made.await?;
        tokio::spawn(connection.with_upgrades());
        Ok(Own { sender, home: Handle::current().id() })
    }

    async fn dial_shared(&self) -> Result<Stream<Body, ()>, DialError> {
        let asked = Instant::now();
        let dial = async {
            lock(&self.failure).clone().filter(|it| it.0 > asked).map_or(Ok(()), |it| Err(it.1))?;
            let io =
                self.dial(true).await.inspect_err(|why| *lock(&self.failure) = Some((Instant::now(), why.clone())))?;
            Ok::<_, DialError>(Dialed::<_, Infallible>::Http2((io, ())))
        };
        let Dialed::Http2(stream) = self.shared.stream(dial).await?;
        Ok(stream)
    }

    /// A connection for one request. A kept one may turn out to have closed.
    async fn connection(
        &self,
        is_http2: bool,
        lease: &mut Lease,
    ) -> Result<Option<http2::SendRequest<Body>>, DialError> {
        if is_http2 {
            let stream =
                if let Some(free) = self.shared.free_stream() { free } else { Box::pin(self.dial_shared()).await? };
            return Ok(Some(lease.stream.insert(stream).sender.clone()));
        }
        lease.own = self.kept();
        if lease.own.is_none() {
            lease.own = Some(Box::pin(self.dial_own()).await?);
        }
        Ok(None)
    }

    /// One that asks for an upgrade goes over HTTP/1.1, whatever the others do. The box keeps the future small.
    pub async fn send(
        self: &Arc<Self>,
        mut request: Box<Request<Body>>,
        host: &Authority,
    ) -> Result<Response<Body>, Failure> {
        let is_http2 = self.place.is_http2 && !request.headers().contains_key(http::header::UPGRADE);
        let scheme = is_http2.then_some(if self.place.tls.is_some() { Scheme::HTTPS } else { Scheme::HTTP });
        address(&mut request, host, scheme)
            .ok_or_else(|| Failure { why: "the request has no path".into(), unsent: None })?;
        self.active.fetch_add(1, Relaxed);
        let mut lease = Lease { pool: self.clone(), own: None, stream: None };
        for _ in 0..4 {
            let outcome = match (self.connection(is_http2, &mut lease).await, &mut lease.own) {
                (Ok(Some(mut shared)), _) => shared.try_send_request(*request).await,
                (Ok(None), Some(own)) => own.sender.try_send_request(*request).await,
                (failed, _) => {
                    return Err(Failure {
                        why: failed.err().map(|it| it.to_string()).unwrap_or_default(),
                        unsent: Some(request),
                    });
                }
            };
            request = match outcome {
                Ok(response) => {
                    let mut response = response.map(Body::from);
                    response.body_mut().lease = Some(lease);
                    return Ok(response);
                }
                Err(mut error) => {
                    let unsent = error.take_message().map(Box::new);
                    unsent.ok_or_else(|| Failure {
                        why: format!("{}: {}", self.place.address, explain(&error.into_error())),
                        unsent: None,
                    })?
                }
            };
        }
        Err(Failure { why: format!("{} closes each connection", self.place.address), unsent: Some(request) })
    }
}
