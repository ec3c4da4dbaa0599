//! Pods that do not fit, and pods that grow.

use holdfast_tests::prelude::*;

suite!(
    a_pod_that_does_not_fit_fails_with_the_kubelets_reason,
    a_critical_pod_preempts_an_ordinary_one,
    a_resize_changes_the_limits_with_no_restart_unless_the_policy_asks,
    a_resize_that_does_not_fit_waits_for_room;
    holdfast_only:
    an_admitted_pod_stays_when_its_label_goes_and_the_agent_restarts,
    a_pod_waits_for_the_host_port_of_one_that_is_stopping,
);

const MEMORY_LIMIT: &str =
    "cat /sys/fs/cgroup/memory.max 2>/dev/null || cat /sys/fs/cgroup/memory/memory.limit_in_bytes";

fn cores(t: &Scope, node: &Node) -> u32 {
    text(&t.node_object(node)["status"]["allocatable"]["cpu"]).parse().unwrap()
}

fn asking(name: &str, millicores: u32, spec: Value) -> Value {
    pod(name, IDLE, json!({"resources": {"requests": {"cpu": format!("{millicores}m")}}}), spec)
}

fn on_port(name: &str, script: &str, spec: Value) -> Value {
    pod(name, script, json!({"ports": [{"containerPort": 80, "hostPort": 8093}]}), spec)
}

pub fn resize(t: &Scope, pod: &Value, resources: Value) {
    let mut resized = t.current(pod);
    resized["spec"]["containers"][0]["resources"] = resources;
    resized["metadata"]["resourceVersion"] = Value::Null;
    // The API server judges by its own copy of the Node, which may lag.
    let put = || t.api().request("PUT", &format!("{}/resize", path_of(pod)), &resized).unwrap();
    let (code, answer) =
        find("room on the Node", || Some(put()).filter(|it| it.1["details"]["causes"][0]["reason"] != "NodeCapacity"));
    assert_eq!(code, 200, "{answer}");
}

fn a_pod_that_does_not_fit_fails_with_the_kubelets_reason(t: &Scope) {
    let node = t.boot(t.spec());
    t.start(&node, on_port("holder", IDLE, json!({})));
    let cases = [
        (asking("greedy", cores(t, &node) * 1000 + 1, json!({})), "OutOfcpu"),
        (on_port("rival", IDLE, json!({})), "NodePorts"),
        (pod("picky", IDLE, json!({}), json!({"nodeSelector": {"zone": "moon"}})), "NodeAffinity"),
        (pod("foreign", IDLE, json!({}), json!({"os": {"name": "windows"}})), "PodOSNotSupported"),
    ];
    for (pod, reason) in cases.map(|(pod, reason)| (t.assign(&node, pod), reason)) {
        assert_eq!(t.await_phase(&pod, "Failed")["status"]["reason"], reason);
        assert!(node.sandboxes(&pod).is_empty());
    }
}

fn a_critical_pod_preempts_an_ordinary_one(t: &Scope) {
    let node = t.boot(t.spec());
    let all = cores(t, &node) * 1000;
    let ordinary = t.start(&node, asking("ordinary", all, json!({})));
    let idle = t.start(&node, idle_pod("idle"));
    t.start(&node, asking("critical", all, json!({"priorityClassName": "system-node-critical"})));
    assert_eq!(t.await_phase(&ordinary, "Failed")["status"]["reason"], "Preempting");
    assert!(is_ready(&t.current(&idle)));
}

fn a_resize_changes_the_limits_with_no_restart_unless_the_policy_asks(t: &Scope) {
    let node = t.node();
    let limited = |memory: &str| json!({"requests": {"memory": "16Mi"}, "limits": {"memory": memory}});
    for (name, policy, restarts) in [("live", "NotRequired", 0), ("anew", "RestartContainer", 1)] {
        let main = json!({"resources": limited("64Mi"), "resizePolicy": [{"resourceName": "memory", "restartPolicy": policy}]});
        let pod = t.start(&node, pod(name, IDLE, main, json!({})));
        resize(t, &pod, limited("96Mi"));
        let done = t.await_that(&pod, "resized", |pod| {
            let runs = is_ready(pod) && main_status(pod)["resources"]["limits"]["memory"] == "96Mi";
            runs && condition(pod, "PodResizeInProgress").is_null()
        });
        assert_eq!(main_status(&done)["restartCount"], restarts);
        assert_eq!(node.exec(&pod, MEMORY_LIMIT), (96 << 20).to_string());
    }
}

fn a_resize_that_does_not_fit_waits_for_room(t: &Scope) {
    let node = t.boot(t.spec());
    let all = cores(t, &node) * 1000;
    let pod = t.start(&node, asking("growing", 100, json!({})));
    let other = t.start(&node, asking("other", all - 100, json!({})));
    // The API server itself refuses what the Node shows to be infeasible.
    let more = json!({"status": {"allocatable": {"cpu": format!("{}m", all + 1)}}});
    t.api().patch(&format!("/api/v1/nodes/{}/status", node.name), &more);
    for (millicores, reason) in [(all + 1, "Infeasible"), (200, "Deferred")] {
        resize(t, &pod, json!({"requests": {"cpu": format!("{millicores}m")}}));
        let held = t.await_that(&pod, reason, |pod| condition(pod, "PodResizePending")["reason"] == reason);
        assert_eq!(main_status(&held)["allocatedResources"]["cpu"], "100m");
    }
    t.delete(&other);
    t.await_that(&pod, "granted", |pod| {
        main_status(pod)["resources"]["requests"]["cpu"] == "200m" && condition(pod, "PodResizePending").is_null()
    });
}

fn an_admitted_pod_stays_when_its_label_goes_and_the_agent_restarts(t: &Scope) {
    let node = t.boot(t.spec().flag("--node-labels=aisle=7"));
    let pod = t.start(&node, pod("placed", IDLE, json!({}), json!({"nodeSelector": {"aisle": "7"}})));
    node.kill_agent();
    t.patch(&t.node_object(&node), json!({"metadata": {"labels": {"aisle": null}}}));
    node.start_agent();
    t.start(&node, idle_pod("witness"));
    throughout(3, "it is ready", || is_ready(&t.current(&pod)));
}

fn a_pod_waits_for_the_host_port_of_one_that_is_stopping(t: &Scope) {
    let node = t.boot(t.spec());
    let slow = t.start(&node, on_port("slow", "exec sleep 9999", json!({"terminationGracePeriodSeconds": 4})));
    t.api().delete(&path_of(&slow));
    t.start(&node, on_port("next", IDLE, json!({})));
    assert_eq!(node.running(&slow), None);
}
