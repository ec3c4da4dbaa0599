//! The node's ports: HTTPS, the read-only one, and health. See `docs/server.md`.
//!
//! All run on the agent's one event loop, so an answer about health shows that loop to be turning.

mod guard;
pub mod listen;
pub mod logs;
pub mod pods;
pub mod reply;
pub mod streams;
mod tls;

use std::net::SocketAddr;
use std::sync::Arc;

use holdfast_core::server::log::Options;
use holdfast_core::server::route::{Miss, Path, Port, Route};
use holdfast_core::server::{Query, accepts_gzip};
use holdfast_core::settings::Authorization;
use http::header::ACCEPT_ENCODING;
use http::{Request, StatusCode};
use hyper::body::Incoming;
use serde_json::json;

use self::guard::Guard;
use self::listen::Caller;
use self::reply::{JSON, Refusal, Reply, TEXT};
use self::tls::Tls;
use crate::agent::Agent;
use crate::figures;
use crate::task::blocking;

/// Opens the health port, which needs nothing else of the agent.
pub async fn health(address: SocketAddr) -> Result<(), String> {
    let listener = listen::bind(address, "health checks").await?;
    tokio::spawn(listen::serve(listener, None, async |_, request: Request<Incoming>| {
        Path::parse(request.uri().path()).route(request.method().as_str(), Port::Health).map_err(missed)?;
        Ok(reply::whole(TEXT, "ok"))
    }));
    Ok(())
}

/// Opens the HTTPS port and the read-only one, where the settings ask for them.
pub async fn start(agent: &Arc<Agent>) -> Result<(), String> {
    let settings = &agent.settings.server;
    if let Some(address) = settings.https {
        let (all, name) = (agent.settings.clone(), agent.name.clone());
        let tls = blocking(move || Tls::open(&all, &name)).await.map_err(|why| format!("cannot serve HTTPS: {why}"))?;
        let listener = listen::bind(address, "HTTPS").await?;
        if settings.anonymous && settings.authorization == Authorization::AlwaysAllow {
            tracing::warn!("anyone who reaches {address} may do anything there: anonymous callers are always allowed");
        }
        let (agent, guard) = (agent.clone(), Arc::new(Guard::new(tls.clone())));
        let answer = move |caller, request| answer(agent.clone(), Some(guard.clone()), caller, request);
        tokio::spawn(listen::serve(listener, Some(tls), answer));
    }
    if let Some(address) = settings.read_only {
        let (agent, listener) = (agent.clone(), listen::bind(address, "read-only requests").await?);
        tokio::spawn(listen::serve(listener, None, move |caller, request| {
            answer(agent.clone(), None, caller, request)
        }));
    }
    Ok(())
}

/// Without a guard, the port is the read-only one.
async fn answer(
    agent: Arc<Agent>,
    guard: Option<Arc<Guard>>,
    caller: Arc<Caller>,
    request: Request<Incoming>,
) -> Result<Reply, Refusal> {
    let (path, method) = (Path::parse(request.uri().path()), request.method().clone());
    let port = match guard {
        Some(guard) => {
            let user = guard.authenticate(&agent, &caller.chain, request.headers()).await?;
            guard.authorize(&agent, &user, method.as_str(), &path).await?;
            Port::Secure { debugging: agent.settings.server.debugging_handlers }
        }
        None => Port::ReadOnly,
    };
    let query = request.uri().query().unwrap_or_default().to_owned();
    match path.route(method.as_str(), port).map_err(missed)? {
        Route::Health => Ok(reply::whole(TEXT, "ok")),
        Route::Config => Ok(reply::whole(JSON, json!({"kubeletconfig": agent.settings.effective}).to_string())),
        Route::Pods => pods::wanted(&agent).await,
        Route::RunningPods => pods::running(&agent).await,
        Route::Figures => {
            let page = figures::answer(&agent, &path.absolute(), &query).await.ok_or_else(|| missed(Miss::NotFound))?;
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
            logs::answer(&agent, pod, container, &query).await
        }
        Route::Stream(pod, stream) => {
            caller.stay(&listen::STREAMS)?;
            streams::answer(&agent, pod, stream, &Query::parse(&query), request, Some(caller)).await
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
