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
    letter: watch::Sender<Letter>,
    _task: Option<Task>,
}

#[derive(Clone, Default, PartialEq)]
struct Letter {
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
        let (letter, letters) = watch::channel(Letter::default());
        Self { letter, _task: api.map(|api| Task::spawn(run(api, disk, start_limiter, letters))) }
    }

    pub fn offer(&self, target: &Pod, status: &PodStatus) {
        let meta = &target.metadata;
        let delete = self.letter.borrow().delete;
        let letter = Letter {
            path: core_path(&meta.namespace, "pods", Some(&meta.name)),
            uid: meta.uid.clone(),
            version: meta.resource_version.clone(),
            status: (!status::is_reported(status, &target.status)).then(|| Box::new(status.clone())),
            is_binding: status.is_ahead_of(&target.status),
            can_wait: status::is_being_made(status) && status::is_being_made(&target.status),
            delete,
        };
        publish(&self.letter, letter);
    }

    /// Completes the pod's deletion, once this last status has been sent.
    pub fn delete(&self, target: &Pod, status: &PodStatus) {
        self.offer(target, status);
        self.letter.send_if_modified(|letter| !std::mem::replace(&mut letter.delete, true));
    }
}

async fn run(api: Api, disk: Disk, start_limiter: StartLimiter, mut letters: watch::Receiver<Letter>) {
    let mut retry = Retry::uplink();
    let mut complaint = Complaint::default();
    // A pod with finalizers outlives its deletion, and may still have news.
    let mut deleted = None;
    loop {
        changed(&mut letters).await;
        tokio::select! {
            _ = letters.wait_for(|it| !it.can_wait || it.delete) => {}
            _ = timeout(start_limiter::PATIENCE, sleep(USUAL_START).then(|()| start_limiter.drained())) => {}
        }
        loop {
            let mut letter = letters.borrow_and_update().clone();
            letter.delete &= deleted.as_ref() != Some(&letter.uid);
            if letter.is_binding {
                disk.flush_briefly().await;
            }
            let Err(error) = Box::pin(send(&api, &letter)).await else {
                deleted = letter.delete.then_some(letter.uid).or(deleted);
                break;
            };
            // These also come when the name has passed to a new pod, and then this worker ends soon.
            let pause = retry.next_pause();
            let may_pass = error.is(StatusCode::CONFLICT) || error.is(StatusCode::UNPROCESSABLE_ENTITY);
            if !may_pass || pause.as_secs() > 0 {
                error.complain(&mut complaint, &format!("write {}", letter.path));
            }
            api.pause_for(pause).await;
        }
        retry.reset();
    }
}

async fn send(api: &Api, letter: &Letter) -> Result<(), Error> {
    let mut outcome = Ok(());
    if let Some(status) = &letter.status {
        let patch = status::patch(letter.uid.as_str(), status);
        outcome = if_found(api.patch(&format!("{}/status", letter.path), &patch).await).map(drop);
    }
    // A status that the server will never take must not keep a pod from going.
    if letter.delete && outcome.as_ref().err().is_none_or(|error| error.is(StatusCode::UNPROCESSABLE_ENTITY)) {
        return api.delete(&letter.path, letter.uid.as_str()).await;
    }
    outcome
}
