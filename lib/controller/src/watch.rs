//! Lists a collection, and then tells of each change, through any outage.

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use holdfast_http::explain;
use holdfast_kube::{Api, Object, Selection, title};
use kube_runtime::watcher::{self, Config, Event, watcher};

use crate::part::Complaints;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// After an answer that only an operator can change.
const LONGEST_PAUSE_IF_REFUSED: Duration = Duration::from_secs(30);
/// Failures that are this far apart are not one trouble.
const CALM: Duration = Duration::from_secs(90);

/// Objects go by their [`title`].
pub enum Change<T> {
    Listed(Vec<(String, T)>),
    Put(String, T),
    Deleted(String),
    /// A failure of the `Other` kind has been logged.
    Failed {
        why: String,
        failure: Failure,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// The API server has no such kind.
    Absent,
    Forbidden,
    Other,
}

fn status_of(error: &watcher::Error) -> Option<&kube::core::Status> {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        WatchError(status)
        | InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchFailed(kube::Error::Api(status)) => Some(status),
        _ => None,
    }
}

/// Never returns. `read` makes what is kept of an object.
pub async fn follow<K: Object, T>(
    api: Api,
    selection: Selection,
    read: impl Fn(K) -> T,
    mut on: impl FnMut(Change<T>),
) {
    let collection = api.collection::<K>(&selection.namespace);
    let config = Config::default().labels(&selection.labels).fields(&selection.fields).page_size(Selection::PAGE);
    let start = || watcher(collection.clone(), config.clone()).boxed();
    let mut events = start();
    let mut listed = Vec::new();
    let mut complaints = Complaints::default();
    let mut pause = FIRST_PAUSE;
    let mut last_failure = Instant::now();
    while let Some(event) = events.next().await {
        let read = |object: K| (title(&object), read(object));
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(one)) => listed.push(read(one)),
            Ok(Event::InitDone) => {
                on(Change::Listed(std::mem::take(&mut listed)));
                complaints.set([]);
            }
            Ok(Event::Apply(one)) => {
                let (title, one) = read(one);
                on(Change::Put(title, one));
            }
            Ok(Event::Delete(one)) => on(Change::Deleted(title(&one))),
            Err(error) => {
                let status = status_of(&error);
                let failure = match status.map(|it| it.code) {
                    Some(404) => Failure::Absent,
                    Some(403) => Failure::Forbidden,
                    _ => Failure::Other,
                };
                let why = format!("cannot follow the {}: {}", K::plural(&()), explain(&error));
                complaints.set((failure == Failure::Other).then(|| why.clone()));
                on(Change::Failed { why, failure });

                let longest = if failure == Failure::Other { LONGEST_PAUSE } else { LONGEST_PAUSE_IF_REFUSED };
                pause = if last_failure.elapsed() > CALM { FIRST_PAUSE } else { longest.min(pause * 2) };
                last_failure = Instant::now();
                let asked = status.and_then(|it| it.details.as_ref()).map_or(0, |it| it.retry_after_seconds.min(60));
                let jittered = pause.mul_f32(0.5 + fastrand::f32() / 2.0);
                tokio::time::sleep(jittered.max(Duration::from_secs(asked.into()))).await;
                // The cluster may have been restored from a backup meanwhile, and it takes a watch from a version in
                // the future without a word. Only a server that is merely busy is spared the list.
                if status.is_none_or(|it| it.code != 429) {
                    events = start();
                }
            }
        }
    }
}
