//! A pod's status, from what is observed.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::field::Place;
use super::observed::{Exit, Observed, Run, RunState};
use super::plan::{self, Plan};
use super::resize::{self, Pending};
use super::round::{self, Round};
use crate::blocker::{Blocker, Ground, HoldUp, Stage};
use crate::model::{
    Address, Condition, Container, ContainerState, ContainerStatus, MountStatus, Phase, Pod, PodStatus,
    RecursiveReadOnly, ResourceStatus, Resources, RestartPolicy, Running, Terminated, Waiting, whole_seconds,
};

/// Our conditions that are there only while they hold.
const PASSING: [&str; 2] = ["PodResizePending", "PodResizeInProgress"];
/// Tools match on how the kubelet begins it.
const FORGOTTEN: &str = "Unable to get init container status from the runtime; this is how it was seen to end";
const CREATING: &str = "ContainerCreating";
const INITIALIZING: &str = "PodInitializing";

/// The node's own decision about a pod, which becomes the status's reason and message.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// The pod stays Pending.
    Refused(String),
    /// The pod is stopped, and Failed for good.
    Failed { reason: String, message: String },
}

pub struct Facts<'a> {
    pub pod: &'a Pod,
    pub observed: &'a Observed,
    pub plan: &'a Plan,
    /// Whether the pod is being stopped for good.
    pub ending: bool,
    /// The start time is the moment of admission, so a status that has one proves it.
    pub admitted: bool,
    pub verdict: Option<&'a Verdict>,
    /// What keeps the whole pod from starting anything.
    pub hold_up: Option<&'a Blocker>,
    /// What keeps single containers from starting.
    pub waits: &'a BTreeMap<String, Box<HoldUp>>,
    /// A resize that is not granted yet, and why a granted one could not be carried out.
    pub resize: (Option<&'a Pending>, Option<&'a Blocker>),
    /// Whether the pod's cgroup is known to have the limits of its spec.
    pub cgroup_suits: bool,
    /// The devices that each container holds.
    pub devices: &'a BTreeMap<String, Vec<ResourceStatus>>,
    /// Whether the runtime can make a mount read-only all the way down.
    pub recursive_read_only: bool,
    pub place: &'a Place,
    /// The runtime's name, which prefixes container ids.
    pub runtime: &'a str,
    pub previous: &'a PodStatus,
    /// The API server's copy, where others set readiness gates.
    pub reported: &'a PodStatus,
    pub now: Timestamp,
}

pub fn status(facts: &Facts<'_>) -> PodStatus {
    let Facts { pod, previous, place, .. } = *facts;
    let phase = phase(facts);
    let initializing = !inits_left(facts).is_empty();
    let all = |list: &[Container], is_init: bool| -> Vec<ContainerStatus> {
        list.iter().map(|it| container(facts, it, is_init, phase, initializing)).collect()
    };
    let addresses = |ips: &[String]| ips.iter().map(|ip| Address { ip: ip.clone() }).collect::<Vec<_>>();
    let (reason, message) = match facts.verdict {
        Some(Verdict::Refused(_)) if phase == Phase::Succeeded => (None, None),
        Some(Verdict::Refused(why)) => (Some(Stage::Refusal.reason().into()), Some(why.clone())),
        Some(Verdict::Failed { reason, message }) => (Some(reason.clone()), Some(message.clone())),
        None if previous.phase.is_terminal() => (previous.reason.clone(), previous.message.clone()),
        None => (None, None),
    };
    let mut status = PodStatus {
        observed_generation: pod.metadata.generation,
        phase,
        reason,
        message,
        conditions: Vec::new(),
        host_ips: addresses(&place.host_ips),
        // An ended pod keeps showing the address that it had.
        pod_ips: if place.pod_ips.is_empty() { previous.pod_ips.clone() } else { addresses(&place.pod_ips) },
        start_time: previous.start_time.or((facts.admitted || phase.is_terminal()).then(|| whole_seconds(facts.now))),
        // The API server sets it, from fields that we may not know, and lets nobody change it.
        qos_class: facts.reported.qos_class.or(Some(pod.qos())),
        allocated_resources: resize::allocated(pod),
        resources: unresized(facts).cloned().map(Box::new).or_else(|| pod.spec.resources.clone()),
        init_container_statuses: all(&pod.spec.init_containers, true),
        container_statuses: all(&pod.spec.containers, false),
        ephemeral_container_statuses: all(&pod.spec.ephemeral_containers, false),
    };
    status.ephemeral_container_statuses.iter_mut().for_each(|it| it.ready = false);
    status.conditions = conditions(facts, &status);
    status
}

