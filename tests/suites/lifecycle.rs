//! Starting in order, restarting and stopping.

use std::time::{Duration, Instant};

use holdfast_tests::prelude::*;

suite!(
    init_containers_run_in_order_before_the_rest,
    a_failed_init_container_fails_a_pod_that_never_restarts,
    the_containers_of_a_pod_share_its_network,
    a_finished_pod_reports_its_exit_code_and_stays_finished,
    on_failure_restarts_until_the_container_succeeds,
    a_crashing_container_backs_off,
    a_killed_container_restarts_in_the_same_sandbox,
    a_killed_sandbox_is_replaced_and_runs_its_init_containers_again,
    a_changed_image_restarts_the_container,
    a_stopping_container_gets_its_grace_period,
    a_container_that_ignores_the_signal_is_killed_after_its_grace_period;
    holdfast_only:
    an_idle_agent_does_not_poll_the_runtime_yet_sees_an_exit,
);

fn scratch() -> (Value, Value) {
    (json!({"volumeMounts": [{"name": "notes", "mountPath": "/notes"}]}), json!([{"name": "notes", "emptyDir": {}}]))
}

fn init_containers_run_in_order_before_the_rest(t: &Scope) {
    let node = t.node();
    let (mount, volumes) = scratch();
    let init = [("first", "sleep 1; echo 1 >>/notes/order"), ("second", "echo 2 >>/notes/order")];
    let spec = json!({"volumes": volumes, "initContainers": init.map(|(name, script)| container(name, script, mount.clone()))});
    let pod = t.start(&node, pod("ordered", &format!("cat /notes/order; {IDLE}"), mount, spec));
    until("the order", || node.output(&pod, "main", 0) == ["1", "2"]);
    let ends =
        items(&pod["status"]["initContainerStatuses"]).iter().map(|init| text(&init["state"]["terminated"]["reason"]));
    assert_eq!(ends.collect::<Vec<_>>(), ["Completed"; 2]);
}

fn a_failed_init_container_fails_a_pod_that_never_restarts(t: &Scope) {
    let node = t.node();
    let spec = json!({"restartPolicy": "Never", "initContainers": [container("init", "exit 4", json!({}))]});
    let pod = t.await_phase(&t.assign(&node, pod("doomed", IDLE, json!({}), spec)), "Failed");
    assert_eq!(pod["status"]["initContainerStatuses"][0]["state"]["terminated"]["exitCode"], 4);
    assert_eq!(condition(&pod, "Initialized")["status"], "False");
    assert_eq!(node.containers(&pod).len(), 1);
}

fn the_containers_of_a_pod_share_its_network(t: &Scope) {
    let node = t.node();
    let containers = [container("main", IDLE, json!({})), container("web", &serving("echo beside"), json!({}))];
    let pod = t.start(&node, pod("pair", "", json!({}), json!({"containers": containers})));
    until("the page", || node.try_exec(&pod, "wget -qO- 127.0.0.1").stdout == "beside\n");
}

fn a_finished_pod_reports_its_exit_code_and_stays_finished(t: &Scope) {
    let node = t.node();
    for (code, phase, reason) in [(0, "Succeeded", "Completed"), (3, "Failed", "Error")] {
        let job = pod(&format!("job-{code}"), &format!("exit {code}"), json!({}), json!({"restartPolicy": "Never"}));
        let job = t.await_phase(&t.assign(&node, job), phase);
        let end = &main_status(&job)["state"]["terminated"];
        assert_eq!(json!([end["exitCode"], end["reason"]]), json!([code, reason]));
        until("the sandbox to stop", || node.pod_ip(&job).is_none());
        throughout(2, "it ran once", || node.containers(&job).len() == 1 && node.pod_ip(&job).is_none());
    }
}

fn on_failure_restarts_until_the_container_succeeds(t: &Scope) {
    let node = t.node();
    let (mount, volumes) = scratch();
    let spec = json!({"restartPolicy": "OnFailure", "volumes": volumes});
    let pod = t.assign(&node, pod("retry", "echo >>/notes/tries; wc -l </notes/tries | grep 2", mount, spec));
    let pod = t.await_phase(&pod, "Succeeded");
    assert_eq!(main_status(&pod)["restartCount"], 1);
    assert_eq!(node.output(&pod, "main", 1), ["2"]);
}

