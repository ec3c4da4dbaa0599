//! Callers' connections: their limits, and how they end when the proxy does.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use holdfast_http::Stream;
use http::header::{CONNECTION, CONTENT_TYPE, HOST, TRANSFER_ENCODING};
use http::uri::Authority;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::framing::Watched;
use crate::{Body, Lanes};

/// For a handshake, and then for the whole head of the first request.
pub const GREETING: Duration = Duration::from_secs(10);
/// From the end of one request to the end of the next one's head. Go's clients keep a connection for 90 s.
const IDLE: Duration = Duration::from_secs(100);
/// For the next piece of a request's body, and for a caller to take the next piece of an answer.
pub(crate) const STALL: Duration = Duration::from_secs(60);
/// How often a connection's silence is looked at.
const TICK: Duration = Duration::from_secs(2);
/// At the end, a connection is left this long to be told in an answer, as closing it could cross a request.
const NOTICE: Duration = Duration::from_secs(2);
const MAX_STREAMS: u32 = 250;

pub struct Front {
    lanes: Lanes,
    max_head: usize,
    size: u32,
    places: Arc<Semaphore>,
    is_closing: watch::Sender<bool>,
}

/// A connection counts, and is waited for, until every copy of this has gone.
#[derive(Clone)]
pub struct Seat(#[expect(dead_code, reason = "it is only held")] Arc<OwnedSemaphorePermit>);

#[derive(Default)]
struct Activity {
    begun: AtomicU64,
    ended: AtomicU64,
    is_closing: AtomicBool,
    /// An answer has said that the connection is to end.
    dismissed: Notify,
}

/// One request, until its answer has passed.
pub(crate) struct Visit(Arc<Activity>);

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, Relaxed);
    }
}

pub fn plain(status: StatusCode, text: &str) -> Response<Body> {
    let mut response = Response::new(Body::of(format!("{text}\n")));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}

/// What a request names, with any port.
pub fn authority<B>(request: &Request<B>) -> Option<Authority> {
    let named = request.uri().authority().cloned().or_else(|| request.headers().get(HOST)?.as_bytes().try_into().ok());
    named.filter(|it| !it.as_str().contains('@'))
}

/// A name as it is looked up.
pub fn host_name(host: &str) -> String {
    host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase()
}

fn flaw(request: &Request<Incoming>, is_ambiguous: bool) -> Option<&'static str> {
    let codings = request.headers().get_all(TRANSFER_ENCODING).iter();
    let codings =
        codings.fold(None, |before, it| Some(before.is_none() && it.as_bytes().eq_ignore_ascii_case(b"chunked")));
    match codings {
        Some(true) if is_ambiguous => Some("the request has both Content-Length and Transfer-Encoding"),
        Some(false) => Some("Transfer-Encoding must be chunked, once"),
        _ if request.headers().get_all(HOST).iter().nth(1).is_some() => Some("the request has two Host headers"),
        _ if request.method() == Method::CONNECT => Some("CONNECT is not served"),
        _ => None,
    }
}

impl Front {
    /// Past `size` connections, the next ones wait in the kernel's queue.
    pub fn new(lanes: Lanes, size: u32, max_head: usize) -> Arc<Self> {
        Arc::new(Self {
            lanes,
            max_head,
            size,
            places: Arc::new(Semaphore::new(size as usize)),
            is_closing: watch::Sender::new(false),
        })
    }

    pub fn connections(&self) -> usize {
        self.size as usize - self.places.available_permits()
    }

    pub async fn closing(&self) {
        let _ = self.is_closing.subscribe().wait_for(|it| *it).await;
    }

    /// Closes the ports, and waits for the connections to end. Returns how many have not.
    pub async fn close(&self, patience: Duration) -> usize {
        self.is_closing.send_replace(true);
        let ended = async {
            loop {
                sleep(Duration::from_millis(50)).await;
                if self.connections() == 0 {
                    break;
                }
            }
        };
        let _ = timeout(patience, ended).await;
        self.connections()
    }

    /// Gives each connection a task, until the front closes.
    pub fn open<F>(
        self: &Arc<Self>,
        listener: TcpListener,
        talk: impl Fn(TcpStream, SocketAddr, Seat) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output: Send> + Send + 'static,
    {
        tokio::spawn(self.clone().accept(listener, talk));
    }

    async fn accept<F>(self: Arc<Self>, listener: TcpListener, talk: impl Fn(TcpStream, SocketAddr, Seat) -> F + Sync)
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let admit = async |stream: std::net::TcpStream, from: SocketAddr| {
            let seat = Seat(Arc::new(self.places.clone().acquire_owned().await.ok()?));
            let _ = stream.set_nodelay(true);
            let _ = setsockopt(&stream, sockopt::TcpUserTimeout, &(STALL.as_millis() as u32))
                .and_then(|()| setsockopt(&stream, sockopt::KeepAlive, &true))
                .and_then(|()| setsockopt(&stream, sockopt::TcpKeepIdle, &60));
            let lane = self.lanes.next();
            let from = SocketAddr::new(from.ip().to_canonical(), from.port());
            let _inside = lane.enter();
            lane.spawn(talk(TcpStream::from_std(stream).ok()?, from, seat));
            Some(())
        };
        let mut closing = pin!(self.closing());
        loop {
            tokio::select! {
                biased;
                () = &mut closing => break,
                accepted = listener.accept() => match accepted.and_then(|it| Ok((it.0.into_std()?, it.1))) {
                    Ok((stream, from)) => _ = admit(stream, from).await,
                    // Running out of descriptors passes, and trying again at once would spin.
                    Err(_) => sleep(Duration::from_millis(50)).await,
                },
            }
        }
        // Those in the queue would be reset.
        let Ok(listener) = listener.into_std() else { return };
        let queued = Vec::from_iter(std::iter::from_fn(move || listener.accept().ok()));
        for (stream, from) in queued.into_iter().filter(|it| it.0.set_nonblocking(true).is_ok()) {
            admit(stream, from).await;
        }
    }

