//! A listening socket for tonic's `serve_with_incoming`.

use std::io;
use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use futures_util::{FutureExt, Stream};
use holdfast_sys::file::{At, if_present, make_folder};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{UnixListener, UnixStream};
use tonic::transport::server::Connected;

use super::authority::Rewriter;
use crate::task::{Complaint, Retry};

/// Listens at `socket`, in place of whatever an earlier run left there. Clients may send any
/// `:authority`. The stream never ends, and on a full or read-only disk it begins once that is mended.
pub fn listen(socket: &Path) -> impl Stream<Item = io::Result<Connection>> + Send + use<> {
    let (socket, mut complaint) = (socket.to_owned(), Complaint::default());
    let mut bind = move || {
        let bound = make_folder(socket.parent().unwrap_or(&socket), 0o750).and_then(|()| {
            if_present(std::fs::remove_file(&socket)).and_then(|_| UnixListener::bind(&socket)).at(&socket)
        });
        bound.inspect_err(|error| complaint.raise(format!("cannot listen yet: {error}"))).ok()
    };
    let mut bound = bind();
    let listener = async move {
        let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(30));
        loop {
            if let Some(listener) = bound.take() {
                return connections(listener);
            }
            retry.pause().await;
            bound = bind();
        }
    };
    listener.flatten_stream()
}

fn connections(listener: UnixListener) -> impl Stream<Item = io::Result<Connection>> + Send {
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
