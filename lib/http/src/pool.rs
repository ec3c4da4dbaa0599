//! The connections to one server that speaks HTTP/2: as many as its streams need, made one at a time.

use std::error::Error;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hyper::body::Body;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::time::Instant;

use crate::Io;

#[derive(Clone, Copy)]
pub struct Tuning {
    /// The most on one connection. One more than the server takes would wait for another to end.
    pub streams: usize,
    /// What may wait for a slow reader. A connection has room for that of every stream, so none can stall another. With
    /// `None`, the streams share hyper's few MiB.
    pub window: Option<u32>,
    pub ping: Option<Ping>,
}

#[derive(Clone, Copy)]
pub struct Ping {
    /// The silence after which one is sent.
    pub after: Duration,
    /// The connection is given up when the answer takes this long.
    pub patience: Duration,
    /// Whether a connection with no stream is pinged too.
    pub when_idle: bool,
}

/// `P` is what the caller knows of a connection's other end.
pub struct Pool<B, P> {
    tuning: Tuning,
    /// Each with the time of its last use.
    open: Mutex<Vec<(Stream<B, P>, Instant)>>,
    dialing: tokio::sync::Mutex<()>,
}

pub struct Connection<B, P> {
    pub sender: http2::SendRequest<B>,
    pub peer: P,
}

/// Counts as one of its connection's streams for as long as it is held. A connection that has left the pool closes when
/// its last stream has ended.
pub type Stream<B, P> = Arc<Connection<B, P>>;

/// What a dial gives, and then what the pool makes of it.
pub enum Dialed<Shared, Single> {
    Http2(Shared),
    /// The server speaks only HTTP/1.1, so the connection is the caller's alone.
    Http1(Single),
}

impl<B, P> Pool<B, P>
where
    B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Unpin + Send + 'static,
{
    pub fn new(tuning: Tuning) -> Self {
        Self { tuning, open: Mutex::default(), dialing: Default::default() }
    }

    fn live(&self) -> MutexGuard<'_, Vec<(Stream<B, P>, Instant)>> {
        let mut all = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|it| !it.0.sender.is_closed());
        all
    }

    pub fn connections(&self) -> usize {
        self.live().len()
    }

    /// Gives no more streams on those to a peer that `is_stale` picks.
    pub fn retire(&self, is_stale: impl Fn(&P) -> bool) {
        self.live().retain(|it| !is_stale(&it.0.peer));
    }

    /// Gives no more streams on any, nor on one that is being made.
    pub async fn retire_all(&self) {
        let _turn = self.dialing.lock().await;
        self.live().clear();
    }

    /// Closes those that have no stream, and have not been given one for this long.
    pub fn trim(&self, spare: Duration) {
        self.live().retain(|(it, used)| Arc::strong_count(it) > 1 || used.elapsed() < spare);
    }

    /// A stream on a connection that has room.
    pub fn free_stream(&self) -> Option<Stream<B, P>> {
        let mut all = self.live();
        let (roomy, used) = all.iter_mut().find(|it| Arc::strong_count(&it.0) <= self.tuning.streams)?;
        *used = Instant::now();
        Some(roomy.clone())
    }

    /// Calls `dial` only if there is no room, even after the dials that others began.
    pub async fn stream<Single, E: From<hyper::Error>>(
        &self,
        dial: impl Future<Output = Result<Dialed<(Io, P), Single>, E>>,
    ) -> Result<Dialed<Stream<B, P>, Single>, E> {
        if let Some(free) = self.free_stream() {
            return Ok(Dialed::Http2(free));
        }
        let _turn = self.dialing.lock().await;
        if let Some(free) = self.free_stream() {
            return Ok(Dialed::Http2(free));
        }
        Ok(match dial.await? {
            Dialed::Http2((io, peer)) => Dialed::Http2(Box::pin(self.add(io, peer)).await?),
            Dialed::Http1(single) => Dialed::Http1(single),
        })
    }

    async fn add(&self, io: Io, peer: P) -> hyper::Result<Stream<B, P>> {
        let Tuning { streams, window, ping } = self.tuning;
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.initial_stream_window_size(window)
            .initial_connection_window_size(window.map(|it| it * (streams as u32 + 1)));
        http.max_send_buf_size(64 << 10).timer(TokioTimer::new());
        if let Some(Ping { after, patience, when_idle }) = ping {
            http.keep_alive_interval(after).keep_alive_timeout(patience).keep_alive_while_idle(when_idle);
        }
        let (sender, driver) = http.handshake(TokioIo::new(io)).await?;
        tokio::spawn(driver);
        let made = Arc::new(Connection { sender, peer });
        self.live().push((made.clone(), Instant::now()));
        Ok(made)
    }
}
