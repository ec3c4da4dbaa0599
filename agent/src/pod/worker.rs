//! One pod's loop. Whatever wakes it, it reads the truth again before it plans, so a first pass after
//! a crash is like any other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::model::{Pod, PodStatus, PodUid, Waiting};
use holdfast_core::pod::field::Place;
use holdfast_core::pod::observed::Observed;
use holdfast_core::pod::plan::{self, Goal, Plan, Step, StopCause};
use holdfast_core::pod::probe::Failure;
use holdfast_core::pod::roster::Order;
use holdfast_core::pod::status::Verdict;
use jiff::Timestamp;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::admit::Standing;
use super::probes::Probes;
use super::pulls::Pulls;
use super::report::Reporter;
use super::resize::Resizing;
use super::setbacks::{Job, Setback};
use super::stop::Stops;
use super::supplies::Supplies;
use crate::agent::Agent;
use crate::runtime::observe::Observer;
use crate::task::{Complaint, Retry, changed, until};

pub struct Worker {
    pub(super) agent: Arc<Agent>,
    pub(super) uid: PodUid,
    pub(super) orders: watch::Receiver<Order>,
    pub(super) wake: Arc<Notify>,
    /// The last version seen; its hooks and grace period serve after it has gone.
    pub(super) pod: Option<Arc<Pod>>,
    pub(super) observer: Observer,
    pub(super) probes: Probes,
    pub(super) pulls: Pulls,
    pub(super) stops: Stops,
    pub(super) resizing: Resizing,
    /// Once true, always true: what the node learns later may delay the pod, but never turns it away.
    pub(super) admitted: bool,
    /// When admission first went against it.
    pub(super) doubted: Option<Instant>,
    pub(super) next_sandbox: Instant,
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
    pub fn new(agent: Arc<Agent>, uid: PodUid, orders: watch::Receiver<Order>) -> Box<Self> {
        Box::new(Self {
            reporter: Reporter::new(agent.api.clone()),
            agent,
            uid,
            orders,
            wake: Arc::default(),
            pod: None,
            observer: Observer::default(),
            probes: Probes::default(),
            pulls: Pulls::default(),
            stops: Stops::default(),
            resizing: Resizing::default(),
            admitted: false,
            doubted: None,
            next_sandbox: Instant::now(),
            waits: BTreeMap::new(),
            alarm: None,
            cleaned: Default::default(),
            setbacks: BTreeMap::new(),
            status: Arc::default(),
            seeded: false,
            verdict: None,
            told: None,
            catching_up: Retry::new(Duration::from_millis(2), Duration::from_secs(2)),
            complaint: Complaint::default(),
        })
    }

    /// Returns once the pod is unwanted and has left no trace.
    pub async fn run(mut self: Box<Self>) {
        let (mut runtime, mut network) = (self.agent.runtime.state.subscribe(), self.agent.network.clone());
        let (mut devices, mut facts) = (self.agent.devices.changes(), self.agent.facts.clone());
        let (mut registered, mut board) = (self.agent.registered.subscribe(), self.agent.board.changes.subscribe());
        loop {
            self.alarm = None;
            // Boxed, so that an idle worker does not hold the room that a pass needs.
            match Box::pin(self.pass()).await {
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
                () = changed(&mut registered), if held_up => {}
                () = changed(&mut board), if !self.admitted || self.resizing.pending.is_some() => {}
                () = until(self.alarm) => {}
            }
        }
        self.agent.runtime.exits.follow(&self.uid, Vec::new(), &self.wake);
        self.agent.volumes.forget(&self.uid);
        self.agent.board.remove(&self.uid);
    }

