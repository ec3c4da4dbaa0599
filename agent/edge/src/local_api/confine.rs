//! Shows a caller only its site's endpoints. This comes last, so the cache holds the objects as they are.

use std::io::Read;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::stream;
use holdfast_core::edge::local_api::confine::View;
use holdfast_core::edge::local_api::encoding::Encoding;
use holdfast_core::edge::local_api::offline::{Answer, Failure};
use holdfast_core::edge::local_api::request::{self, Verb};
use holdfast_server::reply::{Body, BodyError, Reply};
use http::header::CONTENT_ENCODING;
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::listen::Call;
use super::online::{MAX_EVENT, media};
use super::{LocalApi, offline};

/// One page of a list is held whole.
const MAX_PAGE: usize = 32 << 20;

/// Takes the node's mark off the request's version, and returns the view in which it is answered.
pub fn prepare(
    local: &LocalApi,
    request: &request::Request,
    http: &mut Request<Incoming>,
) -> Result<Arc<View>, Failure> {
    let view = local.view.borrow().clone().ok_or(Failure::Unsited)?;
    let query = view.unmark(request, http.uri().query().unwrap_or_default())?;
    let mut parts = http.uri().clone().into_parts();
    parts.path_and_query = format!("{}?{query}", http.uri().path()).parse().ok();
    *http.uri_mut() = http::Uri::from_parts(parts).map_err(|_| Failure::Bad("the query is too long"))?;
    Ok(view)
}

pub async fn apply(call: Arc<Call>, view: Arc<View>, reply: Reply) -> Result<Reply, Failure> {
    let media = media(reply.headers());
    let Some(encoding) = Encoding::of(&media).filter(|_| reply.status() == StatusCode::OK) else { return Ok(reply) };
    if call.request.verb == Verb::Watch {
        let watch = |body| Watch { call, view, encoding, body, pending: BytesMut::new() };
        return Ok(reply.map(|body| offline::body(stream::try_unfold(watch(body), Watch::next))));
    }
    let is_zipped = reply.headers().contains_key(CONTENT_ENCODING);
    let page = whole(reply.into_body(), is_zipped).await?;
    let pieces = view.list(encoding, &page).ok_or_else(|| Failure::Broken("its list cannot be read".into()))?;
    Ok(offline::reply(Answer { status: 200, media, pieces }, Some(call)))
}

async fn whole(mut body: Body, is_zipped: bool) -> Result<Vec<u8>, Failure> {
    let mut page = Vec::new();
    while page.len() <= MAX_PAGE
        && let Some(frame) = body.frame().await
    {
        page.extend_from_slice(&frame.map_err(|why| Failure::Broken(why.to_string()))?.into_data().unwrap_or_default());
    }
    if is_zipped && page.len() <= MAX_PAGE {
        let zipped = std::mem::take(&mut page);
        let read = flate2::read::GzDecoder::new(zipped.as_slice()).take(MAX_PAGE as u64 + 1).read_to_end(&mut page);
        read.map_err(|error| Failure::Broken(error.to_string()))?;
    }
    if page.len() > MAX_PAGE {
        Err(Failure::Bad("the list is past the limit of 32 MiB; ask for pages"))
    } else {
        Ok(page)
    }
}

struct Watch {
    call: Arc<Call>,
    view: Arc<View>,
    encoding: Encoding,
    body: Body,
    /// What has come and is not yet a whole event.
    pending: BytesMut,
}

impl Watch {
    /// It ends with its view. The caller then resumes it, and is told to list again.
    async fn next(mut self) -> Result<Option<(Bytes, Self)>, BodyError> {
        let mut views = self.call.local.view.subscribe();
        let mut searched = 0;
        loop {
            if let Some(length) = self.encoding.frame_length(&self.pending, searched) {
                let event = self.view.event(self.encoding, &self.pending.split_to(length));
                return Ok(Some((Bytes::from_owner(event.ok_or("an event cannot be read")?), self)));
            }
            searched = self.pending.len();
            if searched > MAX_EVENT {
                return Err("an event is too large".into());
            }
            let frame = tokio::select! {
                biased;
                _ = views.wait_for(|it| it.as_ref().is_none_or(|it| it.generation != self.view.generation)) => None,
                frame = self.body.frame() => frame,
            };
            let Some(frame) = frame else { return Ok(None) };
            self.pending.extend_from_slice(&frame?.into_data().unwrap_or_default());
        }
    }
}