/// The pod's earlier resources, while its cgroup or a container still has them.
fn unresized<'a>(facts: &Facts<'a>) -> Option<&'a Resources> {
    let Facts { pod, observed, .. } = *facts;
    let earlier = facts.previous.resources.as_deref().filter(|it| resize::differs(pod, it))?;
    let is_resized = facts.cgroup_suits && resize::changes(pod, observed).is_empty();
    (!facts.ending && observed.current().is_some() && !is_resized).then_some(earlier)
}

fn inits_left<'a>(facts: &Facts<'a>) -> &'a [Container] {
    match facts.ending {
        true => plan::unfinished_inits(facts.pod, facts.observed),
        false => plan::pending_inits(facts.pod, facts.observed),
    }
}

fn phase(facts: &Facts<'_>) -> Phase {
    let Facts { pod, observed, previous, .. } = *facts;
    if previous.phase.is_terminal() {
        return previous.phase;
    }
    let latest = || pod.spec.containers.iter().map(|it| observed.latest(&it.name));
    // A terminal phase tells the cluster that the pod's address and resources are free, so it waits for that.
    if facts.ending && observed.is_still() {
        let succeeded = latest().all(|run| run.and_then(Run::exit).is_some_and(|exit| exit.code == 0));
        return match facts.verdict {
            Some(Verdict::Failed { .. }) => Phase::Failed,
            _ if succeeded && !pod.spec.containers.is_empty() => Phase::Succeeded,
            _ => Phase::Failed,
        };
    }
    let begun = !pod.spec.containers.is_empty() && latest().all(|run| run.is_some());
    // As under the kubelet, a pod is Pending again while its init containers run anew, as after a reboot.
    let runs_here = |it: &Container| observed.latest(&it.name).is_some_and(|run| observed.is_current(run));
    let is_initializing = !facts.ending
        && pod.spec.init_containers.iter().any(runs_here)
        && plan::pending_inits(pod, observed).iter().any(|it| !it.is_sidecar());
    if begun && !is_initializing { Phase::Running } else { Phase::Pending }
}

