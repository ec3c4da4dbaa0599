//! The uplink: requests to the API server, as JSON.
//!
//! kube reads the kubeconfig and supplies credentials. The transport is our own, because kube's opens a
//! connection for each watch, ignores `NO_PROXY`, and logs bodies that it cannot decode.

pub mod connection;
mod credential_plugin;
pub mod events;
pub mod faults;
mod link;
pub mod requests;
mod route;
pub mod start_limiter;
mod trust;
pub mod watch;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::report::Uplink;
use holdfast_host::http_client::{self, dial, escape, explain};
use holdfast_host::task::{Complaint, Retry, lock};
use http::{Method, StatusCode};
use http_body_util::BodyExt;
use serde::Serialize;
use serde_json::{Value, json};

pub use self::link::State;
use self::link::{Link, Reply};

/// For an answer to begin, and for each next part of it. The server gives up after a minute, and pings find a dead
/// connection sooner, so this need not hurry a slow link.
const PATIENCE: Duration = Duration::from_secs(90);
/// Far above any one object, and any one node's list.
const MAX_BODY: usize = 64 << 20;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);
const JSON: &str = "application/json";

#[derive(Clone)]
pub struct Api(Arc<Link>);

/// Why no answer came.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error(transparent)]
    Transport(#[from] http_client::Error),
    #[error("{}: {}", .0.display(), explain(&**.1))]
    Kubeconfig(PathBuf, #[source] tower::BoxError),
    #[error("the answer stalled")]
    Stalled,
}

impl From<hyper::Error> for LinkError {
    fn from(error: hyper::Error) -> Self {
        Self::Transport(error.into())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The link has logged it.
    #[error("the API server cannot be reached: {0}")]
    Unreachable(#[from] LinkError),
    #[error("{1} ({0})")]
    Refused(StatusCode, String),
}

impl Error {
    pub fn is(&self, status: StatusCode) -> bool {
        matches!(self, Self::Refused(code, _) if *code == status)
    }

    /// What went wrong in the handshake, if that is why no answer came.
    pub fn tls(&self) -> Option<&rustls::Error> {
        if let Self::Unreachable(LinkError::Transport(error)) = self { error.tls() } else { None }
    }

    /// Logs a refusal once. An outage is logged by the link, not by everyone who meets it.
    pub fn complain(&self, complaint: &mut Complaint, doing: &str) {
        if let Self::Refused(..) = self {
            complaint.raise(format!("cannot {doing}: {self}"));
        }
    }
}

/// Turns "not found" into `None`.
pub fn if_found<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.is(StatusCode::NOT_FOUND) => Ok(None),
        other => other.map(Some),
    }
}

/// The path of a core resource in a namespace, or of one object of it.
pub fn core_path(namespace: &str, resource: &str, name: Option<&str>) -> String {
    let name = name.map(|name| format!("/{}", escape(name))).unwrap_or_default();
    format!("/api/v1/namespaces/{}/{resource}{name}", escape(namespace))
}

impl Api {
    /// Connects at its first request. The kubeconfig is read again for each new connection.
    /// A connection is not pinged until it has been silent for `quiet`, or for a least time of the link's own.
    pub fn new(kubeconfig: PathBuf, quiet: Duration) -> Self {
        Self(Arc::new(Link::new(kubeconfig, quiet)))
    }

    /// Later requests get new connections, with the certificate and key in this file in place of the kubeconfig's.
    pub async fn identify(&self, pem: Option<PathBuf>) {
        self.0.identify(pem).await;
    }

    pub fn state(&self) -> tokio::sync::watch::Receiver<State> {
        self.0.state.subscribe()
    }

    /// How the link is, for a report.
    pub fn contact(&self) -> Uplink {
        Uplink { state: format!("{:?}", *self.0.state.borrow()), ..lock(&self.0.contact).clone() }
    }

    pub fn is_down(&self) -> bool {
        *self.0.state.borrow() == State::Down
    }

    /// Waits before a request that failed is made again: until the link is back if it is down, and else for `pause`.
    pub async fn pause_for(&self, pause: Duration) {
        if self.is_down() { self.0.recovered().await } else { tokio::time::sleep(pause).await }
    }

    /// The same, with pauses that grow only while the link is up.
    pub async fn pause(&self, retry: &mut Retry) {
        self.pause_for(if self.is_down() { Duration::ZERO } else { retry.next_pause() }).await;
    }

    /// The server's host and port, and the kubeconfig's `tls-server-name`.
    pub async fn server(&self) -> Result<((String, u16), Option<String>), LinkError> {
        let route = self.0.anonymous().await?;
        let (host, port) = dial::host_and_port(&route.server);
        Ok(((host.into(), port), route.server_name.clone()))
    }

    /// A connection with none of the node's credentials.
    pub async fn dial_as_nobody(&self, multiplex: bool) -> Result<connection::Fresh, LinkError> {
        connection::dial(self.0.anonymous().await?, multiplex).await
    }

    /// TLS with the node's present certificate, for another server of the cluster's, and the kubeconfig's proxy.
    /// It trusts these authorities, or else the kubeconfig's.
    pub async fn own_tls(
        &self,
        authorities: Option<Vec<Vec<u8>>>,
    ) -> Result<(rustls::ClientConfig, Option<String>), LinkError> {
        self.0.own_tls(authorities).await
    }

    pub async fn get(&self, path: &str) -> Result<Value, Error> {
        self.call(Method::GET, path, JSON, Vec::new()).await
    }

    pub async fn create(&self, path: &str, object: &impl Serialize) -> Result<Value, Error> {
        self.call(Method::POST, path, JSON, encode(object)).await
    }

    pub async fn replace(&self, path: &str, object: &impl Serialize) -> Result<Value, Error> {
        self.call(Method::PUT, path, JSON, encode(object)).await
    }

    pub async fn patch(&self, path: &str, patch: &Value) -> Result<Value, Error> {
        self.call(Method::PATCH, path, "application/strategic-merge-patch+json", encode(patch)).await
    }

    /// Deletes at once, unless the name has passed to another object. One that is gone is no error.
    pub async fn delete(&self, path: &str, uid: &str) -> Result<(), Error> {
        let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}});
        match if_found(self.call(Method::DELETE, path, JSON, encode(&options)).await) {
            Err(error) if !error.is(StatusCode::CONFLICT) => Err(error),
            _ => Ok(()),
        }
    }

    /// Deletes all that a collection's path selects.
    pub async fn delete_all(&self, path: &str) -> Result<Value, Error> {
        self.call(Method::DELETE, path, JSON, Vec::new()).await
    }

    async fn call(&self, method: Method, path: &str, kind: &'static str, body: Vec<u8>) -> Result<Value, Error> {
        let bytes = whole_body(self.open(method, path, kind, body).await?).await?;
        serde_json::from_slice(&bytes).map_err(unreadable)
    }

    /// Sends a request, and returns a successful reply with its body unread.
    async fn open(&self, method: Method, path: &str, kind: &'static str, body: Vec<u8>) -> Result<Reply, Error> {
        let reply = self.0.send(method, path, kind, body).await?;
        let status = reply.status;
        let retry_after = reply.retry_after;
        if status.is_success() {
            return Ok(reply);
        }
        let answer: Value = serde_json::from_slice(&whole_body(reply).await?).unwrap_or_default();
        wait_as_told(retry_after).await;
        Err(Error::Refused(status, answer["message"].as_str().unwrap_or("the API server refused").into()))
    }
}

