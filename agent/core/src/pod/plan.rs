//! The steps that bring one pod's sandboxes and containers closer to what is wanted.

use std::collections::BTreeMap;
use std::time::Duration;

use super::observed::{Observed, Run, RunState};
use super::probe::Failure;
use super::round::{self, Round};
use crate::model::{Container, ContainerId, Phase, Pod, RestartPolicy, SandboxId};

const FIRST_BACK_OFF: Duration = Duration::from_secs(10);
/// A run of this length wipes out the back-off.
const LONG_RUN_SECONDS: i64 = 600;
/// The newest run and the one before it stay, for the status and for logs.
const RUNS_KEPT: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// Running as its spec says.
    Run,
    /// As `Stop`, for a pod that will run again.
    Pause,
    /// Nothing running and no address held. Ended containers stay, for their status and logs.
    Stop,
    /// No trace in the runtime.
    Remove,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    RunSandbox { attempt: u32 },
    StopSandbox(SandboxId),
    RemoveSandbox(SandboxId),
    Start { name: String, attempt: u32, streak: u32, sandbox: SandboxId },
    Stop(ContainerId, StopCause),
    Remove(ContainerId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopCause {
    PodEnding,
    Unhealthy(Failure),
    /// A rule restarts all of the pod's containers.
    NewRound,
    /// Its sandbox is dead, a newer run exists, the pod has no such container, or the runtime lost track.
    Stray,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// None depends on another.
    pub steps: Vec<Step>,
    /// The containers that wait before they restart.
    pub back_offs: BTreeMap<String, BackOff>,
    /// Nothing of the pod runs or will run, so its volumes and devices may go.
    pub release: bool,
    /// The one that the starts belong to.
    pub round: Round,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BackOff {
    pub whole: Duration,
    pub left: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Init,
    Sidecar,
    App,
    Ephemeral,
}

impl Role {
    fn of(pod: &Pod, container: &Container) -> Self {
        let among = |list: &[Container]| list.iter().any(|it| it.name == container.name);
        match among(&pod.spec.init_containers) {
            true if container.is_sidecar() => Self::Sidecar,
            true => Self::Init,
            false if among(&pod.spec.containers) => Self::App,
            false => Self::Ephemeral,
        }
    }
}

/// `pod` is `None` for one that no source lists any more.
pub fn plan(pod: Option<&Pod>, goal: Goal, observed: &Observed, max_back_off: Duration) -> Plan {
    match pod {
        Some(pod) if goal == Goal::Run && outcome(pod, observed).is_none() => run(pod, observed, max_back_off),
        _ => Plan { steps: end(pod, goal, observed), release: observed.is_still(), ..Plan::default() },
    }
}

/// How the pod ended, once none of its containers will run again.
pub fn outcome(pod: &Pod, observed: &Observed) -> Option<Phase> {
    let round = Round::of(pod, observed);
    let final_code = |container: &Container| {
        let run = observed.latest(&container.name)?;
        run.exit().filter(|_| !restarts(pod, container, run, round)).map(|exit| exit.code)
    };
    let mut inits = pod.spec.init_containers.iter().filter(|it| !it.is_sidecar());
    if inits.any(|it| final_code(it).is_some_and(|code| code != 0)) {
        return Some(Phase::Failed);
    }
    let codes: Vec<i32> = pod.spec.containers.iter().map(final_code).collect::<Option<_>>()?;
    (!codes.is_empty()).then(|| if codes.iter().all(|code| *code == 0) { Phase::Succeeded } else { Phase::Failed })
}

/// The init containers that have yet to do their part in the current sandbox.
pub fn pending_inits<'a>(pod: &'a Pod, observed: &Observed) -> &'a [Container] {
    let round = Round::of(pod, observed);
    inits_left(pod, |it| observed.latest(&it.name).filter(|run| observed.is_current(run) && !round.replaces(run)))
}

/// The init containers that a pod which will get no other sandbox never finished.
pub fn unfinished_inits<'a>(pod: &'a Pod, observed: &Observed) -> &'a [Container] {
    inits_left(pod, |container| observed.latest(&container.name))
}

