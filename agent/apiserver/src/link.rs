//! The connections to the API server.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use holdfast_core::report::Uplink;
use holdfast_host::http_client::Error;
use holdfast_host::task::{Retry, Task, lock, publish};
use http::header::{ACCEPT, CONTENT_TYPE, DATE, HOST, RETRY_AFTER, USER_AGENT};
use http::{Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::middleware::AuthLayer;
use rustls::ClientConfig;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout};
use tower::{BoxError, Layer, ServiceExt};

use super::route::{self, Route, Routes};
use super::{JSON, LinkError, PATIENCE};

/// kube-apiserver allows 100 streams on a connection by default, and one more would wait for a watch to end.
const MAX_STREAMS: usize = 90;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A silent connection is pinged no sooner than this, and given up when the ping takes this long.
const SILENCE: Duration = Duration::from_secs(20);
/// A link that stayed up for less than this is flapping, and the pauses between attempts go on from where they were.
const STEADY: Duration = Duration::from_secs(60);

type Body = Full<Bytes>;

pub struct Link {
    /// With the node's credentials.
    own: Routes,
    /// The same, for other servers of the cluster.
    beside: Routes,
    anonymous: Routes,
    /// The silence after which a connection is pinged.
    quiet: Duration,
    /// The HTTP/2 connections. The lock also makes callers share one attempt to connect.
    shared: Mutex<Vec<Arc<Connection>>>,
    identity: std::sync::Mutex<Option<PathBuf>>,
    pub state: watch::Sender<State>,
    /// The same for people, with times and the cause.
    pub contact: std::sync::Mutex<Uplink>,
    /// The pauses between attempts while the link is down, and when it last came back.
    pace: Mutex<(Retry, Instant)>,
}

/// What came of the last request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Untried,
    Up,
    /// No answer came, or one that shows that no request can succeed.
    Down,
}

/// Closed when its last user lets go.
struct Connection {
    sender: Sender,
    route: Arc<Route>,
    _driver: Task,
}

enum Sender {
    Shared(http2::SendRequest<Body>),
    /// Behind a balancer that speaks only HTTP/1.1, each request has a connection of its own.
    Single(Mutex<http1::SendRequest<Body>>),
}

pub struct Reply {
    pub status: StatusCode,
    pub body: Incoming,
    /// In seconds.
    pub retry_after: Option<u64>,
    date: Option<http::HeaderValue>,
    /// Counts as one of the connection's streams.
    _connection: Arc<Connection>,
}

impl Link {
    pub fn new(kubeconfig: PathBuf, quiet: Duration) -> Self {
        let state = watch::Sender::new(State::Untried);
        let pace = Mutex::new((Retry::uplink(), Instant::now()));
        Self {
            own: Routes::new(kubeconfig.clone()),
            beside: Routes::new(kubeconfig.clone()),
            anonymous: Routes::new(kubeconfig),
            quiet: quiet.max(SILENCE),
            shared: Mutex::default(),
            identity: Default::default(),
            state,
            contact: Default::default(),
            pace,
        }
    }

    pub async fn identify(&self, pem: Option<PathBuf>) {
        *lock(&self.identity) = pem;
        self.shared.lock().await.clear();
    }

    pub async fn own_tls(
        &self,
        authorities: Option<Vec<Vec<u8>>>,
    ) -> Result<(ClientConfig, Option<String>), LinkError> {
        let identity = lock(&self.identity).clone();
        let edit = |config: &mut kube::Config| {
            route::identify(config, identity);
            (config.root_cert, config.accept_invalid_certs) = (authorities.or(config.root_cert.take()), false);
        };
        let route = self.beside.current(Box::new(edit)).await?;
        Ok((route.tls.clone(), route.proxy.clone()))
    }

    /// The route with none of the node's credentials.
    pub async fn anonymous(&self) -> Result<Arc<Route>, LinkError> {
        self.anonymous.current(Box::new(|config| config.auth_info = Default::default())).await
    }

    /// Waits until the link is up. One of those who wait tries for all, so an outage costs one attempt in each pause,
    /// and everything catches up at the same moment.
    pub async fn recovered(&self) {
        let knock = async {
            let (retry, since) = &mut *self.pace.lock().await;
            if since.elapsed() > STEADY {
                retry.reset();
            }
            loop {
                *since = Instant::now();
                retry.pause().await;
                let _ = Box::pin(self.send(Method::GET, "/version", JSON, Vec::new())).await;
            }
        };
        let mut state = self.state.subscribe();
        tokio::select! {
            biased;
            _ = state.wait_for(|it| *it == State::Up) => {}
            () = knock => {}
        }
    }

