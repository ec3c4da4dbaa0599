//! What a worker's passes have shown of its pod: what stands in the way and since when, and how its last start went.
//! Nothing is decided from this, so it may be lost.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::words::{age, clip};
use crate::blocker::{Blocker, Ground, HoldUp, Stage};
use crate::model::{Container, ContainerId, Phase, Pod, PodStatus};
use crate::pod::observed::{Exit, Observed, Run, RunState};
use crate::pod::plan::{self, Goal, Plan, Step, StopCause};
use crate::pod::probe::{Failure, Kind};
use crate::pod::status::Verdict;

/// A shorter wait is part of any start.
pub(super) const NOTABLE: SignedDuration = SignedDuration::from_secs(1);

/// The part of a pod's life at which it stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Topic {
    Runtime,
    Refusal,
    Admission,
    /// The node has ended it for good.
    Verdict,
    Pause,
    Volumes,
    Claims,
    Network,
    Allocation,
    Sandbox,
    Image,
    Config,
    Creation,
    Hook,
    Init,
    Probe(Kind),
    Gate,
    /// A container has ended, or is being stopped for a fault.
    Exit,
    /// The same, where its restart policy allows no other run.
    FinalExit,
    Stopping,
    /// Its containers are stopped as their sandbox has died.
    DeadSandbox,
    Cleanup,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Obstacle {
    pub topic: Topic,
    pub container: Option<String>,
    /// The step that reported the blocker, if one did.
    pub stage: Option<Stage>,
    pub blocker: Blocker,
    pub since: Timestamp,
}

/// A run that has ended, or has been condemned.
#[derive(Clone, Debug, PartialEq)]
pub struct End {
    pub container: String,
    pub id: ContainerId,
    /// `None` while it is being stopped.
    pub exit: Option<Exit>,
    pub failure: Option<Failure>,
    /// Its sandbox went too.
    pub with_sandbox: bool,
    /// Whether a later run exists.
    pub is_followed: bool,
    pub at: Timestamp,
    /// When the first of these short runs in a row ended.
    pub first_at: Timestamp,
}

super::report! {
    pub struct Moment { pub at: Timestamp, pub what: String }
}

/// A line of the timeline. A later one of the same milestone replaces it.
#[derive(Clone, Debug)]
struct Mark {
    milestone: Milestone,
    moment: Moment,
}

#[derive(Clone, Debug, PartialEq)]
enum Milestone {
    Begun,
    Admitted,
    /// With the subject of the obstacle.
    Waited(String),
    Sandbox,
    Started(String),
    Ready,
}

/// What one pass has read and planned.
pub struct Pass<'a> {
    pub pod: &'a Pod,
    pub goal: Goal,
    pub admitted: bool,
    pub verdict: Option<&'a Verdict>,
    /// Why nothing at all is done for the pod.
    pub hold_up: Option<&'a Blocker>,
    /// The first of its prerequisites that it lacks.
    pub lack: Option<&'a HoldUp>,
    /// Why its sandbox could not be made.
    pub sandbox: Option<&'a Blocker>,
    pub waits: &'a BTreeMap<String, Box<HoldUp>>,
    pub plan: &'a Plan,
    pub observed: &'a Observed,
    pub status: &'a PodStatus,
    /// The node's own verdict on a run. `observed` also has those that are inferred from a status.
    pub condemned: &'a dyn Fn(&ContainerId) -> Option<Failure>,
    pub now: Timestamp,
    /// What to add to a time of the runtime's, which goes by the host's clock.
    pub skew: SignedDuration,
}

#[derive(Clone, Debug, Default)]
pub struct Worklog {
    /// `None` until a pass has come as far as a plan.
    pub goal: Option<Goal>,
    pub opened: Timestamp,
    /// From the last plan.
    pub obstacles: Vec<Obstacle>,
    /// From calls that failed, or that go on beside the worker.
    pub calls: Vec<Obstacle>,
    /// What the worker is waiting for in the middle of a pass.
    pub busy: Option<Obstacle>,
    /// For each container, the newest first.
    pub ends: Vec<End>,
    timeline: Vec<Mark>,
    /// The pod ran before this process, so the timeline has only what the runtime knows.
    pub is_adopted: bool,
    /// Nothing was left to start, so the next start begins a new timeline.
    is_complete: bool,
    /// The last failure of each probe of a run, or of its `postStart` hook.
    outputs: Vec<(ContainerId, Option<Kind>, String)>,
    /// The probes whose server shares no cipher with us, and since when.
    without_cipher: Vec<(ContainerId, Kind, Timestamp)>,
}

