//! Sends one pod's status to the API server. Only the newest is ever sent, and the worker never waits.

use std::time::Duration;

use futures_util::FutureExt;
use holdfast_apiserver::start_limiter::{self, StartLimiter};
use holdfast_apiserver::{Api, Error, core_path, if_found};
use holdfast_core::model::{Pod, PodStatus, PodUid};
use holdfast_core::pod::status;
use holdfast_host::task::{Complaint, Retry, Task, changed, publish};
use holdfast_store::disk::Disk;
use http::StatusCode;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

/// A pod that starts within this has its status written once.
const USUAL_START: Duration = Duration::from_secs(1);

pub struct Reporter {
    update: watch::Sender<Update>,
    _task: Option<Task>,
}

#[derive(Clone, Default, PartialEq)]
struct Update {
    path: String,
    uid: PodUid,
    /// The same status is sent again only when the pod has changed since, as when a controller marked it unready.
    version: String,
    /// `None` where the API server has it already.
    status: Option<Box<PodStatus>>,
    /// Whether it tells of something that the node must never go back on, and so must be on the disk first.
    is_binding: bool,
    /// Whether it only tells that the pod is being made, which a later one will outdate.
    can_wait: bool,
    delete: bool,
}

impl Reporter {
    pub fn new(api: Option<Api>, disk: Disk, start_limiter: StartLimiter) -> Self {
        let (update, updates) = watch::channel(Update::default());
        Self { update, _task: api.map(|api| Task::spawn(run(api, disk, start_limiter, updates))) }
    }

    pub fn offer(&self, target: &Pod, status: &PodStatus) {
        let meta = &target.metadata;
        let delete = self.update.borrow().delete;
        let update = Update {
            path: core_path(&meta.namespace, "pods", Some(&meta.name)),
            uid: meta.uid.clone(),
            version: meta.resource_version.clone(),
            status: (!status::is_reported(status, &target.status)).then(|| Box::new(status.clone())),
            is_binding: status.is_ahead_of(&target.status),
            can_wait: status::is_being_made(status) && status::is_being_made(&target.status),
            delete,
        };
        publish(&self.update, update);
    }

    /// Completes the pod's deletion, once this last status has been sent.
    pub fn delete(&self, target: &Pod, status: &PodStatus) {
        self.offer(target, status);
        self.update.send_if_modified(|update| !std::mem::replace(&mut update.delete, true));
    }
}

async fn run(api: Api, disk: Disk, start_limiter: StartLimiter, mut updates: watch::Receiver<Update>) {
    let mut retry = Retry::uplink();
    let mut complaint = Complaint::default();
    // A pod with finalizers outlives its deletion, and may still have news.
    let mut deleted = None;
    loop {
        changed(&mut updates).await;
        tokio::select! {
            _ = updates.wait_for(|it| !it.can_wait || it.delete) => {}
            _ = timeout(start_limiter::PATIENCE, sleep(USUAL_START).then(|()| start_limiter.drained())) => {}
        }
        loop {
            let mut update = updates.borrow_and_update().clone();
            update.delete &= deleted.as_ref() != Some(&update.uid);
            if update.is_binding {
                disk.flush_briefly().await;
            }
            let Err(error) = Box::pin(send(&api, &update)).await else {
                deleted = update.delete.then_some(update.uid).or(deleted);
                break;
            };
            // These also come when the name has passed to a new pod, and then this worker ends soon.
            let pause = retry.next_pause();
            let may_pass = error.is(StatusCode::CONFLICT) || error.is(StatusCode::UNPROCESSABLE_ENTITY);
            if !may_pass || pause.as_secs() > 0 {
                error.complain(&mut complaint, &format!("write {}", update.path));
            }
            api.pause_for(pause).await;
        }
        retry.reset();
    }
}

async fn send(api: &Api, update: &Update) -> Result<(), Error> {
    let mut outcome = Ok(());
    if let Some(status) = &update.status {
        let patch = status::patch(update.uid.as_str(), status);
        outcome = if_found(api.patch(&format!("{}/status", update.path), &patch).await).map(drop);
    }
    // A status that the server will never take must not keep a pod from going.
    if update.delete && outcome.as_ref().err().is_none_or(|error| error.is(StatusCode::UNPROCESSABLE_ENTITY)) {
        return api.delete(&update.path, update.uid.as_str()).await;
    }
    outcome
}
