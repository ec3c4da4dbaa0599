//! The command line's side of the control socket.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use clap::{Arg, ArgMatches, value_parser};
use holdfast_daemon::control::socket;
use holdfast_host::http_client::dial::Io;
use holdfast_host::http_client::explain;
use holdfast_server::reply::{self, Body, JSON};
use http::header::HOST;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;

use super::exit::{Exit, Failure};

/// For a report, which the agent makes from what it already knows.
const PATIENCE: Duration = Duration::from_secs(10);

pub fn root_arg() -> Arg {
    Arg::new("root-dir")
        .long("root-dir")
        .value_name("FOLDER")
        .value_parser(value_parser!(PathBuf))
        .help("The agent's --root-dir [default: $HOLDFAST_ROOT_DIR, or /var/lib/kubelet]")
}

pub fn namespace_arg() -> Arg {
    Arg::new("namespace").short('n').long("namespace").value_name("NAMESPACE").help("Look in this namespace only")
}

pub fn pod_arg() -> Arg {
    Arg::new("POD").required(true).help("NAME, or NAMESPACE/NAME")
}

/// The query for `control::pods::find`, from [`pod_arg`] and [`namespace_arg`].
pub fn pod_query(matches: &ArgMatches) -> String {
    let given = |(key, id)| Some((key, matches.try_get_one::<String>(id).ok()??.as_str()));
    query([("pod", "POD"), ("namespace", "namespace")].into_iter().filter_map(given))
}

pub fn query<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let pair = |(key, value)| format!("{key}={}", utf8_percent_encode(value, NON_ALPHANUMERIC));
    pairs.into_iter().map(pair).collect::<Vec<_>>().join("&")
}

/// Runs a command's asynchronous part.
pub fn block_on<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| error.to_string())?;
    let outcome = runtime.block_on(work);
    // A read of the terminal, or of a dead mount, must not keep the process from ending.
    runtime.shutdown_background();
    outcome
}

pub struct Client {
    pub root: PathBuf,
}

impl Client {
    /// For a command that has [`root_arg`].
    pub fn new(matches: &ArgMatches) -> Self {
        let inherited = || std::env::var_os("HOLDFAST_ROOT_DIR").filter(|it| !it.is_empty()).map(PathBuf::from);
        let root = matches.get_one::<PathBuf>("root-dir").cloned().or_else(inherited);
        Self { root: root.unwrap_or_else(|| "/var/lib/kubelet".into()) }
    }

    /// The agent's own folder.
    pub fn own(&self) -> PathBuf {
        holdfast_host::layout::own(&self.root)
    }

    /// Asks for a report. An agent that hangs counts as out of reach.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        let late = |_| Failure(Exit::Unreachable, format!("the agent runs, but gave no answer within {PATIENCE:?}"));
        tokio::time::timeout(PATIENCE, self.call(Method::GET, path, Vec::new())).await.map_err(late)?
    }

    /// Sends a whole body and reads a whole answer, however long that takes.
    pub async fn call<T: DeserializeOwned>(&self, method: Method, path: &str, body: Vec<u8>) -> Result<T, Failure> {
        let request = Request::builder().method(method).uri(path).body(reply::whole(JSON, body).into_body());
        let response = self.send(request.map_err(|error| Failure(Exit::Usage, explain(&error)))?).await?;
        decode(&whole(response).await?)
    }

    /// For streams and upgrades. An answer that is an error becomes a failure with the agent's message.
    pub async fn send(&self, mut request: Request<Body>) -> Result<Response<Incoming>, Failure> {
        let io: Io = Box::new(socket::connect(&self.own()).await.map_err(|error| self.unreachable(&error))?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(io)).await.map_err(lost)?;
        tokio::spawn(connection.with_upgrades());
        request.headers_mut().insert(HOST, HeaderValue::from_static("holdfast"));
        let response = sender.send_request(request).await.map_err(lost)?;
        let exit = match response.status() {
            status if status.is_success() || status.is_informational() => return Ok(response),
            StatusCode::NOT_FOUND => Exit::Unknown,
            StatusCode::FORBIDDEN => Exit::Unreachable,
            _ => Exit::Unwell,
        };
        Err(Failure(exit, String::from_utf8_lossy(&whole(response).await?).into_owned()))
    }

    fn unreachable(&self, error: &std::io::Error) -> Failure {
        let socket = self.own().join(socket::NAME);
        let socket = socket.display();
        let advice = "see `systemctl status holdfast`";
        let why = match error.kind() {
            ErrorKind::PermissionDenied => "only root may talk to the agent; use sudo".into(),
            ErrorKind::ConnectionRefused => format!("the agent is not running: nothing listens at {socket}; {advice}"),
            ErrorKind::NotFound => {
                format!("the agent is not running: there is no {socket}; {advice}, or give its --root-dir")
            }
            _ => format!("cannot reach the agent at {socket}: {error}"),
        };
        Failure(Exit::Unreachable, why)
    }
}

pub fn decode<T: DeserializeOwned>(answer: &[u8]) -> Result<T, Failure> {
    let strange = |error| format!("cannot read the agent's answer: {error}; after an upgrade, restart the agent");
    Ok(serde_json::from_slice(answer).map_err(strange)?)
}

async fn whole(response: Response<Incoming>) -> Result<Bytes, Failure> {
    Ok(response.into_body().collect().await.map_err(lost)?.to_bytes())
}

/// The failure for a connection that breaks.
pub fn lost(error: hyper::Error) -> Failure {
    Failure(Exit::Unreachable, format!("lost the connection to the agent: {}", explain(&error)))
}