fn inits_left<'a, 'b>(pod: &'a Pod, here: impl Fn(&Container) -> Option<&'b Run>) -> &'a [Container] {
    if pod.spec.containers.iter().any(|it| here(it).is_some()) {
        return &[];
    }
    let inits = &pod.spec.init_containers;
    // A later one could not have begun before the earlier ones were done, whatever became of those since.
    let reached = inits.iter().rposition(|it| here(it).is_some()).unwrap_or(0);
    let done = inits.get(reached).is_some_and(|it| match here(it) {
        Some(run) if it.is_sidecar() => run.has_started(it),
        Some(run) => run.exit().is_some_and(|exit| exit.code == 0),
        None => false,
    });
    &inits[reached + usize::from(done)..]
}

/// Whether this container has ended and will run again.
pub fn is_due_again(pod: &Pod, container: &Container, observed: &Observed) -> bool {
    let last = observed.latest(&container.name).filter(|run| run.exit().is_some());
    last.is_some_and(|run| restarts(pod, container, run, Round::of(pod, observed)))
}

/// Whether another run follows this one when it has ended.
fn restarts(pod: &Pod, container: &Container, run: &Run, round: Round) -> bool {
    let failed = run.exit().is_some_and(|exit| exit.code != 0) || run.health.failed.is_some();
    let has_rule = run.exit().is_some_and(|exit| container.action_on(exit.code).is_some());
    match (Role::of(pod, container), pod.restart_policy_of(container)) {
        (Role::Ephemeral, _) => false,
        _ if round.replaces(run) => true,
        (Role::Sidecar, _) | (Role::App, RestartPolicy::Always) => true,
        (Role::App, _) if has_rule || run.health.failed == Some(Failure::Outdated) => true,
        (_, RestartPolicy::Never) => has_rule && failed,
        (_, _) => failed,
    }
}

/// Whether a new round has replaced this run, which an ephemeral container's never is.
fn is_replaced(pod: &Pod, run: &Run, round: Round) -> bool {
    round.replaces(run) && pod.container(&run.name).is_some_and(|it| Role::of(pod, it) != Role::Ephemeral)
}

fn run(pod: &Pod, observed: &Observed, max_back_off: Duration) -> Plan {
    let round = Round::of(pod, observed);
    let mut plan = Plan { steps: tidy(pod, observed, round), round, ..Plan::default() };
    // Nothing starts beside a stray, so a container never runs twice at once.
    let strays =
        observed.runs.iter().any(|run| run.is_live() && (!observed.is_current(run) || is_replaced(pod, run, round)));
    let holds_address =
        observed.sandboxes.iter().skip(usize::from(observed.current().is_some())).any(|it| !it.released);
    if strays || holds_address {
        return plan;
    }
    let Some(sandbox) = observed.current() else {
        let attempt = observed.sandboxes.first().map_or(0, |it| it.attempt.saturating_add(1));
        plan.steps.push(Step::RunSandbox { attempt });
        return plan;
    };
    let inits = &pod.spec.init_containers;
    let pending = pending_inits(pod, observed);
    // Once its last containers are being stopped for good, a pod has no use for a new run of a sidecar.
    let is_last = |it: &Container| {
        observed
            .latest(&it.name)
            .is_some_and(|run| (run.exit().is_some() || run.health.failed.is_some()) && !restarts(pod, it, run, round))
    };
    let winding_down = pod.spec.containers.iter().all(is_last);
    let sidecars = inits[..inits.len() - pending.len()].iter().filter(|it| it.is_sidecar() && !winding_down);
    let apps = pod.spec.containers.iter().filter(|_| pending.is_empty());
    for container in sidecars.chain(pending.first()).chain(apps).chain(&pod.spec.ephemeral_containers) {
        let role = Role::of(pod, container);
        if observed.runs.iter().any(|run| run.name == container.name && run.exit().is_none()) {
            continue;
        }
        let (attempt, streak) = match observed.latest(&container.name) {
            None => (0, 0),
            Some(last)
                if restarts(pod, container, last, round) || (role == Role::Init && !observed.is_current(last)) =>
            {
                let (streak, back_off) = back_off(container, role, last, round, max_back_off);
                if !back_off.left.is_zero() {
                    plan.back_offs.insert(container.name.clone(), back_off);
                    continue;
                }
                (last.attempt.saturating_add(1), streak)
            }
            Some(_) => continue,
        };
        plan.steps.push(Step::Start { name: container.name.clone(), attempt, streak, sandbox: sandbox.id.clone() });
    }
    plan
}

