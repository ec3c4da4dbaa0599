//! One pass of a worker: it observes, plans, tells what it found, and acts.

use std::sync::Arc;
use std::time::Duration;

use holdfast_core::blocker::{Blocker, HoldUp};
use holdfast_core::model::Pod;
use holdfast_core::pod::field::Place;
use holdfast_core::pod::observed::Observed;
use holdfast_core::pod::plan::{self, Goal, Plan, Step, StopCause};
use holdfast_core::pod::probe::Failure;
use holdfast_core::pod::roster::Order;

use super::prerequisites::Prerequisites;
use super::retries::Job;
use super::worker::{Next, Worker};

/// What one pass has read and decided.
pub(super) struct Pass {
    /// With the resources that it is granted. `None` for one of which only the runtime knows.
    pub pod: Option<Arc<Pod>>,
    /// The API object that its status is written to.
    pub target: Option<Arc<Pod>>,
    /// Whether a source still lists it.
    is_listed: bool,
    pub observed: Observed,
    pub place: Place,
    pub goal: Goal,
    pub plan: Plan,
    /// `None` where nothing may be started.
    pub prerequisites: Option<Prerequisites>,
    /// The first of those that is missing.
    pub lack: Option<Box<HoldUp>>,
    /// What its status is to show as holding the whole pod up.
    pub hold_up: Option<Blocker>,
}

impl Worker {
    pub(super) async fn pass(&mut self) -> Next {
        let (is_listed, target) = self.take_order();
        let Some(observed) = self.look(target.as_deref()).await else { return Next::Wait };
        if !self.standing.is_admitted && (self.status.start_time.is_some() || !observed.sandboxes.is_empty()) {
            // An earlier agent admitted it.
            self.standing.is_admitted = true;
            return Next::Again;
        }
        let mut pass = self.plan(is_listed, target, observed).await;
        self.report(&pass);
        self.follow(&pass).await;
        if self.resume_post_start(&mut pass).await {
            return Next::Again;
        }
        self.show_to_local_api(&pass).await;
        self.show_to_enforcer(&pass);
        let is_released = self.release_if_over(&mut pass).await;
        if self.act(&pass).await {
            return Next::Again;
        }
        if pass.goal == Goal::Pause {
            self.give_up_volumes_for_pause().await;
        }
        let is_gone = pass.goal == Goal::Remove && is_released && pass.plan.steps.is_empty() && self.erase().await;
        if is_gone && !pass.is_listed { Next::Finish } else { Next::Wait }
    }

    /// Takes in what the sources and the command line ask. Returns whether the pod is listed, and its API object.
    fn take_order(&mut self) -> (bool, Option<Arc<Pod>>) {
        for id in self.handles.pods.take_restarts(&self.uid) {
            self.probes.condemn(id, Failure::Requested);
        }
        let order = self.orders.borrow_and_update().clone();
        match order {
            Order::Run { pod, target } => {
                let has_ended = pod.status.phase.is_terminal() || self.status.phase.is_terminal();
                let may_run = pod.refusals.is_empty() || self.standing.is_admitted;
                if may_run && !has_ended && pod.metadata.deletion_timestamp.is_none() {
                    self.handles.store.need(&pod, &self.wake);
                }
                if !has_ended && !pod.ignored.is_empty() && self.pod.as_ref().is_none_or(|it| it.ignored != pod.ignored)
                {
                    let fields = pod.ignored.join(", ");
                    self.warn(&pod, "UnknownFields", format!("This node does not know, and leaves out: {fields}"));
                }
                self.pod = Some(pod);
                (true, target)
            }
            Order::Remove { is_forced } => {
                self.stops.hurry(is_forced.then_some(0));
                (false, None)
            }
        }
    }

    async fn plan(&mut self, is_listed: bool, target: Option<Arc<Pod>>, observed: Observed) -> Pass {
        let pod = self.pod.clone().map(|pod| self.granted(pod));
        let (goal, hold_up) = match pod.as_deref().filter(|it| is_listed && it.metadata.deletion_timestamp.is_none()) {
            Some(pod) => self.goal(pod, &observed),
            None => {
                // Were the deletion not on the disk first, a power cut could bring the pod back.
                self.handles.store.disk.flush_briefly().await;
                (Goal::Remove, None)
            }
        };
        // A refused pod that already runs, as under the kubelet, keeps its containers and has its volumes kept fresh.
        let plan = match goal == Goal::Run && hold_up.is_some() {
            true => Plan::default(),
            false => plan::plan(pod.as_deref(), goal, &observed, self.handles.settings.max_container_restart_period),
        };
        let place = self.place(&observed);
        let mut pass =
            Pass { pod, target, is_listed, observed, place, goal, plan, prerequisites: None, lack: None, hold_up };
        if let Some(pod) = pass.pod.clone().filter(|_| goal == Goal::Run && self.standing.is_admitted) {
            self.publish(&pod, goal);
            self.reserve_addresses(&pod, &pass.observed).await;
            self.supply(&pod, &mut pass).await;
        }
        pass
    }

