//! The CSINode: which drivers this node has.

use std::sync::Arc;

use holdfast_apiserver::{Api, Error, if_found};
use holdfast_device::registration::{CsiDriver, CsiDrivers};
use holdfast_host::task::{Complaint, Retry, changed};
use k8s_openapi::api::storage::v1::{CSINodeDriver, VolumeNodeResources};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::Handles;
use super::csi_limits::{self, Limits};

const CSI_NODES: &str = "/apis/storage.k8s.io/v1/csinodes";

pub async fn run(handles: Arc<Handles>, api: Api, drivers: CsiDrivers) {
    let (recounted, limits) = watch::channel(Limits::new());
    tokio::join!(
        csi_limits::run(&handles.node, &api, drivers.clone(), recounted),
        report(&handles, &api, drivers, limits)
    );
}

async fn report(handles: &Handles, api: &Api, mut drivers: CsiDrivers, mut limits: watch::Receiver<Limits>) {
    let mut registered = handles.node.registered.subscribe();
    let mut complaint = Complaint::default();
    let mut retry = Retry::uplink();
    let mut written = None;
    loop {
        let owner = registered.borrow_and_update().as_ref().map(|it| it.owner_reference(&handles.node.name));
        let recounted = limits.borrow_and_update().clone();
        let list: Vec<Value> = drivers.borrow_and_update().values().map(|it| entry(it, &recounted)).collect();
        let wanted = owner.map(|owner| (owner, list));
        let mut again = None;
        if let Some((owner, list)) = wanted.as_ref().filter(|_| wanted != written) {
            match write(api, &handles.node.name, owner, list, &recounted).await {
                Ok(()) => {
                    written = wanted;
                    complaint.clear();
                    retry.reset();
                }
                Err(error) => {
                    error.complain(&mut complaint, "write the CSINode");
                    (written, again) = (None, Some(retry.next_pause()));
                }
            }
        }
        tokio::select! {
            () = changed(&mut drivers) => {}
            () = changed(&mut limits) => {}
            () = changed(&mut registered) => {}
            () = api.pause_for(again.unwrap_or_default()), if again.is_some() => {}
        }
    }
}

fn entry(driver: &CsiDriver, recounted: &Limits) -> Value {
    let limit = recounted.get(&driver.name).copied().unwrap_or(driver.max_volumes);
    let count = (limit > 0).then(|| limit.try_into().unwrap_or(i32::MAX));
    json!(CSINodeDriver {
        name: driver.name.clone(),
        node_id: driver.node_id.clone(),
        topology_keys: Some(driver.topology.keys().cloned().collect()).filter(|keys: &Vec<_>| !keys.is_empty()),
        allocatable: count.map(|count| VolumeNodeResources { count: Some(count) }),
    })
}

async fn write(api: &Api, name: &str, owner: &Value, drivers: &[Value], recounted: &Limits) -> Result<(), Error> {
    let path = format!("{CSI_NODES}/{name}");
    let object = |version: &Value, drivers: &[Value]| json!({"metadata": {"name": name, "resourceVersion": version, "ownerReferences": [owner]}, "spec": {"drivers": drivers}});
    let Some(mut held) = if_found(api.get(&path).await)? else {
        return api.create(CSI_NODES, &object(&Value::Null, drivers)).await.map(drop);
    };
    // A driver's entry cannot be changed, only removed and added again. A limit that has a period is the exception.
    let same = |old: &Value, new: &Value| {
        let may_change = new["name"].as_str().is_some_and(|name| recounted.contains_key(name));
        ["name", "nodeID", "topologyKeys"].iter().all(|key| old[key] == new[key])
            && (may_change || old["allocatable"] == new["allocatable"])
    };
    let is_kept =
        |kept: &[Value], new: &Value| kept.iter().any(|it| same(it, new) && it["allocatable"] == new["allocatable"]);
    let old = held["spec"]["drivers"].as_array().cloned().unwrap_or_default();
    let kept: Vec<Value> = old.iter().filter(|old| drivers.iter().any(|new| same(old, new))).cloned().collect();
    if kept.len() < old.len() {
        held = api.replace(&path, &object(&held["metadata"]["resourceVersion"], &kept)).await?;
    }
    if !drivers.iter().all(|new| is_kept(&kept, new)) || held["metadata"]["ownerReferences"][0]["uid"] != owner["uid"] {
        api.replace(&path, &object(&held["metadata"]["resourceVersion"], drivers)).await?;
    }
    Ok(())
}
