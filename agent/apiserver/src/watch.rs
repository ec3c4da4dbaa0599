//! Following a collection: one complete list, then its changes.
//!
//! A watch that broke off may resume at a cluster that was restored from a backup. The API server takes a version from the
//! future without a word, and in time even reaches it, with another history. So the objects' own versions are compared first.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use holdfast_core::digest;
use holdfast_host::http_client::escape;
use holdfast_host::task::Retry;
use http::{Method, StatusCode};
use http_body_util::BodyExt;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::{Api, Error, JSON, LinkError, MAX_BODY, too_large, unreadable, wait_as_told, whole_body};

const PAGE: usize = 250;
/// The least time that one watch is asked to last. Each takes up to twice this, so nodes drift apart.
const WATCH_SECONDS: u64 = 1800;
/// A server that cannot leave the rest out answers with whole objects.
const METADATA: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

/// How far a collection has been followed.
#[derive(Default)]
struct Position {
    version: String,
    /// A digest of each object's version, by a digest of its UID.
    objects: BTreeMap<u64, u64>,
    /// Whether the last watch ended before its time.
    is_in_doubt: bool,
}

impl Position {
    fn note(&mut self, object: &Value, is_deleted: bool) {
        let [uid, version] = ["uid", "resourceVersion"].map(|field| digest(object["metadata"][field].as_str()));
        match is_deleted {
            true => self.objects.remove(&uid),
            false => self.objects.insert(uid, version),
        };
    }
}

pub enum Change<T> {
    /// Every object, as of one moment.
    Listed(Vec<T>),
    Put(T),
    Deleted(T),
    Failed(Error),
}

/// Follows the objects at `path` that match a field selector, for ever. `read` makes each one compact
/// as it arrives, so that a list is never held as a whole tree of JSON.
pub async fn follow<T>(
    api: &Api,
    path: &str,
    selector: &str,
    read: impl Fn(Value) -> T,
    on: impl FnMut(Change<T>),
) -> Infallible {
    follow_closely(api, path, selector, read, on, &|_| ()).await
}

/// The same, with pauses that grow to `longest` while the cluster lacks a role or a definition for it.
pub async fn follow_patiently<T>(
    api: &Api,
    (path, selector): (&str, &str),
    longest: Duration,
    read: impl Fn(Value) -> T,
    mut on: impl FnMut(Change<T>),
) -> Infallible {
    let mut retry = Retry::new(Duration::from_secs(2), longest);
    loop {
        let refused = Notify::new();
        let on = |change: Change<T>| match &change {
            // The watch goes on where it was, and may bring nothing that would show that this has passed.
            Change::Failed(error) if error.is(StatusCode::TOO_MANY_REQUESTS) => {}
            Change::Failed(error) if error.is(StatusCode::FORBIDDEN) || error.is(StatusCode::NOT_FOUND) => {
                refused.notify_one();
                on(change);
            }
            _ => on(change),
        };
        tokio::select! {
            never = follow(api, path, selector, &read, on) => match never {},
            () = refused.notified() => retry.pause().await,
        }
    }
}

/// As [`follow`]. `on_current` hears whether the changes so far are all that there have been, as far as can be told.
pub async fn follow_closely<T>(
    api: &Api,
    path: &str,
    selector: &str,
    read: impl Fn(Value) -> T,
    mut on: impl FnMut(Change<T>),
    on_current: &(dyn Fn(bool) + Sync),
) -> Infallible {
    let joint = if path.contains('?') { '&' } else { '?' };
    let base = format!("{path}{joint}fieldSelector={}", escape(selector));
    // A bookmark comes each minute. For one object, that costs more than reading it again when its version has grown old.
    let marks = u8::from(!selector.starts_with("metadata.name="));
    let watched = format!("{base}&watch=1&allowWatchBookmarks={marks}");
    let mut position = None::<Position>;
    let mut retry = Retry::uplink();
    let mut page = PAGE;
    loop {
        let began = Instant::now();
        let outcome = match &mut position {
            Some(known) if known.is_in_doubt => match list(api, &base, METADATA, &mut page, &mut drop).await {
                Ok(found) => {
                    position = Some(found).filter(|found| found.objects == known.objects);
                    continue;
                }
                Err(error) => Err(error),
            },
            Some(known) => {
                on_current(true);
                watch(api, &watched, known, &read, &mut on).await
            }
            None => {
                let mut items = Vec::new();
                let found = list(api, &base, JSON, &mut page, &mut |item| items.push(read(item))).await;
                match found {
                    Ok(found) => {
                        position = Some(found);
                        on(Change::Listed(items));
                        continue;
                    }
                    Err(error) => Err(error),
                }
            }
        };
        if let Err(error) = outcome {
            match &error {
                // A server that is busy has lost nothing, and a list is the last thing that it needs.
                Error::Refused(StatusCode::TOO_MANY_REQUESTS, _) => {}
                Error::Unreachable(_) => position.iter_mut().for_each(|it| it.is_in_doubt = true),
                Error::Refused(..) => position = None,
            }
            if !error.is(StatusCode::GONE) {
                on(Change::Failed(error));
            }
        }
        on_current(position.as_ref().is_some_and(|it| !it.is_in_doubt));
        if began.elapsed() > Duration::from_secs(60) {
            retry.reset();
        }
        api.pause(&mut retry).await;
    }
}

