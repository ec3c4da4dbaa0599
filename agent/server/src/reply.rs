//! The server's answers.

use std::io::Write;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use holdfast_core::server::pages::Page;
use holdfast_host::task::blocking;
use http::header::{ACCEPT, CONTENT_ENCODING, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};

pub const TEXT: &str = "text/plain; charset=utf-8";
pub const JSON: &str = "application/json";

/// A body that fails breaks the connection off, so that the caller does not take a part for the whole.
pub type Body = UnsyncBoxBody<Bytes, BodyError>;
/// Whatever breaks a stream off.
pub type BodyError = Box<dyn std::error::Error + Send + Sync>;
pub type Reply = Response<Body>;

/// A status, and its cause for the caller to read.
pub struct Refusal(pub StatusCode, pub String);

impl Refusal {
    pub fn bad(why: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, why.to_string())
    }

    pub fn not_found(why: impl ToString) -> Self {
        Self(StatusCode::NOT_FOUND, why.to_string())
    }

    pub fn internal(why: impl ToString) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, why.to_string())
    }

    pub fn into_reply(self) -> Reply {
        let mut reply = whole(TEXT, self.1);
        *reply.status_mut() = self.0;
        reply
    }
}

pub fn whole(kind: &'static str, bytes: impl Into<Bytes>) -> Reply {
    streamed(kind, Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync())
}

pub fn page(page: &Page, request: &HeaderMap) -> Reply {
    match request.get_all(ACCEPT).iter().flat_map(|it| it.to_str()).find_map(|it| page.object_for(it)) {
        Some(object) => whole(JSON, object.to_string()),
        None => whole(TEXT, page.text()),
    }
}

pub async fn gzipped(kind: &'static str, bytes: Vec<u8>) -> Result<Reply, Refusal> {
    let zipped = blocking(move || {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::new(3));
        encoder.write_all(&bytes).and_then(|()| encoder.finish())
    });
    let mut reply = whole(kind, zipped.await.map_err(Refusal::internal)?);
    reply.headers_mut().insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
    Ok(reply)
}

pub fn streamed(kind: &'static str, body: Body) -> Reply {
    let mut reply = Response::new(body);
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    reply.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    reply
}
