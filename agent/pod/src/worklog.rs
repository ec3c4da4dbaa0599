//! What a worker writes in its pod's worklog, for `holdfast why`.

use holdfast_core::blocker::Blocker;
use holdfast_core::model::Pod;
use holdfast_core::report::worklog::{self, Obstacle, Topic};
use holdfast_store::clock;
use jiff::Timestamp;

use super::pass::Pass;
use super::retries::Job;
use super::worker::Worker;

impl Worker {
    pub(super) fn note_plan(&self, pod: &Pod, pass: &Pass) {
        let now = clock::now();
        let pass = worklog::Pass {
            pod,
            goal: pass.goal,
            admitted: self.standing.is_admitted,
            verdict: self.standing.verdict.as_ref(),
            hold_up: pass.hold_up.as_ref(),
            lack: pass.lack.as_deref(),
            sandbox: self.retries.failure(&Job::Sandbox),
            waits: &self.waits,
            plan: &pass.plan,
            observed: &pass.observed,
            status: &self.status,
            condemned: &|id| self.probes.health(id).failed,
            now,
            skew: worklog::skew(now, Timestamp::now()),
        };
        self.handles.worklogs.write(&self.uid, &mut |it| it.follow(&pass));
    }

    /// Comes after a pass, for what it has left failed or under way.
    pub(super) fn note_calls(&self) {
        let now = clock::now();
        let failed = self.retries.failures().filter_map(|(job, blocker)| {
            let topic = match job {
                Job::Look => Topic::Runtime,
                Job::Ending(_) | Job::Cleanup => Topic::Cleanup,
                Job::Claims if self.cleaned.is_released => Topic::Cleanup,
                _ => return None,
            };
            Some(Obstacle::new(topic, None, blocker.clone(), now))
        });
        let down = self.handles.runtime.state.borrow().health.clone().err();
        let down = down.map(|why| Obstacle::new(Topic::Runtime, None, Blocker::failed(why), now));
        let pulls = (self.pulls.under_way()).map(|(name, image)| {
            Obstacle::new(Topic::Image, Some(name), Blocker::failed(format!("{image:?} is being pulled")), now)
        });
        let mut calls = down.into_iter().chain(failed).chain(pulls).collect();
        self.handles.worklogs.write(&self.uid, &mut |it| it.follow_calls(std::mem::take(&mut calls), now));
    }

    /// Comes before a wait in the middle of a pass, of which no plan tells.
    pub(super) fn note_busy(&self, topic: Topic, container: Option<&str>) {
        let now = clock::now();
        self.handles
            .worklogs
            .write(&self.uid, &mut |it| it.busy = Some(Obstacle::new(topic, container, Blocker::UnderWay, now)));
    }
}
