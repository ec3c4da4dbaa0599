//! The cgroups above containers. systemd, swap, huge pages in use and shutdown are shown by `hack/vm-test`.

use holdfast_tests::cgroup::is_unified;
use holdfast_tests::prelude::*;

suite!(
    a_pods_cgroup_holds_the_sum_of_its_containers_and_goes_with_it,
    reservations_and_the_pid_limit_reach_their_cgroups,
    a_pods_cgroup_follows_a_resize_in_both_directions_at_once,
    a_pods_own_resources_size_its_cgroup_and_limit_its_containers,
    a_cgroup_that_no_pod_owns_is_emptied_and_removed,
    the_node_reports_each_size_of_huge_page;
    holdfast_only:
    the_kubelet_takes_over_a_pods_cgroup_and_restarts_nothing,
    a_missing_reserved_cgroup_is_reported_and_held_once_it_exists,
    the_systemd_driver_without_systemd_is_named_as_the_cause,
    a_static_pod_that_a_shutdown_ended_runs_again_at_the_next_start,
);

const MI: u64 = 1 << 20;

/// A shell word for the cgroup's folder.
fn folder(controller: &str, path: &str) -> String {
    if is_unified() { format!("/sys/fs/cgroup{path}") } else { format!("/sys/fs/cgroup/{controller}{path}") }
}

pub fn figure(node: &Node, path: &str, v1: &str, v2: &str) -> Option<u64> {
    let file = if is_unified() { v2 } else { v1 };
    let text = node.sh(&format!("cat {}/{file} || true", folder(file.split('.').next().unwrap(), path)));
    text.split(' ').next()?.parse().ok()
}

fn memory(node: &Node, path: &str) -> Option<u64> {
    figure(node, path, "memory.limit_in_bytes", "memory.max")
}

fn has_shares(node: &Node, path: &str, shares: u64) -> bool {
    let expected = if is_unified() { 1 + (shares - 2) * 9999 / 262_142 } else { shares };
    figure(node, path, "cpu.shares", "cpu.weight") == Some(expected)
}

/// Every folder, in any hierarchy, whose name ends so.
fn found(node: &Node, name: &str) -> String {
    node.sh(&format!("find /sys/fs/cgroup -ignore_readdir_race -name '*{name}' -prune -print || true"))
}

fn uid(pod: &Value) -> &str {
    text(&pod["metadata"]["uid"])
}

fn limited(cpu: &str, memory: &str) -> Value {
    json!({"resources": {"requests": {"cpu": "100m", "memory": "16Mi"}, "limits": {"cpu": cpu, "memory": memory}}})
}

fn idle_with(name: &str, fields: Value) -> Value {
    let mut pod = idle_pod(name);
    pod["spec"]["containers"][0] = merge(pod["spec"]["containers"][0].take(), fields);
    pod
}

fn a_pods_cgroup_holds_the_sum_of_its_containers_and_goes_with_it(t: &Scope) {
    let node = t.node();
    let overhead = json!({"podFixed": {"cpu": "50m", "memory": "8Mi"}});
    let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": t.namespace()}});
    t.api().create(&merge(class, json!({"handler": "runc", "overhead": overhead})));
    let mut pod = idle_with("pair", limited("500m", "64Mi"));
    let second = merge(pod["spec"]["containers"][0].clone(), merge(limited("250m", "32Mi"), json!({"name": "second"})));
    pod["spec"]["containers"].as_array_mut().unwrap().push(second);
    pod["spec"]["runtimeClassName"] = t.namespace().into();
    let pod = t.start(&node, pod);
    let path = format!("/kubepods/burstable/pod{}", uid(&pod));
    assert_eq!(memory(&node, &path), Some(104 * MI));
    assert_eq!(figure(&node, &path, "cpu.cfs_quota_us", "cpu.max"), Some(80_000));
    assert!(has_shares(&node, &path, 256));
    assert!(found(&node, &node.await_running(&pod)).contains(&path));
    t.delete(&pod);
    until("the pod's cgroup to go", || found(&node, uid(&pod)).is_empty());
}

