//! exec, attach and port-forward. The runtime speaks SPDY and the older WebSocket protocols itself: the upgrade is
//! relayed to the URL that it gives, and after that only bytes.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use holdfast_core::model::Pod;
use holdfast_core::server::Query;
use holdfast_core::server::route::{self, Channels, PodName, Stream};
use holdfast_cri::{Runtime, label, spdy};
use holdfast_formats::access::TOKEN_PROTOCOL;
use holdfast_host::http_client::{Error, dial};
use holdfast_proto::cri;
use http::header::{CONNECTION, HOST, ORIGIN, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use http::request::Builder;
use http::{HeaderMap, Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::Handles;
use super::listen::Caller;
use super::pods;
use super::reply::{Body, Refusal, Reply};
use super::websocket::{self, Protocol};

/// Closing a socket with unread input resets it, and the caller would lose the end of the output.
const LINGER: Duration = Duration::from_secs(30);
pub(crate) const BUFFER: usize = 16 << 10;

pub fn is_websocket(headers: &HeaderMap) -> bool {
    headers.get(UPGRADE).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// The protocols that a WebSocket offers.
pub fn protocols(headers: &HeaderMap) -> Vec<&str> {
    let lists = headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|it| it.to_str().ok());
    lists.flat_map(|list| list.split(',')).map(str::trim).collect()
}

pub async fn answer(
    handles: &Handles,
    pod: PodName<'_>,
    stream: Stream<'_>,
    query: &Query,
    mut request: Request<Incoming>,
    caller: Option<Arc<Caller>>,
) -> Result<Reply, Refusal> {
    let pod = pods::find(handles, pod)?.pod;
    if !request.headers().contains_key(UPGRADE) {
        return Err(Refusal::bad("Upgrade request required"));
    }
    let translated = Protocol::offered(request.headers(), stream);
    let accepted = translated.map(|it| it.accept(request.headers())).transpose()?;
    let names_ports = is_websocket(request.headers()) && translated.is_none();
    let (url, channels) = prepare(&handles.runtime, &pod, stream, query, names_ports).await?;
    let unreachable = |why| Refusal(StatusCode::BAD_GATEWAY, format!("the runtime's streaming server: {why}"));
    let upgrade = translated.map_or_else(|| repeated(&request), over_spdy);
    let mut response = forward(&url, upgrade).await.map_err(unreachable)?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Ok(response.map(|body| body.map_err(Into::into).boxed_unsync()));
    }
    let outer = hyper::upgrade::on(&mut request);
    let inner = hyper::upgrade::on(&mut response);
    let idle = handles.settings.server.stream_idle_timeout.unwrap_or(Duration::MAX);
    tokio::spawn(async move {
        let _place = caller;
        match tokio::try_join!(outer, inner) {
            Ok((outer, inner)) if translated.is_some() => {
                Box::pin(websocket::relay(outer, inner, channels, idle)).await
            }
            Ok((outer, inner)) => splice(outer, inner, idle).await,
            Err(_) => {}
        }
    });
    Ok(accepted.unwrap_or_else(|| response.map(|_| Body::default())))
}

/// Has the runtime make the stream ready, and gives its URL and a command's channels.
async fn prepare(
    runtime: &Runtime,
    pod: &Pod,
    stream: Stream<'_>,
    query: &Query,
    names_ports: bool,
) -> Result<(String, Option<Channels>), Refusal> {
    let mut client = runtime.client();
    let (Stream::Exec(name) | Stream::Attach(name)) = stream else {
        let port = if names_ports { route::ports(query).map_err(Refusal::bad)? } else { Vec::new() };
        let selector = BTreeMap::from([(label::POD_UID.into(), pod.uid().to_string())]);
        let mut sandboxes = runtime.sandboxes(selector).await.map_err(Refusal::internal)?.into_iter();
        let sandbox = sandboxes.find(|it| it.state() == cri::PodSandboxState::SandboxReady);
        let sandbox = sandbox.ok_or_else(|| Refusal::internal(format!("pod {} is not running", pod.title())))?;
        let request = cri::PortForwardRequest { pod_sandbox_id: sandbox.id, port };
        let answer = runtime.ask("PortForward", client.port_forward(request)).await.map_err(Refusal::internal)?;
        return Ok((answer.url, None));
    };
    let mut channels = Channels::parse(query).map_err(Refusal::bad)?;
    if let Stream::Attach(_) = stream {
        // Whether there is a terminal was settled when the container was made.
        channels.tty = pod.container(name).is_some_and(|it| it.tty);
        channels.stderr &= !channels.tty;
    }
    let Channels { stdin, stdout, stderr, tty } = channels;
    let container_id = running(runtime, pod, name).await?;
    let url = if let Stream::Exec(_) = stream {
        let cmd = query.all("command").map(String::from).collect();
        let request = cri::ExecRequest { container_id, cmd, tty, stdin, stdout, stderr };
        runtime.ask("Exec", client.exec(request)).await.map(|it| it.url)
    } else {
        let request = cri::AttachRequest { container_id, tty, stdin, stdout, stderr };
        runtime.ask("Attach", client.attach(request)).await.map(|it| it.url)
    };
    Ok((url.map_err(Refusal::internal)?, Some(channels)))
}

/// The id of the container's run.
pub(crate) async fn running(runtime: &Runtime, pod: &Pod, name: &str) -> Result<String, Refusal> {
    let selector = [(label::POD_UID.into(), pod.uid().to_string()), (label::CONTAINER_NAME.into(), name.into())];
    let mut runs = runtime.containers(selector.into()).await.map_err(Refusal::internal)?.into_iter();
    let run = runs.find(|it| it.state() == cri::ContainerState::ContainerRunning);
    Ok(run.ok_or_else(|| Refusal::internal(format!("container not found ({name:?})")))?.id)
}

fn over_spdy(protocol: Protocol) -> Builder {
    let upgrade = Request::builder().method(Method::POST).header(CONNECTION, "Upgrade").header(UPGRADE, spdy::UPGRADE);
    upgrade.header("X-Stream-Protocol-Version", protocol.over_spdy())
}

/// With the headers of the upgrade, and none of the caller's credentials.
fn repeated(request: &Request<Incoming>) -> Builder {
    let mut repeated = Request::builder().method(request.method());
    for (name, value) in request.headers().iter().filter(|(name, _)| **name != SEC_WEBSOCKET_PROTOCOL) {
        let is_protocols = ["sec-websocket-", "x-stream-"].iter().any(|start| name.as_str().starts_with(start));
        if is_protocols || [CONNECTION, UPGRADE, ORIGIN].contains(name) {
            repeated = repeated.header(name, value);
        }
    }
    let mut offered = protocols(request.headers());
    offered.retain(|it| !it.starts_with(TOKEN_PROTOCOL));
    if !offered.is_empty() {
        repeated = repeated.header(SEC_WEBSOCKET_PROTOCOL, offered.join(","));
    }
    repeated
}

async fn forward(url: &str, upgrade: Builder) -> Result<Response<Incoming>, Error> {
    let url: Uri = url.parse().map_err(Error::setup)?;
    let request = upgrade
        .uri(url.path_and_query().map_or("/", |it| it.as_str()))
        .header(HOST, url.authority().map_or("", |it| it.as_str()))
        .body(Empty::<Bytes>::new())
        .map_err(Error::setup)?;
    let mut io = dial::connect(&url, None).await?;
    if url.scheme_str() == Some("https") {
        // The runtime signs its own certificate, and named this address over its own socket.
        io = dial::secure(io, &url, None, dial::client_tls(false)?).await?.0;
    }
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(io)).await?;
    tokio::spawn(connection.with_upgrades());
    sender.send_request(request).await.map_err(Error::from)
}