    /// Brings what goes on beside the worker into line with the plan: probes, back-offs and stops.
    async fn follow(&mut self, pass: &Pass) {
        let &Pass { goal, ref plan, ref observed, ref place, .. } = pass;
        let pod = pass.pod.as_ref();
        self.probes.follow(&self.handles, pod, observed, place, goal != Goal::Run, &self.wake);
        plan.back_offs.values().for_each(|it| self.retries.ring_in(it.left));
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

    async fn show_to_local_api(&self, pass: &Pass) {
        let Some(local) = &self.handles.local_api else { return };
        let seen = pass.pod.as_deref().map(|pod| (pod, &self.status));
        let starts = pass.prerequisites.as_ref().map(|_| &pass.plan);
        Box::pin(local.follow(&self.uid, seen, &pass.observed, starts)).await;
    }

    fn show_to_enforcer(&self, pass: &Pass) {
        let Some(enforcer) = &self.handles.enforcer else { return };
        // A sandbox that has been stopped may still show an address that is another pod's by now.
        let sandbox = pass.observed.current().filter(|it| it.ready);
        match pass.pod.as_deref() {
            _ if pass.plan.release && pass.goal != Goal::Pause => enforcer.leave(&self.uid),
            Some(pod) => enforcer.follow(pod, sandbox),
            None => {}
        }
    }

    /// Gives back what a pod holds that will not run again, and then completes its deletion. Returns whether it holds
    /// nothing.
    async fn release_if_over(&mut self, pass: &mut Pass) -> bool {
        if !pass.plan.release || pass.goal == Goal::Pause {
            return false;
        }
        let is_released = self.release(pass.goal).await;
        // As under the kubelet, the cluster does not wait for ended containers to be removed, and has their logs till then.
        match pass.target.as_deref().filter(|_| pass.goal == Goal::Remove) {
            Some(target) if is_released => self.reporter.delete(target, &self.status),
            Some(_) => pass.plan.steps.clear(),
            None => {}
        }
        is_released
    }

    /// Carries the plan out. Returns whether anything has changed that the next pass must see.
    async fn act(&mut self, pass: &Pass) -> bool {
        let Pass { plan, observed, place, .. } = pass;
        let runtime = self.handles.runtime.clone();
        let starting: Vec<&str> = plan
            .steps
            .iter()
            .filter_map(|it| if let Step::Start { name, .. } = it { Some(name.as_str()) } else { None })
            .collect();
        self.pulls.retain(&starting);
        self.waits.retain(|name, _| starting.contains(&name.as_str()));
        let mut moved = false;
        if let Some((pod, prerequisites)) = pass.pod.as_ref().zip(pass.prerequisites.as_ref()) {
            moved = self.resize(pod, observed).await | self.start_all(pod, plan, observed, place, prerequisites).await;
        }
        for step in &plan.steps {
            let job = match step {
                Step::StopSandbox(id) | Step::RemoveSandbox(id) => Job::Ending(id.to_string()),
                Step::Remove(id) => Job::Ending(id.to_string()),
                _ => continue,
            };
            if !self.retries.is_due(&job) {
                continue;
            }
            let is_litter = match step {
                Step::Remove(id) => observed.runs.iter().any(|it| it.id == *id && it.exit().is_some()),
                _ => matches!(step, Step::RemoveSandbox(_)),
            };
            if is_litter && pass.goal == Goal::Run && self.handles.start_limiter.has_queue() {
                self.retries.ring_in(Duration::from_secs(2));
                continue;
            }
            if matches!(step, Step::StopSandbox(id) if observed.sandboxes.iter().any(|it| it.id == *id && it.ready)) {
                self.sandbox.seccomp.pass();
            }
            let outcome = match step {
                Step::StopSandbox(id) => {
                    runtime.stop_sandbox(id).await.inspect(|()| self.observer.released(id)).map_err(Blocker::from)
                }
                Step::RemoveSandbox(id) => runtime.remove_sandbox(id).await.map_err(Blocker::from),
                Step::Remove(id) => self.remove_run(observed, id).await,
                _ => continue,
            };
            moved |= self.settle(job, outcome).is_ok();
        }
        moved
    }
}
