//! A stream that bears with simple servers, as Go's HTTP client does.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::dial::Io;

/// Takes a close without TLS's `close_notify` for the end, and holds back an answer that comes before the request.
pub struct Lenient {
    io: Io,
    /// Who waits to read, until the first write.
    early_reader: Option<Waker>,
}

impl Lenient {
    pub fn new(io: Io) -> Self {
        Self { io, early_reader: Some(Waker::noop().clone()) }
    }
}

impl AsyncRead for Lenient {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if let Some(reader) = &mut self.early_reader {
            reader.clone_from(context.waker());
            return Poll::Pending;
        }
        Poll::Ready(match ready!(Pin::new(&mut self.io).poll_read(context, into)) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(()),
            outcome => outcome,
        })
    }
}

impl AsyncWrite for Lenient {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if let Some(reader) = self.early_reader.take() {
            reader.wake();
        }
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