pub async fn splice(caller: Upgraded, runtime: Upgraded, idle: Duration) {
    let (from_caller, to_caller) = tokio::io::split(TokioIo::new(caller));
    let (from_runtime, to_runtime) = tokio::io::split(TokioIo::new(runtime));
    let moved = Notify::new();
    both_ways(pump(from_caller, to_runtime, &moved), pump(from_runtime, to_caller, &moved), &moved, idle).await;
}

/// Runs both directions until the one toward the caller has ended, or nothing has `moved` for `idle`.
pub(crate) async fn both_ways(
    up: impl Future<Output = ()>,
    down: impl Future<Output = ()>,
    moved: &Notify,
    idle: Duration,
) {
    let both = async {
        let mut up = pin!(up);
        let mut down = pin!(down);
        tokio::select! {
            () = &mut up => down.await,
            () = &mut down => drop(timeout(LINGER, up).await),
        }
    };
    tokio::select! {
        () = both => {}
        () = async { while timeout(idle, moved.notified()).await.is_ok() {} } => {}
    }
}

async fn pump(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin, moved: &Notify) {
    let mut buffer = vec![0; BUFFER];
    while let Ok(count @ 1..) = from.read(&mut buffer).await {
        moved.notify_one();
        if to.write_all(&buffer[..count]).await.is_err() || to.flush().await.is_err() {
            break;
        }
    }
    let _ = to.shutdown().await;
}
