//! The node's end. It uses hyper's HTTP/2 server, which the agent already holds.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body_util::Empty;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::Semaphore;

use super::{HTTP2_STREAMS, MAX_HEAD, MAX_STREAMS, Refusal, WELCOME, WINDOW, hear, say};
use crate::{Error, Io, Traffic, explain, splice};

/// A silent tunnel is pinged after this long, which also keeps it in a NAT's table. It is given up when the ping
/// takes as long again.
const SILENCE: Duration = Duration::from_secs(30);

pub async fn greet(io: &mut Io, name: &str) -> Result<(), Error> {
    say(io, name).await?;
    match hear(io).await? {
        answer if answer == WELCOME => Ok(()),
        why => Err(Error::Refused(why)),
    }
}

/// Serves streams until the tunnel ends, and says why it did. `dial` is given each one's target.
pub async fn serve<F>(io: Io, dial: impl Fn(String) -> F) -> String
where
    F: Future<Output = Result<Io, Refusal>> + Send + 'static,
{
    let places = Arc::new(Semaphore::new(MAX_STREAMS as usize));
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        let opened = Box::pin(open(places.clone(), dial(request.uri().to_string()), request));
        async {
            let body = Empty::<Bytes>::new();
            Ok::<_, Infallible>(opened.await.map_or_else(|it| it.response(body), |()| Response::new(body)))
        }
    });
    let mut http = http2::Builder::new(TokioExecutor::new());
    http.timer(TokioTimer::new()).keep_alive_interval(SILENCE).keep_alive_timeout(SILENCE);
    http.initial_stream_window_size(WINDOW).initial_connection_window_size(WINDOW * HTTP2_STREAMS);
    http.max_concurrent_streams(HTTP2_STREAMS).max_header_list_size(MAX_HEAD).max_send_buf_size(64 << 10);
    // Callers give up at will, and many at once must not be taken for an attack.
    http.max_pending_accept_reset_streams(HTTP2_STREAMS as usize).auto_date_header(false);
    match http.serve_connection(TokioIo::new(io), service).await {
        Ok(()) => "the server closed it".into(),
        Err(error) => explain(&error),
    }
}

async fn open(
    places: Arc<Semaphore>,
    target: impl Future<Output = Result<Io, Refusal>>,
    request: Request<Incoming>,
) -> Result<(), Refusal> {
    if request.method() != Method::CONNECT {
        return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "expected CONNECT"));
    }
    let full = |_| Refusal::new(StatusCode::TOO_MANY_REQUESTS, format!("it has its limit of {MAX_STREAMS} streams"));
    let place = places.try_acquire_owned().map_err(full)?;
    let target = target.await?;
    tokio::spawn(async move {
        let _place = place;
        if let Ok(caller) = hyper::upgrade::on(request).await {
            splice(Box::new(TokioIo::new(caller)), target, &Traffic::default()).await;
        }
    });
    Ok(())
}
