//! Asks CSI drivers again how many volumes the node can have, as often as their CSIDriver objects say.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use holdfast_apiserver::{Api, if_found};
use holdfast_device::registration::{CsiDriver, CsiDrivers};
use holdfast_host::task::{Complaint, Retry, changed};
use holdfast_state::node::NodeState;
use tokio::sync::watch;
use tokio::time::sleep;

/// Few drivers have a period, so the object is read this often, which costs the uplink less than a watch.
const WITHOUT_PERIOD: Duration = Duration::from_secs(3600);
/// The API server allows no shorter one.
const LEAST_PERIOD: u64 = 10;

/// By driver, for those whose limit may change.
pub type Limits = BTreeMap<String, i64>;

pub async fn run(node: &NodeState, api: &Api, mut drivers: CsiDrivers, limits: watch::Sender<Limits>) {
    loop {
        let all = drivers.borrow_and_update().clone();
        limits.send_if_modified(|known| known.extract_if(.., |name, _| !all.contains_key(name)).count() > 0);
        tokio::select! {
            _ = join_all(all.values().map(|driver| follow(api, driver, &limits))), if !all.is_empty() => {}
            () = changed(&mut drivers) => {}
            () = node.recount_volumes.notified() => {}
        }
    }
}

async fn follow(api: &Api, driver: &CsiDriver, limits: &watch::Sender<Limits>) {
    let name = &driver.name;
    let mut retry = Retry::uplink();
    let mut complaint = Complaint::default();
    loop {
        let Ok(object) = if_found(api.get(&format!("/apis/storage.k8s.io/v1/csidrivers/{name}")).await) else {
            api.pause(&mut retry).await;
            continue;
        };
        retry.reset();
        let Some(seconds) = object.and_then(|it| it["spec"]["nodeAllocatableUpdatePeriodSeconds"].as_u64()) else {
            limits.send_if_modified(|known| known.remove(name).is_some());
            sleep(WITHOUT_PERIOD).await;
            continue;
        };
        let period = seconds.max(LEAST_PERIOD);
        for _ in 0..WITHOUT_PERIOD.as_secs().div_ceil(period) {
            match driver.recount().await {
                Ok(limit) => _ = limits.send_if_modified(|known| known.insert(name.clone(), limit) != Some(limit)),
                Err(why) => complaint.raise(format!("driver {name} keeps its earlier limit of volumes: {why}")),
            }
            sleep(Duration::from_secs(period)).await;
        }
    }
}
