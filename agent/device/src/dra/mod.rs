//! Resource claims on the node: prepared before their first pod starts, and unprepared after their last has ended.

mod calls;
mod checkpoint;
mod slices;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use holdfast_apiserver::Api;
use holdfast_core::blocker::Blocker;
use holdfast_core::device::health;
use holdfast_core::dra::{Claim, Share};
use holdfast_core::model::{Container, Pod, PodUid, ResourceStatus};
use holdfast_host::confirmed;
use holdfast_host::layout::Layout;
use holdfast_host::task::{Turns, blocking, lock};
use tokio::time::Instant;

use crate::registration::{DraDriver, DraDrivers};

const CALL_LIMIT: Duration = Duration::from_secs(45);
/// Most drivers read the claim from the API server, and with no uplink they hang on that.
const OFFLINE_CALL_LIMIT: Duration = Duration::from_secs(10);
/// How long after a start with no uplink a pod waits for a driver that has prepared its claim before.
const OFFLINE_WAIT: Duration = Duration::from_secs(30);
/// How long the devices of before then serve without the driver being asked again.
const OFFLINE_REST: Duration = Duration::from_secs(60);

pub struct Claims {
    layout: Layout,
    api: Option<Api>,
    pub drivers: DraDrivers,
    /// As on the disk. A claim is entered before any driver hears of it.
    all: Mutex<Vec<Claim>>,
    /// When a driver last failed with no uplink, by the name of its mark.
    excused: Mutex<BTreeMap<PathBuf, Instant>>,
    /// By claim.
    turns: Turns,
    writing: tokio::sync::Mutex<()>,
    began: Instant,
}

pub fn checkpoint_file(layout: &Layout) -> PathBuf {
    layout.root.join("dra_manager_state")
}

impl Claims {
    pub async fn start(layout: &Layout, node: &str, drivers: DraDrivers, api: Option<&Api>) -> Self {
        let path = checkpoint_file(layout);
        let all = Mutex::new(blocking(move || checkpoint::read(&path)).await);
        if let Some(api) = api {
            tokio::spawn(slices::delete_orphans(api.clone(), node.into(), drivers.clone()));
        }
        let layout = layout.clone();
        let api = api.cloned();
        let turns = Turns::new();
        let writing = Default::default();
        Self { layout, api, drivers, all, excused: Mutex::default(), turns, writing, began: Instant::now() }
    }

    pub fn of_pod(&self, pod: &PodUid) -> Vec<Claim> {
        lock(&self.all).iter().filter(|it| it.pods.contains_key(pod.as_str())).cloned().collect()
    }

    /// The devices that a container has through its claims.
    pub fn statuses(&self, pod: &Pod, container: &Container) -> Vec<ResourceStatus> {
        let drivers = self.drivers.borrow();
        health::of_claims(pod, container, &lock(&self.all), |driver, it| {
            let key = (it.pool_name.clone(), it.device_name.clone());
            drivers.get(driver).and_then(|driver| driver.health.get(&key)).cloned().unwrap_or_default()
        })
    }

    /// The drivers of each claim that is prepared.
    pub fn in_use(&self) -> Vec<Vec<String>> {
        let all = lock(&self.all);
        let prepared = all.iter().filter(|it| it.driver_state.values().all(|share| share.devices.is_some()));
        prepared.map(|it| it.driver_state.keys().cloned().collect()).collect()
    }

    /// The UIDs of the pods that have a claim.
    pub fn holders(&self) -> Vec<String> {
        lock(&self.all).iter().flat_map(|it| it.pods.keys().cloned()).collect()
    }

    /// Changes one claim on the disk, and then here. One that is left with no pod goes.
    async fn edit(&self, claim: &Claim, edit: impl FnOnce(&mut Claim)) -> Result<Claim, Blocker> {
        let _turn = self.writing.lock().await;
        let mut all = lock(&self.all).clone();
        let old = all.extract_if(.., |it| it.uid == claim.uid).last();
        let mut new = old.clone().unwrap_or_else(|| claim.clone());
        edit(&mut new);
        if old.as_ref() != Some(&new) {
            all.extend((!new.pods.is_empty()).then(|| new.clone()));
            let path = checkpoint_file(&self.layout);
            let all = blocking(move || checkpoint::write(&path, &all).map(|()| all)).await?;
            *lock(&self.all) = all;
        }
        Ok(new)
    }

    /// Notes that a pod has this claim, and returns all that is known of it.
    pub async fn enter(&self, need: &Claim) -> Result<Claim, Blocker> {
        self.edit(need, |it| it.pods.extend(need.pods.clone())).await
    }

