//! A body on its way through. Nothing is read ahead of what is written, so a slow reader costs one window.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body as _, Frame, Incoming, SizeHint};
use tokio::runtime::Handle;
use tokio::time::{Sleep, sleep, timeout};

use crate::front::{STALL, Visit};
use crate::pool::Lease;

/// How long, and for how many bytes, a request's body is read on after nobody wants it.
const LINGER: (Duration, usize) = (Duration::from_secs(5), 4 << 20);

pub type Ending = Pin<Box<dyn Future<Output = io::Result<()>> + Send>>;

/// It is moved many times for each request, so what is seldom there is boxed.
#[derive(Default)]
pub struct Body {
    first: Option<Box<Frame<Bytes>>>,
    rest: Option<Incoming>,
    /// Whether a long wait for the next piece is an error, and the wait that is going on.
    is_impatient: bool,
    wait: Option<Pin<Box<Sleep>>>,
    lingers: bool,
    ending: Option<Ending>,
    pub(crate) lease: Option<Lease>,
    pub(crate) visit: Option<Visit>,
    held: Vec<Box<dyn Send>>,
}

impl From<Incoming> for Body {
    fn from(rest: Incoming) -> Self {
        let mut body = Self::default();
        body.rest = Some(rest).filter(|it| !it.is_end_stream());
        body
    }
}

impl Drop for Body {
    /// An HTTP/2 stream that is left unread is reset after its answer, and some clients then lose the answer.
    fn drop(&mut self) {
        let Some(mut rest) = self.rest.take_if(|_| self.lingers).map(Self::from) else { return };
        let Ok(runtime) = Handle::try_current() else { return };
        runtime.spawn(timeout(LINGER.0, async move {
            let mut passed = 0;
            while passed <= LINGER.1
                && let Some(Ok(frame)) = rest.next().await
            {
                passed += frame.data_ref().map_or(0, Bytes::len);
            }
        }));
    }
}

impl Body {
    pub fn of(bytes: impl Into<Bytes>) -> Self {
        let mut body = Self::default();
        body.first = Some(bytes.into()).filter(|it| !it.is_empty()).map(|it| Box::new(Frame::data(it)));
        body
    }

    pub fn is_empty(&self) -> bool {
        self.is_end_stream()
    }

    pub fn length(&self) -> Option<u64> {
        self.size_hint().exact()
    }

    /// Keeps something until the body has passed, or is given up.
    pub fn hold(&mut self, thing: impl Send + 'static) {
        self.held.push(Box::new(thing));
    }

    pub(crate) fn of_caller(rest: Incoming, is_http2: bool) -> Self {
        let mut body = Self::from(rest);
        (body.is_impatient, body.lingers) = (true, is_http2);
        body
    }

    /// Once this is ready, the body ends at its next pause: as if it were whole, or with the error.
    pub fn end_when(&mut self, ending: Ending) {
        self.ending = Some(ending);
    }

    /// Waits for the first piece, so that a server which fails before it can be passed over.
    pub async fn begin(&mut self) -> io::Result<()> {
        self.first = self.next().await.transpose()?.map(Box::new);
        Ok(())
    }

    pub async fn whole(&mut self, limit: usize) -> io::Result<Bytes> {
        let mut all = Vec::new();
        while let Some(frame) = self.next().await {
            all.extend_from_slice(&frame?.into_data().unwrap_or_default());
            if all.len() > limit {
                return Err(io::Error::other(format!("the body is past the limit of {limit} bytes")));
            }
        }
        Ok(all.into())
    }

    async fn next(&mut self) -> Option<io::Result<Frame<Bytes>>> {
        std::future::poll_fn(|cx| Pin::new(&mut *self).poll_frame(cx)).await
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        if let Some(frame) = this.first.take() {
            return Poll::Ready(Some(Ok(*frame)));
        }
        let Some(rest) = &mut this.rest else { return Poll::Ready(None) };
        if let Poll::Ready(frame) = Pin::new(&mut *rest).poll_frame(cx) {
            this.wait = None;
            if frame.is_none() || rest.is_end_stream() {
                this.rest = None;
            }
            return Poll::Ready(frame.map(|it| it.map_err(io::Error::other)));
        }
        let is_late =
            this.is_impatient && this.wait.get_or_insert_with(|| Box::pin(sleep(STALL))).as_mut().poll(cx).is_ready();
        let end = match &mut this.ending {
            _ if is_late => Err(io::ErrorKind::TimedOut.into()),
            Some(ending) => std::task::ready!(ending.as_mut().poll(cx)),
            None => return Poll::Pending,
        };
        this.rest = None;
        Poll::Ready(end.err().map(Err))
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_none() && self.rest.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let first = self.first.as_ref().map_or(Some(0), |it| it.data_ref().map(|it| it.len() as u64));
        let rest = self.rest.as_ref().map_or(Some(0), |it| it.size_hint().exact());
        first.zip(rest).map_or_else(SizeHint::default, |(first, rest)| SizeHint::with_exact(first + rest))
    }
}