fn container(facts: &Facts<'_>, it: &Container, is_init: bool, phase: Phase, initializing: bool) -> ContainerStatus {
    let mut history = facts.observed.history(&it.name);
    let latest = history.next();
    let earlier = history.next();
    let id = |run: &Run| format!("{}://{}", facts.runtime, run.id);
    let ended = |exit: &Exit, run: Option<&Run>| ContainerState {
        terminated: Some(Box::new(Terminated {
            exit_code: exit.code,
            reason: exit.reason.clone(),
            message: match run {
                Some(Run { sandbox: None, .. }) if is_init && exit.message.is_empty() => FORGOTTEN.into(),
                _ => exit.message.clone(),
            },
            started_at: run.and_then(|run| run.started_at).map(whole_seconds),
            finished_at: exit.finished_at.map(whole_seconds),
            container_id: run.map(id).unwrap_or_default(),
        })),
        ..ContainerState::default()
    };
    let state_of = |run: &Run| match &run.state {
        RunState::Exited(exit) => ended(exit, Some(run)),
        RunState::Running => {
            let running = Running { started_at: run.started_at.map(whole_seconds) };
            ContainerState { running: Some(running), ..ContainerState::default() }
        }
        _ => waiting(Waiting::new("ContainerStatusUnknown", "The runtime cannot tell this container's state")),
    };
    let back_off = facts.plan.back_offs.get(&it.name).map(|back_off| {
        let seconds = back_off.whole.as_secs();
        let title = facts.pod.title();
        Waiting::new(
            "CrashLoopBackOff",
            format!("back-off {seconds}s restarting failed container={} pod={title}", it.name),
        )
    });
    let creating = if initializing { INITIALIZING } else { CREATING };
    let wait = back_off.or_else(|| facts.waits.get(&it.name).map(|it| it.waiting())).filter(|_| !facts.ending);
    let held_up = Waiting::new(creating, facts.hold_up.map(Blocker::to_string).unwrap_or_default());
    // An ended run that is due to restart shows what the restart waits for. It must also show as waiting
    // where the API server would take its end for final, and refuse every status after that.
    let is_final_under = |policy| match policy {
        RestartPolicy::Always => false,
        RestartPolicy::OnFailure => latest.and_then(Run::exit).is_some_and(|exit| exit.code == 0),
        RestartPolicy::Never => true,
    };
    let seems_final = is_final_under(facts.pod.spec.restart_policy) || is_final_under(facts.pod.restart_policy_of(it));
    let is_replaced = latest.is_some_and(|run| facts.plan.round.replaces(run));
    let held = facts.hold_up.is_some() || seems_final || is_replaced;
    let stuck = held && !facts.ending && plan::is_due_again(facts.pod, it, facts.observed);
    let wait = wait.or(stuck.then(|| held_up.clone()));
    let before = facts.previous.container(&it.name);
    // One whose turn never came goes on waiting when the pod has ended, as under the kubelet.
    let had_turn = !initializing || facts.pod.spec.init_containers.first().is_some_and(|first| first.name == it.name);
    let (state, last_state) = match (latest, wait) {
        (None, _) if phase.is_terminal() && had_turn => (ended(&Exit::lost(), None), ContainerState::default()),
        (None, wait) => (waiting(wait.unwrap_or(held_up)), ContainerState::default()),
        (Some(run), Some(wait)) if run.exit().is_some() => (waiting(wait), state_of(run)),
        (Some(run), _) => {
            let remembered = before.into_iter().flat_map(|it| [&it.state, &it.last_state]);
            let mut remembered =
                remembered.filter(|it| it.terminated.as_ref().is_some_and(|end| end.container_id != id(run)));
            let last = earlier.filter(|run| run.exit().is_some()).map(state_of).or_else(|| remembered.next().cloned());
            (state_of(run), last.unwrap_or_default())
        }
    };
    let ready = latest.filter(|_| !is_replaced).is_some_and(|run| match is_init && !it.is_sidecar() {
        true => run.exit().is_some_and(|exit| exit.code == 0),
        false => run.is_ready(it) && facts.observed.is_current(run),
    });
    let mount = |it: &crate::model::VolumeMount| {
        let recursive =
            facts.recursive_read_only && it.recursive_read_only.is_some_and(|it| it != RecursiveReadOnly::Disabled);
        let mode = if recursive { RecursiveReadOnly::Enabled } else { RecursiveReadOnly::Disabled };
        let name = it.name.clone();
        let mount_path = it.mount_path.clone();
        MountStatus { name, mount_path, read_only: it.read_only, recursive_read_only: it.read_only.then_some(mode) }
    };
    ContainerStatus {
        name: it.name.clone(),
        state,
        last_state,
        ready,
        started: latest.is_some_and(|run| run.has_started(it)),
        restart_count: latest.map_or(0, |run| run.attempt),
        image: latest.map_or(&it.image, |run| &run.image).clone(),
        image_id: latest.map(|run| run.image_ref.clone()).unwrap_or_default(),
        container_id: latest.map(id).unwrap_or_default(),
        allocated_resources: it.resources.requests.clone(),
        resources: Some(
            latest.filter(|run| run.is_live()).and_then(|run| run.resources.as_ref()).unwrap_or(&it.resources).clone(),
        ),
        // An ended pod has given its devices back, and their last health may tell why it ended.
        allocated_resources_status: (facts.devices.get(&it.name))
            .or(before.filter(|_| facts.ending).map(|it| &it.allocated_resources_status))
            .cloned()
            .unwrap_or_default(),
        volume_mounts: it.volume_mounts.iter().map(mount).collect(),
        user: latest.and_then(|run| run.user.clone()),
        stop_signal: it.stop_signal().map(String::from),
    }
}

fn waiting(wait: Waiting) -> ContainerState {
    ContainerState { waiting: Some(wait), ..ContainerState::default() }
}

