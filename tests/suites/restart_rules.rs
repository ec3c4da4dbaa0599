//! A container's own restart policy, and the rules that restart it or its whole pod.

use holdfast_tests::prelude::*;

suite!(
    a_rule_restarts_a_container_for_its_exit_codes_alone,
    a_rule_restarts_all_containers_from_the_first_in_the_same_sandbox;
    holdfast_only:
    all_containers_restart_once_though_the_agent_dies_meanwhile_and_with_no_uplink,
);

fn on_exit(action: &str, code: i32) -> Value {
    let rule = json!({"action": action, "exitCodes": {"operator": "In", "values": [code]}});
    json!({"restartPolicy": "Never", "restartPolicyRules": [rule], "volumeMounts": [{"name": "log", "mountPath": "/log"}]})
}

fn a_rule_restarts_a_container_for_its_exit_codes_alone(t: &Scope) {
    let script = "[ -e /log/again ] && exit 7; touch /log/again; exit 42";
    let spec = json!({"restartPolicy": "Always", "volumes": [{"name": "log", "emptyDir": {}}]});
    let pod = t.await_phase(&t.assign(&t.node(), pod("twice", script, on_exit("Restart", 42), spec)), "Failed");
    let main = main_status(&pod);
    assert_eq!([&main["restartCount"], &main["state"]["terminated"]["exitCode"]], [1, 7]);
}

/// `main` exits with 88 when it is told to. Each container writes its name when it starts.
fn team() -> Value {
    let member = |name: &str, rest: &str| {
        container(name, &format!("echo {name} >>/log/starts; {rest}"), on_exit("RestartAllContainers", 88))
    };
    let spec = json!({
        "restartPolicy": "Never",
        "volumes": [{"name": "log", "emptyDir": {}}],
        "initContainers": [member("first", "sleep 1")],
        "containers": [
            member("main", "until rm /log/fail; do sleep 0.2; done 2>/dev/null; exit 88"),
            member("deaf", "sleep 1d"),
            member("done", "true"),
        ],
    });
    pod("team", "", json!({}), spec)
}

/// Where the node has it. A command in a container would race with that container's end.
fn volume(pod: &Value) -> String {
    format!("/var/lib/kubelet/pods/{}/volumes/kubernetes.io~empty-dir/log", text(&pod["metadata"]["uid"]))
}

/// Returns once each container has started so often, and checks that the first came first each time.
fn await_rounds(node: &Node, pod: &Value, rounds: usize) {
    let file = node.path(&format!("{}/starts", volume(pod)));
    let starts =
        find("the next round", || std::fs::read_to_string(&file).ok().filter(|it| it.lines().count() >= 4 * rounds));
    let mut starts = Vec::from_iter(starts.lines());
    starts.chunks_mut(4).for_each(|round| round[1..].sort_unstable());
    assert_eq!(starts, ["first", "deaf", "done", "main"].repeat(rounds));
}

fn a_rule_restarts_all_containers_from_the_first_in_the_same_sandbox(t: &Scope) {
    let node = t.node();
    let spec = merge(team(), json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": node.name}}}));
    // The scheduler takes only a node that declares the feature.
    let pod = t.create(spec);
    await_rounds(&node, &pod, 1);
    node.sh(&format!("touch {}/fail", volume(&pod)));
    await_rounds(&node, &pod, 2);
    let counts = |pod: &Value| {
        Vec::from_iter(items(&pod["status"]["containerStatuses"]).iter().map(|it| it["restartCount"].clone()))
    };
    let after = t.await_that(&pod, "reported", |pod| counts(pod) == [1, 1, 1]);
    assert_eq!(condition(&after, "AllContainersRestarting")["status"], "False");
    assert_eq!(node.sandboxes(&pod).len(), 1);
}

fn all_containers_restart_once_though_the_agent_dies_meanwhile_and_with_no_uplink(t: &Scope) {
    let node = t.boot(t.spec());
    let pod = t.assign(&node, team());
    await_rounds(&node, &pod, 1);
    node.set_uplink(false);
    node.sh(&format!("touch {}/fail", volume(&pod)));
    until("the others to be stopped", || !node.logged("as a rule restarts all").is_empty());
    node.kill_agent();
    node.start_agent();
    await_rounds(&node, &pod, 2);
    throughout(3, "no further round", || node.read(&format!("{}/starts", volume(&pod))).lines().count() == 8);
}
