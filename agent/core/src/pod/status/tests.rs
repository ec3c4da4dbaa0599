use std::time::Duration;

use super::*;
use crate::pod::fixture::{exited, pod, pod_with, run, sandbox};
use crate::pod::observed::Sandbox;
use crate::pod::plan::Goal;

fn of(pod: &Pod, sandbox: Sandbox, runs: Vec<Run>, previous: &PodStatus) -> PodStatus {
    let observed = &Observed::new(vec![sandbox], runs, previous);
    status(&Facts {
        pod,
        observed,
        plan: &plan::plan(Some(pod), Goal::Run, observed, Duration::from_secs(300)),
        ending: plan::outcome(pod, observed).is_some(),
        verdict: None,
        hold_up: None,
        admitted: true,
        resize: (None, None),
        cgroup_suits: true,
        devices: &BTreeMap::new(),
        recursive_read_only: false,
        waits: &BTreeMap::new(),
        place: &Place { pod_ips: observed.current().map(|it| it.ips.clone()).unwrap_or_default(), ..Place::default() },
        runtime: "containerd",
        previous,
        reported: &pod.status,
        now: Timestamp::now(),
    })
}

fn is_ready(status: &PodStatus) -> bool {
    status.condition("Ready").unwrap().status == "True"
}

#[test]
fn a_pod_is_terminal_only_once_its_address_is_free() {
    let pod = pod(json!({"restartPolicy": "Never"}));
    let runs = || vec![run(&pod, "main", 0, exited(0))];
    let holding = of(&pod, sandbox(0, true), runs(), &PodStatus::default());
    let free = of(&pod, Sandbox { released: true, ..sandbox(0, false) }, runs(), &holding);
    assert_eq!((holding.phase, free.phase), (Phase::Running, Phase::Succeeded));
    assert_eq!(free.pod_ips, holding.pod_ips);
}

#[test]
fn a_container_in_back_off_shows_its_last_exit() {
    let pod = pod(json!({}));
    let status =
        of(&pod, sandbox(0, true), vec![Run { streak: 2, ..run(&pod, "main", 2, exited(3)) }], &PodStatus::default());
    let main = &status.container_statuses[0];
    assert_eq!(main.state.waiting.as_ref().unwrap().reason, "CrashLoopBackOff");
    assert_eq!((main.last_state.terminated.as_ref().unwrap().exit_code, main.restart_count), (3, 2));
}

#[test]
fn a_restarted_agent_keeps_readiness_as_it_was_until_the_probe_speaks() {
    let pod = pod_with(json!({"readinessProbe": {"exec": {"command": ["true"]}}}));
    let probed = |ready| {
        let mut it = run(&pod, "main", 0, RunState::Running);
        it.health.ready = ready;
        vec![it]
    };
    for was in [true, false] {
        let before = of(&pod, sandbox(0, true), probed(Some(was)), &PodStatus::default());
        assert_eq!(of(&pod, sandbox(0, true), probed(None), &before), before);
        assert_eq!(is_ready(&of(&pod, sandbox(0, true), probed(Some(!was)), &before)), !was);
    }
}

#[test]
fn a_readiness_gate_holds_the_pod_back_and_others_conditions_cause_no_write() {
    let mut pod = pod(json!({"readinessGates": [{"conditionType": "balancer"}]}));
    let running = |pod: &Pod| of(pod, sandbox(0, true), vec![run(pod, "main", 0, RunState::Running)], &pod.status);
    assert!(!is_ready(&running(&pod)));
    let gate = Condition { kind: "balancer".into(), status: "True".into(), ..Condition::default() };
    pod.status.conditions.push(gate.clone());
    let status = running(&pod);
    assert!(is_ready(&status) && !is_reported(&status, &pod.status));
    pod.status = status.clone();
    pod.status.conditions.insert(0, gate);
    assert!(is_reported(&status, &pod.status));
}

#[test]
fn a_clean_exit_that_a_probe_caused_does_not_show_as_final() {
    let pod = pod(json!({"restartPolicy": "OnFailure"}));
    let mut stopped = run(&pod, "main", 0, exited(0));
    stopped.health.failed = Some(crate::pod::probe::Failure::LivenessProbe);
    let main = &of(&pod, sandbox(0, true), vec![stopped], &PodStatus::default()).container_statuses[0];
    assert!(main.state.waiting.is_some() && main.last_state.terminated.is_some(), "{main:?}");
}

#[test]
fn the_class_that_the_api_server_gave_stands() {
    let mut pod = pod(json!({}));
    pod.status.qos_class = Some(crate::model::Qos::Guaranteed);
    assert_eq!(of(&pod, sandbox(0, true), Vec::new(), &PodStatus::default()).qos_class, pod.status.qos_class);
}

#[test]
fn a_pod_that_failed_in_an_init_container_names_it_and_its_other_containers_go_on_waiting() {
    let inits = ["one", "two", "three"].map(|name| json!({"name": name, "image": "app:1"}));
    let pod = pod(json!({"restartPolicy": "Never", "initContainers": inits}));
    let runs = vec![run(&pod, "one", 0, exited(0)), run(&pod, "two", 0, exited(1))];
    let status = of(&pod, Sandbox { released: true, ..sandbox(0, false) }, runs, &PodStatus::default());
    assert_eq!(status.phase, Phase::Failed);
    let message = status.condition("Initialized").unwrap().message.as_deref();
    assert_eq!(message, Some("containers with incomplete status: [two three]"));
    for name in ["three", "main"] {
        assert_eq!(status.container(name).unwrap().state.waiting.as_ref().unwrap().reason, "PodInitializing");
    }
}

#[test]
fn a_pod_is_being_made_until_a_container_has_run_or_something_is_in_its_way() {
    let pod = pod(json!({}));
    let with = |runs| of(&pod, sandbox(0, true), runs, &PodStatus::default());
    let waiting = |reason: &str, message: &str| {
        let mut status = with(Vec::new());
        status.container_statuses[0].state.waiting = Some(Waiting::new(reason, message));
        status
    };
    assert!(is_being_made(&PodStatus::default()) && is_being_made(&with(Vec::new())));
    let refused = PodStatus { reason: Some("Unsupported".into()), ..with(Vec::new()) };
    let runs = with(vec![run(&pod, "main", 0, RunState::Running)]);
    for status in [refused, runs, waiting("ErrImagePull", ""), waiting(CREATING, "no volume")] {
        assert!(!is_being_made(&status), "{status:?}");
    }
}
