//! Passes a request on as it came, and keeps what its caller is given.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::stream;
use holdfast_core::edge::local_api::encoding::Encoding;
use holdfast_core::edge::local_api::entry::{Entry, Whole};
use holdfast_core::edge::local_api::identity::Key;
use holdfast_core::edge::local_api::list::{Applied, List};
use holdfast_core::edge::local_api::offline::Failure;
use holdfast_core::edge::local_api::request::{Form, Since, Verb};
use holdfast_http::drop_hop_headers;
use holdfast_server::reply::{Body, BodyError, Reply};
use holdfast_server::streams::splice;
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::cache::Room;
use super::listen::Call;
use super::offline::body;
use super::uplink::Download;
use crate::Error;

/// Above the largest object that the API server stores.
pub const MAX_EVENT: usize = 4 << 20;
const UPGRADED_IDLE: Duration = Duration::from_secs(4 * 3600);

pub async fn answer(call: &Arc<Call>, mut http: Request<Incoming>) -> Result<Reply, Failure> {
    let Call { local, caller, request, .. } = &**call;
    if request.verb == Verb::Watch {
        if matches!(request.since, Since::Marked(_)) && request.initial_events != Some(true) && !local.uplink.is_down()
        {
            return Err(Failure::Gone);
        }
        http.headers_mut().remove(ACCEPT_ENCODING);
    }
    let outer = hyper::upgrade::on(&mut http);
    let (head, sent) = http.into_parts();
    let sent = sent.map_err(Into::into).boxed_unsync();
    let mut response = local.uplink.send(&head, sent).await.map_err(|why| Failure::Broken(why.to_string()))?;
    match (response.status(), request.verb) {
        (StatusCode::SWITCHING_PROTOCOLS, _) => {
            let inner = hyper::upgrade::on(&mut response);
            let call = call.clone();
            tokio::spawn(async move {
                if let Ok((outer, inner)) = tokio::try_join!(outer, inner) {
                    splice(outer, inner, UPGRADED_IDLE).await;
                }
                drop(call);
            });
            return Ok(response.map(|_| Body::default()));
        }
        // What has been taken from a caller does not come back with an outage. An account's answers outlive any one of
        // its tokens.
        (StatusCode::UNAUTHORIZED, _) if caller.is_stranger() => {
            local.cache.change(|ledger| ledger.remove_all(|key| caller.was_given(key)));
        }
        (StatusCode::FORBIDDEN, Verb::Get | Verb::List | Verb::Discovery) => {
            // A get is also served from lists.
            let keys = |form| request.lists(caller, form).into_iter().chain([request.key(caller, form)]);
            local.cache.change(|ledger| request.forms.iter().flat_map(keys).for_each(|key| ledger.remove(&key)));
        }
        _ => {}
    }
    drop_hop_headers(response.headers_mut());
    if request.verb == Verb::Watch
        && let Some(feed) = Feed::begin(call, &head, response.status(), media(response.headers())).await
    {
        return Ok(response.map(|download| body(stream::unfold((feed, download), Feed::next))));
    }
    let copy = Recording::begin(call, &response);
    if copy.is_some() {
        // With a length, the caller would be done before the answer was kept.
        response.headers_mut().remove(CONTENT_LENGTH);
    }
    let next = async |(call, mut download, mut copy): (Arc<Call>, Download, Option<Recording>)| {
        let chunk = Recording::next(&mut copy, &call, &mut download).await?;
        Ok(chunk.map(|chunk| (chunk, (call, download, copy))))
    };
    Ok(response.map(|download| body(stream::try_unfold((call.clone(), download, copy), next))))
}

pub fn media(headers: &HeaderMap) -> String {
    headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or_default().into()
}

/// Gathers an answer as it passes, and keeps it once it is whole.
struct Recording {
    key: Key,
    status: u16,
    media: String,
    is_zipped: bool,
    shape: Shape,
    bytes: Vec<u8>,
    room: Room,
}

enum Shape {
    Whole,
    /// Kept as it came, if it has only one page.
    Table(Encoding),
    /// With the pages before this one.
    List(Encoding, Option<List>),
}