fn reservations_and_the_pid_limit_reach_their_cgroups(t: &Scope) {
    let reserved = json!({"cpu": "250m", "memory": "256Mi", "pid": "1000"});
    let node = t.boot(t.spec().config(json!({"kubeReserved": reserved, "podPidsLimit": 40})));
    let number = |script| node.sh(script).parse::<u64>().unwrap();
    let total = number("awk '/^MemTotal/ { print $2 }' /proc/meminfo") * 1024;
    let cores = number("getconf _NPROCESSORS_ONLN");
    let pids = number("cat /proc/sys/kernel/pid_max").min(number("cat /proc/sys/kernel/threads-max"));
    until("the reservations to hold", || {
        memory(&node, "/kubepods") == Some(total - 256 * MI)
            && has_shares(&node, "/kubepods", (cores * 1000 - 250) * 1024 / 1000)
            && has_shares(&node, "/kubepods/besteffort", 2)
            && figure(&node, "/kubepods", "pids.max", "pids.max") == Some(pids - 1000)
    });
    let pod = t.start(&node, idle_with("forks", json!({"resources": {"requests": {"cpu": "500m"}}})));
    until("the class to get its pod's share", || has_shares(&node, "/kubepods/burstable", 512));
    let forks = "for i in $(seq 60); do sleep 600 >/dev/null 2>&1 & done";
    assert!(node.exec(&pod, &format!("({forks}) 2>&1 || true")).contains("can't fork"));
}

fn a_pods_cgroup_follows_a_resize_in_both_directions_at_once(t: &Scope) {
    let node = t.node();
    let pod = t.start(&node, idle_with("elastic", limited("500m", "64Mi")));
    let path = format!("/kubepods/burstable/pod{}", uid(&pod));
    let running = node.running(&pod);
    for (milli, mebibytes) in [(800, 48), (200, 96)] {
        let mut containers = t.current(&pod)["spec"]["containers"].take();
        containers[0]["resources"]["limits"] = json!({"cpu": format!("{milli}m"), "memory": format!("{mebibytes}Mi")});
        t.api().patch(&format!("{}/resize", path_of(&pod)), &json!({"spec": {"containers": containers}}));
        until("the pod's new limits", || {
            memory(&node, &path) == Some(mebibytes * MI)
                && figure(&node, &path, "cpu.cfs_quota_us", "cpu.max") == Some(milli * 100)
        });
    }
    assert_eq!(node.running(&pod), running);
}

fn a_cgroup_that_no_pod_owns_is_emptied_and_removed(t: &Scope) {
    let node = t.prepare(t.spec());
    let uid = "5e1f0000-0000-4000-8000-000000000000";
    let stray = folder("pids", &format!("/kubepods/besteffort/pod{uid}/a"));
    let other = folder("pids", "/kubepods/own");
    node.sh(&format!("mkdir -p {stray} {other}"));
    let mut left = node.spawn("stray", &["sh", "-c", &format!("echo 0 >{stray}/cgroup.procs; exec sleep 1000")]);
    until("the process to be inside", || !node.sh(&format!("cat {stray}/cgroup.procs")).is_empty());
    node.start_agent();
    until("the stray to go", || found(&node, uid).is_empty() && !left.is_running());
    node.sh(&format!("test -d {other}"));
}

fn the_node_reports_each_size_of_huge_page(t: &Scope) {
    let node = t.node();
    let status = t.node_object(&node)["status"].take();
    let listed = status["allocatable"].as_object().unwrap().keys().filter(|it| it.starts_with("hugepages-")).count();
    assert_eq!(listed.to_string(), node.sh("ls /sys/kernel/mm/hugepages | wc -l"));
}

fn the_kubelet_takes_over_a_pods_cgroup_and_restarts_nothing(t: &Scope) {
    let node = t.boot(t.spec());
    let pods = [t.start(&node, idle_with("ours", limited("500m", "64Mi"))), t.start(&node, idle_pod("idle"))];
    let running = || pods.each_ref().map(|pod| node.running(pod));
    let before = running();
    node.swap_agent(Agent::Kubelet);
    let theirs = t.start(&node, idle_with("theirs", limited("500m", "64Mi")));
    throughout(2, "the same containers run", || running() == before);
    let figures = |pod: &Value| {
        let files = "cpu.shares cpu.cfs_period_us cpu.cfs_quota_us cpu.weight cpu.max memory.limit_in_bytes memory.max";
        let folders = found(&node, &format!("pod{}", uid(pod))).replace('\n', " ");
        node.sh(&format!("for it in {folders}; do cd $it; grep -s '' {files} pids.max || true; done | sort"))
    };
    assert!(figures(&theirs).contains(&(64 * MI).to_string()));
    assert_eq!(figures(&pods[0]), figures(&theirs));
}