/// The next run's streak, and its wait: none after a first crash, then ten seconds, doubling.
fn back_off(container: &Container, role: Role, last: &Run, round: Round, most: Duration) -> (u32, BackOff) {
    // Of a round's containers, the one that ended it waits. That keeps a pod from going round at full speed.
    let is_trigger = round::is_trigger(container, last);
    let was_replaced = last.is_outdated(container)
        || last.health.failed == Some(Failure::Requested)
        || (round.replaces(last) && !is_trigger);
    let crash = last.exit().filter(|exit| !was_replaced && (role != Role::Init || exit.code != 0 || is_trigger));
    let Some((exit, ago)) = crash.and_then(|exit| Some((exit, exit.ago?))) else {
        return (0, BackOff { whole: Duration::ZERO, left: Duration::ZERO });
    };
    let lasted = exit.finished_at.zip(last.started_at).map_or(0, |(end, start)| end.as_second() - start.as_second());
    let streak = if lasted >= LONG_RUN_SECONDS { 0 } else { last.streak };
    let whole = streak
        .checked_sub(1)
        .map_or(Duration::ZERO, |earlier| holdfast_formats::doubled(FIRST_BACK_OFF, earlier, most));
    (streak.saturating_add(1), BackOff { whole, left: whole.saturating_sub(ago) })
}

/// Stops what must not run, and removes what nothing needs.
fn tidy(pod: &Pod, observed: &Observed, round: Round) -> Vec<Step> {
    let mut steps = Vec::new();
    for run in observed.runs.iter().filter(|run| run.sandbox.is_some()) {
        let container = pod.container(&run.name);
        let rank = observed.history(&run.name).position(|other| other.id == run.id);
        let id = run.id.clone();
        steps.extend(match (&run.state, container) {
            // It never ran, so its successor takes its attempt number.
            (RunState::Created, _) | (RunState::Exited(_), None) => Some(Step::Remove(id)),
            (RunState::Exited(_), _) => (rank >= Some(RUNS_KEPT)).then_some(Step::Remove(id)),
            (RunState::Running, _) if is_replaced(pod, run, round) => Some(Step::Stop(id, StopCause::NewRound)),
            (RunState::Running, Some(container)) if rank == Some(0) && observed.is_current(run) => {
                let replaceable = matches!(Role::of(pod, container), Role::Sidecar | Role::App);
                let changed = (replaceable && run.is_outdated(container)).then_some(Failure::Outdated);
                run.health.failed.or(changed).map(StopCause::Unhealthy).map(|cause| Step::Stop(id, cause))
            }
            _ => Some(Step::Stop(id, StopCause::Stray)),
        });
    }
    for (index, sandbox) in observed.sandboxes.iter().enumerate().skip(usize::from(observed.current().is_some())) {
        let mut runs = observed.runs.iter().filter(|run| run.sandbox.as_ref() == Some(&sandbox.id)).peekable();
        // The newest stays until it has a successor, which counts on from it.
        if sandbox.released && index > 0 && runs.peek().is_none() {
            steps.push(Step::RemoveSandbox(sandbox.id.clone()));
        } else if !sandbox.released && !runs.any(Run::is_live) {
            steps.push(Step::StopSandbox(sandbox.id.clone()));
        }
    }
    steps
}

fn end(pod: Option<&Pod>, goal: Goal, observed: &Observed) -> Vec<Step> {
    // Sidecars outlive the other containers, and go in the reverse of their starting order.
    let inits = pod.map_or(&[][..], |pod| &pod.spec.init_containers);
    let turn = |run: &Run| inits.iter().rev().position(|it| it.is_sidecar() && it.name == run.name);
    let live = || observed.runs.iter().filter(|run| run.is_live());
    if let Some(first) = live().map(turn).min() {
        return live()
            .filter(|run| turn(run) == first)
            .map(|run| Step::Stop(run.id.clone(), StopCause::PodEnding))
            .collect();
    }
    let sandboxes = observed.sandboxes.iter();
    if !observed.is_still() {
        return sandboxes.filter(|it| it.ready || !it.released).map(|it| Step::StopSandbox(it.id.clone())).collect();
    }
    let mut steps = Vec::new();
    if goal == Goal::Remove {
        steps.extend(observed.runs.iter().filter(|run| run.sandbox.is_some()).map(|run| Step::Remove(run.id.clone())));
        if steps.is_empty() {
            steps.extend(sandboxes.map(|it| Step::RemoveSandbox(it.id.clone())));
        }
    }
    steps
}

#[cfg(test)]
mod tests;
