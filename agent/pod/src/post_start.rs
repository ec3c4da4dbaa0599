//! The `postStart` hook. A container counts as started, and those after it get their turn, only once it has ended.
//!
//! A restart of the agent or of the runtime ends the hook's command. It is then run again: Kubernetes promises a hook at
//! least once.

use std::time::Duration;

use holdfast_apiserver::events::Subject;
use holdfast_core::blocker::Blocker;
use holdfast_core::model::{Container, ContainerId, Pod};
use holdfast_core::pod::field::Place;
use holdfast_core::pod::observed::RunState;
use holdfast_core::pod::plan::{Goal, Step};
use holdfast_core::pod::probe::Failure;
use holdfast_core::report::worklog::Topic;

use super::handler::{HookError, Target};
use super::pass::Pass;
use super::retries::Job;
use super::start::ending;
use super::worker::Worker;

/// How often a pod whose hook runs is checked for an eviction or its deadline.
const CHECK_PERIOD: Duration = Duration::from_millis(500);

impl Worker {
    /// Runs a hook that was cut short, and takes the starts that must wait for it out of the plan. Returns whether the next
    /// pass has something new to see.
    pub(super) async fn resume_post_start(&mut self, pass: &mut Pass) -> bool {
        let Pass { pod: Some(pod), goal: Goal::Run, observed, place, plan, .. } = pass else { return false };
        let mut runs = observed.runs.iter().filter(|it| it.state == RunState::Running && observed.is_current(it));
        let Some(run) = runs.find(|it| it.awaits_hook && it.health.failed.is_none()) else { return false };
        let Some(container) = pod.container(&run.name) else { return false };
        plan.steps.retain(|step| !matches!(step, Step::Start { .. }));
        self.retries.is_due(&Job::Container(run.name.clone()))
            && Box::pin(self.post_start(pod, container, &run.id, place)).await
    }

    /// Returns whether the hook has ended, well or badly.
    pub(super) async fn post_start(
        &mut self,
        pod: &Pod,
        container: &Container,
        id: &ContainerId,
        place: &Place,
    ) -> bool {
        let Some(hook) = container.post_start() else { return true };
        let handles = self.handles.clone();
        let ending = ending(self.orders.clone());
        let target = Target { runtime: &handles.runtime, container, id, pod_ip: place.pod_ips.first() };
        self.note_busy(Topic::Hook, Some(&container.name));
        let overruled = async {
            while handles.pods.eviction(pod.uid()).is_none() && self.time_left(pod) != Some(Duration::ZERO) {
                tokio::time::sleep(CHECK_PERIOD).await;
            }
        };
        // The containers after this one wait for its hook, but the pod's end does not.
        let outcome = tokio::select! {
            outcome = target.hook(hook) => outcome,
            () = ending => Ok(()),
            () = overruled => Ok(()),
        };
        match outcome {
            Ok(()) => {}
            Err(HookError::Unanswered(why)) => {
                self.retries.fail(Job::Container(container.name.clone()), Blocker::failed(why));
                return false;
            }
            Err(HookError::Failed(why)) => {
                let message = format!("PostStartHook failed: {why}");
                handles.events.warning(Subject::container(pod, &container.name), "FailedPostStartHook", message);
                handles.worklogs.write(pod.uid(), &mut |it| it.hear(id, None, &why));
                self.probes.condemn(id.clone(), Failure::PostStartHook);
            }
        }
        self.record_hook(id, false).await;
        true
    }
}