impl Obstacle {
    pub fn new(topic: Topic, container: Option<&str>, blocker: Blocker, since: Timestamp) -> Self {
        Self { topic, container: container.map(String::from), stage: None, blocker, since }
    }

    fn of(HoldUp { stage, blocker }: &HoldUp, container: Option<&str>, since: Timestamp) -> Self {
        let topic = match stage {
            Stage::Refusal => Topic::Refusal,
            Stage::Admission => Topic::Admission,
            Stage::Pause(_) => Topic::Pause,
            Stage::Volumes => Topic::Volumes,
            Stage::Claims => Topic::Claims,
            Stage::Network => Topic::Network,
            Stage::Allocation => Topic::Allocation,
            Stage::Sandbox => Topic::Sandbox,
            Stage::ImageName | Stage::ImageLookup | Stage::ImageAbsent | Stage::Pull | Stage::PullBackOff(_) => {
                Topic::Image
            }
            Stage::Config => Topic::Config,
            Stage::Creation | Stage::Start => Topic::Creation,
            Stage::Unmount | Stage::Unprepare => Topic::Cleanup,
        };
        Self { stage: Some(stage.clone()), ..Self::new(topic, container, blocker.clone(), since) }
    }

    pub(super) fn is_like(&self, other: &Self) -> bool {
        (self.topic, &self.container) == (other.topic, &other.container)
    }

    pub(super) fn is_under_way(&self) -> bool {
        self.blocker == Blocker::UnderWay
    }

    fn is_exit(&self) -> bool {
        matches!(self.topic, Topic::Exit | Topic::FinalExit)
    }

    /// What the pod waits for.
    pub fn subject(&self) -> String {
        let what = match self.topic {
            Topic::Runtime => "the container runtime",
            Topic::Refusal => "a spec that this node can run",
            Topic::Admission => "room on the node",
            Topic::Verdict => "nothing: it has ended for good",
            Topic::Pause => "the node to take it again",
            Topic::Volumes => "its volumes",
            Topic::Claims => "its resource claims",
            Topic::Network => "the pod network",
            Topic::Allocation => "its devices and host paths",
            Topic::Sandbox => "its sandbox and address",
            Topic::Image => "the image of container",
            Topic::Config => "the configuration of container",
            Topic::Creation => "the start of container",
            Topic::Hook => "the postStart hook of container",
            Topic::Init => "the end of init container",
            Topic::Probe(Kind::Startup) => "the startup probe of container",
            Topic::Probe(Kind::Liveness) => "a verdict from the liveness probe of container",
            Topic::Probe(Kind::Readiness) => "the readiness probe of container",
            Topic::Gate => "a readiness gate",
            Topic::Exit => "a good run of container",
            Topic::FinalExit => return "nothing: its restart policy allows no other run".into(),
            Topic::Stopping | Topic::DeadSandbox => "its containers to stop",
            Topic::Cleanup => "the removal of what it leaves",
        };
        self.container.as_ref().map_or(what.into(), |name| format!("{what} {name:?}"))
    }
}

impl Worklog {
    pub fn open(now: Timestamp) -> Self {
        Self { opened: now, ..Self::default() }
    }

    pub fn follow(&mut self, pass: &Pass) {
        self.ends = self.next_ends(pass);
        self.outputs.retain(|(id, ..)| pass.observed.runs.iter().any(|run| run.id == *id));
        self.without_cipher.retain(|(id, ..)| pass.observed.runs.iter().any(|run| run.id == *id && run.is_live()));
        let earlier = std::mem::take(&mut self.obstacles);
        self.obstacles = self.carry_over(&earlier, obstacles(pass, &self.ends), pass.now);
        self.mark_progress(pass, earlier.iter().any(|it| it.topic == Topic::Sandbox));
        self.timeline.sort_by_key(|it| it.moment.at);
        self.timeline.shrink_to_fit();
        (self.goal, self.busy) = (Some(pass.goal), None);
    }