fn a_missing_reserved_cgroup_is_reported_and_held_once_it_exists(t: &Scope) {
    let node = t.standalone(t.spec().config(json!({
        "enforceNodeAllocatable": ["pods", "system-reserved"],
        "systemReserved": {"cpu": "500m", "memory": "128Mi"},
        "systemReservedCgroup": "/services",
    })));
    node.start_agent();
    until("the complaint", || !node.logged("cgroup /services does not exist").is_empty());
    node.sh(&format!("mkdir -p {} {}", folder("memory", "/services"), folder("cpu", "/services")));
    until("the limits", || memory(&node, "/services") == Some(128 * MI) && has_shares(&node, "/services", 512));
}

fn the_systemd_driver_without_systemd_is_named_as_the_cause(t: &Scope) {
    // A later runtime would name its own driver, which wins.
    let node = t.standalone(NodeSpec { runtime: Runtime::V1_7, ..t.spec() }.config(json!({"cgroupDriver": "systemd"})));
    node.add_manifest(&idle_pod("stuck"));
    node.start_agent();
    let names_the_cause = |line: &String| line.contains("driver is systemd") && line.contains("/run/systemd/private");
    until("the complaint", || node.logged("FailedCreatePodSandBox").iter().any(names_the_cause));
}

fn a_static_pod_that_a_shutdown_ended_runs_again_at_the_next_start(t: &Scope) {
    let node = t.boot(t.spec());
    let mirror = t.await_ready(&node.add_manifest(&idle_pod("phoenix")));
    node.cut_power();
    let ended = json!({"status": {"phase": "Failed", "reason": "Terminated"}});
    t.api().patch(&format!("{}/status", path_of(&mirror)), &ended);
    node.power_on();
    node.start_runtime();
    node.start_agent();
    t.await_that(&mirror, "running again", |pod| pod["status"]["phase"] == "Running" && is_ready(pod));
}

fn a_pods_own_resources_size_its_cgroup_and_limit_its_containers(t: &Scope) {
    let node = t.node();
    let limits = json!({"limits": {"cpu": "200m", "memory": "96Mi"}});
    let variable =
        json!({"name": "LIMIT", "valueFrom": {"resourceFieldRef": {"resource": "limits.memory", "divisor": "1Mi"}}});
    let whole = t.start(&node, pod("whole", IDLE, json!({"env": [variable]}), json!({"resources": limits})));
    assert_eq!(whole["status"]["qosClass"], "Guaranteed");
    let path = format!("/kubepods/pod{}", uid(&whole));
    for path in [format!("{path}/{}", node.await_running(&whole)), path] {
        assert_eq!(memory(&node, &path), Some(96 * MI));
        assert_eq!(figure(&node, &path, "cpu.cfs_quota_us", "cpu.max"), Some(20_000));
        assert!(has_shares(&node, &path, 204));
    }
    assert_eq!(node.exec(&whole, "echo $LIMIT"), "96");

    let capacity = text(&t.node_object(&node)["status"]["capacity"]["memory"]).to_owned();
    let kibibytes: u64 =
        capacity.strip_suffix("Ki").map_or_else(|| capacity.parse::<u64>().unwrap() >> 10, |it| it.parse().unwrap());
    let asking = |name, requests: Value| pod(name, IDLE, json!({}), json!({"resources": {"requests": requests}}));
    let modest = t.start(&node, asking("modest", json!({"memory": format!("{}Ki", kibibytes / 50 + 1)})));
    assert_eq!(node.exec(&modest, "cat /proc/1/oom_score_adj"), "980");
    let greedy = t.assign(&node, asking("greedy", json!({"cpu": "10000"})));
    assert_eq!(t.await_phase(&greedy, "Failed")["status"]["reason"], "OutOfcpu");
}