    /// The name under which it is noted that a driver has done its part in this boot.
    fn mark(&self, claim: &Claim, driver: &str) -> PathBuf {
        checkpoint_file(&self.layout).join(format!("{} {driver}", claim.uid))
    }

    fn driver(&self, name: &str) -> Result<DraDriver, Blocker> {
        let missing = || Blocker::DriverNotRegistered { driver: name.into(), folder: self.layout.registry() };
        self.drivers.borrow().get(name).cloned().ok_or_else(missing)
    }

    fn is_offline(&self) -> bool {
        self.api.as_ref().is_some_and(|api| *api.state().borrow() != holdfast_apiserver::State::Up)
    }

    fn is_served(&self, claim: &Claim, driver: &str, share: &Share) -> bool {
        let mark = self.mark(claim, driver);
        let mut excused = lock(&self.excused);
        excused.retain(|_, since| since.elapsed() < OFFLINE_REST && self.is_offline());
        share.devices.is_some() && (excused.contains_key(&mark) || confirmed::is_set(&mark))
    }

    /// Whether the pod may start with all of these claims, with no call to a driver.
    pub fn are_ready(&self, pod: &PodUid, needs: &[Claim]) -> bool {
        let is_ready = |it: &Claim| it.driver_state.iter().all(|(name, share)| self.is_served(it, name, share));
        needs.iter().all(|need| self.of_pod(pod).iter().any(|it| it.uid == need.uid && is_ready(it)))
    }

    pub async fn prepare(&self, need: &Claim) -> Result<(), Blocker> {
        let _turn = self.turns.take(&need.uid).await;
        let named = |why: Blocker| why.within(format!("resource claim {:?}", need.claim_name));
        // A claim that is entered keeps its pod until every driver has unprepared it, which one that never comes cannot.
        if lock(&self.all).iter().all(|it| it.uid != need.uid) {
            need.driver_state.keys().try_for_each(|name| self.driver(name).map(drop)).map_err(named)?;
        }
        let claim = self.enter(need).await?;
        for (name, share) in claim.driver_state.iter().filter(|(name, share)| !self.is_served(&claim, name, share)) {
            let mark = self.mark(&claim, name);
            let driver = self.driver(name);
            let may_skip = || share.devices.is_some() && self.is_offline();
            let outcome = match &driver {
                Ok(driver) => {
                    calls::prepare(driver, &claim, if may_skip() { OFFLINE_CALL_LIMIT } else { CALL_LIMIT }).await
                }
                Err(why) => Err(why.clone()),
            };
            match outcome {
                Ok(devices) => {
                    self.edit(&claim, |it| it.driver_state.entry(name.clone()).or_default().devices = Some(devices))
                        .await?;
                    confirmed::set(&mark);
                }
                // The runtime still refuses a device whose CDI file did not outlast the boot.
                Err(why) if may_skip() && (driver.is_ok() || self.began.elapsed() > OFFLINE_WAIT) => {
                    tracing::warn!(
                        "{}",
                        named(why.within(format!("with no uplink, using the devices that {name} gave before")))
                    );
                    // A pod with many claims must not find the first excuse stale by the time of the last.
                    let mut excused = lock(&self.excused);
                    excused.insert(mark, Instant::now());
                    excused.values_mut().for_each(|since| *since = Instant::now());
                }
                Err(why) => return Err(named(why)),
            }
        }
        Ok(())
    }

    /// For a pod of which nothing runs. One driver's failure keeps no other's devices.
    pub async fn release(&self, pod: &PodUid) -> Result<(), Blocker> {
        let mut outcome = Ok(());
        for claim in self.of_pod(pod) {
            let released = self.release_one(pod, &claim.uid).await;
            outcome = outcome.and(released.map_err(|why| why.within(format!("resource claim {:?}", claim.claim_name))));
        }
        outcome
    }

    async fn release_one(&self, pod: &PodUid, uid: &str) -> Result<(), Blocker> {
        let _turn = self.turns.take(uid).await;
        let Some(claim) = self.of_pod(pod).into_iter().find(|it| it.uid == uid) else { return Ok(()) };
        let mut outcome = Ok(());
        for name in claim.driver_state.keys().filter(|_| claim.pods.len() == 1) {
            lock(&self.excused).remove(&self.mark(&claim, name));
            confirmed::unset(&self.mark(&claim, name))?;
            outcome = outcome.and(async { calls::unprepare(&self.driver(name)?, &claim, CALL_LIMIT).await }.await);
        }
        outcome?;
        self.edit(&claim, |it| it.pods.retain(|other, _| other != pod.as_str())).await.map(drop)
    }
}
