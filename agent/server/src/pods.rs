//! The node's pods, as lists and by name.

use std::collections::BTreeMap;
use std::sync::Arc;

use holdfast_core::model::{Pod, PodStatus, PodUid};
use holdfast_core::server::route::PodName;
use holdfast_cri::label;
use holdfast_proto::cri;
use holdfast_state::pods::PodView;
use holdfast_store::disk::Shelf;
use serde_json::{Value, json};

use super::Handles;
use super::reply::{self, JSON, Refusal, Reply};

/// The pod of this name. While one replaces another, that is the one which a source still lists.
pub fn find(handles: &Handles, wanted: PodName) -> Result<PodView, Refusal> {
    let roster = handles.store.roster.borrow();
    let fits = |PodView { pod, .. }: &PodView| {
        // The cluster knows a static pod by its mirror's UID.
        let has = |uid| pod.uid().as_str() == uid || roster.mirror(pod).is_some_and(|it| it.uid().as_str() == uid);
        pod.metadata.namespace == wanted.namespace && pod.metadata.name == wanted.name && wanted.uid.is_none_or(has)
    };
    let is_listed = |uid| roster.api.contains_key(&uid) || roster.static_pods().iter().any(|it| *it.pod.uid() == uid);
    let found =
        handles.pods.all().into_iter().filter(fits).max_by_key(|it| (is_listed(it.pod.uid().clone()), it.active));
    found.ok_or_else(|| Refusal::not_found(format!("pod {:?} does not exist", wanted.name)))
}

/// A pod that a source lists, with the status that the node sees.
#[derive(PartialEq)]
pub(crate) struct Listed {
    pub pod: Arc<Pod>,
    /// A static pod's text. The others' is on the disk.
    manifest: Option<String>,
    status: Option<Arc<PodStatus>>,
}

pub(crate) fn listed(handles: &Handles) -> BTreeMap<PodUid, Listed> {
    let roster = handles.store.roster.borrow().clone();
    let views: BTreeMap<_, _> = handles.pods.all().into_iter().map(|it| (it.pod.uid().clone(), it.status)).collect();
    let statics = roster.static_pods().into_iter().map(|it| (it.pod.clone(), Some(it.manifest.to_string())));
    let others = roster.api.values().filter(|pod| pod.mirror_of().is_none()).map(|pod| (pod.clone(), None));
    let entry = |(pod, manifest): (Arc<Pod>, _)| {
        (pod.uid().clone(), Listed { status: views.get(pod.uid()).cloned(), pod, manifest })
    };
    statics.chain(others).map(entry).collect()
}

impl Listed {
    /// `None` for one that was deleted a moment ago, and so has no record.
    pub async fn whole(&self, handles: &Handles) -> Result<Option<Value>, holdfast_store::Error> {
        let text = match &self.manifest {
            Some(text) => Some(text.as_bytes().to_vec()),
            None => handles.store.disk.get(Shelf::Pods, self.pod.uid().as_str()).await?,
        };
        let Some(Ok(Value::Object(mut pod))) = text.map(|it| serde_json::from_slice(&it)) else { return Ok(None) };
        if let Some(status) = &self.status {
            pod.insert("status".into(), whole_status(status));
        }
        Ok(Some(pod.into()))
    }
}

pub async fn wanted(handles: &Handles) -> Result<Reply, Refusal> {
    let mut list = List::default();
    for it in listed(handles).values() {
        it.whole(handles).await.map_err(Refusal::internal)?.inspect(|pod| list.push(pod));
    }
    Ok(list.into_reply())
}

/// What runs by the runtime's word, which knows only names and images.
pub async fn running(handles: &Handles) -> Result<Reply, Refusal> {
    let lists =
        tokio::try_join!(handles.runtime.sandboxes(BTreeMap::new()), handles.runtime.containers(BTreeMap::new()));
    let (sandboxes, containers) = lists.map_err(Refusal::internal)?;
    let mut list = List::default();
    for sandbox in sandboxes.iter().filter(|it| it.labels.contains_key(label::POD_UID)) {
        let runs = containers.iter().filter(|it| it.pod_sandbox_id == sandbox.id);
        let runs: Vec<Value> = (runs.filter(|it| it.state() == cri::ContainerState::ContainerRunning))
            .map(|it| json!({"name": it.labels.get(label::CONTAINER_NAME), "image": it.image.as_ref().map(|it| &it.image)}))
            .collect();
        if sandbox.state() == cri::PodSandboxState::SandboxReady || !runs.is_empty() {
            let [name, namespace, uid] =
                [label::POD_NAME, label::POD_NAMESPACE, label::POD_UID].map(|key| sandbox.labels.get(key));
            let metadata = json!({"name": name, "namespace": namespace, "uid": uid});
            list.push(&json!({"metadata": metadata, "spec": {"containers": runs}, "status": {}}));
        }
    }
    Ok(list.into_reply())
}

/// A PodList that is kept as text, since a tree of values is many times larger.
#[derive(Default)]
struct List(Vec<String>);

impl List {
    fn push(&mut self, pod: &Value) {
        self.0.push(pod.to_string());
    }

    fn into_reply(self) -> Reply {
        let items = self.0.join(",");
        reply::whole(JSON, format!(r#"{{"kind":"PodList","apiVersion":"v1","metadata":{{}},"items":[{items}]}}"#))
    }
}

fn whole_status(status: &PodStatus) -> Value {
    let mut whole = json!(status);
    whole["podIP"] = json!(status.pod_ips.first().map(|it| &it.ip));
    whole["hostIP"] = json!(status.host_ips.first().map(|it| &it.ip));
    drop_nulls(&mut whole);
    whole
}

fn drop_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        _ => {}
    }
}
