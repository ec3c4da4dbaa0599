//! The socket through which the `holdfast` command talks to the agent: HTTP/1.1 with JSON, for root alone.
//!
//! An error is a status code and a plain message. 404 is kept for a name that is unknown or ambiguous.

pub mod apply;
pub mod containers;
pub mod hold;
pub mod images;
mod log_level;
pub mod places;
pub mod pods;
mod reports;
pub mod socket;
pub mod survey;

use std::sync::Arc;

use holdfast_core::server::Query;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::agent::Agent;
use crate::server::reply::{self, JSON, Refusal, Reply};

/// The largest body of a request.
pub const MAX_BODY: usize = 8 << 20;

pub fn start(agent: &Arc<Agent>) {
    tokio::spawn(socket::serve(agent.clone()));
    let (places, own) = (places::Places::of(agent), agent.layout.own());
    tokio::task::spawn_blocking(move || places.leave(&own).inspect_err(|error| tracing::debug!("{error}")).is_ok());
}

/// No time limit is set here, since an answer may be a stream; it is dropped when its caller goes.
async fn answer(agent: Arc<Agent>, request: Request<Incoming>) -> Result<Reply, Refusal> {
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let query = Query::parse(request.uri().query().unwrap_or_default());
    match (method.as_str(), path.as_str()) {
        ("GET", "/v1/status") => reports::status(&agent).await,
        ("GET", "/v1/pods") => reports::pods(&agent, &query).await,
        ("GET", "/v1/volumes") => reports::volumes(&agent, &query).await,
        ("GET", "/v1/plugins") => reports::plugins(&agent).await,
        ("GET", "/v1/events") => reports::events(&agent, &query),
        ("GET", "/v1/why") => reports::why(&agent, &query).await,
        ("GET", "/v1/containers") => containers::choose(&agent, &query),
        ("GET", "/v1/logs") => containers::logs(&agent, &query).await,
        ("POST", "/v1/exec") => containers::exec(&agent, &query, request).await,
        ("POST", "/v1/restart") => containers::restart(&agent, &query).await,
        ("GET", "/v1/local") => apply::list(&agent).await,
        ("POST", "/v1/local/apply") => apply::apply(agent, request).await,
        ("POST", "/v1/local/delete") => apply::delete(agent, request).await,
        ("GET", "/v1/hold") => json(&hold::report(&agent)),
        ("PUT", "/v1/hold") => hold::begin(agent, &query).await,
        ("DELETE", "/v1/hold") => hold::release(agent).await,
        ("POST", "/v1/images/begin") => images::begin(&agent, request).await,
        ("POST", "/v1/images/finish") => images::finish(&agent, request).await,
        ("POST", "/v1/images/abandon") => images::abandon(&agent, request).await,
        ("GET", "/v1/log-level") => log_level::get(),
        ("PUT", "/v1/log-level") => log_level::set(&query),
        _ => Err(Refusal(
            StatusCode::NOT_IMPLEMENTED,
            format!(
                "the running agent, version {}, does not know {method} {path}; after an upgrade, restart it",
                env!("CARGO_PKG_VERSION")
            ),
        )),
    }
}

/// The error does not quote the body, which may hold a Secret.
async fn body<T: DeserializeOwned>(request: Request<Incoming>) -> Result<T, Refusal> {
    let bytes = Limited::new(request.into_body(), MAX_BODY).collect().await;
    let bytes = bytes.map_err(|error| Refusal::bad(format!("cannot read the request: {error}")))?.to_bytes();
    serde_json::from_slice(&bytes)
        .map_err(|error| Refusal::bad(format!("the request is wrong at column {}", error.column())))
}

/// For a change that must not be left half made when its caller goes.
async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = Result<T, Refusal>> + Send + 'static,
) -> Result<T, Refusal> {
    tokio::spawn(work).await.map_err(|error| Refusal::internal(error.to_string()))?
}

pub fn json(value: &impl Serialize) -> Result<Reply, Refusal> {
    Ok(reply::whole(JSON, serde_json::to_vec(value).map_err(|error| Refusal::internal(error.to_string()))?))
}