async fn list(
    api: &Api,
    base: &str,
    kind: &'static str,
    size: &mut usize,
    take: &mut impl FnMut(Value),
) -> Result<Position, Error> {
    #[derive(Deserialize)]
    struct Page<'a> {
        metadata: Value,
        // Required, so that some other JSON from a captive portal is not taken for an empty list.
        #[serde(borrow, deserialize_with = "Option::deserialize")]
        items: Option<Vec<&'a RawValue>>,
    }
    let mut position = Position::default();
    let mut token = String::new();
    loop {
        // With no version, the list is current even from a replica that lags, so no old pod comes back.
        let path = format!("{base}&limit={size}&continue={}", escape(&token));
        let reply = api.open(Method::GET, &path, kind, Vec::new()).await?;
        // The server cuts off an answer that takes a minute, so a slow link needs smaller pages.
        let bytes = whole_body(reply).await.inspect_err(|_| *size = size.div_ceil(4))?;
        let page: Page<'_> = serde_json::from_slice(&bytes).map_err(unreadable)?;
        for item in page.items.into_iter().flatten() {
            let item = serde_json::from_str(item.get()).map_err(unreadable)?;
            position.note(&item, false);
            take(item);
        }
        token = text(&page.metadata["continue"]);
        if token.is_empty() {
            return Ok(Position { version: text(&page.metadata["resourceVersion"]), ..position });
        }
    }
}

async fn watch<T>(
    api: &Api,
    base: &str,
    position: &mut Position,
    read: &impl Fn(Value) -> T,
    on: &mut impl FnMut(Change<T>),
) -> Result<(), Error> {
    let seconds = fastrand::u64(WATCH_SECONDS..2 * WATCH_SECONDS);
    let path = format!("{base}&timeoutSeconds={seconds}&resourceVersion={}", escape(&position.version));
    let due = Instant::now() + Duration::from_secs(seconds);
    let mut reply = api.open(Method::GET, &path, JSON, Vec::new()).await?;
    let overdue = Instant::now() + Duration::from_secs(seconds + 30);
    let mut line = Vec::new();
    while let Ok(Some(frame)) = timeout_at(overdue, reply.body.frame()).await {
        let data = frame.map_err(LinkError::from)?.into_data().unwrap_or_default();
        for piece in data.split_inclusive(|byte| *byte == b'\n') {
            line.extend_from_slice(piece);
            if line.len() > MAX_BODY {
                return Err(too_large());
            }
            if !piece.ends_with(b"\n") {
                continue;
            }
            let event: Event = serde_json::from_slice(&std::mem::take(&mut line)).map_err(unreadable)?;
            if event.kind == "ERROR" {
                let code =
                    event.object["code"].as_u64().and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok());
                wait_as_told(event.object["details"]["retryAfterSeconds"].as_u64()).await;
                return Err(Error::Refused(code.unwrap_or(StatusCode::GONE), text(&event.object["message"])));
            }
            position.version = text(&event.object["metadata"]["resourceVersion"]);
            let change = match event.kind.as_str() {
                "ADDED" | "MODIFIED" => Change::Put,
                "DELETED" => Change::Deleted,
                _ => continue,
            };
            position.note(&event.object, event.kind == "DELETED");
            on(change(read(event.object)));
        }
    }
    // A server that shuts down ends its watches cleanly too.
    position.is_in_doubt = !(due..overdue).contains(&Instant::now());
    Ok(())
}

