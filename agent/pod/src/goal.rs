//! Gathers the facts from which the core decides a pod's course, and does what that course asks of the worker.

use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::Api;
use holdfast_core::blocker::{Blocker, Ruling, Stage};
use holdfast_core::model::Pod;
use holdfast_core::pod::goal::{self, Course, Facts};
use holdfast_core::pod::observed::Observed;
use holdfast_core::pod::pause::{Cause, Fate, LEAST_PAUSE};
use holdfast_core::pod::plan::Goal;
use holdfast_core::pod::status::Verdict;
use holdfast_core::pod::support;
use holdfast_core::volume::plan::Demand;
use holdfast_host::task::Task;
use holdfast_store::clock;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use super::worker::Worker;

/// A clock that is set forward brings a deadline nearer, and nothing tells of that.
const DEADLINE_CHECK: Duration = Duration::from_secs(3600);

/// What the node has decided about a pod so far.
#[derive(Default)]
pub struct Standing {
    /// Once true, always true: what the node learns later may delay the pod, but never turns it away.
    pub is_admitted: bool,
    /// When admission first went against it.
    pub doubted: Option<Instant>,
    pub verdict: Option<Verdict>,
    /// When this process first saw the pod with a start time.
    active_since: Option<Instant>,
    /// From when nothing of the evicted pod ran.
    paused: Option<(Cause, Instant)>,
    uplink_check: Option<UplinkCheck>,
}

/// Whether the API server answers just after an eviction. A link that has dropped in silence still counts as up, so only a
/// fresh answer will do. The request goes on beside the worker.
struct UplinkCheck {
    answered: oneshot::Receiver<()>,
    _task: Task,
}

impl UplinkCheck {
    fn begin(api: Option<Api>, wake: Arc<Notify>) -> Self {
        let (sender, answered) = oneshot::channel();
        let ask = async move {
            if let Some(api) = api.filter(|api| !api.is_down())
                && api.get("/version").await.is_ok()
            {
                let _ = sender.send(());
                wake.notify_one();
            }
        };
        Self { answered, _task: Task::spawn(ask) }
    }
}

impl Standing {
    pub fn paused(&self) -> Option<Cause> {
        self.paused.map(|(cause, _)| cause)
    }

    fn end_pause(&mut self) {
        self.paused = None;
        self.uplink_check = None;
    }
}

impl Worker {
    /// For a pod that is wanted. With `Goal::Run` may come the reason why nothing at all is to be done for it yet, and with
    /// a pause, its cause.
    pub(super) fn goal(&mut self, pod: &Pod, observed: &Observed) -> (Goal, Option<Blocker>) {
        match self.course(pod, observed) {
            Course::Stop => (Goal::Stop, None),
            Course::Fail(ruling) => {
                self.fail(pod, ruling);
                (Goal::Stop, None)
            }
            Course::Pause(cause, ruling) => (Goal::Pause, Some(self.pause(pod, observed, cause, ruling))),
            Course::Resume(ruling) => {
                self.tell(pod, Stage::Pause(ruling.ground.clone()), Blocker::Node(ruling));
                self.handles.pods.lift(&self.uid);
                self.stops.call_off();
                self.standing.end_pause();
                self.goal(pod, observed)
            }
            Course::Refuse(why) => {
                self.standing.verdict = Some(Verdict::Refused(why.clone()));
                (Goal::Run, Some(self.tell(pod, Stage::Refusal, Blocker::Spec(why.into()))))
            }
            Course::Admit => {
                self.standing.verdict = None;
                self.admit(pod)
            }
            Course::Run => {
                self.standing.verdict = None;
                (Goal::Run, None)
            }
        }
    }

    fn course(&mut self, pod: &Pod, observed: &Observed) -> Course {
        let time_left = self.time_left(pod);
        let is_online = self.standing.uplink_check.as_mut().is_some_and(|it| it.answered.try_recv().is_ok());
        let handles = &self.handles;
        let handler = handles.store.read(|objects| support::handler(pod, objects)).unwrap_or_default();
        let offer = &handles.runtime.state.borrow().offer;
        let sysctls = &handles.settings.allowed_unsafe_sysctls;
        goal::decide(Facts {
            pod,
            status: &self.status,
            observed,
            verdict: self.standing.verdict.as_ref(),
            is_admitted: self.standing.is_admitted,
            time_left,
            eviction: handles.pods.eviction(&self.uid).as_ref(),
            is_online,
            stopped_for: self.standing.paused.map_or(Duration::ZERO, |(_, since)| since.elapsed()),
            pressure: handles.node.facts.borrow().pressure,
            is_shutting_down: *handles.node.shutting_down.borrow(),
            rejection: support::rejections(pod, offer, sysctls).into_iter().next(),
            refusals: &support::refusals(pod, &handler, offer, sysctls),
        })
    }

    /// Of its `activeDeadlineSeconds`. The loop runs again when that is up.
    pub(super) fn time_left(&mut self, pod: &Pod) -> Option<Duration> {
        pod.spec.active_deadline_seconds.and(self.status.start_time)?;
        let watched = self.standing.active_since.get_or_insert_with(Instant::now).elapsed();
        let left = goal::time_left(pod, &self.status, watched, clock::surely())?;
        if !left.is_zero() && !self.status.phase.is_terminal() {
            self.retries.ring_in(left.min(DEADLINE_CHECK));
        }
        Some(left)
    }

    /// Ends the pod for good, with this in its status.
    pub(super) fn fail(&mut self, pod: &Pod, Ruling { ground, message }: Ruling) {
        let annotations = self.handles.pods.eviction(&self.uid).map(|it| it.annotations).unwrap_or_default();
        let subject = holdfast_apiserver::events::Subject::pod(pod);
        self.handles.events.annotated_warning(subject, &ground.reason(), message.clone(), annotations);
        self.standing.verdict = Some(Verdict::Failed { reason: ground.reason().into(), message });
        self.standing.end_pause();
    }

    fn pause(&mut self, pod: &Pod, observed: &Observed, cause: Cause, ruling: Ruling) -> Blocker {
        if cause.fate(pod) == Fate::FailIfOnline && self.standing.uplink_check.is_none() {
            self.standing.uplink_check = Some(UplinkCheck::begin(self.handles.api.clone(), self.wake.clone()));
        }
        if !observed.is_still() {
            return Blocker::Node(ruling);
        }
        let since = self.standing.paused.map_or_else(Instant::now, |(_, since)| since);
        self.standing.paused = Some((cause, since));
        // The time may have run out since the course was decided, so the alarm is set until a pass has seen it so.
        if since.elapsed() < LEAST_PAUSE + Duration::from_secs(1) {
            self.retries.ring_at((since + LEAST_PAUSE).max(Instant::now() + Duration::from_millis(250)));
        }
        self.tell(pod, Stage::Pause(cause.ground()), Blocker::Node(ruling))
    }

    /// For a paused pod of which nothing runs.
    pub(super) async fn give_up_volumes_for_pause(&mut self) {
        let Some(cause) = self.standing.paused() else { return };
        if self.unmount_sub_paths().await {
            let _ = self.handles.volumes.demand(&self.uid, Demand::Paused(cause.gives_up()), &self.wake);
        }
    }
}
