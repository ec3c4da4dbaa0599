//! Connections for tonic's `serve_with_incoming`.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use futures_util::Stream;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{UnixListener, UnixStream};
use tonic::transport::server::Connected;

use crate::authority::Rewriter;

/// A socket's clients, which may send any `:authority`. The stream never ends.
pub fn connections(listener: UnixListener) -> impl Stream<Item = io::Result<Connection>> + Send {
    futures_util::stream::unfold(listener, |listener| async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let connection = Connection { stream, rewriter: Rewriter::new(), rewritten: BytesMut::new() };
                    return Some((Ok(connection), listener));
                }
                // Running out of descriptors passes, and trying again at once would spin.
                Err(error) => {
                    tracing::warn!("cannot accept a gRPC connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    })
}

/// One client's connection, whose requests all appear to be for `localhost`.
pub struct Connection {
    stream: UnixStream,
    rewriter: Rewriter,
    rewritten: BytesMut,
}

impl Connected for Connection {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

impl AsyncRead for Connection {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        while this.rewritten.is_empty() {
            let mut space = [0; 4096];
            let mut read = ReadBuf::new(&mut space);
            ready!(Pin::new(&mut this.stream).poll_read(cx, &mut read))?;
            if read.filled().is_empty() {
                break;
            }
            this.rewriter.feed(read.filled(), &mut this.rewritten).map_err(|cause| {
                tracing::warn!("closing a gRPC connection: {cause}");
                io::Error::new(io::ErrorKind::InvalidData, cause)
            })?;
        }
        let length = this.rewritten.len().min(out.remaining());
        out.put_slice(&this.rewritten[..length]);
        this.rewritten.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