impl Recording {
    fn begin(call: &Call, response: &Response<Download>) -> Option<Self> {
        let Call { local, caller, request, .. } = call;
        let media = media(response.headers());
        let encoding = Encoding::of(&media);
        let form = request.form_of(&media);
        let key = request.key(caller, form.or(request.forms.first().filter(|_| request.verb == Verb::Discovery))?);
        let (shape, room) = match (request.verb, response.status().as_u16()) {
            (Verb::Discovery, 200 | 404) => (Shape::Whole, Room::default()),
            // That there is no such object is an answer too.
            (Verb::Get, 200 | 404) | (Verb::List, 404) => encoding.map(|_| (Shape::Whole, Room::default()))?,
            (Verb::List, 200) if request.is_exact => return None,
            (Verb::List, 200) if !request.continues.is_empty() => {
                let (pages, room) = local.cache.resume(&key, &request.continues)?;
                (Shape::List(encoding?, Some(pages)), room)
            }
            (Verb::List, 200) if form.is_some_and(Form::is_table) => (Shape::Table(encoding?), Room::default()),
            (Verb::List, 200) => (Shape::List(encoding?, None), Room::default()),
            _ => return None,
        };
        Self::of(key, shape, room, response)
    }

    fn of(key: Key, shape: Shape, room: Room, response: &Response<Download>) -> Option<Self> {
        let is_zipped =
            response.headers().get(CONTENT_ENCODING).map_or(Some(false), |it| (it == "gzip").then_some(true))?;
        let status = response.status().as_u16();
        let media = media(response.headers());
        Some(Self { key, status, media, is_zipped, shape, bytes: Vec::new(), room })
    }

    /// The answer's next chunk. The copy is given up where there is no room for it.
    async fn next(copy: &mut Option<Self>, call: &Call, download: &mut Download) -> Result<Option<Bytes>, Error> {
        let chunk = download.next().await?;
        *copy = match (copy.take(), &chunk) {
            (Some(mut it), Some(chunk)) => call.local.cache.grow(&it.key, &mut it.room, chunk.len()).map(|()| {
                it.bytes.extend_from_slice(chunk);
                it
            }),
            (Some(it), None) => Box::pin(it.store(call)).await.and(None),
            (None, _) => None,
        };
        Ok(chunk)
    }

    async fn store(mut self, call: &Call) -> Option<()> {
        let cache = &call.local.cache;
        if self.is_zipped {
            let zipped = std::mem::take(&mut self.bytes);
            let mut plain = flate2::read::GzDecoder::new(zipped.as_slice()).take(cache.limit() as u64 + 1);
            plain.read_to_end(&mut self.bytes).ok()?;
            cache.grow(&self.key, &mut self.room, self.bytes.len().saturating_sub(zipped.len()))?;
        }
        let entry = match self.shape {
            Shape::Table(encoding) if !List::parse(encoding, &self.bytes)?.1.is_empty() => return None,
            Shape::Whole | Shape::Table(_) => {
                Entry::Whole(Whole { status: self.status, media: self.media, body: self.bytes.into() })
            }
            Shape::List(encoding, before) => {
                let (mut list, next) =
                    List::parse(encoding, &self.bytes).filter(|(it, _)| !matches!(&*it.of.kind, "Status" | "Table"))?;
                drop(self.bytes);
                if let Some(mut before) = before {
                    (before.version == list.version).then(|| list.items.append(&mut before.items))?;
                }
                if !next.is_empty() {
                    cache.suspend(self.key, next, list, self.room);
                    return None;
                }
                Entry::List(list)
            }
        };
        cache.put(&self.key, entry).await;
        Some(())
    }
}

/// Applies a watch's events to its list, each before the caller sees it.
struct Feed {
    call: Arc<Call>,
    key: Key,
    encoding: Encoding,
    state: State,
    /// What has come and is not yet a whole event.
    pending: BytesMut,
    searched: usize,
}

enum State {
    /// The watch is telling the present state.
    Gathering(List, Room),
    /// It has got as far as this version.
    Following(u64),
    /// The list is not kept, so the rest only passes.
    Passing,
    /// The list has fallen behind. The caller's next watch mends it.
    Over,
}

