//! `hold` and `release`.

use std::sync::Arc;
use std::time::Duration;

use holdfast_core::hold::awaited;
use holdfast_core::model::Key;
use holdfast_core::server::Query;
use holdfast_node::hold;
use holdfast_server::reply::{Refusal, Reply};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Handles;

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub held: bool,
    pub reason: String,
    pub seconds_left: u64,
    /// By this node's best guess at the time.
    pub until: Option<Timestamp>,
    pub pods: Vec<String>,
    /// What the cluster has asked for meanwhile.
    pub deferred: Vec<Deferred>,
}

#[derive(Serialize, Deserialize)]
pub struct Deferred {
    pub object: String,
    pub change: String,
}

pub fn report(handles: &Handles) -> Report {
    let Some((term, until)) = handles.hold.current() else { return Report::default() };
    let keys = handles.store.deferred();
    let roster = handles.store.roster.borrow();
    let edits =
        roster.held.values().filter_map(|it| Some((it, awaited(it, roster.api.get(it.uid()).map(|it| &**it))?)));
    let namesakes = roster.api.values().filter(|it| roster.is_held_name(it) && !roster.held.contains_key(it.uid()));
    let pods = edits.chain(namesakes.map(|it| (it, "the start of its successor")));
    let pods = pods.map(|(pod, change)| Deferred { object: format!("pod {}", pod.title()), change: change.into() });
    let objects = keys.iter().map(|key| {
        let object = match key {
            Key::ConfigMap(it) => format!("configmap {}/{}", it.namespace, it.name),
            Key::Secret(it) => format!("secret {}/{}", it.namespace, it.name),
            other => other.to_string(),
        };
        Deferred { object, change: "an edit or a deletion".into() }
    });
    Report {
        held: true,
        seconds_left: term.left(holdfast_store::clock::uptime()).as_secs_f64().round() as u64,
        reason: term.reason,
        until: Timestamp::from_second(until.as_second()).ok(),
        pods: roster.held.values().map(|it| it.title()).collect(),
        deferred: pods.chain(objects).collect(),
    }
}

pub async fn begin(handles: Arc<Handles>, query: &Query) -> Result<Reply, Refusal> {
    let length = Duration::from_secs(query.first("seconds").and_then(|it| it.parse().ok()).unwrap_or(0));
    let reason = query.first("reason").unwrap_or_default().to_owned();
    let work = async move {
        hold::begin(&handles.hold, length, &reason).await.map_err(Refusal::bad)?;
        super::json(&report(&handles))
    };
    super::to_the_end(work).await
}

/// Answers with the hold as it was.
pub async fn release(handles: Arc<Handles>) -> Result<Reply, Refusal> {
    let work = async move {
        let before = report(&handles);
        hold::release(&handles.hold).await;
        super::json(&before)
    };
    super::to_the_end(work).await
}
