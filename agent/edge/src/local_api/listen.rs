//! Takes pods' connections and requests, and decides who answers each.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use holdfast_core::edge::local_api::identity::{Credential, Identity};
use holdfast_core::edge::local_api::offline::Failure;
use holdfast_core::edge::local_api::request::{self, Verb};
use holdfast_host::http_client::dial::Io;
use holdfast_server::reply::Reply;
use http::header::{ACCEPT, AUTHORIZATION, CONNECTION, UPGRADE};
use http::{HeaderValue, Method, Request};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use nix::sys::socket::{setsockopt, sockopt};
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::{LocalApi, confine, offline, online};
use crate::sockets::Duty;

/// Both limits are for each calling address, so that no pod can lock another out.
const MAX_CONNECTIONS: usize = 128;
const MAX_REQUESTS: usize = 512;
const MAX_HEAD: usize = 128 << 10;
const GREETING: Duration = Duration::from_secs(15);
const IDLE: Duration = Duration::from_secs(120);

/// Each connection from one address holds this.
type Peer = Arc<Arc<Semaphore>>;

/// One request. It counts against its address until this is dropped.
pub struct Call {
    pub local: Arc<LocalApi>,
    pub caller: Identity,
    pub request: request::Request,
    _place: (OwnedSemaphorePermit, Peer),
}

pub async fn serve(local: Arc<LocalApi>, listener: TcpListener, tls: watch::Receiver<Option<Arc<ServerConfig>>>) {
    let mut peers = BTreeMap::<IpAddr, (Weak<Arc<Semaphore>>, Arc<Semaphore>)>::new();
    let mut duty = local.drain.duty();
    while let Some(accepted) = duty.unless_ending(listener.accept()).await {
        let Ok((stream, from)) = accepted else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        peers.retain(|_, (peer, _)| peer.strong_count() > 0);
        let (known, connections) =
            peers.entry(from.ip()).or_insert_with(|| (Weak::new(), Arc::new(Semaphore::new(MAX_CONNECTIONS))));
        let peer = known.upgrade().unwrap_or_else(|| Arc::new(Arc::new(Semaphore::new(MAX_REQUESTS))));
        *known = Arc::downgrade(&peer);
        if let (Ok(place), Some(tls)) = (connections.clone().try_acquire_owned(), tls.borrow().clone()) {
            let (local, duty) = (local.clone(), duty.clone());
            tokio::spawn(async move { (talk(local, stream, tls, peer, duty).await, place) });
        }
    }
}

async fn talk(
    local: Arc<LocalApi>,
    stream: TcpStream,
    tls: Arc<ServerConfig>,
    peer: Peer,
    mut duty: Duty,
) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    // A pod whose network is taken away never closes.
    setsockopt(&stream, sockopt::KeepAlive, &true).ok()?;
    setsockopt(&stream, sockopt::TcpKeepIdle, &60).ok()?;
    let stream = timeout(GREETING, Box::pin(TlsAcceptor::from(tls).accept(stream))).await.ok()?;
    let stream = stream.inspect_err(|error| tracing::debug!("a pod's TLS handshake failed: {error}")).ok()?;
    let (asked, mut has_asked) = watch::channel(());
    // A caller cannot tell that a new connection was closed before its request, so that one is waited for.
    let ending = async move { (duty.ending().await, has_asked.changed().await, duty).2 };
    let service = hyper::service::service_fn(move |request| {
        asked.send_replace(());
        let answer = Box::pin(answer(local.clone(), peer.clone(), request));
        async { Ok::<_, Infallible>(answer.await.unwrap_or_else(|failure| offline::reply(failure.answer(), None))) }
    });
    if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.max_header_list_size(MAX_HEAD as u32).max_send_buf_size(64 << 10);
        // As `Io`, it shares one copy of the HTTP/2 server with the tunnel.
        let connection = http.serve_connection(TokioIo::new(Box::new(stream) as Io), service);
        return close_when(ending, connection, http2::Connection::graceful_shutdown).await.ok();
    }
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(MAX_HEAD);
    let connection = http.serve_connection(TokioIo::new(stream), service).with_upgrades();
    close_when(ending, connection, http1::UpgradeableConnection::graceful_shutdown).await.ok()
}

