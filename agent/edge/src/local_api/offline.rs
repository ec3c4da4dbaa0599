//! Answers from the cache.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use holdfast_core::edge::local_api::Piece;
use holdfast_core::edge::local_api::entry::Entry;
use holdfast_core::edge::local_api::identity::Key;
use holdfast_core::edge::local_api::offline::{self, Answer, Failure, Watch};
use holdfast_core::edge::local_api::request::Verb;
use holdfast_host::task::{changed, until};
use holdfast_server::reply::{Body, BodyError, Reply};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tokio::time::Instant;

use super::listen::Call;

/// As the API server does, this ends a watch that names no time.
const LONGEST_WATCH: Duration = Duration::from_secs(3600);

pub fn body(chunks: impl Stream<Item = Result<Bytes, BodyError>> + Send + 'static) -> Body {
    BodyExt::boxed_unsync(StreamBody::new(chunks.map(|chunk| chunk.map(Frame::data))))
}

fn streamed(media: &str, pieces: impl Stream<Item = Piece> + Send + 'static) -> Reply {
    let mut reply = Reply::new(body(pieces.map(|piece| Ok(Bytes::from_owner(piece)))));
    reply.headers_mut().extend(HeaderValue::from_str(media).ok().map(|it| (CONTENT_TYPE, it)));
    reply
}

/// `call` is held until the answer has been read.
pub fn reply(answer: Answer, call: Option<Arc<Call>>) -> Reply {
    let length: usize = answer.pieces.iter().map(|it| it.len()).sum();
    let mut reply =
        streamed(&answer.media, stream::iter(answer.pieces).scan(call, |_, piece| std::future::ready(Some(piece))));
    *reply.status_mut() = StatusCode::from_u16(answer.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    reply.headers_mut().insert(CONTENT_LENGTH, length.into());
    reply
}

pub async fn answer(call: Arc<Call>) -> Result<Reply, Failure> {
    let Call { local, caller, request, .. } = &*call;
    match request.verb {
        Verb::Write => return Err(Failure::Write),
        _ if caller.has_expired(holdfast_store::clock::now()) => return Err(Failure::TokenExpired),
        Verb::Passing => return Err(Failure::Miss),
        _ => {}
    }
    for form in &request.forms {
        let key = request.key(caller, form);
        let own = local.cache.get(&key).await;
        let mut lists = Vec::new();
        for key in request.lists(caller, form) {
            lists.extend(local.cache.get(&key).await);
        }
        let pods = local.tenants.sightings.borrow();
        let answer = match (request.verb, own.as_deref()) {
            (Verb::Get, own) => {
                offline::get(request, own, &Vec::from_iter(lists.iter().filter_map(|it| it.list())), &pods)
            }
            (Verb::List, Some(entry)) => offline::list(request, entry, &pods),
            (Verb::Discovery, Some(Entry::Whole(whole))) => Ok(whole.into()),
            (Verb::Watch, Some(Entry::List(list))) => {
                let (watch, first) = Watch::open(request, list, &pods)?;
                return Ok(streamed(
                    list.encoding.watch_media(),
                    stream::iter(first).chain(news(call.clone(), key, watch)),
                ));
            }
            _ => continue,
        };
        if answer != Err(Failure::Miss) {
            return Ok(reply(answer?, Some(call.clone())));
        }
    }
    Err(Failure::Miss)
}

/// Tells of this node's pods until the watch's time is up or the link is back. The caller then watches again.
fn news(call: Arc<Call>, key: Key, watch: Watch) -> impl Stream<Item = Piece> {
    let end = Instant::now() + call.request.timeout.unwrap_or(LONGEST_WATCH).min(LONGEST_WATCH);
    let mut sightings = call.local.tenants.sightings.subscribe();
    sightings.mark_changed();
    let next = move |(mut watch, mut sightings): (Watch, _)| {
        let call = call.clone();
        let key = key.clone();
        async move {
            tokio::select! {
                biased;
                () = call.local.uplink.regained() => return None,
                () = changed(&mut sightings), if call.request.is_for_pods() => {}
                () = until(Some(end)) => return None,
            }
            let entry = call.local.cache.get(&key).await?;
            let events = watch.news(&call.request, entry.list()?, &sightings.borrow());
            Some((stream::iter(events), (watch, sightings)))
        }
    };
    stream::unfold((watch, sightings), next).flatten()
}
