//! Ports and their connections, bounded in number, size and time.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use holdfast_host::http_client::dial::Io;
use holdfast_host::task::{Complaint, lock};
use http::{Request, StatusCode};
use hyper::body::{Body, Incoming};
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn6, sockopt};
use rustls::pki_types::CertificateDer;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::reply::{Refusal, Reply};
use super::tls::Tls;

const MAX_CONNECTIONS: usize = 512;
/// Those that last leave the port's own places to short requests, and each kind leaves room for the other.
pub static FOLLOWERS: Lasting = Lasting::new("followed logs", 1024);
pub static STREAMS: Lasting = Lasting::new("exec, attach and port-forward streams", 512);
/// A request's line and headers.
const MAX_HEAD: usize = 128 << 10;
/// No route reads a body, but some callers send a small one.
const MAX_BODY: u64 = 64 << 10;
/// From accepting a connection to the end of its first request's head.
const GREETING: Duration = Duration::from_secs(15);
/// The wait for each later request's head.
const IDLE: Duration = Duration::from_secs(90);
/// From a request to the head of its answer.
const THINKING: Duration = Duration::from_secs(120);
/// From a request to the end of its answer, as with a log that is followed.
const ANSWERING: Duration = Duration::from_secs(4 * 3600);

/// One connection. It counts against a limit for as long as this is held.
pub struct Caller {
    /// The certificates that it showed, which nobody has judged yet.
    pub chain: Vec<CertificateDer<'static>>,
    place: Mutex<Place>,
}

enum Place {
    Port { _permit: OwnedSemaphorePermit },
    Lasting { _permit: SemaphorePermit<'static> },
}

/// The places for one kind of request that may last for hours.
pub struct Lasting {
    name: &'static str,
    most: usize,
    places: Semaphore,
}

impl Lasting {
    const fn new(name: &'static str, most: usize) -> Self {
        Self { name, most, places: Semaphore::const_new(most) }
    }
}

impl Caller {
    /// Gives up its place at the port for one of these.
    pub fn stay(&self, kind: &'static Lasting) -> Result<(), Refusal> {
        let full =
            |_| Refusal(StatusCode::TOO_MANY_REQUESTS, format!("the node has {} {} already", kind.most, kind.name));
        *lock(&self.place) = Place::Lasting { _permit: kind.places.try_acquire().map_err(full)? };
        Ok(())
    }
}

pub async fn bind(address: SocketAddr, purpose: &str) -> io::Result<TcpListener> {
    // As in Go, either family's wildcard stands for both, where the host has both.
    let listener = match address.ip().is_unspecified().then(|| both_families(address.port())) {
        Some(Ok(listener)) => TcpListener::from_std(listener),
        _ => TcpListener::bind(address).await,
    };
    listener.map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("cannot listen on {address} for {purpose}: {error}; is a kubelet running?"),
        )
    })
}

fn both_families(port: u16) -> nix::Result<std::net::TcpListener> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket::socket(AddressFamily::Inet6, SockType::Stream, flags, None)?;
    socket::setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
    socket::setsockopt(&socket, sockopt::ReuseAddr, &true)?;
    socket::bind(
        socket.as_raw_fd(),
        &SockaddrIn6::from(std::net::SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, port, 0, 0)),
    )?;
    socket::listen(&socket, socket::Backlog::MAXCONN)?;
    Ok(socket.into())
}

/// What decides how long a connection may stay.
#[derive(Default)]
struct Visit {
    asked: Notify,
    /// It has had an answer other than a refusal.
    is_welcome: AtomicBool,
    dismissed: Notify,
}

impl Visit {
    async fn over(&self) {
        let patience = async {
            let mut limit = GREETING;
            while timeout(limit, self.asked.notified()).await.is_ok() {
                limit = ANSWERING;
            }
        };
        tokio::select! {
            () = patience => {}
            () = self.dismissed.notified() => {}
        }
    }
}

/// Serves a port for ever. When it is full, the oldest stranger makes way, or else anyone could lock the cluster out.
pub async fn serve<F>(
    listener: TcpListener,
    tls: Option<Arc<Tls>>,
    answer: impl Fn(Arc<Caller>, Request<Incoming>) -> F + Clone + Send + Sync + 'static,
) where
    F: Future<Output = Result<Reply, Refusal>> + Send + 'static,
{
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut strangers = VecDeque::<Weak<Visit>>::new();
    let port = listener.local_addr().map_or(0, |it| it.port());
    let mut complaint = Complaint::default();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        strangers.retain(|it| it.upgrade().is_some_and(|it| !it.is_welcome.load(Ordering::Relaxed)));
        if places.available_permits() == 0 {
            complaint.raise(format!("port {port} is full, with {MAX_CONNECTIONS} connections"));
            strangers.pop_front().and_then(|it| it.upgrade()).inspect(|it| it.dismissed.notify_one());
        }
        let Ok(place) = places.clone().acquire_owned().await else { return };
        let tls = tls.clone();
        let answer = answer.clone();
        let visit = Arc::<Visit>::default();
        strangers.push_back(Arc::downgrade(&visit));
        tokio::spawn(async move {
            let talk = async {
                let (io, chain) = greet(stream, tls).await?;
                let caller = Arc::new(Caller { chain, place: Mutex::new(Place::Port { _permit: place }) });
                let visit = visit.clone();
                let service = hyper::service::service_fn(move |request: Request<Incoming>| {
                    let size = request.body().size_hint().lower();
                    bounded(visit.clone(), size, Box::pin(answer(caller.clone(), request)))
                });
                let mut http = hyper::server::conn::http1::Builder::new();
                http.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(MAX_HEAD);
                http.serve_connection(TokioIo::new(io), service).with_upgrades().await.ok()
            };
            tokio::select! {
                () = visit.over() => {}
                _ = talk => {}
            }
        });
    }
}

async fn greet(stream: TcpStream, tls: Option<Arc<Tls>>) -> Option<(Io, Vec<CertificateDer<'static>>)> {
    stream.set_nodelay(true).ok()?;
    // A caller behind a dead link never closes, and a quiet log would hold its place for hours.
    socket::setsockopt(&stream, sockopt::KeepAlive, &true).ok()?;
    socket::setsockopt(&stream, sockopt::TcpKeepIdle, &60).ok()?;
    let Some(tls) = tls else { return Some((Box::new(stream), Vec::new())) };
    let stream = Box::pin(tls.acceptor().await?.accept(stream)).await;
    let stream = stream.inspect_err(|error| tracing::debug!("a caller's TLS handshake failed: {error}")).ok()?;
    let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
    Some((Box::new(stream), chain))
}

async fn bounded(
    visit: Arc<Visit>,
    size: u64,
    answer: impl Future<Output = Result<Reply, Refusal>>,
) -> Result<Reply, Infallible> {
    visit.asked.notify_one();
    let outcome = if size > MAX_BODY {
        Err(Refusal(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is larger than the limit of {MAX_BODY} bytes")))
    } else {
        let late = |_| Err(Refusal(StatusCode::GATEWAY_TIMEOUT, format!("no answer within {THINKING:?}")));
        timeout(THINKING, answer).await.unwrap_or_else(late)
    };
    visit.is_welcome.fetch_or(outcome.is_ok(), Ordering::Relaxed);
    Ok(outcome.unwrap_or_else(Refusal::into_reply))
}