fn a_crashing_container_backs_off(t: &Scope) {
    let node = t.node();
    let (mount, volumes) = scratch();
    let script = "cut -d. -f1 /proc/uptime >>/notes/starts; exit 5";
    let pod = t.assign(&node, pod("crash", script, mount, json!({"volumes": volumes})));
    let held = t.await_that(&pod, "backing off", |pod| waiting(pod, "reason") == "CrashLoopBackOff");
    assert_eq!(main_status(&held)["lastState"]["terminated"]["exitCode"], 5);
    assert_eq!(held["status"]["phase"], "Running");
    assert_eq!(t.await_event(&pod, "BackOff")["type"], "Warning");

    let notes =
        format!("/var/lib/kubelet/pods/{}/volumes/kubernetes.io~empty-dir/notes", text(&pod["metadata"]["uid"]));
    let began = |attempt| {
        find("an attempt", || node.read(&format!("{notes}/starts")).lines().nth(attempt)?.parse::<u64>().ok())
    };
    let second = began(1);
    let third = began(2);
    assert!(third - second >= 4, "a back-off of 5 s took from {second} to {third}");
}

fn a_killed_container_restarts_in_the_same_sandbox(t: &Scope) {
    let node = t.node();
    let before = t.start(&node, idle_pod("victim"));
    node.kill(&node.await_running(&before));
    let after = t.await_restart(&before);
    assert_eq!(main_status(&after)["lastState"]["terminated"]["exitCode"], 137);
    assert_eq!(after["status"]["podIP"], before["status"]["podIP"]);
    assert_eq!(node.sandboxes(&after).len(), 1);
}

fn a_killed_sandbox_is_replaced_and_runs_its_init_containers_again(t: &Scope) {
    let node = t.node();
    let (mount, volumes) = scratch();
    let spec =
        json!({"volumes": volumes, "initContainers": [container("count", "printf + >>/notes/runs", mount.clone())]});
    let pod = t.start(&node, pod("rehoused", IDLE, mount, spec));
    node.kill(&node.sandboxes(&pod)[0].id);
    let pod = t.await_restart(&pod);
    assert_eq!(node.exec(&pod, "cat /notes/runs"), "++");
    assert_eq!(pod["status"]["podIP"].as_str(), node.pod_ip(&pod).as_deref());
}

fn a_changed_image_restarts_the_container(t: &Scope) {
    let node = t.node();
    let image = "registry.test/edition:2";
    node.import(&Image::new(image, json!({"Env": ["PATH=/bin", "EDITION=2"]})).archive());
    let pod = t.start(&node, idle_pod("upgraded"));
    let mut containers = pod["spec"]["containers"].clone();
    containers[0]["image"] = image.into();
    t.patch(&pod, json!({"spec": {"containers": containers}}));
    assert_eq!(node.exec(&t.await_restart(&pod), "echo $EDITION"), "2");
}

/// Starts a pod that handles TERM with this script, and has a folder of the node's at `/notes`.
fn start_with_trap(t: &Scope, handler: &str, grace: u32) -> Value {
    let node = t.node();
    let (mount, _) = scratch();
    let folder = json!({"path": format!("/var/lib/{}", t.namespace()), "type": "DirectoryOrCreate"});
    let spec = json!({"terminationGracePeriodSeconds": grace, "volumes": [{"name": "notes", "hostPath": folder}]});
    let script = format!("trap '{handler}' TERM; echo armed; while :; do sleep 1d & wait; done");
    let pod = t.start(&node, pod("stopping", &script, mount, spec));
    until("the trap", || node.output(&pod, "main", 0) == ["armed"]);
    pod
}

fn a_stopping_container_gets_its_grace_period(t: &Scope) {
    // The period is longer than the test's patience, so the pod must go as soon as its container has.
    t.delete(&start_with_trap(t, "sleep 3; echo tidy >/notes/end; exit", 600));
    assert_eq!(t.node().read(&format!("/var/lib/{}/end", t.namespace())), "tidy\n");
}

fn a_container_that_ignores_the_signal_is_killed_after_its_grace_period(t: &Scope) {
    let pod = start_with_trap(t, "echo no", 4);
    let asked = Instant::now();
    t.delete(&pod);
    assert!(asked.elapsed() > Duration::from_secs(3), "it ended after {:?}", asked.elapsed());
    assert_eq!(t.node().running(&pod), None);
}

fn an_idle_agent_does_not_poll_the_runtime_yet_sees_an_exit(t: &Scope) {
    let node = t.prepare(t.spec());
    let config = "/etc/containerd/config.toml";
    node.write(config, node.read(config) + "[debug]\nlevel = \"trace\"\n");
    node.kill_runtime();
    node.start_runtime();
    node.start_agent();
    let pod = t.start(&node, idle_pod("quiet"));
    let lists = || {
        let log = std::fs::read_to_string(node.log_path("containerd")).unwrap();
        log.matches("ListPodSandbox with filter").count() + log.matches("ListContainers with filter").count()
    };
    let container = node.await_running(&pod);
    let before = lists();
    assert!(before > 0, "the runtime does not log its calls");
    throughout(10, "the agent listed less than once a second", || lists() - before < 10);
    node.kill(&container);
    t.await_restart(&pod);
}
