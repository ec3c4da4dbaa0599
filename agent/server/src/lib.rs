//! The node's ports: HTTPS, the read-only one, and health. See `docs/reference/server.md`.
//!
//! All run on the agent's one event loop, so an answer about health shows that loop to be turning.

mod checkpoint;
mod error;
mod guard;
pub mod listen;
pub mod logs;
pub mod pods;
pub mod pods_api;
pub mod reply;
pub mod streams;
mod tls;
mod websocket;

use std::net::SocketAddr;
use std::sync::Arc;

use holdfast_apiserver::Api;
use holdfast_core::release::Release;
use holdfast_core::server::log::Options;
use holdfast_core::server::pages::Page;
use holdfast_core::server::route::{Miss, Path, Port, Route};
use holdfast_core::server::{Query, accepts_gzip};
use holdfast_core::settings::Authorization;
use holdfast_core::settings::Settings;
use holdfast_cri::Runtime;
use holdfast_host::layout::Layout;
use holdfast_host::task::blocking;
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use holdfast_stats::Stats;
use holdfast_store::Store;
use http::header::ACCEPT_ENCODING;
use http::{Request, StatusCode};
use hyper::body::Incoming;
use serde_json::json;
use tokio::net::TcpListener;

pub use self::error::Error;
use self::guard::Guard;
use self::listen::Caller;
use self::reply::{JSON, Refusal, Reply, TEXT};
use self::tls::Tls;

/// The other parts that this one uses.
pub struct Handles {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    pub layout: Layout,
    /// `None` when standalone.
    pub api: Option<Api>,
    pub store: Arc<Store>,
    pub runtime: Arc<Runtime>,
    pub pods: Arc<PodRegistry>,
    pub stats: Arc<Stats>,
}

/// The HTTPS port and the read-only one, where the settings ask for them. Callers wait there until [`start`].
pub struct Ports {
    https: Option<(SocketAddr, TcpListener)>,
    read_only: Option<TcpListener>,
}

/// Opens every port, so that one who hears that the agent is healthy is refused at none. Only the health port is served
/// yet, as it needs nothing else of the agent.
pub async fn open(settings: &Settings) -> Result<Ports, Error> {
    let bind = async |address: Option<SocketAddr>, purpose| match address {
        Some(address) => listen::bind(address, purpose).await.map(Some),
        None => Ok(None),
    };
    let health = bind(settings.healthz, "health checks").await?;
    let https = settings.server.https.zip(bind(settings.server.https, "HTTPS").await?);
    let read_only = bind(settings.server.read_only, "read-only requests").await?;
    if let Some(listener) = health {
        tokio::spawn(listen::serve(listener, None, async |_, request: Request<Incoming>| {
            Path::parse(request.uri().path()).route(request.method().as_str(), Port::Health).map_err(missed)?;
            Ok(reply::whole(TEXT, "ok"))
        }));
    }
    Ok(Ports { https, read_only })
}

pub async fn start(handles: &Arc<Handles>, ports: Ports) -> Result<(), Error> {
    let settings = &handles.settings.server;
    if let Some((address, listener)) = ports.https {
        let all = handles.settings.clone();
        let name = handles.node.name.clone();
        let tls = blocking(move || Tls::open(&all, &name)).await.map_err(Error::Https)?;
        if settings.anonymous && settings.authorization == Authorization::AlwaysAllow {
            tracing::warn!("anyone who reaches {address} may do anything there: anonymous callers are always allowed");
        }
        let handles = handles.clone();
        let guard = Arc::new(Guard::new(tls.clone()));
        let answer = move |caller, request| answer(handles.clone(), Some(guard.clone()), caller, request);
        tokio::spawn(listen::serve(listener, Some(tls), answer));
    }
    if let Some(listener) = ports.read_only {
        let handles = handles.clone();
        tokio::spawn(listen::serve(listener, None, move |caller, request| {
            answer(handles.clone(), None, caller, request)
        }));
    }
    Ok(())
}

/// Without a guard, the port is the read-only one.
async fn answer(
    handles: Arc<Handles>,
    guard: Option<Arc<Guard>>,
    caller: Arc<Caller>,
    request: Request<Incoming>,
) -> Result<Reply, Refusal> {
    let path = Path::parse(request.uri().path());
    let method = request.method().clone();
    let port = match guard {
        Some(guard) => {
            let user = guard.authenticate(&handles, &caller.chain, request.headers()).await?;
            guard.authorize(&handles, &user, method.as_str(), &path).await?;
            Port::Secure { debugging: handles.settings.server.debugging_handlers }
        }
        None => Port::ReadOnly,
    };
    let query = request.uri().query().unwrap_or_default().to_owned();
    match path.route(method.as_str(), port).map_err(missed)? {
        Route::Health => Ok(reply::whole(TEXT, "ok")),
        Route::Config => Ok(reply::whole(JSON, json!({"kubeletconfig": handles.settings.effective}).to_string())),
        Route::Flags => Ok(reply::page(&Page::flagz(&handles.settings.effective), request.headers())),
        Route::Status => {
            let version = Release::reported_to(*handles.node.control_plane.borrow()).kubelet_version();
            let page = Page::statusz(jiff::Timestamp::now(), handles.node.began.elapsed(), &version);
            Ok(reply::page(&page, request.headers()))
        }
        Route::Pods => pods::wanted(&handles).await,
        Route::RunningPods => pods::running(&handles).await,
        Route::Stats => {
            let page = holdfast_stats::answer(&handles.stats, &path.absolute(), &query)
                .await
                .ok_or_else(|| missed(Miss::NotFound))?;
            let (kind, bytes) = page.map_err(Refusal::internal)?;
            if request.headers().get_all(ACCEPT_ENCODING).iter().flat_map(|it| it.to_str()).any(accepts_gzip) {
                reply::gzipped(kind, bytes).await
            } else {
                Ok(reply::whole(kind, bytes))
            }
        }
        Route::Logs(pod, container) => {
            let query = Query::parse(&query);
            if Options::parse(&query, jiff::Timestamp::now()).is_ok_and(|it| it.follow) {
                caller.stay(&listen::FOLLOWERS)?;
            }
            logs::answer(&handles, pod, container, &query).await
        }
        Route::Checkpoint(pod, container) => checkpoint::answer(&handles, pod, container, &Query::parse(&query)).await,
        Route::Stream(pod, stream) => {
            caller.stay(&listen::STREAMS)?;
            streams::answer(&handles, pod, stream, &Query::parse(&query), request, Some(caller)).await
        }
    }
}

fn missed(miss: Miss) -> Refusal {
    match miss {
        Miss::NotFound => Refusal::not_found("not found"),
        Miss::WrongMethod => Refusal(StatusCode::METHOD_NOT_ALLOWED, "method not allowed".into()),
        Miss::Disabled => Refusal(StatusCode::METHOD_NOT_ALLOWED, "Debug endpoints are disabled.".into()),
    }
}
