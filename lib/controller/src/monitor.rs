//! `/healthz`, `/readyz` and `/metrics`, over plain HTTP.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use holdfast_formats::exposition::Page;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use crate::listen;

/// Why a part, or something that it reads, cannot serve yet. It passes by itself, and a readiness check shows it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Unready(String);

impl Unready {
    pub fn of(cause: impl std::fmt::Display) -> Self {
        Self(cause.to_string())
    }
}

impl From<&str> for Unready {
    fn from(words: &str) -> Self {
        Self(words.into())
    }
}

/// How long a client may take over its one request.
const PATIENCE: Duration = Duration::from_secs(10);

/// What a part tells of itself.
pub trait Subject: Send + Sync {
    /// `Err` says why it should be sent no work.
    fn ready(&self) -> Result<(), Unready>;
    fn metrics(&self, page: &mut Page);
}

/// Not ready until it has a subject.
#[derive(Clone, Default)]
pub struct Monitor(Arc<OnceLock<Arc<dyn Subject>>>);

impl Monitor {
    pub fn show(&self, subject: Arc<dyn Subject>) {
        let _ = self.0.set(subject);
    }

    fn answer(&self, path: &str) -> Response<String> {
        let (status, text) = match path {
            "/healthz" => (StatusCode::OK, "ok".into()),
            "/readyz" => match self.0.get().map_or(Err("starting".into()), |it| it.ready()) {
                Ok(()) => (StatusCode::OK, "ok".into()),
                Err(why) => (StatusCode::SERVICE_UNAVAILABLE, why.to_string()),
            },
            "/metrics" => {
                let mut page = Page::default();
                page.family("holdfast_program_info", "gauge", "The program and its version.")
                    .sample(&[("program", crate::program::name()), ("version", env!("CARGO_PKG_VERSION"))], Some(1));
                self.0.get().inspect(|it| it.metrics(&mut page));
                (StatusCode::OK, String::from_utf8(page.into_bytes()).unwrap_or_default())
            }
            _ => (StatusCode::NOT_FOUND, "no such page".into()),
        };
        let mut response = Response::new(text);
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4"));
        response
    }

    pub async fn serve(self, listener: TcpListener) {
        listen::serve(listener, |stream, _| {
            let monitor = self.clone();
            let answer = hyper::service::service_fn(move |request: Request<Incoming>| {
                std::future::ready(Ok::<_, Infallible>(monitor.answer(request.uri().path())))
            });
            let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), answer);
            tokio::time::timeout(PATIENCE, connection)
        })
        .await;
    }
}
