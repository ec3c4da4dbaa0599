//! One pod's loop. Whatever wakes it, it reads the truth again before it plans, so a first pass after
//! a crash is like any other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::addresses;
use holdfast_core::model::{Pod, PodStatus, PodUid, Waiting};
use holdfast_core::pod::field::Place;
use holdfast_core::pod::observed::Observed;
use holdfast_core::pod::plan::{self, Goal, Plan, Step, StopCause};
use holdfast_core::pod::probe::Failure;
use holdfast_core::pod::roster::Order;
use holdfast_core::pod::status::Verdict;
use holdfast_cri::observe::Observer;
use holdfast_host::task::{Complaint, Retry, changed, until};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::Handles;
use super::admit::Standing;
use super::pause::Pause;
use super::prerequisites::Supplies;
use super::probes::Probes;
use super::publish::runs_again;
use super::pulls::Pulls;
use super::report::Reporter;
use super::resize::Resizing;
use super::retries::{Job, Setback};
use super::stop::Stops;
use super::stop_record::StopRecord;

pub struct Worker {
    pub(super) handles: Arc<Handles>,
    pub(super) uid: PodUid,
    pub(super) orders: watch::Receiver<Order>,
    pub(super) wake: Arc<Notify>,
    /// The last version seen; its hooks and grace period serve after it has gone.
    pub(super) pod: Option<Arc<Pod>>,
    pub(super) observer: Observer,
    pub(super) probes: Probes,
    pub(super) pulls: Pulls,
    pub(super) claiming: super::claims::Calls,
    pub(super) stops: Stops,
    pub(super) resizing: Resizing,
    pub(super) pause: Pause,
    /// As it is on the disk.
    pub(super) stop_record: StopRecord,
    /// When this process first saw the pod with a start time.
    active_since: Option<Instant>,
    /// Once true, always true: what the node learns later may delay the pod, but never turns it away.
    pub(super) admitted: bool,
    /// When admission first went against it.
    pub(super) doubted: Option<Instant>,
    pub(super) next_sandbox: Instant,
    pub(super) trial: super::sandbox_seccomp::Trial,
    /// The sandbox whose addresses are known to be reserved.
    pub(super) reserved: Option<holdfast_core::model::SandboxId>,
    /// The sandbox whose address is no longer the node's to give.
    pub(super) lost_sandbox: Option<holdfast_core::model::SandboxId>,
    /// What keeps each container from starting.
    pub(super) waits: BTreeMap<String, Waiting>,
    /// When the loop must run again though nothing wakes it.
    pub(super) alarm: Option<Instant>,
    pub(super) cleaned: super::cleanup::Progress,
    pub(super) setbacks: BTreeMap<Job, Setback>,
    pub(super) reporter: Reporter,
    pub(super) status: Arc<PodStatus>,
    /// Whether `status` began from the API server's current copy, and not from a stored one.
    pub(super) seeded: bool,
    pub(super) verdict: Option<Verdict>,
    /// What holds the whole pod up, as last told in an event.
    pub(super) told: Option<String>,
    /// What this pass found missing of its supplies, until that is in the worklog.
    pub(super) lack: Option<super::prerequisites::HoldUp>,
    /// Paces the looks between an exit's event and the runtime showing it.
    catching_up: Retry,
    pub(super) complaint: Complaint,
}

