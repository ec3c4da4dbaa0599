//! The API server's pods for this node.

use std::collections::BTreeMap;
use std::sync::Arc;

use holdfast_apiserver::Api;
use holdfast_apiserver::watch::{self, Change};
use holdfast_core::model::{CONFIG_SOURCE, Origin, Pod};
use holdfast_core::pod::decode::decode_next;
use holdfast_core::pod::roster::Trust;
use holdfast_formats::names::is_uid;
use holdfast_host::task::{Complaint, publish};
use holdfast_store::Store;
use holdfast_store::disk::Shelf;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

/// The model, and the pod as it came, so that a later version finds fields that this one does not know.
type Arrival = (Arc<Pod>, Option<Box<RawValue>>);

fn read(mut value: Value, store: &Store) -> Option<Arrival> {
    let metadata = value.as_object_mut()?.get_mut("metadata")?.as_object_mut()?;
    metadata.remove("managedFields");
    if let Some(annotations) = metadata.entry("annotations").or_insert_with(|| serde_json::json!({})).as_object_mut() {
        annotations.entry(CONFIG_SOURCE).or_insert(Origin::Api.as_str().into());
    }
    let uid = metadata.get("uid")?.as_str()?.into();
    let earlier = store.roster.borrow().api.get(&uid).cloned();
    let pod = decode_next(&mut value, earlier.as_deref());
    is_uid(pod.uid().as_str()).then(|| (Arc::new(pod), to_raw_value(&value).ok()))
}

pub async fn follow(api: Api, node: String, store: Arc<Store>) {
    let mut complaint = Complaint::default();
    let keep = |(pod, raw): Arrival| {
        store.disk.set(Shelf::Pods, pod.uid().as_str(), raw.as_ref());
        (pod.uid().clone(), pod)
    };
    let mut take = |change: Change<Option<Arrival>>| match change {
        Change::Listed(pods) => store.roster.send_modify(|roster| {
            let listed: BTreeMap<_, _> = pods.into_iter().flatten().map(keep).collect();
            roster
                .api
                .keys()
                .filter(|uid| !listed.contains_key(uid))
                .for_each(|uid| store.disk.remove(Shelf::Pods, uid.as_str()));
            roster.api = listed;
            roster.trust.insert(Origin::Api, Trust::Synced);
            complaint.clear();
        }),
        Change::Put(pod) => store.roster.send_modify(|roster| roster.api.extend(pod.map(keep))),
        Change::Deleted(Some((pod, _))) => {
            store.disk.remove(Shelf::Pods, pod.uid().as_str());
            store.roster.send_modify(|roster| {
                roster.api.remove(pod.uid());
                roster.forced.extend((pod.grace_seconds() == 0).then(|| pod.uid().clone()));
            });
        }
        Change::Deleted(None) => {}
        Change::Failed(error) => error.complain(&mut complaint, "follow this node's pods"),
    };
    let confirm = |is_current: bool| {
        let is_wanted = |pod: &&Arc<Pod>| {
            is_current && pod.metadata.deletion_timestamp.is_none() && !pod.status.phase.is_terminal()
        };
        let pods = store.roster.borrow().api.values().filter(is_wanted).map(|it| it.uid().clone()).collect();
        publish(&store.confirmed, pods);
    };
    let on = |change| {
        let is_current = !matches!(change, Change::Failed(_));
        take(change);
        confirm(is_current);
    };
    let read = |value| read(value, &store);
    watch::follow_closely(&api, "/api/v1/pods", &format!("spec.nodeName={node}"), read, on, &confirm).await;
}
