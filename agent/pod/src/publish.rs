//! What a worker tells others about its pod: status, events and its view in the registry.

use std::sync::Arc;

use holdfast_apiserver::events::Subject;
use holdfast_core::model::{Pod, PodStatus};
use holdfast_core::pod::field::Place;
use holdfast_core::pod::observed::Observed;
use holdfast_core::pod::plan::{Goal, Plan};
use holdfast_core::pod::status::{self, Facts, Verdict};
use holdfast_core::pod::support;
use holdfast_state::pods::PodView;

use super::retries::Job;
use super::worker::Worker;

/// A static pod that the node ended, as at a shutdown, runs again under the next agent.
pub fn runs_again(pod: &Pod, status: &PodStatus) -> bool {
    pod.is_static() && status.phase.is_terminal() && status.reason.is_some()
}

impl Worker {
    /// Takes the status over from the API server's copy, unless the stored one knows more.
    pub(super) fn seed(&mut self, pod: &Pod, target: Option<&Pod>) {
        // A mirror may be left from an earlier life of the same manifest, whose end is not this pod's.
        let is_own = !pod.is_static() || self.observer.has_runs();
        let known = &target.unwrap_or(pod).status;
        let is_own = is_own && !runs_again(pod, known);
        let is_news = !self.seeded && (target.is_some() || self.status.start_time.is_none());
        if is_news && is_own && known.start_time.is_some() && !self.status.is_ahead_of(known) {
            self.adopt_status(known);
        }
        self.seeded |= target.is_some();
        // Others may end a pod too, and the API server lets nobody undo that.
        if !pod.is_static() && pod.status.phase.is_terminal() && !self.status.phase.is_terminal() {
            self.adopt_status(&pod.status);
        }
    }

    fn adopt_status(&mut self, status: &PodStatus) {
        self.handles.store.keep_status(&self.uid, Some(status));
        self.status = Arc::new(status.clone());
    }

    /// Ends the pod for good, with this reason in its status.
    pub(super) fn fail(&mut self, pod: &Pod, reason: &str, message: String) {
        self.handles.events.warning(Subject::pod(pod), reason, message.clone());
        self.verdict = Some(Verdict::Failed { reason: reason.into(), message });
    }

    pub(super) fn tell(&mut self, pod: &Pod, reason: &str, why: Option<String>) {
        if let Some(message) = why.as_ref().filter(|_| why != self.told) {
            self.handles.events.warning(Subject::pod(pod), reason, message.clone());
        }
        self.told = why;
    }

    pub(super) fn publish(&self, pod: &Arc<Pod>, goal: Goal) {
        let (active, leaving) =
            (self.admitted && !self.status.phase.is_terminal(), matches!(goal, Goal::Stop | Goal::Remove));
        let (pod, status, paused) = (pod.clone(), self.status.clone(), self.pause.stopped());
        self.handles.pods.publish(PodView { pod, status, active, leaving, paused }, &self.wake);
    }

    pub(super) fn report(
        &mut self,
        pod: &Arc<Pod>,
        target: Option<&Pod>,
        observed: &Observed,
        plan: &Plan,
        place: &Place,
        (goal, hold_up): (Goal, Option<&str>),
    ) {
        let handler = self.handles.store.read(|objects| support::handler(pod, objects)).unwrap_or_default();
        let status = status::status(&Facts {
            pod,
            observed,
            plan,
            ending: matches!(goal, Goal::Stop | Goal::Remove),
            verdict: self.verdict.as_ref(),
            hold_up,
            waits: &self.waits,
            admitted: self.admitted,
            resize: (self.resizing.pending.as_ref(), self.setback(&Job::Resize).as_deref()),
            recursive_read_only: self.handles.runtime.state.borrow().offer.handler(&handler).recursive_read_only,
            place,
            runtime: &self.handles.runtime.state.borrow().name,
            previous: &self.status,
            reported: &target.unwrap_or(pod).status,
            now: holdfast_store::clock::now(),
        });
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
        if pod.spec.active_deadline_seconds.is_some() && self.status.start_time != status.start_time {
            self.wake.notify_one();
        }
        if status != *self.status {
            self.handles.store.keep_status(&self.uid, Some(&status));
        }
        self.status = Arc::new(status);
        self.publish(pod, goal);
        let Some(target) = target else { return };
        // The control plane hands an ended pod's devices on, so it hears of the end only once they are free.
        if self.status.phase.is_terminal() && !self.handles.claims.of_pod(&self.uid).is_empty() {
            let PodStatus { phase, reason, message, .. } = target.status.clone();
            return self.reporter.offer(target, &PodStatus { phase, reason, message, ..(*self.status).clone() });
        }
        self.reporter.offer(target, &self.status);
    }
}