    /// Serves one connection to its end. An answer with `Connection: close` ends HTTP/2's too.
    pub fn serve<F>(
        &self,
        io: impl Stream + 'static,
        is_http2: bool,
        answer: impl Fn(Request<Body>) -> F + Send + 'static,
    ) -> Pin<Box<dyn Future<Output = ()> + Send>>
    where
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let overseen = Arc::<Activity>::default();
        let watched = Arc::<AtomicBool>::default();
        let activity = overseen.clone();
        let is_ambiguous = watched.clone();
        let closing = self.is_closing.subscribe();
        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            activity.begun.fetch_add(1, Relaxed);
            let visit = Visit(activity.clone());
            let is_last = activity.is_closing.load(Relaxed);
            let is_http2 = request.version() == Version::HTTP_2;
            let answer = match flaw(&request, is_ambiguous.load(Relaxed)) {
                Some(why) => Err(why),
                None => Ok(Box::pin(answer(request.map(|it| Body::of_caller(it, is_http2))))),
            };
            async move {
                let (mut response, is_last) = match answer {
                    Ok(answer) => (answer.await, is_last),
                    Err(why) => (plain(StatusCode::BAD_REQUEST, why), true),
                };
                if is_last && response.status() != StatusCode::SWITCHING_PROTOCOLS {
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                if is_http2 && response.headers_mut().remove(CONNECTION).is_some() {
                    visit.0.dismissed.notify_one();
                }
                response.body_mut().visit = Some(visit);
                Ok::<_, Infallible>(response)
            }
        });
        if is_http2 {
            let mut http = http2::Builder::new(TokioExecutor::new());
            http.timer(TokioTimer::new()).keep_alive_interval(STALL).keep_alive_timeout(STALL / 2);
            http.max_concurrent_streams(MAX_STREAMS)
                .max_header_list_size(self.max_head as u32)
                .max_send_buf_size(64 << 10);
            let connection = Box::pin(http.serve_connection(TokioIo::new(io), service));
            Box::pin(overseen.oversee(connection, closing, |it| it.graceful_shutdown()))
        } else {
            let mut http = http1::Builder::new();
            http.header_read_timeout(None)
                .max_header_size(self.max_head)
                .max_buf_size(self.max_head.max(64 << 10))
                .writev(false);
            let io = TokioIo::new(Watched::new(io, watched));
            let connection = Box::pin(http.serve_connection(io, service).with_upgrades());
            Box::pin(overseen.oversee(connection, closing, |it| it.graceful_shutdown()))
        }
    }
}

impl Activity {
    /// Ready once no request has been under way for as long as is allowed.
    async fn silent(&self, first: Duration, later: Duration) {
        let mut seen = self.begun.load(Relaxed);
        let mut since = Instant::now();
        while since.elapsed() < if seen == 0 { first } else { later } {
            sleep(TICK).await;
            let begun = self.begun.load(Relaxed);
            if begun != seen || begun != self.ended.load(Relaxed) {
                (seen, since) = (begun, Instant::now());
            }
        }
    }

    async fn oversee<C: Future>(
        self: Arc<Self>,
        mut connection: Pin<Box<C>>,
        mut front: watch::Receiver<bool>,
        wind_up: impl FnOnce(Pin<&mut C>),
    ) {
        let closing = async {
            drop(front.wait_for(|it| *it).await);
            self.is_closing.store(true, Relaxed);
            sleep(NOTICE).await;
        };
        let cause = async {
            tokio::select! {
                biased;
                () = self.silent(GREETING, IDLE) => {}
                () = self.dismissed.notified() => {}
                _ = closing => {}
            }
        };
        // The set looks at it only when it is woken, and not each time that the connection is.
        let mut cause = FuturesUnordered::from_iter([cause]);
        tokio::select! {
            biased;
            _ = &mut connection => return,
            _ = cause.next() => wind_up(connection.as_mut()),
        }
        tokio::select! {
            _ = connection => {}
            () = self.silent(TICK, STALL) => {}
        }
    }
}
