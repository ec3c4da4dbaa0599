//! The seccomp profile of a sandbox's own process.

use std::collections::BTreeSet;

use holdfast_tests::image::{Image, PAUSE};
use holdfast_tests::prelude::*;

suite!(; holdfast_only:
    it_allows_less_than_the_default_of_containerd_1_6,
    it_allows_less_than_the_default_of_containerd_1_7,
    it_allows_less_than_the_default_of_containerd_2_with_a_later_runc,
    a_sandbox_image_that_needs_more_gets_the_default,
    a_failure_of_the_network_is_not_blamed_on_it,
    a_sandbox_that_the_agent_stops_is_not_taken_for_lost,
    a_damaged_profile_is_written_again,
    sandboxes_have_the_default_unless_it_is_asked_for,
);

const GIVEN_UP: &str = "sandboxes now get the runtime's default seccomp profile";

/// What the runtime gave a container: each call that it may make, with the conditions on its arguments.
fn allowed(node: &Node, id: &str) -> BTreeSet<(String, String)> {
    let spec: Value = serde_json::from_str(&node.sh(&format!("ctr -n k8s.io containers info --spec {id}"))).unwrap();
    let profile = &spec["linux"]["seccomp"];
    assert_eq!(profile["defaultAction"], "SCMP_ACT_ERRNO");
    let rules = profile["syscalls"].as_array().unwrap().iter().filter(|it| it["action"] != "SCMP_ACT_ERRNO");
    let each = |rule: &Value| {
        let names = rule["names"].as_array().unwrap().iter();
        Vec::from_iter(names.map(|name| (text(name).to_owned(), rule["args"].to_string())))
    };
    rules.flat_map(each).collect()
}

/// Starts a pod, and says whether its sandbox may do less than its container, which has the default. It may never do more.
fn is_tighter(t: &Scope, node: &Node, name: &str) -> bool {
    let security = json!({"securityContext": {"seccompProfile": {"type": "RuntimeDefault"}}});
    let pod = t.start(node, pod(name, IDLE, security, json!({"shareProcessNamespace": true})));
    let sandbox = node.sandboxes(&pod).into_iter().max_by_key(|it| it.created_at).unwrap();
    let own = allowed(node, &sandbox.id);
    let default = allowed(node, &node.await_running(&pod));
    assert_eq!(Vec::from_iter(own.difference(&default)), Vec::<&(String, String)>::new());
    let filters =
        node.exec(&pod, "awk '/^Seccomp_filters/ {print $2}' /proc/1/status /proc/self/status | uniq | wc -l");
    assert_eq!(filters, "1", "the sandbox's process has a filter, as the container has");
    own != default
}

fn assert_tighter(t: &Scope, node: &Node) {
    assert!(is_tighter(t, node, "plain"));
    assert_eq!(node.logged(GIVEN_UP), [""; 0]);
}

fn it_allows_less_than_the_default_of_containerd_1_6(t: &Scope) {
    assert_tighter(t, &t.boot(NodeSpec { runtime: Runtime::System, ..on_containerd(t) }));
}

fn it_allows_less_than_the_default_of_containerd_1_7(t: &Scope) {
    assert_tighter(t, &t.boot(NodeSpec { runtime: Runtime::V1_7, ..on_containerd(t) }));
}

fn it_allows_less_than_the_default_of_containerd_2_with_a_later_runc(t: &Scope) {
    let node = crate::pod_spec::with_recent_runtime(t);
    node.kill_agent();
    node.configure(|spec| spec.own = on_containerd(t).own);
    node.start_agent();
    assert_tighter(t, &node);
}

fn on_containerd(t: &Scope) -> NodeSpec {
    NodeSpec { runtime: Runtime::V2, ..t.spec() }.own(json!({"sandbox": {"tightSeccomp": true}}))
}

fn a_sandbox_image_that_needs_more_gets_the_default(t: &Scope) {
    let node = t.prepare(on_containerd(t));
    let needy = json!({"Entrypoint": ["/bin/sh", "-c", "mkdir /dev/own && exec sleep 3650d"]});
    node.import(&Image::new(PAUSE, needy).archive());
    // Else CRI hears of the new image a moment later.
    node.kill_runtime();
    node.start_runtime();
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    let first = t.assign(&node, idle_pod("first"));
    until("the fall back", || !node.logged(GIVEN_UP).is_empty());
    assert!(!is_tighter(t, &node, "second"));
    t.await_ready(&first);
}

fn a_failure_of_the_network_is_not_blamed_on_it(t: &Scope) {
    let node = t.boot(on_containerd(t));
    // The bridge's name is taken by a link of another kind.
    node.sh("ip link add pods0 type veth peer taken0");
    let first = t.assign(&node, idle_pod("first"));
    t.await_event(&first, "FailedCreatePodSandBox");
    node.sh("ip link delete pods0");
    t.await_ready(&first);
    assert_tighter(t, &node);
}

fn a_sandbox_that_the_agent_stops_is_not_taken_for_lost(t: &Scope) {
    let node = t.boot(on_containerd(t));
    let slow = json!({"terminationGracePeriodSeconds": 5});
    let manifest = pod("again", "sleep 100000", json!({}), slow);
    let pod = node.add_manifest(&manifest);
    let first = node.await_running(&pod);
    node.sh(&format!("rm {MANIFESTS}/*"));
    until("the stop", || !node.logged("Killing").is_empty());
    node.add_manifest(&manifest);
    until("another run", || node.running(&pod).is_some_and(|it| it != first));
    assert_tighter(t, &node);
}

fn a_damaged_profile_is_written_again(t: &Scope) {
    let node = t.boot(on_containerd(t));
    t.start(&node, idle_pod("first"));
    node.sh("truncate --no-create --size 9 /var/lib/kubelet/holdfast/sandbox-seccomp.json; test -s $_");
    assert_tighter(t, &node);
}

fn sandboxes_have_the_default_unless_it_is_asked_for(t: &Scope) {
    let node = t.boot(NodeSpec { runtime: Runtime::V2, ..t.spec() });
    assert!(!is_tighter(t, &node, "plain"));
}
