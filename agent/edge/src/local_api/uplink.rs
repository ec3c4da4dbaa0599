//! Connections to the API server that carry pods' requests. They hold no credential of the node's, and are apart from
//! the agent's own, whose credentials may have expired while pods' tokens are good.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use holdfast_apiserver::Api;
use holdfast_host::http_client::dial::Io;
use holdfast_host::task::{Retry, lock, publish};
use holdfast_server::reply::Body;
use http::header::{AUTHORIZATION, HOST, UPGRADE};
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, Uri};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::Error;

/// Below the API server's limit for one connection.
const MAX_STREAMS: usize = 90;
/// What may wait here for a pod that reads slowly. The connection has room for that of every stream, so no pod can
/// stall another's.
const WINDOW: u32 = 256 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A silent connection is pinged after this long, and given up when the ping takes as long again.
const SILENCE: Duration = Duration::from_secs(20);
/// A request that has waited this long has the link tested. Only a failed test makes it offline, so a slow API server
/// is never answered for.
const DOUBT: Duration = Duration::from_secs(3);

pub struct Uplink {
    api: Api,
    shared: Mutex<Vec<Arc<Shared>>>,
    /// Makes callers share one attempt to connect.
    dialing: tokio::sync::Mutex<()>,
    down: watch::Sender<bool>,
    doubted: Notify,
}

struct Shared {
    sender: http2::SendRequest<Body>,
    server: Uri,
}

enum Connection {
    Shared(Arc<Shared>),
    Single(Io, Uri),
}

/// An answer's body, which fails when the link is found to be down.
pub struct Download {
    body: Incoming,
    down: watch::Receiver<bool>,
    /// Counts as one of the connection's streams.
    _connection: Option<Arc<Shared>>,
}

impl Download {
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        tokio::select! {
            biased;
            frame = self.body.frame() => {
                Ok(frame.transpose()?.map(|it| it.into_data().unwrap_or_default()))
            }
            _ = self.down.wait_for(|down| *down) => Err(Error::LinkDown),
        }
    }
}

impl Uplink {
    pub fn new(api: Api) -> Self {
        Self {
            api,
            shared: Mutex::default(),
            dialing: Default::default(),
            down: Default::default(),
            doubted: Notify::new(),
        }
    }

    pub fn is_down(&self) -> bool {
        *self.down.borrow()
    }

    pub async fn lost(&self) {
        let _ = self.down.subscribe().wait_for(|down| *down).await;
    }

    pub async fn regained(&self) {
        let _ = self.down.subscribe().wait_for(|down| !*down).await;
    }

    /// Tests the link at the start, when it is doubted, and for as long as it is down.
    pub async fn monitor(&self) {
        let mut retry = Retry::uplink();
        loop {
            if Box::pin(self.dial(false)).await.is_err() {
                retry.pause().await;
                continue;
            }
            retry.reset();
            let doubted = async {
                sleep(DOUBT).await;
                self.doubted.notified().await;
            };
            tokio::select! {
                () = self.lost() => {}
                () = doubted => {}
            }
        }
    }

    async fn dial(&self, multiplex: bool) -> Result<(Io, bool, Uri), Error> {
        let late = |_| Err(holdfast_host::http_client::Error::NoConnection(CONNECT_TIMEOUT).into());
        let once =
            async || timeout(CONNECT_TIMEOUT, Box::pin(self.api.dial_as_nobody(multiplex))).await.unwrap_or_else(late);
        let began = Instant::now();
        let mut outcome = once().await;
        // One of a balancer's servers may be away.
        if outcome.is_err() && began.elapsed() < DOUBT / 3 && !self.is_down() {
            outcome = once().await;
        }
        match (&outcome, publish(&self.down, outcome.is_err())) {
            (Err(why), true) => {
                tracing::warn!("the node-local API answers from its cache: {why}");
                lock(&self.shared).clear();
            }
            (Ok(_), true) => tracing::info!("the node-local API passes requests on again"),
            _ => {}
        }
        Ok(outcome?)
    }

    async fn connection(&self, multiplex: bool) -> Result<Connection, Error> {
        let roomy = || {
            let mut shared = lock(&self.shared);
            shared.retain(|it| !it.sender.is_closed());
            shared.iter().find(|it| multiplex && Arc::strong_count(it) <= MAX_STREAMS).cloned()
        };
        let _turn = if multiplex && roomy().is_none() { Some(self.dialing.lock().await) } else { None };
        if let Some(shared) = roomy() {
            return Ok(Connection::Shared(shared));
        }
        let (io, multiplexed, server) = self.dial(multiplex).await?;
        if !multiplexed {
            return Ok(Connection::Single(io, server));
        }
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(WINDOW).initial_connection_window_size(WINDOW * MAX_STREAMS as u32);
        builder.timer(TokioTimer::new()).keep_alive_interval(SILENCE).keep_alive_timeout(SILENCE);
        let (sender, driver) = builder.handshake(TokioIo::new(io)).await?;
        tokio::spawn(driver);
        let shared = Arc::new(Shared { sender, server });
        lock(&self.shared).push(shared.clone());
        Ok(Connection::Shared(shared))
    }

    async fn exchange(&self, head: &Parts, body: Body) -> Result<Response<Download>, Error> {
        // The API server closes a connection on which someone has called with no credential.
        let multiplex = head.headers.contains_key(AUTHORIZATION) && !head.headers.contains_key(UPGRADE);
        let mut request = Request::new(body);
        let path = head.uri.path_and_query().map_or("/", |it| it.as_str());
        (*request.method_mut(), *request.headers_mut()) = (head.method.clone(), head.headers.clone());
        let below = |base: &str| Uri::try_from(format!("{}{path}", base.trim_end_matches('/'))).map_err(Error::setup);
        let (response, _connection) = match self.connection(multiplex).await? {
            Connection::Shared(shared) => {
                *request.uri_mut() = below(&shared.server.to_string())?;
                (shared.sender.clone().send_request(request).await, Some(shared))
            }
            Connection::Single(io, server) => {
                *request.uri_mut() = below(server.path())?;
                let host = server.authority().and_then(|it| HeaderValue::from_str(it.as_str()).ok());
                request.headers_mut().extend(host.map(|it| (HOST, it)));
                let (mut sender, driver) = http1::handshake(TokioIo::new(io)).await?;
                tokio::spawn(driver.with_upgrades());
                (sender.send_request(request).await, None)
            }
        };
        let response = response?;
        Ok(response.map(|body| Download { body, down: self.down.subscribe(), _connection }))
    }

    /// Sends a request with the headers that it has, and no others.
    pub async fn send(&self, head: &Parts, body: Body) -> Result<Response<Download>, Error> {
        let may_repeat = head.method == Method::GET && body.is_end_stream() && !head.headers.contains_key(UPGRADE);
        let exchange = async {
            match Box::pin(self.exchange(head, body)).await {
                // A connection may have died while it was idle.
                Err(_) if may_repeat && !self.is_down() => Box::pin(self.exchange(head, Body::default())).await,
                outcome => outcome.inspect_err(|_| self.doubted.notify_one()),
            }
        };
        let doubt = async {
            let mut pause = DOUBT;
            loop {
                sleep(pause).await;
                self.doubted.notify_one();
                pause = SILENCE;
            }
        };
        tokio::select! {
            biased;
            () = self.lost() => Err(Error::LinkDown),
            outcome = exchange => outcome,
            never = doubt => never,
        }
    }
}
