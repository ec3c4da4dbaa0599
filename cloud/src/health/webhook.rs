//! The admission webhooks. They never refuse, and change nothing but what their own caller sent.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use holdfast_controller::listen;
use holdfast_controller::part::lock;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response, StatusCode};
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde::Deserialize;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::time::timeout;

use super::{Health, shield};

/// Two of the largest objects that the API server takes.
const MAX_BODY: usize = 7 << 20;
const PATIENCE: Duration = Duration::from_secs(10);
/// Longer than the API server keeps an idle connection.
const IDLE: Duration = Duration::from_secs(120);

#[derive(Deserialize)]
struct Review {
    request: shield::Request,
}

pub async fn serve(health: Arc<Health>, listener: TcpListener) {
    listen::serve(listener, |stream, _| {
        let acceptor = lock(&health.acceptor).clone();
        let health = health.clone();
        async move {
            let stream = timeout(PATIENCE, acceptor.ok()?.accept(stream)).await.ok()?.ok()?;
            let service = hyper::service::service_fn(|request| answer(&health, request));
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(64 << 10);
            http.serve_connection(TokioIo::new(stream), service).await.ok()
        }
    })
    .await;
}

async fn read(mut body: Incoming) -> Option<Review> {
    let mut bytes = Vec::new();
    while let Some(frame) = std::future::poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)).await {
        bytes.extend_from_slice(&frame.ok()?.into_data().unwrap_or_default());
        (bytes.len() <= MAX_BODY).then_some(())?;
    }
    serde_json::from_slice(&bytes).ok()
}

async fn answer(health: &Health, request: Request<Incoming>) -> Result<Response<String>, Infallible> {
    let Ok(Some(review)) = timeout(PATIENCE, read(request.into_body())).await else {
        let mut response = Response::new(format!("expected an AdmissionReview of at most {MAX_BODY} bytes"));
        *response.status_mut() = StatusCode::BAD_REQUEST;
        return Ok(response);
    };
    let count = health.count().ok();
    let mut verdict = json!({"uid": review.request.uid, "allowed": true});
    if let Some(patch) = shield::admit(&review.request, |node| count.as_ref()?.standings.get(node)) {
        verdict["patchType"] = "JSONPatch".into();
        verdict["patch"] = BASE64_STANDARD.encode(patch.to_string()).into();
    }
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": verdict});
    let mut response = Response::new(review.to_string());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    Ok(response)
}
