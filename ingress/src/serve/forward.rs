//! Sends a request to an endpoint, and again where that is asked for or safe, within the route's time.

use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use holdfast_proxy::{Body, Failure};
use http::uri::Authority;
use http::{Request, Response, StatusCode};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::request::Refusal;
use super::{DIALS, Routing};
use crate::table::Route;

/// The largest body that is kept for a retry.
const MAX_KEPT: usize = 64 << 10;
const LATE: Refusal = (StatusCode::GATEWAY_TIMEOUT, "the backend has not answered in time");

pub struct Forward<'a> {
    pub routing: &'a Routing,
    pub route: &'a Route,
    pub authority: &'a Authority,
    pub session: Option<&'a str>,
}

/// The time runs from the end of the request, so that an upload may be slow.
async fn expiry(limit: Option<Duration>, uploaded: Option<oneshot::Receiver<()>>) -> std::io::Result<()> {
    if let Some(uploaded) = uploaded {
        let _ = uploaded.await;
    }
    match limit {
        Some(limit) => sleep(limit).await,
        None => pending().await,
    }
    Err(std::io::ErrorKind::TimedOut.into())
}

/// The request's head, with this body.
fn copy(request: &Request<Body>, body: Body) -> Box<Request<Body>> {
    let mut copy = Box::new(Request::new(body));
    (*copy.method_mut(), *copy.uri_mut(), *copy.headers_mut()) =
        (request.method().clone(), request.uri().clone(), request.headers().clone());
    copy
}

impl Forward<'_> {
    pub async fn send(&self, request: &mut Request<Body>) -> Result<Response<Body>, Refusal> {
        let body = request.body_mut();
        let (kept, uploaded) = if body.is_empty() {
            (Some(Bytes::new()), None)
        } else if self.route.retries > 0 && body.length().is_some_and(|it| it <= MAX_KEPT as u64) {
            (
                Some(
                    body.whole(MAX_KEPT)
                        .await
                        .map_err(|_| (StatusCode::BAD_REQUEST, "the request's body has not come whole"))?,
                ),
                None,
            )
        } else {
            let (uploading, uploaded) = oneshot::channel::<()>();
            body.hold(uploading);
            (None, Some(uploaded))
        };
        let mut expiry = Box::pin(expiry(self.route.timeout, uploaded));
        let mut attempts = pin!(self.attempts(request, kept));
        let mut response = tokio::select! {
            biased;
            outcome = &mut attempts => outcome?,
            _ = &mut expiry => return Err(LATE),
        };
        response.body_mut().end_when(expiry);
        Ok(response)
    }

    /// Unless its body is `kept`, a request goes to another endpoint only after one that was never reached.
    async fn attempts(&self, original: &mut Request<Body>, kept: Option<Bytes>) -> Result<Response<Body>, Refusal> {
        let mut failed = Vec::new();
        let mut retries = if kept.is_some() { self.route.retries } else { 0 };
        let mut request = {
            let body = kept.clone().map_or_else(|| std::mem::take(original.body_mut()), Body::of);
            copy(original, body)
        };
        loop {
            let endpoint = self.routing.choose(&self.route.targets, self.session, &failed);
            let endpoint = endpoint.ok_or((StatusCode::SERVICE_UNAVAILABLE, "no endpoint is ready"))?;
            let outcome = {
                let sent = pin!(endpoint.pool.send(request, self.authority));
                match self.route.try_timeout.filter(|_| kept.is_some()) {
                    Some(limit) => timeout(limit, sent).await,
                    None => Ok(sent.await),
                }
            };
            let repeat = || kept.clone().map(|it| copy(original, Body::of(it)));
            let may_go_on = failed.len() + 1 < DIALS;
            let (last, again) = match outcome {
                Ok(Ok(response)) if !response.status().is_server_error() => return Ok(response),
                Ok(Ok(response)) => (Ok(response), None),
                Ok(Err(Failure { why, unsent })) => {
                    tracing::debug!("{}: {why}", self.authority);
                    let status =
                        if unsent.is_some() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::BAD_GATEWAY };
                    // A connection that was kept may close just as a request goes out.
                    let again = unsent.or_else(|| repeat().filter(|it| it.method().is_idempotent()));
                    (Err((status, "the backend cannot be reached")), again.filter(|_| may_go_on))
                }
                Err(_) => (Err(LATE), None),
            };
            failed.push(endpoint.address);
            request = match (again, repeat()) {
                (Some(again), _) => again,
                (None, Some(copy)) if retries > 0 => {
                    retries -= 1;
                    copy
                }
                _ => return last,
            };
        }
    }
}