    pub fn follow_calls(&mut self, calls: Vec<Obstacle>, now: Timestamp) {
        let earlier = std::mem::take(&mut self.calls);
        (self.calls, self.busy) = (self.carry_over(&earlier, calls, now), None);
    }

    /// Keeps what a failed probe said, or with no kind, a hook.
    pub fn hear(&mut self, id: &ContainerId, kind: Option<Kind>, output: &str) {
        self.outputs.retain(|it| (&it.0, it.1) != (id, kind));
        self.outputs.push((id.clone(), kind, clip(output)));
    }

    /// Notes since when a probe has shared no cipher with its server, or that it does again.
    pub fn note_cipher(&mut self, id: &ContainerId, kind: Kind, since: Option<Timestamp>) {
        self.without_cipher.retain(|it| (&it.0, it.1) != (id, kind));
        self.without_cipher.extend(since.map(|since| (id.clone(), kind, since)));
    }

    pub fn lacks_cipher(&self, id: &str, kind: Kind) -> Option<Timestamp> {
        self.without_cipher.iter().find(|it| (it.0.as_str(), it.1) == (id, kind)).map(|it| it.2)
    }

    pub fn output(&self, id: &str, kind: Option<Kind>) -> Option<&str> {
        self.outputs.iter().find(|it| (it.0.as_str(), it.1) == (id, kind)).map(|it| it.2.as_str())
    }

    /// An obstacle keeps its age while its words change, and one that was there for long leaves a line in the timeline.
    fn carry_over(&mut self, earlier: &[Obstacle], mut present: Vec<Obstacle>, now: Timestamp) -> Vec<Obstacle> {
        let is_starting = !self.is_adopted && !self.has_been_ready();
        for old in earlier {
            match present.iter_mut().find(|it| it.is_like(old)) {
                Some(same) => same.since = same.since.min(old.since),
                None if now.duration_since(old.since) >= NOTABLE && !old.is_exit() && is_starting => {
                    let what = format!("waited for {}: {}", old.subject(), age(old.since, now));
                    self.mark(Milestone::Waited(old.subject()), old.since, what);
                }
                None => {}
            }
        }
        present
    }

    pub fn timeline(&self) -> impl Iterator<Item = &Moment> {
        self.timeline.iter().map(|it| &it.moment)
    }

    fn mark(&mut self, milestone: Milestone, at: Timestamp, what: String) {
        self.timeline.retain(|it| it.milestone != milestone);
        self.timeline.push(Mark { milestone, moment: Moment { at, what } });
    }

    fn has_reached(&self, milestone: &Milestone) -> bool {
        self.timeline.iter().any(|it| it.milestone == *milestone)
    }

    fn mark_progress(&mut self, pass: &Pass, lacked_sandbox: bool) {
        let Pass { pod, plan, observed, status, now, .. } = *pass;
        let is_start = |step: &Step| matches!(step, Step::RunSandbox { .. } | Step::Start { .. });
        let has_work = plan.steps.iter().any(is_start) || !plan.back_offs.is_empty();
        if self.goal.is_none() {
            self.is_adopted = observed.runs.iter().any(Run::is_live);
            if !self.is_adopted {
                self.mark(Milestone::Begun, self.opened, "the node took the pod up".into());
            }
        }
        if pass.goal != Goal::Run || !pass.admitted || (self.is_complete && !has_work && self.has_been_ready()) {
            return;
        }
        if self.is_complete && has_work {
            (self.timeline, self.is_adopted) = (Vec::new(), false);
            self.mark(Milestone::Begun, now, "a new start was due".into());
        }
        let has_all = pod.spec.containers.iter().all(|it| observed.latest(&it.name).is_some());
        let began = self.timeline.first().filter(|_| !self.is_adopted).map(|it| it.moment.at);
        let is_making = |step: &Step| matches!(step, Step::RunSandbox { .. });
        if !self.is_adopted
            && pass.lack.is_none()
            && plan.steps.iter().any(is_making)
            && !self.has_reached(&Milestone::Admitted)
        {
            self.mark(Milestone::Admitted, now, "admitted, with volumes and devices in place".into());
        }
        if let Some(sandbox) = observed.current().filter(|_| lacked_sandbox) {
            let address = sandbox.ips.first().map(|ip| format!(" at {ip}")).unwrap_or_default();
            self.mark(Milestone::Sandbox, now, format!("sandbox ready{address}"));
        }
        for run in pod.all_containers().filter_map(|it| observed.latest(&it.name)) {
            let Some(at) = pass.on_own_clock(run.started_at).filter(|at| Some(*at) >= began) else { continue };
            self.mark(Milestone::Started(run.name.clone()), at, format!("container {:?} started", run.name));
        }
        if let Some(ready) = status.condition("Ready").filter(|it| it.status == "True" && !self.has_been_ready()) {
            // The status keeps whole seconds.
            let last = self.timeline().map(|it| it.at).max();
            let at = ready.last_transition_time.max(last).filter(|_| self.is_adopted);
            self.mark(Milestone::Ready, at.unwrap_or(now), "ready".into());
        }
        self.is_complete = has_all && !has_work;
    }