#[derive(Deserialize)]
struct Event {
    #[serde(rename = "type")]
    kind: String,
    object: Value,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    /// Answers each request that holds the one text with the other. Returns the versions of the objects in each list that
    /// was passed on, and when each request came.
    async fn play(script: &[(&str, String)]) -> (Vec<Vec<Value>>, Vec<Instant>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let folder = tempfile::tempdir().unwrap();
        let cluster = json!({"server": format!("http://{}", listener.local_addr().unwrap())});
        let config = json!({"clusters": [{"name": "c", "cluster": cluster}], "current-context": "x",
            "contexts": [{"name": "x", "context": {"cluster": "c"}}]});
        std::fs::write(folder.path().join("config"), config.to_string()).unwrap();
        let mut lists = Vec::new();
        let mut times = Vec::new();
        let serve = async {
            for (expected, answer) in script {
                let mut stream = listener.accept().await.unwrap().0;
                let mut request = Vec::new();
                while !request.ends_with(b"\r\n\r\n") {
                    request.push(stream.read_u8().await.unwrap());
                }
                times.push(Instant::now());
                let request = String::from_utf8(request).unwrap();
                assert!(request.contains(expected), "{expected}: {request}");
                assert_eq!(request.contains(PARTIAL), *expected == PARTIAL, "{request}");
                stream.write_all(format!("HTTP/1.1 {answer}").as_bytes()).await.unwrap();
            }
        };
        let api = Api::new(folder.path().join("config"), Duration::ZERO);
        let on = |change| {
            if let Change::Listed(items) = change {
                lists.push(items);
            }
        };
        tokio::select! {
            () = serve => {}
            never = follow(&api, "/things", "", |item| item["metadata"]["resourceVersion"].clone(), on) => match never {},
        }
        (lists, times)
    }

    const PARTIAL: &str = "as=PartialObjectMetadataList";
    const WHOLE: &str = "limit=250&continue= ";

    fn thing(version: &str) -> Value {
        json!({"metadata": {"uid": "u", "resourceVersion": version}})
    }

    fn ok(body: impl std::fmt::Display) -> String {
        format!("200 OK\r\n\r\n{body}\n")
    }

    fn listed(version: &str, things_version: &str) -> String {
        ok(json!({"metadata": {"resourceVersion": version}, "items": [thing(things_version)]}))
    }

    #[tokio::test]
    async fn an_expired_watch_is_listed_again_and_a_page_that_is_cut_off_shrinks() {
        let script = [
            (WHOLE, listed("5", "1")),
            ("resourceVersion=5 ", ok(json!({"type": "ERROR", "object": {"code": 410}}))),
            (WHOLE, "200 OK\r\ncontent-length: 99\r\n\r\n{".into()),
            ("limit=63&continue= ", listed("9", "2")),
            ("resourceVersion=9 ", String::new()),
        ];
        assert_eq!(play(&script).await.0, [["1"], ["2"]]);
    }

    #[tokio::test]
    async fn a_watch_that_broke_off_is_listed_again_only_if_an_object_differs() {
        let script = [
            (WHOLE, listed("5", "1")),
            ("resourceVersion=5 ", ok(json!({"type": "MODIFIED", "object": thing("6")}))),
            (PARTIAL, listed("8", "6")),
            ("resourceVersion=8 ", "200 OK\r\n\r\n".into()),
            // It was restored, and has since passed the version that we had.
            (PARTIAL, listed("20", "1")),
            (WHOLE, listed("20", "1")),
            ("resourceVersion=20 ", String::new()),
        ];
        assert_eq!(play(&script).await.0, [["1"], ["1"]]);
    }

    #[tokio::test]
    async fn a_busy_server_is_left_for_as_long_as_it_asks_and_gets_no_list() {
        let busy = json!({"type": "ERROR", "object": {"code": 429, "details": {"retryAfterSeconds": 1}}});
        let script = [
            (WHOLE, listed("5", "1")),
            ("resourceVersion=5 ", "429 Busy\r\nretry-after: 1\r\n\r\n".into()),
            ("resourceVersion=5 ", ok(busy)),
            ("resourceVersion=5 ", String::new()),
        ];
        let (lists, times) = play(&script).await;
        assert_eq!(lists, [["1"]]);
        assert!(times[1..].windows(2).all(|pair| pair[1] - pair[0] >= Duration::from_secs(1)), "{times:?}");
    }
}
