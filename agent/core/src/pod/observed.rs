//! What the runtime holds for one pod.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::probe::{Failure, Health};
use crate::model::{Amounts, Container, ContainerId, PodStatus, Resources, SandboxId, Terminated, User};

/// Both lists have the highest attempt first: counters give the order, since clocks can step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observed {
    pub sandboxes: Vec<Sandbox>,
    pub runs: Vec<Run>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sandbox {
    pub id: SandboxId,
    pub attempt: u32,
    pub ready: bool,
    /// The runtime has confirmed a stop. A sandbox that merely died still holds its address.
    pub released: bool,
    pub ips: Vec<String>,
}

/// One run of a container.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Run {
    pub id: ContainerId,
    /// `None` for a run that only the pod's status remembers.
    pub sandbox: Option<SandboxId>,
    pub name: String,
    pub attempt: u32,
    pub state: RunState,
    pub started_at: Option<Timestamp>,
    /// The container's hash when this run was made, where known.
    pub hash: Option<String>,
    /// How many short runs came straight before this one.
    pub streak: u32,
    /// Its [round](super::round). `None` for one that only the status remembers, and to which no successor was due.
    pub round: Option<u32>,
    /// The pod's grace period, for when the pod itself is gone.
    pub grace_seconds: Option<i64>,
    /// Its `preStop` hook and the ports that this may name, likewise.
    pub on_stop: Option<Arc<Container>>,
    /// Its `postStart` hook has not been seen to end.
    pub awaits_hook: bool,
    pub image: String,
    pub image_ref: String,
    pub health: Health,
    /// What it runs with, where known.
    pub resources: Option<Resources>,
    /// The pod's own limits that it runs under, where known. They stand in for those that it lacks.
    pub pod_limits: Option<Amounts>,
    pub user: Option<User>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum RunState {
    #[default]
    Created,
    Running,
    Exited(Exit),
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Exit {
    pub code: i32,
    pub reason: String,
    pub message: String,
    pub finished_at: Option<Timestamp>,
    /// By the monotonic clock. `None` where the run ended unwatched with its sandbox, as in a reboot.
    pub ago: Option<Duration>,
}

impl Run {
    pub fn exit(&self) -> Option<&Exit> {
        match &self.state {
            RunState::Exited(exit) => Some(exit),
            _ => None,
        }
    }

    /// Whether it may have processes.
    pub fn is_live(&self) -> bool {
        matches!(self.state, RunState::Running | RunState::Unknown)
    }

    pub fn has_started(&self, container: &Container) -> bool {
        let has_passed = self.health.started.unwrap_or(container.startup_probe.is_none());
        self.state == RunState::Running && !self.awaits_hook && has_passed
    }

    pub fn is_ready(&self, container: &Container) -> bool {
        self.has_started(container) && self.health.ready.unwrap_or(container.readiness_probe.is_none())
    }

    pub fn is_outdated(&self, container: &Container) -> bool {
        self.hash.as_ref().is_some_and(|hash| *hash != container.hash())
    }
}

impl Observed {
    /// Orders the lists, and adds what `previous` remembers: runs that the runtime has lost, and the
    /// health and resources of runs that this process has yet to probe or resize.
    pub fn new(mut sandboxes: Vec<Sandbox>, mut runs: Vec<Run>, previous: &PodStatus) -> Self {
        // A power cut can take the runtime's note of a start with it, so such a run may have begun.
        let is_dead = |id: &SandboxId| sandboxes.iter().any(|it| it.id == *id && !it.ready);
        for run in
            runs.iter_mut().filter(|it| it.state == RunState::Created && it.sandbox.as_ref().is_some_and(is_dead))
        {
            run.state = RunState::Exited(Exit::lost());
        }
        for status in previous.all_containers().filter(|status| !status.container_id.is_empty()) {
            let id = ContainerId::from(status.container_id.rsplit('/').next().unwrap_or_default());
            // An ended run shows as waiting only while another is due, which its exit code may not tell.
            let failed = (status.state.waiting.is_some() && status.has_ended()).then_some(Failure::Interrupted);
            if let Some(run) = runs.iter_mut().find(|run| run.id == id) {
                run.health.failed = run.health.failed.or(failed);
                // And its note of an exit.
                if let (Some(end), RunState::Exited(exit)) = (&status.state.terminated, &mut run.state)
                    && exit.code != end.exit_code
                {
                    *exit = Exit::from((**end).clone());
                }
                run.resources = run.resources.take().or_else(|| status.resources.clone());
                run.pod_limits = run.pod_limits.take().or_else(|| Some(previous.resources.as_ref()?.limits.clone()));
                if status.state.running.is_some() && status.started {
                    run.health.started.get_or_insert(true);
                    run.health.ready = run.health.ready.or(status.ready.then_some(true));
                }
                continue;
            }
            if runs.iter().any(|run| run.name == status.name && run.attempt >= status.restart_count) {
                continue;
            }
            let last = status.last_state.terminated.as_ref().filter(|_| status.state.running.is_none());
            let (exit, started_at) = match status.state.terminated.as_ref().or(last) {
                Some(end) => (Exit::from((**end).clone()), end.started_at),
                None => (Exit::lost(), None),
            };
            runs.push(Run {
                id,
                name: status.name.clone(),
                attempt: status.restart_count,
                state: RunState::Exited(exit),
                started_at,
                round: failed.map(|_| 0),
                image: status.image.clone(),
                image_ref: status.image_id.clone(),
                user: status.user.clone(),
                health: Health { failed, ..Health::default() },
                ..Run::default()
            });
        }
        sandboxes.sort_by_key(|sandbox| Reverse((sandbox.attempt, sandbox.ready)));
        runs.sort_by_key(|run| Reverse(run.attempt));
        Self { sandboxes, runs }
    }

    /// The sandbox that containers may start in.
    pub fn current(&self) -> Option<&Sandbox> {
        self.sandboxes.first().filter(|sandbox| sandbox.ready)
    }

    /// The runs of one container, newest first. One that never began does not count.
    pub fn history<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a Run> {
        self.runs.iter().filter(move |run| run.name == name && run.state != RunState::Created)
    }

    pub fn latest(&self, name: &str) -> Option<&Run> {
        self.history(name).next()
    }

    pub fn is_current(&self, run: &Run) -> bool {
        self.current().is_some_and(|sandbox| run.sandbox.as_ref() == Some(&sandbox.id))
    }

    /// Nothing runs, and no sandbox holds an address.
    pub fn is_still(&self) -> bool {
        !self.runs.iter().any(Run::is_live) && self.sandboxes.iter().all(|it| it.released && !it.ready)
    }
}

impl From<Terminated> for Exit {
    fn from(end: Terminated) -> Self {
        Self { code: end.exit_code, reason: end.reason, message: end.message, finished_at: end.finished_at, ago: None }
    }
}

impl Exit {
    /// The end of a run that the runtime does not have. Tools match on the kubelet's reason and code.
    pub fn lost() -> Self {
        Self {
            code: 137,
            reason: "ContainerStatusUnknown".into(),
            message: "The runtime has no record of this container".into(),
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn seen(ready: bool, state: RunState, previous: &PodStatus) -> RunState {
        let sandbox = Sandbox { id: "s".into(), ready, ..Sandbox::default() };
        let run = Run { id: "c".into(), name: "main".into(), sandbox: Some("s".into()), state, ..Run::default() };
        Observed::new(vec![sandbox], vec![run], previous).runs.remove(0).state
    }

    #[test]
    fn a_run_that_is_shown_as_created_counts_once_its_sandbox_is_dead() {
        assert_eq!(seen(true, RunState::Created, &PodStatus::default()), RunState::Created);
        assert_eq!(seen(false, RunState::Created, &PodStatus::default()), RunState::Exited(Exit::lost()));
    }

    #[test]
    fn an_exit_that_the_runtime_has_forgotten_stands() {
        let main = json!({"name": "main", "containerID": "r://c", "state": {"terminated": {"exitCode": 0}}});
        let previous = serde_json::from_value(json!({"containerStatuses": [main]})).unwrap();
        for state in [RunState::Created, RunState::Exited(Exit { code: 255, ..Exit::default() })] {
            assert_eq!(seen(false, state, &previous), RunState::Exited(Exit::default()));
        }
    }
}
