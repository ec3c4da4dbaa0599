//! `logs`, `exec` and `restart`.

use std::sync::Arc;
use std::time::Duration;

use holdfast_core::local::check::lack;
use holdfast_core::pod::choice;
use holdfast_core::pod::field::Place;
use holdfast_core::pod::pause::{Cause, Eviction};
use holdfast_core::server::Query;
use holdfast_core::server::route::{PodName, Stream};
use holdfast_host::task::changed;
use holdfast_server::reply::{Refusal, Reply};
use holdfast_server::{logs, streams};
use holdfast_state::pods::PodView;
use http::Request;
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};

use super::Handles;

/// A pod by its whole name, and some of its containers.
#[derive(Serialize, Deserialize)]
pub struct Chosen {
    pub pod: String,
    /// The one that the request means comes first.
    pub containers: Vec<String>,
}

fn find(handles: &Handles, query: &Query) -> Result<(PodView, String), Refusal> {
    let view = super::pods::find(handles, query)?;
    let container = choice::container(&view.pod, query.first("container")).map_err(Refusal::not_found)?.into();
    Ok((view, container))
}

fn name(PodView { pod, .. }: &PodView) -> PodName<'_> {
    PodName { namespace: &pod.metadata.namespace, name: &pod.metadata.name, uid: Some(pod.uid().as_str()) }
}

pub fn choose(handles: &Handles, query: &Query) -> Result<Reply, Refusal> {
    let (PodView { pod, .. }, meant) = find(handles, query)?;
    let others = pod.all_containers().map(|it| it.name.clone()).filter(|it| *it != meant);
    super::json(&Chosen { pod: pod.title(), containers: [meant.clone()].into_iter().chain(others).collect() })
}

pub async fn logs(handles: &Arc<Handles>, query: &Query) -> Result<Reply, Refusal> {
    let (view, container) = find(handles, query)?;
    logs::answer(&handles.server, name(&view), &container, query).await
}

pub async fn exec(handles: &Handles, query: &Query, request: Request<Incoming>) -> Result<Reply, Refusal> {
    let (view, container) = find(handles, query)?;
    let title = view.pod.title();
    if view.status.container(&container).is_none_or(|it| it.state.running.is_none()) {
        return Err(Refusal::bad(format!("container {container:?} is not running; `holdfast why {title}` says why")));
    }
    // The command's words may be secret.
    tracing::info!("pod {title}: holdfast exec runs a command in container {container}");
    streams::answer(&handles.server, name(&view), Stream::Exec(&container), query, request, None).await
}

/// Answers once each container has a new run, or after `wait` seconds.
pub async fn restart(handles: &Handles, query: &Query) -> Result<Reply, Refusal> {
    let (PodView { pod, status, leaving, paused, .. }, _) = find(handles, query)?;
    let title = pod.title();
    let mut activity = handles.pods.activity.subscribe();
    let picked = choice::to_restart(&pod, &status, query.first("container")).map_err(Refusal::bad)?;
    let is_refused = (!pod.refusals.is_empty()).then_some("is refused, so nothing of it would start again");
    let is_stopped = (leaving || paused.is_some()).then_some("is being stopped");
    if let Some(why) = is_refused.or(is_stopped) {
        return Err(Refusal::bad(format!("pod {title} {why}; `holdfast why {title}` says why")));
    }
    let place = Place { allocatable: handles.node.facts.borrow().allocatable.clone(), ..Place::default() };
    if let Some(why) = handles.store.read(|objects| lack(&pod, &place, &handles.node.labels(), objects)) {
        return Err(Refusal::bad(format!("pod {title} is left as it is, since it could not start again: {why}")));
    }
    handles.runtime.state.borrow().health.clone().map_err(Refusal::bad)?;
    let runs = picked.iter().map(|it| it.container_id.rsplit('/').next().unwrap_or_default().into());
    handles.pods.restart(pod.uid(), runs.collect());
    if query.first("sandbox").is_some() {
        let message = "It was restarted on the node.".into();
        handles.pods.evict(
            pod.uid(),
            Eviction { cause: Cause::Reissue, message, grace_seconds: None, annotations: Default::default() },
        );
    }
    let patience = Duration::from_secs(query.first("wait").and_then(|it| it.parse().ok()).unwrap_or(0));
    let mut late = String::new();
    let restarted = async {
        loop {
            let view = handles.pods.all().into_iter().find(|it| it.pod.uid() == pod.uid());
            let now = view.ok_or_else(|| Refusal::bad(format!("pod {title} has left the node")))?.status;
            let is_late = |name: &str, before| now.container(name).is_none_or(|it| it.restart_count <= before);
            let Some(first) = picked.iter().find(|it| is_late(&it.name, it.restart_count)) else { return Ok(()) };
            late = first.name.clone();
            changed(&mut activity).await;
        }
    };
    match tokio::time::timeout(patience, restarted).await {
        Ok(outcome) => outcome?,
        Err(_) if patience.is_zero() => {}
        Err(_) => {
            let why =
                format!("container {late:?} has not started again after {patience:?}; `holdfast why {title}` says why");
            return Err(Refusal::bad(why));
        }
    }
    super::json(&Chosen { pod: title, containers: picked.iter().map(|it| it.name.clone()).collect() })
}
