//! The CPUs and memory that pods hold under the static policies.
//!
//! A pod is placed in memory when it is admitted, and that is on disk before its sandbox is made. One task keeps
//! running containers in line.

mod enforce;
mod machine;
mod record;

use std::path::Path;
use std::sync::{Arc, Mutex};

use holdfast_core::blocker::Blocker;
use holdfast_core::model::{Pod, PodUid};
use holdfast_core::policy::state::File;
use holdfast_core::policy::{Holding, Holdings, Pins, Placement, Policy, Refusal, ids};
use holdfast_core::settings::Settings;
use holdfast_cri::Runtime;
use holdfast_device::Devices;
use holdfast_formats::Invalid;
use holdfast_host::task::{blocking, lock};
use holdfast_proto::cri;
use holdfast_state::pods::PodRegistry;
use tokio::sync::{Notify, watch};

pub use self::enforce::reconcile;
use self::record::Record;
use crate::Error;

/// To a runtime, zero would mean to leave the quota as it is.
pub const NO_QUOTA: i64 = -1;

/// The CPU, memory and topology managers.
pub struct Policies {
    pub settings: Arc<Settings>,
    pub runtime: Arc<Runtime>,
    pub pods: Arc<PodRegistry>,
    pub devices: Devices,
    /// `None` where every policy is off.
    inner: Option<Arc<Inner>>,
}

/// Adds where a container may run.
pub fn pinned(pins: &Pins, it: cri::LinuxContainerResources) -> cri::LinuxContainerResources {
    let cpu_quota = if pins.exclusive { NO_QUOTA } else { it.cpu_quota };
    cri::LinuxContainerResources {
        cpuset_cpus: ids::spell(&pins.cpus),
        cpuset_mems: ids::spell(&pins.mems),
        cpu_quota,
        ..it
    }
}

struct Inner {
    policy: Policy,
    /// Held for moments only, and never during I/O.
    holdings: Mutex<Holdings>,
    /// Held on a blocking thread from reading the holdings to syncing them. Taken before `holdings`.
    records: Mutex<Vec<Record>>,
    /// The files whose content is yet to be rebuilt. Nothing is placed or saved until there are none.
    lost: watch::Sender<Vec<File>>,
    /// Wakes [`reconcile`].
    wake: Notify,
}

impl Policies {
    /// Fails only for settings that do not suit the machine, whose `memory` is in bytes.
    pub async fn start(
        settings: Arc<Settings>,
        memory: i64,
        runtime: Arc<Runtime>,
        pods: Arc<PodRegistry>,
        devices: Devices,
    ) -> Result<Self, Invalid> {
        blocking(move || {
            let own = &settings.policies;
            let apply = || Policy::new(&settings, machine::read(Path::new("/sys"), memory)?, memory);
            let policy = (own.any() || !own.reserved_cpus.is_empty()).then(apply).transpose()?.filter(|_| own.any());
            let loaded = record::load(&settings.root_dir, policy.as_ref());
            let inner = |policy| Inner {
                policy,
                holdings: Mutex::new(loaded.holdings),
                records: Mutex::new(loaded.records),
                lost: watch::Sender::new(loaded.lost),
                wake: Notify::new(),
            };
            let inner = policy.map(inner).map(Arc::new);
            Ok(Self { settings, runtime, pods, devices, inner })
        })
        .await
    }

    pub fn policy(&self) -> Option<&Policy> {
        self.inner.as_ref().map(|it| &it.policy)
    }

    pub fn pins(&self, pod: &PodUid, container: &str) -> Pins {
        self.inner.as_ref().map(|it| it.pins(pod.as_str(), container)).unwrap_or_default()
    }

    pub fn holding(&self, pod: &PodUid) -> Holding {
        self.inner.as_ref().and_then(|it| lock(&it.holdings).get(pod.as_str()).cloned()).unwrap_or_default()
    }

    pub fn holders(&self) -> Vec<String> {
        self.inner.as_ref().map(|it| lock(&it.holdings).keys().cloned().collect()).unwrap_or_default()
    }

