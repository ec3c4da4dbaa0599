//! Mirror pods, which show static pods to the cluster.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::{Api, Error, core_path};
use holdfast_core::model::CONFIG_MIRROR;
use holdfast_core::pod::manifest::StaticPod;
use holdfast_host::task::{Complaint, Retry, changed};
use http::StatusCode;
use serde_json::{Value, json};

use super::Handles;

pub async fn reconcile(api: Api, handles: Arc<Handles>) {
    let mut registered = handles.node.registered.subscribe();
    let mut pod_changes = handles.pods.changes.subscribe();
    let mut roster = handles.store.roster.subscribe();
    let mut complaints = BTreeMap::<String, Complaint>::new();
    let mut retry = Retry::new(Duration::from_millis(250), Duration::from_secs(30));
    loop {
        let present: Vec<_> = handles.pods.all().iter().map(|it| it.pod.uid().clone()).collect();
        let (missing, stale) = roster.borrow_and_update().mirror_work(&present);
        let owner = registered.borrow_and_update().as_ref().map(|it| it.owner_reference(&handles.node.name));
        let mut failures = Vec::new();
        for pod in stale {
            let path = core_path(&pod.metadata.namespace, "pods", Some(&pod.metadata.name));
            failures.extend(api.delete(&path, pod.uid().as_str()).await.err().map(|error| (pod.title(), error)));
        }
        for (it, owner) in missing.iter().filter_map(|it| Some((it, owner.clone()?))) {
            failures.extend(create(&api, it, owner).await.err().map(|error| (it.pod.title(), error)));
        }
        complaints.retain(|title, _| failures.iter().any(|(failed, _)| failed == title));
        // A conflict is usually our own last pod, which the watch has yet to show.
        for (title, error) in failures.iter().filter(|(_, error)| !error.is(StatusCode::CONFLICT)) {
            error.complain(complaints.entry(title.clone()).or_default(), &format!("keep the mirror of pod {title}"));
        }
        if failures.is_empty() {
            retry.reset();
        }
        tokio::select! {
            () = changed(&mut roster) => {}
            () = changed(&mut pod_changes) => {}
            () = changed(&mut registered) => {}
            () = api.pause(&mut retry), if !failures.is_empty() => {}
        }
    }
}

async fn create(api: &Api, it: &StaticPod, mut owner: Value) -> Result<(), Error> {
    let mut mirror: Value = serde_json::from_str(&it.manifest).unwrap_or_default();
    // NodeRestriction takes a mirror pod only with its Node as the one controlling owner.
    owner["controller"] = json!(true);
    mirror["metadata"]["ownerReferences"] = json!([owner]);
    mirror["metadata"]["uid"] = Value::Null;
    mirror["metadata"]["annotations"][CONFIG_MIRROR] = json!(it.pod.uid());
    api.create(&core_path(&it.pod.metadata.namespace, "pods", None), &mirror).await.map(drop)
}