enum Next {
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
            observer: Observer::default(),
            probes: Probes::default(),
            pulls: Pulls::default(),
            claiming: None,
            stops: Stops::default(),
            resizing: Resizing::default(),
            pause: Pause::default(),
            stop_record: StopRecord::default(),
            active_since: None,
            admitted: false,
            doubted: None,
            next_sandbox: Instant::now(),
            trial: Default::default(),
            reserved: None,
            lost_sandbox: None,
            waits: BTreeMap::new(),
            alarm: None,
            cleaned: Default::default(),
            setbacks: BTreeMap::new(),
            status: Arc::new(status),
            seeded: false,
            verdict: None,
            told: None,
            lack: None,
            catching_up: Retry::new(Duration::from_millis(2), Duration::from_secs(2)),
            complaint: Complaint::default(),
        })
    }

    /// Returns once the pod is unwanted and has left no trace.
    pub async fn run(mut self: Box<Self>) {
        let (mut runtime, mut network) = (self.handles.runtime.state.subscribe(), self.handles.network.chain_changes());
        let (mut devices, mut facts) = (self.handles.devices.changes(), self.handles.node.facts.clone());
        let (mut registered, mut pod_changes) =
            (self.handles.node.registered.subscribe(), self.handles.pods.changes.subscribe());
        let (mut shutting_down, mut dra_drivers) =
            (self.handles.node.shutting_down.subscribe(), self.handles.claims.drivers.clone());
        self.handles.worklogs.open(&self.uid);
        self.recall_stop_record().await;
        loop {
            self.alarm = None;
            // Boxed, so that an idle worker does not hold the room that a pass needs.
            let next = Box::pin(self.pass()).await;
            self.note_calls();
            match next {
                Next::Again => continue,
                Next::Finish => break,
                Next::Wait => {}
            }
            let held_up = self.told.is_some();
            tokio::select! {
                () = self.wake.notified() => {}
                () = changed(&mut self.orders) => {}
                () = changed(&mut runtime) => self.setbacks.clear(),
                () = changed(&mut facts) => {}
                () = changed(&mut network), if held_up => {}
                () = changed(&mut devices), if held_up => drop(self.setbacks.remove(&Job::Supplies)),
                () = changed(&mut dra_drivers), if held_up => drop(self.setbacks.remove(&Job::Claims)),
                () = changed(&mut registered), if held_up || self.handles.settings.cloud_provider_external => {}
                () = changed(&mut pod_changes), if !self.admitted || self.resizing.awaits_room() => {}
                () = changed(&mut shutting_down), if self.pause.stopped().is_some() => {}
                () = until(self.alarm) => {}
            }
        }
        self.handles.runtime.exits.follow(&self.uid, Vec::new(), &self.wake);
        self.handles.store.keep_status(&self.uid, None);
        self.drop_stop_record();
        self.handles.volumes.forget(&self.uid);
        self.handles.pods.remove(&self.uid);
        self.handles.worklogs.close(&self.uid);
    }

    async fn pass(&mut self) -> Next {
        let order = self.orders.borrow_and_update().clone();
        let (listed, target) = match order {
            Order::Run { pod, target } => (Some(pod), target),
            Order::Remove { is_forced } => {
                self.stops.hurry(is_forced.then_some(0));
                (None, None)
            }
        };
        let wanted = listed.is_some();
        self.pod = listed.or(self.pod.take());
        let alive = |pod: &&Pod| wanted && pod.metadata.deletion_timestamp.is_none();
        if let Some(pod) = self.pod.as_deref().filter(alive).filter(|it| {
            (it.refusals.is_empty() || self.admitted)
                && !it.status.phase.is_terminal()
                && !self.status.phase.is_terminal()
        }) {
            self.handles.store.need(pod, &self.wake);
        }
        for id in self.handles.pods.take_restarts(&self.uid) {
            self.probes.condemn(id, Failure::Requested);
        }
        let Some(observed) = self.look(target.as_deref()).await else { return Next::Wait };
        if !self.admitted && (self.status.start_time.is_some() || !observed.sandboxes.is_empty()) {
            self.admitted = true;
            return Next::Again;
        }
        let pod = self.pod.clone().map(|pod| self.granted(pod));
        let (goal, hold_up) = match pod.as_deref().filter(alive) {
            Some(pod) => self.goal_while_wanted(pod, &observed),
            None => {
                // Were the deletion not on the disk first, a power cut could bring the pod back.
                self.handles.store.disk.flush_briefly().await;
                (Goal::Remove, None)
            }
        };
        let (place, most) = (self.place(&observed), self.handles.settings.max_container_restart_period);
        // A refused pod that already runs, as under the kubelet, keeps its containers and has its volumes kept fresh.
        let is_held = goal == Goal::Run && hold_up.is_some();
        let mut plan = if is_held { Plan::default() } else { plan::plan(pod.as_deref(), goal, &observed, most) };
        let supplies = match pod.as_ref().filter(|_| goal == Goal::Run && self.admitted) {
            Some(pod) => {
                self.publish(pod, goal);
                self.keep_addresses(pod, &observed).await;
                let supplies = self.supply(pod, &place, &plan, &observed).await;
                hold_up.map_or(supplies, |why| Err(Some(why)))
            }
            None => Err(hold_up),
        };
        let before = self.status.clone();
        if let Some(pod) = &pod {
            let hold_up = supplies.as_ref().err().cloned().flatten();
            self.report(pod, target.as_deref(), &observed, &plan, &place, (goal, hold_up.as_deref()));
            self.note_plan(pod, &observed, &plan, (goal, hold_up.as_deref()));
        }
        // The runtime may lose an exit in a power cut, and what has finished must not run again.
        if self.status.is_ahead_of(&before) {
            let disk = self.handles.store.disk.clone();
            tokio::spawn(async move { disk.flush().await });
        }
        self.follow(pod.as_ref(), goal, &plan, &observed, &place).await;
        if let Some(pod) = pod.as_deref().filter(|_| goal == Goal::Run)
            && self.resume_post_start(pod, &observed, &place, &mut plan).await
        {
            return Next::Again;
        }
        if let Some(local) = &self.handles.local_api {
            let (seen, starts) = (pod.as_deref().map(|pod| (pod, &self.status)), supplies.is_ok().then_some(&plan));
            Box::pin(local.follow(&self.uid, seen, &observed, starts)).await;
        }
        let is_released = plan.release && goal != Goal::Pause && self.release(goal).await;
        // As under the kubelet, the cluster does not wait for ended containers to be removed, and has their logs till then.
        if let Some(target) = target.as_deref().filter(|_| goal == Goal::Remove && plan.release) {
            match is_released {
                true => self.reporter.delete(target, &self.status),
                false => plan.steps.clear(),
            }
        }
        if self.act(pod.as_ref(), &plan, &observed, &place, supplies.ok().as_ref()).await {
            return Next::Again;
        }
        if goal == Goal::Pause {
            self.set_down().await;
        }
        let is_gone = goal == Goal::Remove && is_released && plan.steps.is_empty() && self.erase().await;
        if is_gone && !wanted { Next::Finish } else { Next::Wait }
    }

    /// Brings what goes on beside the worker into line with the plan: probes, back-offs and stops.
    async fn follow(&mut self, pod: Option<&Arc<Pod>>, goal: Goal, plan: &Plan, observed: &Observed, place: &Place) {
        self.probes.follow(&self.handles, pod, observed, place, goal != Goal::Run, &self.wake);
        plan.back_offs.values().for_each(|it| self.ring_at(Instant::now() + it.left));
        // Whatever its exit code, a run that is stopped for a new image or for a pause has a successor.
        for step in &plan.steps {
            match step {
                Step::Stop(id, StopCause::Unhealthy(it @ Failure::Outdated)) => self.probes.condemn(id.clone(), *it),
                Step::Stop(id, _) if self.probes.health(id).failed == Some(Failure::Requested) => {}
                Step::Stop(id, _) if goal == Goal::Pause => self.probes.condemn(id.clone(), Failure::Interrupted),
                _ => {}
            }
        }
        self.update_stop_record(observed).await;
        // An eviction also hurries a pod that is being deleted.
        self.stops.hurry(self.handles.pods.eviction(&self.uid).and_then(|it| it.grace_seconds));
        self.stops.follow(&self.handles, pod, plan, observed, place, &self.wake);
    }

    /// With `Goal::Run` may come the reason why nothing at all is to be done for the pod yet, and with a pause, its cause.
    fn goal_while_wanted(&mut self, pod: &Pod, observed: &Observed) -> (Goal, Option<String>) {
        let failed = matches!(self.verdict, Some(Verdict::Failed { .. }));
        if failed || self.status.phase.is_terminal() || plan::outcome(pod, observed).is_some() || self.is_overdue(pod) {
            return (Goal::Stop, None);
        }
        if let Some(goal) = self.goal_if_evicted(pod, observed) {
            return goal;
        }
        if let Some((reason, why)) = self.rejection(pod).filter(|_| observed.sandboxes.is_empty()) {
            self.fail(pod, reason, why);
            return (Goal::Stop, None);
        }
        self.verdict = self.refusal(pod).map(Verdict::Refused);
        let (reason, why) = match self.verdict.clone() {
            Some(Verdict::Refused(why)) => ("Unsupported", why),
            _ if self.admitted => return (Goal::Run, None),
            _ => match self.admit(pod) {
                Standing::Admitted => {
                    self.admitted = true;
                    return (Goal::Run, None);
                }
                Standing::Rejected => return (Goal::Stop, None),
                Standing::Waiting(why) => ("AwaitingAdmission", why),
            },
        };
        self.tell(pod, reason, Some(why.clone()));
        (Goal::Run, Some(why))
    }

    /// Whether the pod is past its deadline, which fails it. No step of the host's clock brings that nearer.
    pub(super) fn is_overdue(&mut self, pod: &Pod) -> bool {
        let Some((limit, began)) = pod.spec.active_deadline_seconds.zip(self.status.start_time) else { return false };
        let watched = self.active_since.get_or_insert_with(Instant::now).elapsed().as_secs().cast_signed();
        let left = limit.saturating_sub(watched.max(holdfast_store::clock::surely().as_second() - began.as_second()));
        if left > 0 {
            self.ring_at(Instant::now() + Duration::from_secs(left.unsigned_abs().min(3600)));
        } else {
            self.fail(pod, "DeadlineExceeded", "Pod was active on the node longer than the specified deadline".into());
        }
        left <= 0
    }

    async fn look(&mut self, target: Option<&Pod>) -> Option<Observed> {
        let runtime = self.handles.runtime.clone();
        if runtime.state.borrow().health.is_err() {
            self.observer.interrupt();
            return None;
        }
        let host_network = self.pod.as_ref().is_some_and(|pod| pod.spec.host_network || !pod.refusals.is_empty());
        self.is_due(&Job::Look).then_some(())?;
        let looked = self.observer.look(&runtime, &self.uid, host_network).await;
        let (mut sandboxes, mut runs) = self.settle(Job::Look, looked).ok()?;
        self.drop_lost_sandbox(&mut sandboxes, &runs);
        self.pod.clone().inspect(|pod| self.seed(pod, target));
        for run in &mut runs {
            (run.health, run.resources) = (self.probes.health(&run.id), self.resizing.applied.get(&run.id).cloned());
            run.awaits_hook = self.stop_record.hooks.contains(&run.id);
        }
        let observed = Observed::new(sandboxes, runs, &self.status);
        // A call that timed out may have made the sandbox after all.
        if observed.current().is_some() {
            self.setbacks.remove(&Job::Sandbox);
        }
        let ready = observed.sandboxes.iter().filter(|it| it.ready).map(|it| it.id.to_string());
        let live = observed.runs.iter().filter(|run| run.is_live()).map(|run| run.id.to_string());
        if runtime.exits.follow(&self.uid, ready.chain(live).collect(), &self.wake) {
            let pause = self.catching_up.next_pause();
            self.ring_at(Instant::now() + pause);
        } else {
            self.catching_up.reset();
        }
        Some(observed)
    }

    fn place(&self, observed: &Observed) -> Place {
        let (facts, node) = (self.handles.node.facts.borrow(), self.handles.node.registered.borrow());
        let before = self.status.host_ips.iter().map(|it| it.ip.clone()).collect();
        let host_ips =
            addresses::of_host(&self.handles.settings, &facts.addresses, node.as_ref().map(|it| &*it.0), before);
        let pod_ips = match self.pod.as_ref().is_some_and(|pod| pod.spec.host_network) {
            true => host_ips.clone(),
            false => observed.current().map(|it| it.ips.clone()).unwrap_or_default(),
        };
        Place { host_ips, pod_ips, allocatable: facts.allocatable.clone() }.in_family_order()
    }

    /// Carries the plan out. Returns whether anything has changed that the next pass must see.
    async fn act(
        &mut self,
        pod: Option<&Arc<Pod>>,
        plan: &Plan,
        observed: &Observed,
        place: &Place,
        supplies: Option<&Supplies>,
    ) -> bool {
        let runtime = self.handles.runtime.clone();
        let starting: Vec<&str> = plan
            .steps
            .iter()
            .filter_map(|it| if let Step::Start { name, .. } = it { Some(name.as_str()) } else { None })
            .collect();
        self.pulls.keep_only(&starting);
        self.waits.retain(|name, _| starting.contains(&name.as_str()));
        let mut moved = false;
        if let Some((pod, supplies)) = pod.zip(supplies) {
            moved = self.resize(pod, observed).await | self.start_all(pod, plan, observed, place, supplies).await;
        }
        for step in &plan.steps {
            let job = match step {
                Step::StopSandbox(id) | Step::RemoveSandbox(id) => Job::Ending(id.to_string()),
                Step::Remove(id) => Job::Ending(id.to_string()),
                _ => continue,
            };
            if !self.is_due(&job) {
                continue;
            }
            if matches!(step, Step::StopSandbox(id) if observed.sandboxes.iter().any(|it| it.id == *id && it.ready)) {
                self.trial.pass();
            }
            let outcome = match step {
                Step::StopSandbox(id) => runtime.stop_sandbox(id).await.inspect(|()| self.observer.released(id)),
                Step::RemoveSandbox(id) => runtime.remove_sandbox(id).await,
                Step::Remove(id) => self.remove_run(observed, id).await,
                _ => continue,
            };
            moved |= self.settle(job, outcome).is_ok();
        }
        moved
    }
}
