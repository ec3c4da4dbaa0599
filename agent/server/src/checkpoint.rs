//! `/checkpoint`, which has the runtime write a running container to an archive.

use std::time::Duration;

use holdfast_core::model::whole_seconds;
use holdfast_core::server::Query;
use holdfast_core::server::route::PodName;
use holdfast_host::grpc::ask;
use holdfast_host::task::blocking;
use holdfast_proto::cri;
use holdfast_sys::file::make_folder;
use serde_json::json;

use super::reply::{self, JSON, Refusal, Reply};
use super::{Handles, pods, streams};

pub async fn answer(handles: &Handles, pod: PodName<'_>, container: &str, query: &Query) -> Result<Reply, Refusal> {
    let pod = pods::find(handles, pod)?.pod;
    pod.container(container).ok_or_else(|| Refusal::not_found(format!("container {container} does not exist")))?;
    let seconds = query.all("timeout").last().map_or(Ok(0), str::parse::<u32>);
    let seconds = seconds.map_err(|_| Refusal::bad("timeout: must be a number of seconds"))?;
    let limit = if seconds == 0 { handles.runtime.timeout } else { Duration::from_secs(seconds.into()) };
    let container_id = streams::running(&handles.runtime, &pod, container).await?;

    // The archive holds the container's memory.
    let folder = handles.layout.root.join("checkpoints");
    let (name, namespace) = (&pod.metadata.name, &pod.metadata.namespace);
    let now = whole_seconds(holdfast_store::clock::now());
    let location = folder.join(format!("checkpoint-{name}_{namespace}-{container}-{now}.tar")).display().to_string();
    blocking(move || make_folder(&folder, 0o700)).await.map_err(Refusal::internal)?;
    let timeout = limit.as_secs().cast_signed();
    let request = cri::CheckpointContainerRequest { container_id, location: location.clone(), timeout };
    let outcome = ask("CheckpointContainer", limit, handles.runtime.client().checkpoint_container(request)).await;
    outcome.map_err(|why| Refusal::internal(format!("checkpointing of {}/{container} failed ({why})", pod.title())))?;
    Ok(reply::whole(JSON, json!({"items": [location]}).to_string()))
}
