//! Following a collection: one complete list, then its changes.

use std::convert::Infallible;
use std::time::Duration;

use http::{Method, StatusCode};
use http_body_util::BodyExt;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::time::{Instant, timeout_at};

use super::{Api, Error, JSON, MAX_BODY, too_large, unreadable, whole_body};
use crate::net::{escape, explain};
use crate::task::Retry;

const PAGE: usize = 250;
/// The least time that one watch is asked to last. Each takes up to twice this, so nodes drift apart.
const WATCH_SECONDS: u64 = 1800;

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
    mut on: impl FnMut(Change<T>),
) -> Infallible {
    let joint = if path.contains('?') { '&' } else { '?' };
    let base = format!("{path}{joint}fieldSelector={}", escape(selector));
    // A bookmark comes each minute. For one object, that costs more than reading it again when its version has grown old.
    let marks = u8::from(!selector.starts_with("metadata.name="));
    let watched = format!("{base}&watch=1&allowWatchBookmarks={marks}");
    let (mut version, mut retry, mut page) = (None, Retry::uplink(), PAGE);
    loop {
        let began = Instant::now();
        let outcome = match &mut version {
            Some(version) => watch(api, &watched, version, &read, &mut on).await,
            None => match list(api, &base, &mut page, &read).await {
                Ok((items, at)) => {
                    version = Some(at);
                    on(Change::Listed(items));
                    continue;
                }
                Err(error) => Err(error),
            },
        };
        if let Err(error) = outcome {
            // A refusal may mean that the version is too old, or from a cluster since restored.
            version = version.filter(|_| matches!(error, Error::Unreachable(_)));
            if !error.is(StatusCode::GONE) {
                on(Change::Failed(error));
            }
        }
        if began.elapsed() > Duration::from_secs(60) {
            retry.reset();
        }
        api.pause(&mut retry).await;
    }
}

async fn list<T>(
    api: &Api,
    base: &str,
    size: &mut usize,
    read: &impl Fn(Value) -> T,
) -> Result<(Vec<T>, String), Error> {
    #[derive(Deserialize)]
    struct Page<'a> {
        metadata: Value,
        // Required, so that some other JSON from a captive portal is not taken for an empty list.
        #[serde(borrow)]
        items: Vec<&'a RawValue>,
    }
    let (mut all, mut token) = (Vec::new(), String::new());
    loop {
        // With no version, the list is current even from a replica that lags, so no old pod comes back.
        let path = format!("{base}&limit={size}&continue={}", escape(&token));
        let reply = api.open(Method::GET, &path, JSON, Vec::new()).await?;
        // The server cuts off an answer that takes a minute, so a slow link needs smaller pages.
        let bytes = whole_body(reply).await.inspect_err(|_| *size = size.div_ceil(4))?;
        let page: Page<'_> = serde_json::from_slice(&bytes).map_err(unreadable)?;
        for item in page.items {
            all.push(read(serde_json::from_str(item.get()).map_err(unreadable)?));
        }
        token = text(&page.metadata["continue"]);
        if token.is_empty() {
            return Ok((all, text(&page.metadata["resourceVersion"])));
        }
    }
}

async fn watch<T>(
    api: &Api,
    base: &str,
    version: &mut String,
    read: &impl Fn(Value) -> T,
    on: &mut impl FnMut(Change<T>),
) -> Result<(), Error> {
    let seconds = fastrand::u64(WATCH_SECONDS..2 * WATCH_SECONDS);
    let path = format!("{base}&timeoutSeconds={seconds}&resourceVersion={}", escape(version));
    let mut reply = api.open(Method::GET, &path, JSON, Vec::new()).await?;
    let overdue = Instant::now() + Duration::from_secs(seconds + 30);
    let mut line = Vec::new();
    while let Ok(Some(frame)) = timeout_at(overdue, reply.body.frame()).await {
        let data = frame.map_err(|error| Error::Unreachable(explain(&error)))?.into_data().unwrap_or_default();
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
                return Err(Error::Refused(code.unwrap_or(StatusCode::GONE), text(&event.object["message"])));
            }
            *version = text(&event.object["metadata"]["resourceVersion"]);
            match event.kind.as_str() {
                "ADDED" | "MODIFIED" => on(Change::Put(read(event.object))),
                "DELETED" => on(Change::Deleted(read(event.object))),
                _ => {}
            }
        }
    }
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

    #[tokio::test]
    async fn an_expired_watch_is_listed_again_and_a_page_that_is_cut_off_shrinks() {
        let (listener, folder) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), tempfile::tempdir().unwrap());
        let cluster = json!({"server": format!("http://{}", listener.local_addr().unwrap())});
        let config = json!({"clusters": [{"name": "c", "cluster": cluster}], "current-context": "x",
            "contexts": [{"name": "x", "context": {"cluster": "c"}}]});
        std::fs::write(folder.path().join("config"), config.to_string()).unwrap();
        let list = |version: &str, item: u8| {
            format!("\r\n{}", json!({"metadata": {"resourceVersion": version}, "items": [item]}))
        };
        let script = [
            ("limit=250&continue= ", list("5", 1)),
            ("resourceVersion=5 ", format!("\r\n{}\n", json!({"type": "ERROR", "object": {"code": 410}}))),
            ("limit=250&continue= ", "content-length: 99\r\n\r\n{".into()),
            ("limit=63&continue= ", list("9", 2)),
            ("resourceVersion=9 ", "\r\n".into()),
        ];
        let serve = async {
            for (expected, answer) in script {
                let (mut stream, mut request) = (listener.accept().await.unwrap().0, Vec::new());
                while !request.ends_with(b"\r\n\r\n") {
                    request.push(stream.read_u8().await.unwrap());
                }
                assert!(String::from_utf8_lossy(&request).contains(expected), "{expected}");
                stream.write_all(format!("HTTP/1.1 200 OK\r\n{answer}").as_bytes()).await.unwrap();
            }
        };
        let (api, mut lists) = (Api::new(folder.path().join("config"), Duration::ZERO), Vec::new());
        let on = |change| {
            if let Change::Listed(items) = change {
                lists.push(items);
            }
        };
        tokio::select! {
            () = serve => {}
            never = follow(&api, "/things", "", |item| item, on) => match never {},
        }
        assert_eq!(lists, [[json!(1)], [json!(2)]]);
    }
}