fn conditions(facts: &Facts<'_>, status: &PodStatus) -> Vec<Condition> {
    type Unmet = Option<(&'static str, Option<String>)>;
    let Facts { pod, observed, previous, .. } = *facts;
    let listed = |reason, what: &str, names: Vec<&str>| -> Unmet {
        (!names.is_empty()).then(|| (reason, Some(format!("containers with {what} status: [{}]", names.join(" ")))))
    };
    let initialized_once = pod.spec.containers.iter().any(|it| observed.latest(&it.name).is_some());
    let pending = inits_left(facts).iter().filter(|_| !initialized_once);
    let uninitialized = listed("ContainersNotInitialized", "incomplete", pending.map(|it| it.name.as_str()).collect());
    let unready = pod
        .serving_containers()
        .map(|it| it.name.as_str())
        .filter(|name| !status.container(name).is_some_and(|it| it.ready));
    let unready = match status.phase {
        Phase::Succeeded => Some(("PodCompleted", None)),
        Phase::Failed => Some(("PodFailed", None)),
        _ if pod.spec.containers.is_empty() => Some(("ContainersNotReady", None)),
        _ => listed("ContainersNotReady", "unready", unready.collect()),
    };
    let closed_gate = pod.spec.readiness_gates.iter().map(|gate| &gate.condition_type).find_map(|gate| {
        let open = facts.reported.condition(gate).is_some_and(|it| it.status == "True");
        (!open).then(|| ("ReadinessGatesNotReady", Some(format!("the pod's readiness gate {gate:?} is not \"True\""))))
    });
    let all: [(&str, Unmet); 5] = [
        ("PodReadyToStartContainers", observed.current().is_none().then_some(("", None))),
        ("Initialized", uninitialized),
        ("Ready", unready.clone().or(closed_gate)),
        ("ContainersReady", unready),
        ("PodScheduled", None),
    ];
    let condition = |kind: &str, holds: bool, (reason, message): (&str, Option<String>)| {
        let value = if holds { "True" } else { "False" };
        let since = previous.condition(kind).filter(|it| it.status == value).and_then(|it| it.last_transition_time);
        Condition {
            kind: kind.into(),
            status: value.into(),
            reason: (!reason.is_empty()).then(|| reason.into()),
            message,
            last_transition_time: since.or(Some(whole_seconds(facts.now))),
            observed_generation: pod.metadata.generation,
        }
    };
    let disrupted = status
        .reason
        .as_ref()
        .zip(status.message.as_ref())
        .is_some_and(|(reason, message)| Ground::of_status(reason, message).is_disruption());
    let (pending, failure) = facts.resize;
    let resizing = (!facts.ending && (!resize::changes(pod, observed).is_empty() || unresized(facts).is_some()))
        .then(|| (if failure.is_some() { "Error" } else { "" }, failure.map(Blocker::to_string)));
    let passing = PASSING.into_iter().zip([pending.map(|it| (it.reason, Some(it.message.clone()))), resizing]);
    let passing = passing.filter_map(|(kind, cause)| Some(condition(kind, true, cause?)));
    let restarting = round::is_possible(pod).then(|| {
        let holds = !facts.ending && Round::of(pod, observed).is_new;
        condition("AllContainersRestarting", holds, (if holds { "RestartAllContainersStarted" } else { "" }, None))
    });
    all.into_iter()
        .map(|(kind, unmet)| condition(kind, unmet.is_none(), unmet.unwrap_or_default()))
        .chain(passing)
        .chain(restarting)
        .chain(disrupted.then(|| condition("DisruptionTarget", true, ("TerminationByKubelet", status.message.clone()))))
        .collect()
}

/// Whether no container has run yet, and nothing is said to be in the way.
pub fn is_being_made(status: &PodStatus) -> bool {
    let is_plain = |it: &Waiting| [CREATING, INITIALIZING].contains(&it.reason.as_str()) && it.message.is_empty();
    let is_awaited =
        |it: &ContainerStatus| it.container_id.is_empty() && it.state.waiting.as_ref().is_some_and(is_plain);
    status.phase == Phase::Pending && status.reason.is_none() && status.all_containers().all(is_awaited)
}

/// Whether the API server's copy already says all that `status` does.
pub fn is_reported(status: &PodStatus, reported: &PodStatus) -> bool {
    let ours = status.conditions.iter().filter_map(|it| reported.condition(&it.kind).cloned());
    let outlived = PASSING.iter().any(|kind| status.condition(kind).is_none() && reported.condition(kind).is_some());
    let mut echo = PodStatus { conditions: ours.collect(), ..reported.clone() };
    // Before 1.36 the API server drops it. Nothing turns on it where the pod has no resources of its own.
    if echo.allocated_resources.is_none() && status.resources.is_none() {
        echo.allocated_resources.clone_from(&status.allocated_resources);
    }
    !outlived && *status == echo
}

/// A strategic merge patch that sets this status on the pod with this UID, and leaves others' conditions.
pub fn patch(uid: &str, status: &PodStatus) -> Value {
    let mut body = json!(status);
    for (one, many, addresses) in [("podIP", "podIPs", &status.pod_ips), ("hostIP", "hostIPs", &status.host_ips)] {
        body[one] = json!(addresses.first().map(|it| &it.ip));
        // These lists merge by address, which would keep an old one.
        let replaced = addresses.iter().map(|it| json!(it)).chain([json!({"$patch": "replace"})]);
        body[many] = if addresses.is_empty() { Value::Null } else { replaced.collect() };
    }
    // Maps merge, which would keep a kubelet's sums of the containers' amounts.
    for pointer in ["/allocatedResources", "/resources/requests", "/resources/limits"] {
        if let Some(Value::Object(amounts)) = body.pointer_mut(pointer) {
            for name in resize::RESIZABLE {
                amounts.entry(name).or_insert(Value::Null);
            }
        }
    }
    let ended = PASSING
        .iter()
        .filter(|kind| status.condition(kind).is_none())
        .map(|kind| json!({"type": kind, "$patch": "delete"}));
    body["conditions"] = status.conditions.iter().map(|it| json!(it)).chain(ended).collect();
    json!({"metadata": {"uid": uid}, "status": body})
}

#[cfg(test)]
mod tests;
