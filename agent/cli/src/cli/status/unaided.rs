//! What can be said of a node with no agent, from its disk and its runtime. Nothing here writes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use holdfast_core::local::item::{Content, Id};
use holdfast_core::model::{CONFIG_SOURCE, Origin, Pod, PodStatus, PodUid};
use holdfast_core::pod::decode::decode_from_api;
use holdfast_core::pod::manifest::{Host, as_static};
use holdfast_core::report::status::{Part, Status};
use holdfast_core::report::{PodRow, Uplink};
use holdfast_cri::label;
use holdfast_daemon::control::survey::{self, RUNTIME_PATIENCE};
use holdfast_host::grpc::{self, ask};
use holdfast_node::certificate::places::Places;
use holdfast_proto::cri;
use holdfast_proto::cri::runtime_service_client::RuntimeServiceClient;
use holdfast_stats::storage::statvfs;
use holdfast_store::disk::{Shelf, peek};
use serde::Deserialize;
use serde_json::Value;

use crate::cli::client::Client;

/// For a root folder in which no agent has run.
const USUAL_RUNTIME: &str = "/run/containerd/containerd.sock";

type Pods = BTreeMap<String, PodRow>;

pub async fn status(client: &Client, why: String) -> Status {
    let own = client.own();
    let noted = Places::read(&own);
    let is_standalone = noted.as_ref().is_some_and(|it| it.kubeconfig.is_none());
    let places = noted.unwrap_or_else(|| Places {
        node: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().to_lowercase(),
        runtime: USUAL_RUNTIME.into(),
        ..Places::default()
    });
    let mut pods = stored(client, &places);
    let runtime = match runtime(&places, &mut pods).await {
        Ok(part) => part,
        Err(why) => Part::new(String::new(), Some(format!("{}: {why}", places.runtime.display()))),
    };
    let last_sync = holdfast_store::clock::stored(&own).filter(|_| !is_standalone);
    let state = if is_standalone { "Standalone" } else { "Unknown" }.into();
    let folder = client.root.ancestors().find(|it| it.exists()).map(PathBuf::from);
    let status = Status {
        time: jiff::Timestamp::now(),
        agent: Part::new(String::new(), Some(why)),
        uplink: Uplink { state, last_sync, last_sync_is_stored: last_sync.is_some(), ..Uplink::default() },
        runtime,
        certificates: holdfast_node::certificate::survey(&places),
        disks: survey::disks(folder.into_iter().map(|it| (statvfs(&it), it)).collect()),
        pods: pods.into_values().collect(),
        node: places.node,
        ..Status::default()
    };
    status.judged()
}

/// The pods that the agent last wanted.
fn stored(client: &Client, places: &Places) -> Pods {
    let own = client.own();
    let host = Host { node: &places.node, standalone: places.kubeconfig.is_none() };
    let mut pods: Vec<Pod> = Vec::new();
    if !host.standalone {
        pods.extend(peek(&own, Shelf::Pods).iter_mut().map(decode_from_api).filter(|it| it.mirror_of().is_none()));
    }
    for record in peek(&own, Shelf::Manifests) {
        let Some(origin) = record["origin"].as_str().and_then(Origin::parse) else { continue };
        let read = |document: &Value| Some((*as_static(document.clone(), origin, host).ok()?.pod).clone());
        pods.extend(record["documents"].as_array().into_iter().flatten().filter_map(read));
    }
    for record in peek(&own, Shelf::LocalPods) {
        let read = || {
            let id = Id::deserialize(&record["id"]).ok()?;
            Content::read(&id, record["manifest"]["plain"].clone(), record["uid"].as_str()?, &places.node).ok()
        };
        if let Some(Content::Pod(it)) = read() {
            pods.push((*it.pod).clone());
        }
    }
    let status = |record: &Value| serde_json::from_slice::<(PodUid, PodStatus)>(record.to_string().as_bytes()).ok();
    let statuses: BTreeMap<_, _> = peek(&own, Shelf::Statuses).iter().filter_map(status).collect();
    let row = |pod: &Pod| {
        let status = statuses.get(pod.uid()).unwrap_or(&pod.status);
        let mut row = holdfast_core::report::why::row(pod, status, None);
        match (status.phase.is_terminal(), pod.metadata.deletion_timestamp) {
            (true, _) => row.wanted = "Ended".into(),
            (false, None) => row.actual = "Unknown".into(),
            (false, Some(_)) => (row.wanted, row.actual) = ("Removed".into(), "Unknown".into()),
        }
        // Nobody probes them now.
        (pod.title(), PodRow { ready: 0, ..row })
    };
    pods.iter().map(row).collect()
}

/// Also marks the pods that have a running container, and adds those that only the runtime knows.
async fn runtime(places: &Places, pods: &mut Pods) -> anyhow::Result<Part> {
    let mut client = RuntimeServiceClient::new(grpc::channel(&places.runtime));
    let version = ask("Version", RUNTIME_PATIENCE, client.version(cri::VersionRequest::default())).await?;
    let sandboxes =
        ask("ListPodSandbox", RUNTIME_PATIENCE, client.list_pod_sandbox(cri::ListPodSandboxRequest::default())).await?;
    let runs =
        ask("ListContainers", RUNTIME_PATIENCE, client.list_containers(cri::ListContainersRequest::default())).await?;
    pods.values_mut().filter(|it| it.actual == "Unknown").for_each(|it| it.actual = "Stopped".into());
    for sandbox in &sandboxes.items {
        let runs_here = |it: &cri::Container| {
            it.pod_sandbox_id == sandbox.id && it.state() == cri::ContainerState::ContainerRunning
        };
        let labels =
            [label::POD_NAMESPACE, label::POD_NAME, label::POD_UID].map(|key| sandbox.labels.get(key).cloned());
        let [Some(namespace), Some(name), Some(uid)] = labels else { continue };
        if runs.containers.iter().any(runs_here) {
            let source = sandbox.annotations.get(CONFIG_SOURCE).cloned().unwrap_or_default();
            let found = PodRow { namespace, name, uid, source, wanted: "Running".into(), ..PodRow::default() };
            pods.entry(found.title()).or_insert(found).actual = "Running".into();
        }
    }
    Ok(Part::new(format!("{} {}", version.runtime_name, version.runtime_version), None))
}