/// A refusal is held back for its `Retry-After`, so no caller can try again sooner, and no other request is delayed.
async fn wait_as_told(seconds: Option<u64>) {
    if let Some(seconds) = seconds {
        let pause = Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER);
        tokio::time::sleep(pause.mul_f32(1.0 + fastrand::f32() / 5.0)).await;
    }
}

fn encode(object: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(object).unwrap_or_default()
}

/// Says where the fault is and not what stands there, which may be a secret.
fn unreadable(error: serde_json::Error) -> Error {
    Error::Refused(
        StatusCode::BAD_GATEWAY,
        format!("the answer is not the JSON expected, at column {}", error.column()),
    )
}

fn too_large() -> Error {
    Error::Refused(StatusCode::BAD_GATEWAY, format!("the answer is larger than the limit of {MAX_BODY} bytes"))
}

async fn whole_body(mut reply: Reply) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    let stalled = |_| LinkError::Stalled;
    while let Some(frame) = tokio::time::timeout(PATIENCE, reply.body.frame()).await.map_err(stalled)? {
        bytes.extend_from_slice(&frame.map_err(LinkError::from)?.into_data().unwrap_or_default());
        if bytes.len() > MAX_BODY {
            return Err(too_large());
        }
    }
    Ok(bytes)
}