    async fn pass(&mut self) -> Next {
        let order = self.orders.borrow_and_update().clone();
        let (listed, target) = match order {
            Order::Run { pod, target } => (Some(pod), target),
            Order::Remove => (None, None),
        };
        let wanted = listed.is_some();
        self.pod = listed.or(self.pod.take());
        let alive = |pod: &&Pod| wanted && pod.metadata.deletion_timestamp.is_none();
        if let Some(pod) = self.pod.as_deref().filter(alive).filter(|it| {
            (it.refusals.is_empty() || self.admitted)
                && !it.status.phase.is_terminal()
                && !self.status.phase.is_terminal()
        }) {
            self.agent.store.need(pod, &self.wake);
        }
        let Some(observed) = self.look(target.as_deref()).await else { return Next::Wait };
        if !self.admitted && (self.status.start_time.is_some() || !observed.sandboxes.is_empty()) {
            self.admitted = true;
            return Next::Again;
        }
        let pod = self.pod.clone().map(|pod| self.granted(pod));
        let (goal, hold_up) = match pod.as_deref().filter(alive) {
            Some(pod) => self.goal_while_wanted(pod, &observed),
            None => (Goal::Remove, None),
        };
        let (place, most) = (self.place(&observed), self.agent.settings.max_container_restart_period);
        // A refused pod that already runs, as under the kubelet, keeps its containers and has its volumes kept fresh.
        let plan = if hold_up.is_some() { Plan::default() } else { plan::plan(pod.as_deref(), goal, &observed, most) };
        let supplies = match pod.as_ref().filter(|_| goal == Goal::Run && self.admitted) {
            Some(pod) => {
                self.post(pod, goal);
                let supplies = self.supply(pod, &place, &plan).await;
                hold_up.map_or(supplies, |why| Err(Some(why)))
            }
            None => Err(hold_up),
        };
        if let Some(pod) = &pod {
            let hold_up = supplies.as_ref().err().cloned().flatten();
            self.report(pod, target.as_deref(), &observed, &plan, &place, (goal, hold_up.as_deref()));
        }
        self.probes.follow(&self.agent, pod.as_ref(), &observed, &place, goal != Goal::Run, &self.wake);
        plan.back_offs.values().for_each(|it| self.ring_at(Instant::now() + it.left));
        // Whatever its exit code and the restart policy, a run that is stopped for a new image has a successor.
        for step in &plan.steps {
            if let Step::Stop(id, StopCause::Unhealthy(Failure::Outdated)) = step {
                self.probes.condemn(id.clone(), Failure::Outdated);
            }
        }
        // An eviction also hurries a pod that is being deleted.
        self.stops.hurry(self.agent.board.eviction(&self.uid).and_then(|it| it.grace_seconds));
        self.stops.follow(&self.agent, pod.as_ref(), wanted, &plan, &observed, &place, &self.wake);
        if self.act(pod.as_ref(), &plan, &observed, &place, supplies.ok().as_ref()).await {
            return Next::Again;
        }
        if !plan.release || !self.clean_up(goal).await || goal == Goal::Stop {
            return Next::Wait;
        }
        if target.is_some() {
            self.reporter.delete();
        }
        if wanted { Next::Wait } else { Next::Finish }
    }

    /// With `Goal::Run` may come the reason why nothing at all is to be done for the pod yet.
    fn goal_while_wanted(&mut self, pod: &Pod, observed: &Observed) -> (Goal, Option<String>) {
        let failed = matches!(self.verdict, Some(Verdict::Failed { .. }));
        if failed || self.status.phase.is_terminal() || plan::outcome(pod, observed).is_some() || self.must_end(pod) {
            return (Goal::Stop, None);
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

    /// Whether the pod is evicted or past its deadline, which fails it.
    fn must_end(&mut self, pod: &Pod) -> bool {
        if let Some(eviction) = self.agent.board.eviction(&self.uid) {
            self.fail(pod, eviction.reason, eviction.message);
            return true;
        }
        let Some((limit, began)) = pod.spec.active_deadline_seconds.zip(self.status.start_time) else { return false };
        let left = limit.saturating_sub(Timestamp::now().as_second() - began.as_second());
        if left > 0 {
            self.ring_at(Instant::now() + Duration::from_secs(left.unsigned_abs().min(3600)));
        } else {
            self.fail(pod, "DeadlineExceeded", "Pod was active on the node longer than the specified deadline".into());
        }
        left <= 0
    }

    async fn look(&mut self, target: Option<&Pod>) -> Option<Observed> {
        let runtime = self.agent.runtime.clone();
        if runtime.state.borrow().health.is_err() {
            self.observer.interrupt();
            return None;
        }
        let host_network = self.pod.as_ref().is_none_or(|pod| pod.spec.host_network || !pod.refusals.is_empty());
        self.is_due(&Job::Look).then_some(())?;
        let looked = self.observer.look(&runtime, &self.uid, host_network).await;
        let (sandboxes, mut runs) = self.settle(Job::Look, looked).ok()?;
        self.pod.clone().inspect(|pod| self.seed(pod, target));
        for run in &mut runs {
            (run.health, run.resources) = (self.probes.health(&run.id), self.resizing.applied.get(&run.id).cloned());
        }
        let observed = Observed::new(sandboxes, runs, &self.status);
        // A call that timed out may have made the sandbox after all.
        if observed.current().is_some() {
            self.setbacks.remove(&Job::Sandbox);
        }
        let ready = observed.sandboxes.iter().filter(|it| it.ready).map(|it| it.id.to_string());
        let live = observed.runs.iter().filter(|run| run.is_live()).map(|run| run.id.to_string());
        if runtime.exits.follow(&self.uid, ready.chain(live).collect(), &self.wake) {
            let pause = self.catching_up.next();
            self.ring_at(Instant::now() + pause);
        } else {
            self.catching_up.reset();
        }
        Some(observed)
    }

    fn place(&self, observed: &Observed) -> Place {
        let facts = self.agent.facts.borrow();
        let pod_ips = match self.pod.as_ref().is_some_and(|pod| pod.spec.host_network) {
            true => facts.addresses.clone(),
            false => observed.current().map(|it| it.ips.clone()).unwrap_or_default(),
        };
        Place { host_ips: facts.addresses.clone(), pod_ips, allocatable: facts.allocatable.clone() }.in_family_order()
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
        let runtime = self.agent.runtime.clone();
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
