//! What a worker tells others about its pod: status, events and its view in the registry.

use std::sync::Arc;

use holdfast_apiserver::events::Subject;
use holdfast_core::blocker::{Blocker, Stage};
use holdfast_core::model::{Container, Pod, PodStatus};
use holdfast_core::pod::plan::{Goal, Plan};
use holdfast_core::pod::status::{self, Facts};
use holdfast_core::pod::{seed, support};
use holdfast_state::pods::PodView;

use super::pass::Pass;
use super::retries::Job;
use super::worker::Worker;

impl Worker {
    /// Takes the status over from the API server's copy, unless the stored one knows more.
    pub(super) fn seed(&mut self, pod: &Pod, target: Option<&Pod>) {
        let facts = seed::Facts {
            pod,
            target,
            own: &self.status,
            is_seeded: self.is_seeded,
            has_runs: self.observer.has_runs(),
        };
        if let Some(status) = seed::adopted(&facts) {
            self.handles.store.store_status(&self.uid, Some(status));
            self.status = Arc::new(status.clone());
        }
        self.is_seeded |= target.is_some();
    }

    pub(super) fn warn(&self, pod: &Pod, reason: &str, message: impl ToString) {
        self.handles.events.warning(Subject::pod(pod), reason, message.to_string());
    }

    /// Makes an event of what holds the whole pod up, unless that has been told last, and hands it back.
    pub(super) fn tell(&mut self, pod: &Pod, stage: Stage, blocker: Blocker) -> Blocker {
        if self.told.as_ref() != Some(&blocker) {
            self.warn(pod, &stage.reason(), stage.event(&blocker));
        }
        self.told.insert(blocker).clone()
    }

    pub(super) fn publish(&self, pod: &Arc<Pod>, goal: Goal) {
        let active = self.standing.is_admitted && !self.status.phase.is_terminal();
        let leaving = matches!(goal, Goal::Stop | Goal::Remove);
        let pod = pod.clone();
        let status = self.status.clone();
        let paused = self.standing.paused();
        self.handles.pods.publish(PodView { pod, status, active, leaving, paused }, &self.wake);
    }

    /// Comes before the plan is carried out, which may take minutes.
    pub(super) fn report(&mut self, pass: &Pass) {
        let Some(pod) = &pass.pod else { return };
        let status = self.status_of(pod, pass);
        self.tell_back_offs(pod, &pass.plan);
        if pod.spec.active_deadline_seconds.is_some() && self.status.start_time != status.start_time {
            self.wake.notify_one();
        }
        let is_resizing = |status: &PodStatus| status.condition("PodResizeInProgress").is_some();
        if pass.goal == Goal::Run && is_resizing(&self.status) && !is_resizing(&status) {
            self.handles.events.normal(Subject::pod(pod), "ResizeCompleted", "Pod resize completed");
        }
        if status != *self.status {
            self.handles.store.store_status(&self.uid, Some(&status));
        }
        // The runtime may lose an exit in a power cut, and what has finished must not run again.
        if status.is_ahead_of(&self.status) {
            let disk = self.handles.store.disk.clone();
            tokio::spawn(async move { disk.flush().await });
        }
        self.status = Arc::new(status);
        self.publish(pod, pass.goal);
        pass.target.iter().for_each(|target| self.offer_status(target));
        self.note_plan(pod, pass);
    }

    fn status_of(&self, pod: &Pod, pass: &Pass) -> PodStatus {
        let handler = self.handles.store.read(|objects| support::handler(pod, objects)).unwrap_or_default();
        let devices_of = |it: &Container| {
            let mut all = self.handles.devices.statuses(self.uid.as_str(), &it.name);
            all.extend(self.handles.claims.statuses(pod, it));
            (!all.is_empty()).then(|| (it.name.clone(), all))
        };
        status::status(&Facts {
            pod,
            observed: &pass.observed,
            plan: &pass.plan,
            ending: matches!(pass.goal, Goal::Stop | Goal::Remove),
            verdict: self.standing.verdict.as_ref(),
            hold_up: pass.hold_up.as_ref(),
            waits: &self.waits,
            admitted: self.standing.is_admitted,
            resize: (self.resizing.pending.as_ref(), self.retries.failure(&Job::Resize)),
            cgroup_suits: self.resizing.cgroup.suits(&self.handles.cgroups, pod),
            devices: &pod.spec.containers.iter().filter_map(devices_of).collect(),
            recursive_read_only: self.handles.runtime.state.borrow().offer.handler(&handler).recursive_read_only,
            place: &pass.place,
            runtime: &self.handles.runtime.state.borrow().name,
            previous: &self.status,
            reported: &pass.target.as_deref().unwrap_or(pod).status,
            now: holdfast_store::clock::now(),
        })
    }

    fn tell_back_offs(&self, pod: &Pod, plan: &Plan) {
        let backing_off = |status: &PodStatus, name: &str| {
            status
                .container(name)
                .and_then(|it| it.state.waiting.as_ref())
                .is_some_and(|it| it.reason == "CrashLoopBackOff")
        };
        for name in plan.back_offs.keys().filter(|name| !backing_off(&self.status, name)) {
            self.handles.events.warning(
                Subject::container(pod, name),
                "BackOff",
                format!("Back-off restarting failed container {name}"),
            );
        }
    }

    fn offer_status(&self, target: &Pod) {
        // The control plane hands an ended pod's devices on, so it hears of the end only once they are free.
        if self.status.phase.is_terminal() && !self.handles.claims.of_pod(&self.uid).is_empty() {
            let PodStatus { phase, reason, message, .. } = target.status.clone();
            return self.reporter.offer(target, &PodStatus { phase, reason, message, ..(*self.status).clone() });
        }
        self.reporter.offer(target, &self.status);
    }
}
