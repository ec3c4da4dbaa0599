//! The connections to the API server.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use holdfast_core::report::Uplink;
use holdfast_host::http_client::Error;
use holdfast_host::task::{Retry, lock, publish};
use http::header::{ACCEPT, CONTENT_TYPE, DATE, RETRY_AFTER, USER_AGENT};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use kube::client::middleware::AuthLayer;
use rustls::ClientConfig;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout};
use tower::{BoxError, Layer, ServiceExt};

use super::connection::{self, Body, Connection, Pool, Stream};
use super::route::{self, Route, Routes};
use super::{JSON, LinkError, PATIENCE};

/// A link that stayed up for less than this is flapping, and the pauses between attempts go on from where they were.
const STEADY: Duration = Duration::from_secs(60);

pub struct Link {
    /// With the node's credentials.
    own: Routes,
    /// The same, for other servers of the cluster.
    beside: Routes,
    anonymous: Routes,
    pool: Pool,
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

pub struct Reply {
    pub status: StatusCode,
    pub body: Incoming,
    /// In seconds.
    pub retry_after: Option<u64>,
    date: Option<http::HeaderValue>,
    _stream: Option<Stream>,
}

impl Link {
    /// `quiet` is the silence after which a connection is pinged.
    pub fn new(kubeconfig: PathBuf, quiet: Duration) -> Self {
        let state = watch::Sender::new(State::Untried);
        let pace = Mutex::new((Retry::uplink(), Instant::now()));
        Self {
            own: Routes::new(kubeconfig.clone()),
            beside: Routes::new(kubeconfig.clone()),
            anonymous: Routes::new(kubeconfig),
            pool: connection::pool(None, quiet, true),
            identity: Default::default(),
            state,
            contact: Default::default(),
            pace,
        }
    }

    pub async fn identify(&self, pem: Option<PathBuf>) {
        *lock(&self.identity) = pem;
        self.pool.retire_all().await;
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
        let exchange = self.exchange(method, path, kind, body);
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
            self.pool.retire_all().await;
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

    async fn exchange(
        &self,
        method: Method,
        path: &str,
        kind: &'static str,
        body: Vec<u8>,
    ) -> Result<Reply, LinkError> {
        let dial = async {
            let identity = lock(&self.identity).clone();
            let route = Box::pin(self.own.current(Box::new(|config| route::identify(config, identity)))).await?;
            connection::dial(route, true).await
        };
        self.pool.retire(|route| route.has_expired());
        let connection = Connection::of(&self.pool, dial).await?;
        let accepted = if method == Method::GET { kind } else { JSON };
        let request = Request::builder()
            .method(method)
            .header(USER_AGENT, concat!("holdfast/", env!("CARGO_PKG_VERSION")))
            .header(ACCEPT, accepted)
            .header(CONTENT_TYPE, kind);
        let mut request =
            request.body(Full::from(body).map_err(BoxError::from).boxed_unsync()).map_err(Error::setup)?;
        if let Some(auth) = &connection.route().auth {
            request = authorize(auth, request).await.map_err(Error::Setup)?.into_body();
        }
        let (response, _stream) = connection.send(path, request).await?;
        let (head, body) = response.into_parts();
        let retry_after = head.headers.get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
        Ok(Reply { status: head.status, body, retry_after, date: head.headers.get(DATE).cloned(), _stream })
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