impl Feed {
    async fn begin(call: &Arc<Call>, head: &Parts, status: StatusCode, media: String) -> Option<Self> {
        let Call { local, caller, request, .. } = &**call;
        let form = request.form_of(&media).filter(|it| status == StatusCode::OK && !it.is_table())?;
        let key = request.key(caller, form);
        let encoding = Encoding::of(&media)?;
        let kept = async || local.cache.get(&key).await?.list().map(|it| it.version).filter(|it| *it > 0);
        let state = match request.since {
            _ if request.initial_events == Some(true) => State::Gathering(List::empty(encoding), Room::default()),
            Since::Version(since) if kept().await >= Some(since) => State::Following(since),
            Since::Marked(_) | Since::Unreadable => return None,
            // The watch is open already, so it will tell all that the list is too early for.
            since => {
                local.cache.may_refill(&key).then_some(())?;
                let has_come = Box::pin(refill(call, head, form, &key, encoding)).await.ok()?;
                let least = if let Since::Version(since) = since { since } else { 0 };
                let Some(version) = kept().await.filter(|it| has_come && *it >= least) else {
                    local.cache.put_refill_off(&key);
                    return None;
                };
                State::Following(version)
            }
        };
        local.cache.change(|ledger| ledger.note_watched(&key));
        Some(Self { call: call.clone(), key, encoding, state, pending: BytesMut::new(), searched: 0 })
    }

    /// When the link fails, the watch ends as if its time were up.
    async fn next((mut feed, mut download): (Self, Download)) -> Option<(Result<Bytes, BodyError>, (Self, Download))> {
        loop {
            let length = match feed.state {
                State::Over => return None,
                State::Passing => Some(feed.pending.len()).filter(|it| *it > 0),
                _ => feed.encoding.frame_length(&feed.pending, feed.searched),
            };
            if let Some(length) = length {
                let frame = feed.pending.split_to(length).freeze();
                feed.searched = 0;
                if feed.pending.is_empty() {
                    feed.pending = BytesMut::new();
                }
                let state = std::mem::replace(&mut feed.state, State::Passing);
                feed.state = Box::pin(feed.after(state, &frame)).await.unwrap_or(State::Passing);
                return Some((Ok(frame), (feed, download)));
            }
            feed.searched = feed.pending.len();
            feed.pending.extend_from_slice(&download.next().await.ok()??);
            if feed.searched > MAX_EVENT {
                feed.state = State::Passing;
            }
        }
    }

    async fn after(&self, state: State, frame: &[u8]) -> Option<State> {
        let cache = &self.call.local.cache;
        let event = || self.encoding.event(frame).filter(|it| it.item.version > 0);
        match state {
            State::Gathering(mut list, mut room) => {
                cache.grow(&self.key, &mut room, frame.len())?;
                if !list.gather(event()?) {
                    return Some(State::Gathering(list, room));
                }
                let version = list.version;
                cache.put(&self.key, Entry::List(list)).await;
                cache.change(|ledger| ledger.note_watched(&self.key));
                Some(State::Following(version))
            }
            State::Following(position) => {
                let event = event()?;
                let next = State::Following(position.max(event.item.version));
                Some(if cache.apply(&self.key, position, event).await? == Applied::Gap { State::Over } else { next })
            }
            State::Passing | State::Over => None,
        }
    }
}

/// Lists for a watch whose list the cache lacks or has an earlier version of, with that watch's own credentials.
/// Returns whether a list came.
async fn refill(call: &Call, watch: &Parts, form: &Form, key: &Key, encoding: Encoding) -> Result<bool, Error> {
    let mut head = watch.clone();
    let (path, accept) = call.request.as_list(form);
    head.uri = path.parse().map_err(Error::setup)?;
    head.headers.insert(ACCEPT, accept.parse().map_err(Error::setup)?);
    head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
    let mut response = call.local.uplink.send(&head, Body::default()).await?;
    match response.status() {
        StatusCode::OK => {}
        status if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
            return Err(Error::Unavailable(status));
        }
        _ => return Ok(false),
    }
    let mut copy = Recording::of(key.clone(), Shape::List(encoding, None), Room::default(), &response);
    while copy.is_some() {
        if Recording::next(&mut copy, call, response.body_mut()).await?.is_none() {
            return Ok(true);
        }
    }
    Ok(false)
}