/// It is boxed, as the compiler cannot tell otherwise that hyper's connections may be sent.
fn close_when<C: Future<Output = hyper::Result<()>> + Send + 'static>(
    ending: impl Future<Output = Duty> + Send + 'static,
    connection: C,
    close: fn(Pin<&mut C>),
) -> BoxFuture<'static, hyper::Result<()>> {
    Box::pin(async move {
        let mut connection = pin!(connection);
        let _duty = tokio::select! {
            outcome = &mut connection => return outcome,
            duty = ending => duty,
        };
        close(connection.as_mut());
        connection.await
    })
}

/// A watch never ends by itself, and its caller resumes it.
fn until_the_stop(reply: Reply, mut duty: Duty) -> Reply {
    reply.map(|body| {
        StreamBody::new(BodyStream::new(body).take_until(async move { duty.ending().await })).boxed_unsync()
    })
}

async fn answer(local: Arc<LocalApi>, peer: Peer, mut http: Request<Incoming>) -> Result<Reply, Failure> {
    let place = Arc::clone(&*peer).try_acquire_owned().map_err(|_| Failure::Busy(MAX_REQUESTS))?;
    if http.method() == Method::CONNECT || !http.uri().path().starts_with('/') {
        return Err(Failure::Bad("a request must name a path"));
    }
    let upgrade = http.headers().get(UPGRADE).cloned();
    // The caller is who the API server will take it for, so this comes first.
    holdfast_http::drop_hop_headers(http.headers_mut());
    let headers = http.headers();
    let credential =
        Credential::of_headers(&Vec::from_iter(headers.get_all(AUTHORIZATION).iter().map(|it| it.as_bytes())));
    let account = local.tenants.account(&credential);
    let acting = headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
    let caller =
        Identity::new(credential, account, acting.filter(|(name, _)| name.starts_with("impersonate-")).collect());
    let mut request = read(&http);
    let mut view = None;
    if local.has_sites && request.is_for_endpoints() {
        view = Some(confine::prepare(&local, &request, &mut http)?);
        request = read(&http);
    }
    if let Some(protocol) = upgrade {
        request.verb = Verb::Passing;
        http.headers_mut().extend([(CONNECTION, HeaderValue::from_static("Upgrade")), (UPGRADE, protocol)]);
    }
    if request.verb == Verb::Write && local.uplink.is_down() {
        // An answer that comes before the request has ended resets its stream, and some clients then show only that.
        let _ = timeout(GREETING, async { while let Some(Ok(_)) = http.body_mut().frame().await {} }).await;
        return Err(Failure::Write);
    }
    // A write that was on its way when the link failed may have been made.
    let may_fall_back = request.verb != Verb::Write;
    let call = Arc::new(Call { local, caller, request, _place: (place, peer) });
    let reply = match online::answer(&call, http).await {
        Err(Failure::Broken(_)) if may_fall_back && call.local.uplink.is_down() => offline::answer(call.clone()).await,
        outcome => outcome,
    };
    let duty = (call.request.verb == Verb::Watch).then(|| call.local.drain.duty());
    let reply = match view {
        Some(view) => Box::pin(confine::apply(call, view, reply?)).await?,
        None => reply?,
    };
    Ok(match duty {
        Some(duty) => until_the_stop(reply, duty),
        None => reply,
    })
}

fn read(http: &Request<Incoming>) -> request::Request {
    let accept = http.headers().get(ACCEPT).map_or(&[][..], HeaderValue::as_bytes);
    let uri = http.uri();
    request::Request::parse(
        http.method().as_str(),
        uri.path(),
        uri.query().unwrap_or_default(),
        &String::from_utf8_lossy(accept),
    )
}