    /// To be called after each attempt to start a container, since the shared pool may have changed meanwhile.
    pub fn recheck(&self) {
        self.inner.iter().for_each(|it| it.wake.notify_one());
    }

    /// Waits until what running containers hold is known, which takes an answer from the runtime.
    pub async fn recovered(&self) {
        if let Some(inner) = &self.inner {
            let _ = inner.lost.subscribe().wait_for(Vec::is_empty).await;
        }
    }

    /// Returns once what pods hold now is on disk.
    pub async fn save(&self) -> Result<(), Error> {
        match &self.inner {
            Some(inner) => inner.save().await,
            None => Ok(()),
        }
    }

    /// What the pod would get, or `None` if it lacks nothing. Where only pods that are not `staying` are in the way, it is
    /// told to wait.
    pub fn judge(
        &self,
        pod: &Pod,
        initialized: bool,
        staying: impl Fn(&str) -> bool,
    ) -> Result<Option<Placement>, Refusal> {
        let Some(inner) = &self.inner else { return Ok(None) };
        let policy = &inner.policy;
        let uid = pod.uid().as_str();
        let mut stock = self.settings.policies.topology.as_ref().map(|_| self.devices.stock(pod)).unwrap_or_default();
        if !policy.lacks(&lock(&inner.holdings), pod, initialized, &stock) {
            return Ok(None);
        }
        if !inner.lost.borrow().is_empty() {
            return Err(Refusal::Wait(Blocker::failed(
                "waiting to learn which CPUs and memory the running containers hold",
            )));
        }
        let mut all = lock(&inner.holdings).clone();
        match policy.place(&all, pod, initialized, &stock) {
            Err(Refusal::Reject(ruling)) => {
                all.retain(|holder, _| holder == uid || staying(holder));
                stock.held.retain(|it| it.pod == uid || staying(&it.pod));
                Err(match policy.place(&all, pod, initialized, &stock) {
                    Ok(_) => Refusal::Wait(Blocker::OthersLeaving(ruling.message)),
                    Err(_) => Refusal::Reject(ruling),
                })
            }
            other => other.map(Some),
        }
    }

    /// Frees what the pod's spec does not ask for, and gives it what [`Self::judge`] finds.
    pub fn place(&self, pod: &Pod, initialized: bool, staying: impl Fn(&str) -> bool) -> Result<(), Refusal> {
        let Some(inner) = &self.inner else { return Ok(()) };
        inner.set(pod.uid(), inner.policy.confirm(&self.holding(pod.uid()), pod, initialized));
        if let Some(Placement { holding, earmarks }) = self.judge(pod, initialized, staying)? {
            self.devices.earmark(pod.uid().as_str(), earmarks);
            inner.set(pod.uid(), holding);
        }
        Ok(())
    }

    /// Frees what a pod held. If that cannot be recorded, the pod is a holder again after a restart.
    pub async fn release(&self, pod: &PodUid) {
        // A recovery that is under way may have seen the pod still running.
        self.recovered().await;
        if self.inner.as_ref().is_some_and(|it| it.set(pod, Holding::default())) {
            self.pods.changes.send_replace(());
        }
    }
}

impl Inner {
    fn pins(&self, pod: &str, container: &str) -> Pins {
        self.policy.pins(&lock(&self.holdings), pod, container)
    }

    fn set(&self, pod: &PodUid, holding: Holding) -> bool {
        let mut all = lock(&self.holdings);
        let is_new = all.remove(pod.as_str()).unwrap_or_default() != holding;
        all.extend((!holding.is_empty()).then(|| (pod.to_string(), holding)));
        if is_new {
            self.wake.notify_one();
        }
        is_new
    }

    async fn save(self: &Arc<Self>) -> Result<(), Error> {
        let inner = self.clone();
        let saved = blocking(move || {
            let mut records = lock(&inner.records);
            let holdings = lock(&inner.holdings).clone();
            records.iter_mut().try_for_each(|it| it.save(&inner.policy, &holdings))
        });
        saved.await.map_err(Error::Unrecorded)
    }
}
