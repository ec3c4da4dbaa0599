//! The server's end. It uses h2 without hyper, which would add two tasks and a queue for each node, and would not
//! reset a stalled stream that is dropped.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use h2::client::{Connection, SendRequest};
use h2::{Ping, Reason, RecvStream, SendStream};
use holdfast_formats::Invalid;
use http::Request;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{sleep, timeout};

use super::{HTTP2_STREAMS, MAX_HEAD, Refusal, WELCOME, WINDOW, hear, say};
use crate::{Error, Io};

/// Between pings, and for each one's answer. The node pings more often; these only clear a dead tunnel away.
const SILENCE: Duration = Duration::from_secs(60);

/// Opens streams to one node.
#[derive(Clone)]
pub struct Opener(SendRequest<Bytes>);

/// Streams move only while [`Self::run`] does, and all fail when this is dropped.
pub struct Driver(Box<Connection<Io, Bytes>>);

/// Hears the node's name, and tells it what `judge` makes of that.
pub async fn admit(
    mut io: Io,
    judge: impl FnOnce(&str) -> Result<(), Invalid>,
) -> Result<(String, Opener, Driver), Error> {
    let name = hear(&mut io).await?;
    let verdict = judge(&name);
    let told = say(&mut io, &verdict.as_ref().map_or_else(Invalid::to_string, |()| WELCOME.into())).await;
    verdict?;
    told?;
    let mut http = h2::client::Builder::new();
    http.initial_window_size(WINDOW).initial_connection_window_size(WINDOW * HTTP2_STREAMS);
    http.enable_push(false).max_header_list_size(MAX_HEAD).max_send_buffer_size(64 << 10);
    let (sender, connection) = http.handshake(io).await?;
    Ok((name, Opener(sender), Driver(Box::new(connection))))
}

impl Driver {
    /// Returns why the tunnel ended.
    pub async fn run(mut self) -> String {
        let pings = self.0.ping_pong();
        let silent = async {
            let Some(mut pings) = pings else { return std::future::pending().await };
            loop {
                sleep(SILENCE).await;
                if !matches!(timeout(SILENCE, pings.ping(Ping::opaque())).await, Ok(Ok(_))) {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            end = &mut *self.0 => end.map_or_else(|error| error.to_string(), |()| "the node closed it".into()),
            () = silent => "it answers no ping".into(),
        }
    }
}

impl Opener {
    /// The outer error says that the tunnel has failed, and the inner one is the node's answer.
    pub async fn open(self, target: &str) -> Result<Result<Io, Refusal>, Error> {
        let request = Request::connect(target).body(())?;
        let exchange = async {
            let (response, send) = self.0.ready().await?.send_request(request, false)?;
            Ok::<_, h2::Error>((response.await?, send))
        };
        let (response, send) = exchange.await?;
        if !response.status().is_success() {
            return Ok(Err(Refusal::of_response(&response)));
        }
        Ok(Ok(Box::new(Channel { send, receive: response.into_body(), unread: Bytes::new() })))
    }
}

/// One stream. Dropping it before both ways have ended resets it.
struct Channel {
    send: SendStream<Bytes>,
    receive: RecvStream,
    unread: Bytes,
}

impl AsyncRead for Channel {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            match ready!(self.receive.poll_data(cx)) {
                Some(Ok(bytes)) => self.unread = bytes,
                Some(Err(error)) if error.reason() != Some(Reason::NO_ERROR) => {
                    return Poll::Ready(Err(io::Error::other(error)));
                }
                _ => return Poll::Ready(Ok(())),
            }
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(length));
        // This fails only for a stream that has gone, which the next read reports.
        let _ = self.receive.flow_control().release_capacity(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Channel {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if bytes.is_empty() {
            return Poll::Ready(Ok(0));
        }
        self.send.reserve_capacity(bytes.len());
        while self.send.capacity() == 0 {
            ready!(self.send.poll_capacity(cx)).ok_or(io::ErrorKind::BrokenPipe)?.map_err(io::Error::other)?;
        }
        let length = self.send.capacity().min(bytes.len());
        self.send.send_data(Bytes::copy_from_slice(&bytes[..length]), false).map_err(io::Error::other)?;
        Poll::Ready(Ok(length))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.send.send_data(Bytes::new(), true).map_err(io::Error::other))
    }
}
