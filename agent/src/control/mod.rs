//! The socket through which the `holdfast` command talks to the agent: HTTP/1.1 with JSON, for root alone.
//!
//! An error is a status code and a plain message. 404 is kept for a name that is unknown or ambiguous.

pub mod pods;
pub mod socket;

use std::sync::Arc;

use holdfast_core::server::Query;
use http::{Request, StatusCode};
use hyper::body::Incoming;
use serde::Serialize;

use crate::agent::Agent;
use crate::server::reply::{self, JSON, Refusal, Reply};

pub fn start(agent: &Arc<Agent>) {
    tokio::spawn(socket::serve(agent.clone()));
}

/// No time limit is set here, since an answer may be a stream; it is dropped when its caller goes.
async fn answer(agent: Arc<Agent>, request: Request<Incoming>) -> Result<Reply, Refusal> {
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let query = Query::parse(request.uri().query().unwrap_or_default());
    match (method.as_str(), path.as_str()) {
        ("GET", "/v1/pod") => json(&pods::find(&agent, &query)?.pod.title()),
        _ => Err(Refusal(
            StatusCode::NOT_IMPLEMENTED,
            format!(
                "the running agent, version {}, does not know {method} {path}; after an upgrade, restart it",
                env!("CARGO_PKG_VERSION")
            ),
        )),
    }
}

pub fn json(value: &impl Serialize) -> Result<Reply, Refusal> {
    Ok(reply::whole(JSON, serde_json::to_vec(value).map_err(|error| Refusal::internal(error.to_string()))?))
}
