//! What a worker writes in its pod's worklog, for `holdfast why`.

use holdfast_core::model::Pod;
use holdfast_core::pod::observed::Observed;
use holdfast_core::pod::plan::{Goal, Plan};
use holdfast_core::report::worklog::{Obstacle, Pass, Topic};
use holdfast_store::clock;
use jiff::Timestamp;

use super::retries::Job;
use super::worker::Worker;

impl Worker {
    /// Comes before the plan is carried out, which may take minutes.
    pub(super) fn note_plan(
        &mut self,
        pod: &Pod,
        observed: &Observed,
        plan: &Plan,
        (goal, hold_up): (Goal, Option<&str>),
    ) {
        let (lack, sandbox, now) = (self.lack.take(), self.setback(&Job::Sandbox), clock::now());
        let pass = Pass {
            pod,
            goal,
            admitted: self.admitted,
            verdict: self.verdict.as_ref(),
            hold_up,
            lack: lack.as_ref(),
            sandbox: sandbox.as_deref(),
            waits: &self.waits,
            plan,
            observed,
            status: &self.status,
            condemned: &|id| self.probes.health(id).failed,
            now,
            skew: holdfast_core::report::worklog::skew(now, Timestamp::now()),
        };
        self.handles.worklogs.write(&self.uid, &mut |it| it.follow(&pass));
    }

    /// Comes after a pass, for what it has left failed or under way.
    pub(super) fn note_calls(&self) {
        let now = clock::now();
        let failed = self.setbacks.keys().filter_map(|job| {
            let topic = match job {
                Job::Look => Topic::Runtime,
                Job::Ending(_) | Job::Cleanup => Topic::Cleanup,
                Job::Claims if self.cleaned.is_released => Topic::Cleanup,
                _ => return None,
            };
            Some(Obstacle::new(topic, None, "", &self.setback(job)?, now))
        });
        let down = self.handles.runtime.state.borrow().health.clone().err();
        let down = down.map(|why| Obstacle::new(Topic::Runtime, None, "", &why, now));
        let pulls = (self.pulls.under_way()).map(|(name, image)| {
            Obstacle::new(Topic::Image, Some(name), "Pulling", &format!("{image:?} is being pulled"), now)
        });
        let mut calls = down.into_iter().chain(failed).chain(pulls).collect();
        self.handles.worklogs.write(&self.uid, &mut |it| it.follow_calls(std::mem::take(&mut calls), now));
    }

    /// Comes before a wait in the middle of a pass, of which no plan tells.
    pub(super) fn note_busy(&self, topic: Topic, container: Option<&str>) {
        let now = clock::now();
        self.handles.worklogs.write(&self.uid, &mut |it| it.busy = Some(Obstacle::new(topic, container, "", "", now)));
    }
}
