//! Keeps a PodAddress in the cluster for each pod of this node, so that no node needs the right to read pods.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_apiserver::watch::{Change, follow_patiently};
use holdfast_apiserver::{Api, Error, if_found};
use holdfast_core::edge::network_policy::known::{GROUP, PodAddress, RESOURCE};
use holdfast_core::model::Strings;
use holdfast_host::http_client::escape;
use holdfast_host::task::{Complaint, Retry, changed, lock};
use holdfast_store::disk::Shelf;
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::feed::Trouble;
use super::{Enforcer, Handles};

/// Says that the cluster may hold some.
const RECORD: &str = "pod-addresses";

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Published {
    metadata: Metadata,
    spec: PodAddress,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: String,
    name: String,
    uid: String,
    resource_version: String,
    labels: Strings,
}

/// By their pods' UIDs. `None` until they have been listed.
type All = Mutex<Option<BTreeMap<String, Published>>>;

enum Write {
    Create(Value),
    Replace(Value),
    Delete(String),
}

fn read(object: Value) -> Published {
    serde_json::from_value(object).unwrap_or_default()
}

/// Deletes what an earlier start has published. Left as they are, other nodes would take a later pod for the one that they name.
pub async fn withdraw(handles: Arc<Handles>, api: Api) {
    let disk = &handles.store.disk;
    let all =
        format!("/apis/{GROUP}/{RESOURCE}?fieldSelector={}", escape(&format!("spec.nodeName={}", handles.node.name)));
    let attempt = async || {
        let list = if_found(api.get(&all).await)?.unwrap_or_default();
        for Published { metadata, .. } in list["items"].as_array().into_iter().flatten().cloned().map(read) {
            api.delete(&format!("{}/{}", collection(&metadata.namespace), escape(&metadata.name)), &metadata.uid)
                .await?;
        }
        Ok::<_, Error>(())
    };
    if disk.load_one(Shelf::Node, RECORD) == Some(true) {
        let mut retry = Retry::new(Duration::from_secs(2), Duration::from_secs(3600));
        let mut complaint = Complaint::default();
        while let Err(error) = attempt().await {
            error.complain(&mut complaint, "delete this node's PodAddresses");
            api.pause(&mut retry).await;
        }
        disk.remove(Shelf::Node, RECORD);
    }
}

fn collection(namespace: &str) -> String {
    format!("/apis/{GROUP}/namespaces/{}/{RESOURCE}", escape(namespace))
}

pub async fn run(enforcer: Arc<Enforcer>) {
    enforcer.handles.store.disk.set(Shelf::Node, RECORD, Some(&true));
    let published = All::default();
    let news = Notify::new();
    let set_trouble = |error: Option<&Error>| {
        let trouble = error.map(Trouble::from);
        if std::mem::replace(&mut lock(&enforcer.state).unpublished, trouble.clone()) != trouble {
            enforcer.ask();
        }
    };
    let on = |change: Change<Published>| {
        let named = |it: Published| (it.metadata.name.clone(), it);
        match (change, &mut *lock(&published)) {
            (Change::Listed(all), known) => *known = Some(all.into_iter().map(named).collect()),
            (Change::Put(one), Some(all)) => all.extend([named(one)]),
            (Change::Deleted(one), Some(all)) => drop(all.remove(&one.metadata.name)),
            (Change::Failed(error), _) => return set_trouble(Some(&error)),
            (_, None) => {}
        }
        news.notify_one();
    };
    let write = async {
        let mut passes = enforcer.done.subscribe();
        let mut retry = Retry::uplink();
        loop {
            let Some(writes) = lock(&published).as_ref().map(|all| plan(&enforcer, all)) else {
                news.notified().await;
                continue;
            };
            let mut failure = None;
            for (namespace, name, write) in writes {
                failure = carry_out(&enforcer, &published, &namespace, &name, write).await.err().or(failure);
            }
            // The watch will bring what someone else has written.
            set_trouble(failure.as_ref().filter(|it| !it.is(StatusCode::CONFLICT)));
            if failure.is_some() {
                enforcer.api.pause(&mut retry).await;
                continue;
            }
            retry.reset();
            tokio::select! {
                () = news.notified() => {}
                () = changed(&mut passes) => {}
            }
        }
    };
    let watched = (&*format!("/apis/{GROUP}/{RESOURCE}"), &*format!("spec.nodeName={}", enforcer.handles.node.name));
    tokio::select! {
        never = follow_patiently(&enforcer.api, watched, Duration::from_secs(15), read, on) => match never {},
        () = write => {}
    }
}

/// Each with its namespace and name.
fn plan(enforcer: &Enforcer, published: &BTreeMap<String, Published>) -> Vec<(String, String, Write)> {
    let node = &enforcer.handles.node;
    let owner = node.registered.borrow().as_ref().map(|it| it.owner_reference(&node.name));
    let listed = enforcer.listed();
    let state = lock(&enforcer.state);
    let mut all = Vec::new();
    for (name, Published { metadata, .. }) in published {
        // A pod that has no sandbox for now, as after a boot, keeps its addresses.
        if !listed.contains_key(&name.as_str().into()) && !state.members.contains_key(&name.as_str().into()) {
            all.push((metadata.namespace.clone(), name.clone(), Write::Delete(metadata.uid.clone())));
        }
    }
    for (uid, member) in state.members.iter().filter(|(_, it)| it.is_clusters() && !it.address.addresses.is_empty()) {
        // The cluster has no such pod where it is static, or is held here after its deletion.
        let owner = match (enforcer.handles.store.roster.borrow().api.contains_key(uid), &owner) {
            (true, _) => json!({"apiVersion": "v1", "kind": "Pod", "name": member.name, "uid": uid.as_str()}),
            (false, Some(node)) => node.clone(),
            (false, None) => continue,
        };
        let object = || member.object(uid.as_str(), &owner);
        let write = match published.get(uid.as_str()) {
            // The control plane has collected that of a pod which it has deleted.
            None if !listed.contains_key(uid) => continue,
            None => Write::Create(object()),
            Some(it) if it.spec == member.address && it.metadata.labels == member.labels => continue,
            Some(it) => {
                let mut object = object();
                object["metadata"]["resourceVersion"] = it.metadata.resource_version.as_str().into();
                Write::Replace(object)
            }
        };
        all.push((member.namespace.clone(), uid.to_string(), write));
    }
    all
}

async fn carry_out(
    enforcer: &Enforcer,
    published: &All,
    namespace: &str,
    name: &str,
    write: Write,
) -> Result<(), Error> {
    let collection = collection(namespace);
    let path = format!("{collection}/{}", escape(name));
    let written = match write {
        Write::Create(object) => Some(enforcer.api.create(&collection, &object).await?),
        Write::Replace(object) => Some(enforcer.api.replace(&path, &object).await?),
        Write::Delete(uid) => enforcer.api.delete(&path, &uid).await.map(|()| None)?,
    };
    if let Some(all) = &mut *lock(published) {
        all.remove(name);
        all.extend(written.map(|it| (name.into(), read(it))));
    }
    Ok(())
}
