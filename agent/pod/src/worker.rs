//! One pod's loop. Whatever wakes it, it reads the truth again before it plans, so a first pass after
//! a crash is like any other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::blocker::{Blocker, HoldUp};
use holdfast_core::model::{Pod, PodStatus, PodUid, SandboxId};
use holdfast_core::pod::roster::Order;
use holdfast_core::pod::seed::runs_again;
use holdfast_cri::observe::Observer;
use holdfast_host::task::{Complaint, Retry, changed, until};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::goal::Standing;
use super::probes::Probes;
use super::pulls::Pulls;
use super::report::Reporter;
use super::resize::Resizing;
use super::retries::{Job, Retries};
use super::sandbox_seccomp::Trial;
use super::stop::Stops;
use super::stop_record::StopRecord;
use super::{Handles, claims, cleanup};

pub struct Worker {
    pub(super) handles: Arc<Handles>,
    pub(super) uid: PodUid,
    pub(super) orders: watch::Receiver<Order>,
    pub(super) wake: Arc<Notify>,
    /// The last version seen; its hooks and grace period serve after it has gone.
    pub(super) pod: Option<Arc<Pod>>,
    pub(super) status: Arc<PodStatus>,
    /// Whether `status` has been compared with the API server's current copy.
    pub(super) is_seeded: bool,
    pub(super) standing: Standing,
    pub(super) sandbox: Sandboxes,
    pub(super) retries: Retries,
    /// What holds the whole pod up, as last told in an event.
    pub(super) told: Option<Blocker>,
    /// What keeps each container from starting.
    pub(super) waits: BTreeMap<String, Box<HoldUp>>,
    /// As it is on the disk.
    pub(super) stop_record: StopRecord,
    pub(super) cleaned: cleanup::Progress,
    pub(super) complaint: Complaint,

    // Each of these owns work that goes on beside the loop.
    pub(super) observer: Observer,
    pub(super) probes: Probes,
    pub(super) pulls: Pulls,
    pub(super) claiming: claims::Calls,
    pub(super) stops: Stops,
    pub(super) resizing: Resizing,
    pub(super) reporter: Reporter,
}

/// What is remembered of the pod's sandboxes, beyond what the runtime shows.
#[derive(Default)]
pub(super) struct Sandboxes {
    /// The next one is made no sooner.
    pub not_before: Option<Instant>,
    pub seccomp: Trial,
    /// The one whose addresses are known to be reserved.
    pub reserved: Option<SandboxId>,
    /// The one whose address is no longer the node's to give.
    pub lost: Option<SandboxId>,
    /// Paces the looks between an exit's event and the runtime showing it.
    pub catching_up: Option<Retry>,
}

pub(super) enum Next {
    Again,
    Wait,
    Finish,
}

impl Worker {
    pub fn new(handles: Arc<Handles>, uid: PodUid, orders: watch::Receiver<Order>) -> Box<Self> {
        let is_current =
            |status: &PodStatus| !matches!(&*orders.borrow(), Order::Run { pod, .. } if runs_again(pod, status));
        let status = handles.store.take_status(&uid).filter(is_current).unwrap_or_default();
        Box::new(Self {
            reporter: Reporter::new(handles.api.clone(), handles.store.disk.clone(), handles.start_limiter.clone()),
            handles,
            uid,
            orders,
            wake: Arc::default(),
            pod: None,
            status: Arc::new(status),
            is_seeded: false,
            standing: Standing::default(),
            sandbox: Sandboxes::default(),
            retries: Retries::default(),
            told: None,
            waits: BTreeMap::new(),
            stop_record: StopRecord::default(),
            cleaned: cleanup::Progress::default(),
            complaint: Complaint::default(),
            observer: Observer::default(),
            probes: Probes::default(),
            pulls: Pulls::default(),
            claiming: None,
            stops: Stops::default(),
            resizing: Resizing::default(),
        })
    }

    /// Returns once the pod is unwanted and has left no trace.
    pub async fn run(mut self: Box<Self>) {
        let mut runtime = self.handles.runtime.state.subscribe();
        let mut network = self.handles.network.chain_changes();
        let mut devices = self.handles.devices.changes();
        let mut dra_drivers = self.handles.claims.drivers.clone();
        let mut facts = self.handles.node.facts.clone();
        let mut registered = self.handles.node.registered.subscribe();
        let mut shutting_down = self.handles.node.shutting_down.subscribe();
        let mut pod_changes = self.handles.pods.changes.subscribe();
        self.handles.worklogs.open(&self.uid);
        self.recall_stop_record().await;
        loop {
            self.retries.alarm = None;
            // Boxed, so that an idle worker does not hold the room that a pass needs.
            let next = Box::pin(self.pass()).await;
            self.note_calls();
            match next {
                Next::Again => continue,
                Next::Finish => break,
                Next::Wait => {}
            }
            let held_up = self.told.is_some();
            let has_devices = self.status.all_containers().any(|it| !it.allocated_resources_status.is_empty());
            tokio::select! {
                () = self.wake.notified() => {}
                () = changed(&mut self.orders) => {}
                () = changed(&mut runtime) => self.retries.forget_all(),
                () = changed(&mut facts) => {}
                () = changed(&mut network), if held_up => {}
                () = changed(&mut devices), if held_up || has_devices => self.retries.forget(&Job::Allocation),
                () = changed(&mut dra_drivers), if held_up || has_devices => self.retries.forget(&Job::Claims),
                () = changed(&mut registered), if held_up || self.handles.settings.cloud_provider_external => {}
                () = changed(&mut pod_changes), if !self.standing.is_admitted || self.resizing.awaits_room() => {}
                () = changed(&mut shutting_down), if self.standing.paused().is_some() => {}
                () = until(self.retries.alarm) => {}
            }
        }
        self.handles.runtime.exits.follow(&self.uid, Vec::new(), &self.wake);
        self.handles.store.store_status(&self.uid, None);
        self.drop_stop_record();
        self.handles.volumes.forget(&self.uid);
        self.handles.pods.remove(&self.uid);
        self.handles.worklogs.close(&self.uid);
    }

    /// Notes how a job went, and passes the outcome on.
    pub(super) fn settle<T>(&mut self, job: Job, outcome: Result<T, impl Into<Blocker>>) -> Result<T, Blocker> {
        let outcome = outcome.map_err(Into::into);
        self.note_outcome(job, outcome.as_ref().err());
        outcome
    }

    fn note_outcome(&mut self, job: Job, failure: Option<&Blocker>) {
        let Some(blocker) = failure else { return self.retries.forget(&job) };
        let pause = self.retries.fail(job.clone(), blocker.clone());
        // The others are told as events. A first failed look is usually a container that went meanwhile.
        if matches!(job, Job::Ending(_) | Job::Cleanup) || (job == Job::Look && pause > Duration::from_secs(1)) {
            let title = self.pod.as_ref().map_or(self.uid.to_string(), |pod| pod.title());
            self.complaint.raise(format!("pod {title}: {blocker}"));
        }
    }
}
