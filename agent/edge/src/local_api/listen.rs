//! Takes pods' connections and requests, and decides who answers each.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use holdfast_core::edge::local_api::identity::{Credential, Identity};
use holdfast_core::edge::local_api::offline::Failure;
use holdfast_core::edge::local_api::request::{self, Verb};
use holdfast_host::http_client::dial::Io;
use holdfast_server::reply::Reply;
use http::header::{ACCEPT, AUTHORIZATION, CONNECTION, UPGRADE};
use http::{HeaderValue, Method, Request};
use http_body_util::BodyExt;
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
    loop {
        let Ok((stream, from)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        peers.retain(|_, (peer, _)| peer.strong_count() > 0);
        let (known, connections) =
            peers.entry(from.ip()).or_insert_with(|| (Weak::new(), Arc::new(Semaphore::new(MAX_CONNECTIONS))));
        let peer = known.upgrade().unwrap_or_else(|| Arc::new(Arc::new(Semaphore::new(MAX_REQUESTS))));
        *known = Arc::downgrade(&peer);
        if let (Ok(place), Some(tls)) = (connections.clone().try_acquire_owned(), tls.borrow().clone()) {
            let local = local.clone();
            tokio::spawn(async move { (talk(local, stream, tls, peer).await, place) });
        }
    }
}

async fn talk(local: Arc<LocalApi>, stream: TcpStream, tls: Arc<ServerConfig>, peer: Peer) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    // A pod whose network is taken away never closes.
    setsockopt(&stream, sockopt::KeepAlive, &true).ok()?;
    setsockopt(&stream, sockopt::TcpKeepIdle, &60).ok()?;
    let stream = timeout(GREETING, Box::pin(TlsAcceptor::from(tls).accept(stream))).await.ok()?;
    let stream = stream.inspect_err(|error| tracing::debug!("a pod's TLS handshake failed: {error}")).ok()?;
    let service = hyper::service::service_fn(move |request| {
        let answer = Box::pin(answer(local.clone(), peer.clone(), request));
        async { Ok::<_, Infallible>(answer.await.unwrap_or_else(|failure| offline::reply(failure.answer(), None))) }
    });
    if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.max_header_list_size(MAX_HEAD as u32).max_send_buf_size(64 << 10);
        // As `Io`, it shares one copy of the HTTP/2 server with the tunnel.
        return http.serve_connection(TokioIo::new(Box::new(stream) as Io), service).await.ok();
    }
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(MAX_HEAD);
    http.serve_connection(TokioIo::new(stream), service).with_upgrades().await.ok()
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
    match view {
        Some(view) => Box::pin(confine::apply(call, view, reply?)).await,
        None => reply,
    }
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
