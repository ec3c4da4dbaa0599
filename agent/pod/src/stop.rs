//! Graceful stops. Each runs beside the worker, so that status keeps flowing and a shorter grace
//! period can overtake a longer one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::events::Subject;
use holdfast_core::model::{ContainerId, Pod};
use holdfast_core::pod::field::Place;
use holdfast_core::pod::observed::{Observed, Run};
use holdfast_core::pod::plan::{Plan, Step, StopCause};
use holdfast_core::pod::probe::Failure;
use holdfast_host::task::{Complaint, Retry, Task};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout_at};

use super::Handles;
use super::handler::Target;

/// Every container gets this long between the stop signal and the kill, as with the kubelet.
const LEAST_GRACE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Stops {
    /// With the moment of the kill.
    runs: BTreeMap<ContainerId, (Instant, Task)>,
    /// Each run's `preStop` hook. The sender goes when the hook has ended.
    hooks: BTreeMap<ContainerId, (watch::Receiver<()>, Task)>,
    /// The pod's containers share one grace period, though sidecars stop after the rest.
    pod_deadline: Option<Instant>,
}

fn after(seconds: i64) -> Instant {
    Instant::now() + Duration::from_secs(seconds.clamp(0, i32::MAX.into()).unsigned_abs())
}

impl Stops {
    /// Caps the grace period of the pod's end.
    pub fn hurry(&mut self, seconds: Option<i64>) {
        self.pod_deadline = self.pod_deadline.into_iter().chain(seconds.map(after)).min();
    }

    /// For a pod that is to run again.
    pub fn call_off(&mut self) {
        self.pod_deadline = None;
    }

    pub fn follow(
        &mut self,
        handles: &Arc<Handles>,
        pod: Option<&Arc<Pod>>,
        plan: &Plan,
        observed: &Observed,
        place: &Place,
        wake: &Arc<Notify>,
    ) {
        let is_live = |id: &ContainerId| observed.runs.iter().any(|run| run.id == *id && run.is_live());
        self.runs.retain(|id, (_, task)| !task.is_finished() && is_live(id));
        self.hooks.retain(|id, _| is_live(id));
        for step in &plan.steps {
            let Step::Stop(id, cause) = step else { continue };
            let Some(run) = observed.runs.iter().find(|run| run.id == *id) else { continue };
            let mut deadline = after(grace_seconds(pod.map(Arc::as_ref), run, *cause));
            let ending = *cause == StopCause::PodEnding;
            if ending {
                deadline = *self.pod_deadline.insert(self.pod_deadline.map_or(deadline, |it| it.min(deadline)));
            }
            // A sidecar's hook runs beside the others'. Only its signal waits for its turn.
            let told = observed.runs.iter().filter(|it| it.id == *id || (ending && it.is_live()));
            for run in told {
                self.hooks.entry(run.id.clone()).or_insert_with(|| {
                    if let Some(pod) = pod {
                        handles.events.normal(
                            Subject::container(pod, &run.name),
                            "Killing",
                            message(&run.name, *cause),
                        );
                    }
                    let handles = handles.clone();
                    let pod = pod.cloned();
                    let run = run.clone();
                    let pod_ip = place.pod_ips.first().cloned();
                    let (running, ended) = watch::channel(());
                    let hook = async move {
                        pre_stop(&handles, pod.as_deref(), &run, pod_ip, deadline).await;
                        drop(running);
                    };
                    (ended, Task::spawn(hook))
                });
            }
            if self.runs.get(id).is_some_and(|(earlier, _)| *earlier <= deadline) {
                continue;
            }
            let handles = handles.clone();
            let run = run.clone();
            let wake = wake.clone();
            let hook = self.hooks.get(id).map(|(ended, _)| ended.clone());
            let task = Task::spawn(async move {
                if let Some(mut ended) = hook {
                    let _ = timeout_at(deadline, ended.changed()).await;
                }
                stop(&handles, &run, deadline).await;
                wake.notify_one();
            });
            self.runs.insert(id.clone(), (deadline, task));
        }
    }
}

fn grace_seconds(pod: Option<&Pod>, run: &Run, cause: StopCause) -> i64 {
    let Some(pod) = pod else { return run.grace_seconds.unwrap_or(0) };
    if cause == StopCause::NewRound {
        return 0;
    }
    let probe = pod.container(&run.name).and_then(|it| match cause {
        StopCause::Unhealthy(Failure::LivenessProbe) => it.liveness_probe.as_ref(),
        StopCause::Unhealthy(Failure::StartupProbe) => it.startup_probe.as_ref(),
        _ => None,
    });
    probe.and_then(|it| it.termination_grace_period_seconds).unwrap_or(pod.grace_seconds())
}

fn message(name: &str, cause: StopCause) -> String {
    match cause {
        StopCause::Unhealthy(Failure::LivenessProbe) => {
            format!("Container {name} failed liveness probe, will be restarted")
        }
        StopCause::Unhealthy(Failure::StartupProbe) => {
            format!("Container {name} failed startup probe, will be restarted")
        }
        StopCause::Unhealthy(Failure::PostStartHook) => "FailedPostStartHook".into(),
        StopCause::Unhealthy(Failure::Resize) => format!("Container {name} resize requires restart"),
        StopCause::Unhealthy(Failure::Outdated) => format!("Container {name} definition changed, will be restarted"),
        StopCause::Unhealthy(Failure::Requested) => format!("Container {name} is restarted by a command on the node"),
        StopCause::NewRound => format!("Stopping container {name}, as a rule restarts all of the pod's containers"),
        StopCause::PodEnding | StopCause::Stray | StopCause::Unhealthy(Failure::Interrupted) => {
            format!("Stopping container {name}")
        }
    }
}

async fn pre_stop(handles: &Handles, pod: Option<&Pod>, run: &Run, pod_ip: Option<String>, deadline: Instant) {
    let container = pod.and_then(|it| it.container(&run.name)).or(run.on_stop.as_deref());
    let Some(container) = container.filter(|_| deadline > Instant::now()) else { return };
    let Some(hook) = container.pre_stop() else { return };
    let target = Target { runtime: &handles.runtime, container, id: &run.id, pod_ip: pod_ip.as_ref() };
    // As under the kubelet, a hook that overruns goes on beside the stop signal, until the kill.
    let Ok(Err(why)) = timeout_at(deadline + LEAST_GRACE, target.hook(hook)).await else { return };
    let message = format!("PreStopHook failed: {why}");
    match pod {
        Some(pod) => handles.events.warning(Subject::container(pod, &run.name), "FailedPreStopHook", message),
        None => tracing::warn!("container {}: {message}", run.id),
    }
}

async fn stop(handles: &Handles, run: &Run, deadline: Instant) {
    let mut retry = Retry::new(Duration::from_millis(250), Duration::from_secs(15));
    let mut complaint = Complaint::default();
    while let Err(why) = handles
        .runtime
        .stop_container(&run.id, deadline.saturating_duration_since(Instant::now()).max(LEAST_GRACE))
        .await
    {
        complaint.raise(format!("container {}: {why}", run.id));
        sleep(retry.next_pause()).await;
    }
}