    fn has_been_ready(&self) -> bool {
        self.has_reached(&Milestone::Ready)
    }

    fn next_ends(&self, pass: &Pass) -> Vec<End> {
        let mut ends = Vec::new();
        for container in pass.pod.all_containers() {
            let before = || self.ends.iter().filter(|it| it.container == container.name);
            let mut history: Vec<Run> = pass.observed.history(&container.name).take(2).cloned().collect();
            // The runtime's record of the run before may have been collected.
            let last = pass.status.container(&container.name).and_then(|it| it.last_state.terminated.as_deref());
            let last = last.map(|it| Run {
                id: it.container_id.rsplit('/').next().unwrap_or_default().into(),
                state: RunState::Exited(it.clone().into()),
                ..Run::default()
            });
            history.extend(last.filter(|last| matches!(&history[..], [only] if only.id != last.id)));
            for (index, run) in history.iter().enumerate() {
                let known = before().find(|it| it.id == run.id);
                let exit = run.exit();
                let failure = (pass.condemned)(&run.id).or(known.and_then(|it| it.failure));
                if exit.is_none() && failure.is_none() {
                    continue;
                }
                let finished = exit.and_then(|it| pass.on_own_clock(it.finished_at));
                let at = finished.or(known.map(|it| it.at)).unwrap_or(pass.now);
                // A container that ends by itself is seen to do so while its sandbox still stands.
                let is_orphan = pass.goal == Goal::Run && run.sandbox.is_some() && !pass.observed.is_current(run);
                let is_news = self.goal.is_some() || exit.is_some_and(|it| matches!(it.code, 137 | 255));
                ends.push(End {
                    container: container.name.clone(),
                    id: run.id.clone(),
                    exit: exit.cloned(),
                    failure,
                    with_sandbox: known.map_or(is_orphan && is_news, |it| it.with_sandbox),
                    is_followed: index > 0,
                    at,
                    first_at: known.or(before().next().filter(|_| run.streak > 0)).map_or(at, |it| it.first_at),
                });
            }
        }
        ends.shrink_to_fit();
        ends
    }
}

/// What to add to a time by the host's clock. A right clock reads a little apart each time, which would reorder moments.
pub fn skew(own: Timestamp, host: Timestamp) -> SignedDuration {
    Some(own.duration_since(host)).filter(|it| it.abs() >= NOTABLE).unwrap_or_default()
}

impl Pass<'_> {
    fn on_own_clock(&self, time: Option<Timestamp>) -> Option<Timestamp> {
        time?.checked_add(self.skew).ok()
    }
}