    /// `kind` is the body's media type, or for a GET the one that is asked for.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        kind: &'static str,
        body: Vec<u8>,
    ) -> Result<Reply, LinkError> {
        let began = Instant::now();
        let exchange = async { self.connection().await?.send(method, path, kind, body).await };
        let reply = timeout(PATIENCE, exchange).await.unwrap_or_else(|_| Err(Error::NoAnswer(PATIENCE).into()));
        // A proxy's own answer may be by a clock that is no better than ours.
        if let Ok(Reply { status, date: Some(date), .. }) = &reply
            && (status.is_success() || *status == StatusCode::UNAUTHORIZED)
        {
            holdfast_store::clock::hear(date.as_bytes(), began.elapsed(), status.is_success());
        }
        let trouble = match &reply {
            Ok(it) => matches!(it.status.as_u16(), 401 | 502..=504).then(|| format!("it answers {}", it.status)),
            Err(why) => Some(why.to_string()),
        };
        let was_down = *self.state.borrow() == State::Down;
        let is_news = publish(&self.state, if trouble.is_some() { State::Down } else { State::Up });
        self.note(is_news, reply.as_ref().is_ok_and(|it| it.status.is_success()), &trouble);
        match (trouble, was_down) {
            (Some(why), false) => tracing::warn!("waiting for the API server: {why}"),
            (None, true) => tracing::info!("the API server answers"),
            _ => {}
        }
        if reply.as_ref().is_ok_and(|it| it.status == StatusCode::UNAUTHORIZED) {
            // The kubeconfig may hold newer credentials than these connections were made with.
            self.shared.lock().await.clear();
        }
        reply
    }

    fn note(&self, is_news: bool, is_accepted: bool, trouble: &Option<String>) {
        let mut contact = lock(&self.contact);
        let now = Some(holdfast_store::clock::now());
        contact.since = now.filter(|_| is_news).or(contact.since);
        contact.last_sync = now.filter(|_| is_accepted).or(contact.last_sync);
        contact.problem.clone_from(trouble);
    }

    async fn connection(&self) -> Result<Arc<Connection>, LinkError> {
        let mut shared = self.shared.lock().await;
        shared.retain(|it| matches!(&it.sender, Sender::Shared(sender) if !sender.is_closed()));
        shared.retain(|it| !it.route.has_expired());
        if let Some(roomy) = shared.iter().find(|it| Arc::strong_count(it) <= MAX_STREAMS) {
            return Ok(roomy.clone());
        }
        let identity = lock(&self.identity).clone();
        let route = Box::pin(self.own.current(Box::new(|config| route::identify(config, identity)))).await?;
        let made = timeout(CONNECT_TIMEOUT, Box::pin(Connection::open(route, self.quiet))).await;
        let made = Arc::new(made.map_err(|_| Error::NoConnection(CONNECT_TIMEOUT))??);
        if let Sender::Shared(_) = made.sender {
            shared.push(made.clone());
        }
        Ok(made)
    }
}

impl Connection {
    async fn open(route: Arc<Route>, quiet: Duration) -> Result<Self, LinkError> {
        let (io, multiplexed) = route.dial(true).await?;
        let (sender, _driver) = if multiplexed {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder
                .timer(TokioTimer::new())
                .keep_alive_interval(quiet)
                .keep_alive_timeout(SILENCE)
                .keep_alive_while_idle(true);
            let (sender, driver) = builder.handshake(TokioIo::new(io)).await?;
            (Sender::Shared(sender), Task::spawn(async { drop(driver.await) }))
        } else {
            let (sender, driver) = http1::handshake(TokioIo::new(io)).await?;
            (Sender::Single(Mutex::new(sender)), Task::spawn(async { drop(driver.await) }))
        };
        Ok(Self { sender, route, _driver })
    }

    async fn send(
        self: Arc<Self>,
        method: Method,
        path: &str,
        kind: &'static str,
        body: Vec<u8>,
    ) -> Result<Reply, LinkError> {
        let server = &self.route.server;
        let accepted = if method == Method::GET { kind } else { JSON };
        let request = Request::builder()
            .method(method)
            .header(USER_AGENT, concat!("holdfast/", env!("CARGO_PKG_VERSION")))
            .header(ACCEPT, accepted)
            .header(CONTENT_TYPE, kind);
        let request = match self.sender {
            Sender::Shared(_) => request.uri(format!("{}{path}", server.to_string().trim_end_matches('/'))),
            Sender::Single(_) => request
                .uri(format!("{}{path}", server.path().trim_end_matches('/')))
                .header(HOST, server.authority().map_or("", |it| it.as_str())),
        };
        let mut request = request.body(Body::from(body)).map_err(Error::setup)?;
        if let Some(auth) = &self.route.auth {
            request = authorize(auth, request).await.map_err(Error::Setup)?.into_body();
        }
        let response = match &self.sender {
            Sender::Shared(sender) => sender.clone().send_request(request).await,
            Sender::Single(sender) => sender.lock().await.send_request(request).await,
        };
        let (head, body) = response?.into_parts();
        let retry_after = head.headers.get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
        Ok(Reply { status: head.status, body, retry_after, date: head.headers.get(DATE).cloned(), _connection: self })
    }
}

/// kube hands credentials out only as a layer, so the request passes through one and comes back.
fn authorize(
    auth: &AuthLayer,
    request: Request<Body>,
) -> BoxFuture<'static, Result<Response<Request<Body>>, BoxError>> {
    let hand_back = tower::service_fn(|request| std::future::ready(Ok::<_, BoxError>(Response::new(request))));
    Box::pin(auth.layer(hand_back).oneshot(request))
}
