//! Notices a head with both `Content-Length` and `Transfer-Encoding`. hyper drops the first without a word, but
//! a proxy in front of this one may have gone by it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const NAMES: [&[u8]; 2] = [b"content-length:", b"transfer-encoding:"];

/// It cannot tell a head from a body, so its word counts only against a request that is chunked.
#[derive(Default)]
pub struct Scanner {
    /// The start of the present line.
    line: [u8; 18],
    length: usize,
    /// Which names have begun a line since the last blank one.
    seen: [bool; 2],
}

pub struct Watched<T> {
    io: T,
    scanner: Scanner,
    is_ambiguous: Arc<AtomicBool>,
}

impl Scanner {
    /// Takes the next bytes of a connection.
    pub fn finds_both(&mut self, bytes: &[u8]) -> bool {
        let mut found = false;
        for piece in bytes.split_inclusive(|it| *it == b'\n') {
            let taken = piece.len().min(self.line.len() - self.length);
            self.line[self.length..][..taken].copy_from_slice(&piece[..taken]);
            self.length += taken;
            if piece.ends_with(b"\n") {
                let line = &self.line[..std::mem::take(&mut self.length)];
                for (seen, name) in self.seen.iter_mut().zip(NAMES) {
                    let is_named = line.get(..name.len()).is_some_and(|it| it.eq_ignore_ascii_case(name));
                    *seen = is_named || *seen && !matches!(line, b"\n" | b"\r\n");
                }
                found |= self.seen == [true; 2];
            }
        }
        found
    }
}

impl<T> Watched<T> {
    pub fn new(io: T, is_ambiguous: Arc<AtomicBool>) -> Self {
        Self { io, scanner: Scanner::default(), is_ambiguous }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Watched<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buffer))?;
        if self.scanner.finds_both(&buffer.filled()[before..]) {
            self.is_ambiguous.store(true, Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Watched<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        all: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, all)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_names_in_one_head_are_found_however_it_is_cut() {
        for (text, expected) in [
            ("POST / HTTP/1.1\r\nContent-Length: 1\r\nA: b\r\nTRANSFER-ENCODING:chunked\r\n\r\n", true),
            ("POST / HTTP/1.1\ntransfer-encoding: chunked\ncontent-length: 1\n\n", true),
            (
                "POST / HTTP/1.1\r\nContent-Length: 0\r\n\r\nPOST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n",
                false,
            ),
            ("POST / HTTP/1.1\r\nX-Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", false),
        ] {
            for size in 1..=text.len() {
                let mut scanner = Scanner::default();
                assert_eq!(text.as_bytes().chunks(size).any(|it| scanner.finds_both(it)), expected, "{text} by {size}");
            }
        }
    }
}