fn obstacles(pass: &Pass, ends: &[End]) -> Vec<Obstacle> {
    let Pass { pod, plan, status, .. } = *pass;
    let whole = |topic, blocker: Option<&Blocker>| {
        vec![Obstacle::new(topic, None, blocker.cloned().unwrap_or(Blocker::UnderWay), pass.now)]
    };
    let is_making = |step: &Step| matches!(step, Step::RunSandbox { .. });
    let is_ending = |step: &Step| matches!(step, Step::StopSandbox(_) | Step::Stop(_, StopCause::Stray));
    match (pass.goal, &status.reason, pass.lack) {
        (Goal::Remove, ..) => whole(if plan.release { Topic::Cleanup } else { Topic::Stopping }, None),
        (Goal::Pause, ..) => whole(Topic::Pause, pass.hold_up),
        (Goal::Stop, Some(reason), _) => {
            let message = status.message.as_deref().unwrap_or_default();
            whole(Topic::Verdict, Some(&Blocker::Node(Ground::of_status(reason, message).with(message))))
        }
        (Goal::Stop, None, _) if status.phase == Phase::Succeeded => Vec::new(),
        (Goal::Stop, None, _) => {
            let failed = |it: &&End| !it.is_followed && it.exit.as_ref().is_some_and(|exit| exit.code != 0);
            let all: Vec<_> = ends.iter().filter(failed).map(final_exit).collect();
            let topic = if status.phase.is_terminal() { Topic::Verdict } else { Topic::Stopping };
            if all.is_empty() { whole(topic, None) } else { all }
        }
        (Goal::Run, ..) if matches!(pass.verdict, Some(Verdict::Refused(_))) => whole(Topic::Refusal, pass.hold_up),
        (Goal::Run, ..) if !pass.admitted => whole(Topic::Admission, pass.hold_up),
        (Goal::Run, _, Some(lack)) => vec![Obstacle::of(lack, None, pass.now)],
        (Goal::Run, ..) if plan.steps.iter().any(is_making) => whole(Topic::Sandbox, pass.sandbox),
        (Goal::Run, ..) if pass.observed.current().is_none() && plan.steps.iter().any(is_ending) => {
            whole(Topic::DeadSandbox, None)
        }
        (Goal::Run, ..) => {
            let containers = pod.spec.init_containers.iter().chain(&pod.spec.containers);
            let gate = status.condition("Ready").filter(|it| it.reason.as_deref() == Some("ReadinessGatesNotReady"));
            let gate = gate.map(|it| whole(Topic::Gate, it.message.as_ref().map(Blocker::failed).as_ref()));
            containers.filter_map(|it| of_container(pass, it, ends)).chain(gate.unwrap_or_default()).collect()
        }
    }
}

/// `next` says what follows the end.
fn exit(end: &End, next: &str) -> Obstacle {
    Obstacle::new(Topic::Exit, Some(&end.container), Blocker::failed(next), end.first_at)
}

fn final_exit(end: &End) -> Obstacle {
    Obstacle::new(Topic::FinalExit, Some(&end.container), Blocker::UnderWay, end.first_at)
}

fn of_container(pass: &Pass, container: &Container, ends: &[End]) -> Option<Obstacle> {
    let name = container.name.as_str();
    let own = |topic, blocker| Some(Obstacle::new(topic, Some(name), blocker, pass.now));
    let end = ends.iter().find(|it| it.container == name && !it.is_followed);
    if let Some(back_off) = pass.plan.back_offs.get(name) {
        let next = format!("it is started again after a pause of {}s", back_off.whole.as_secs());
        return end.map(|it| exit(it, &next));
    }
    let start = pass.plan.steps.iter().find(|step| matches!(step, Step::Start { name: it, .. } if it == name));
    if let Some(Step::Start { streak, .. }) = start {
        return match (pass.waits.get(name), end) {
            (Some(hold_up), _) => Some(Obstacle::of(hold_up, Some(name), pass.now)),
            (None, Some(end)) if *streak > 1 => Some(exit(end, "it is being started again")),
            (None, _) => own(Topic::Creation, Blocker::UnderWay),
        };
    }
    let run = pass.observed.latest(name)?;
    let is_init = !container.is_sidecar() && pass.pod.spec.init_containers.iter().any(|it| it.name == name);
    match (&run.state, end) {
        (RunState::Exited(it), _) if plan::is_due_again(pass.pod, container, pass.observed) || it.code == 0 => None,
        (RunState::Exited(_), Some(end)) => Some(final_exit(end)),
        (_, Some(end)) => Some(exit(end, "it is being stopped")),
        (RunState::Unknown, _) => {
            own(Topic::Creation, Blocker::failed("the runtime cannot tell the container's state"))
        }
        _ if run.awaits_hook => own(Topic::Hook, Blocker::UnderWay),
        _ if is_init => own(Topic::Init, Blocker::UnderWay),
        _ if !run.has_started(container) => own(Topic::Probe(Kind::Startup), Blocker::UnderWay),
        _ if !run.is_ready(container) => own(Topic::Probe(Kind::Readiness), Blocker::UnderWay),
        _ => None,
    }
}
