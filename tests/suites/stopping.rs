//! Stops that meet a hook, a restart of the agent, or a successor.

use holdfast_tests::prelude::*;

suite!(
    a_sidecars_hook_runs_while_the_app_is_still_stopping,
    pods_with_odd_but_valid_hooks_and_limits_run_and_stop;
    holdfast_only:
    a_pod_that_went_unseen_gets_its_hook_and_its_grace_period,
    a_pod_that_is_seen_to_be_deleted_by_force_gets_neither,
    a_start_hook_that_a_restart_cut_short_runs_again_before_anything_after_it,
    a_start_hook_that_hangs_does_not_put_the_deadline_off,
    a_run_that_was_told_to_stop_has_not_finished_though_the_agent_dies_meanwhile,
    a_static_pod_waits_for_the_port_of_one_whose_manifest_has_just_gone,
);

fn a_sidecars_hook_runs_while_the_app_is_still_stopping(t: &Scope) {
    let mounts = json!({"volumeMounts": [{"name": "shared", "mountPath": "/shared"}]});
    let hook = json!({"restartPolicy": "Always", "lifecycle": {"preStop": {"exec": {"command": ["touch", "/shared/drained"]}}}});
    let spec = json!({
        "terminationGracePeriodSeconds": 600,
        "volumes": [{"name": "shared", "emptyDir": {}}],
        "initContainers": [container("proxy", IDLE, merge(mounts.clone(), hook))],
    });
    t.delete(&t.start(&t.node(), pod("app", "until [ -e /shared/drained ]; do sleep 0.2; done", mounts, spec)));
}

fn a_start_hook_that_hangs_does_not_put_the_deadline_off(t: &Scope) {
    let hook = json!({"lifecycle": {"postStart": {"exec": {"command": ["sleep", "1d"]}}}});
    let pod = t.assign(&t.node(), pod("stuck", IDLE, hook, json!({"activeDeadlineSeconds": 8})));
    assert_eq!(t.await_phase(&pod, "Failed")["status"]["reason"], "DeadlineExceeded");
}

fn a_run_that_was_told_to_stop_has_not_finished_though_the_agent_dies_meanwhile(t: &Scope) {
    let node = t.boot(t.spec());
    let script = "trap 'echo told' TERM; until [ -e /tmp/end ]; do sleep 0.2; done";
    let probe =
        json!({"exec": {"command": ["test", "!", "-e", "/tmp/sick"]}, "periodSeconds": 1, "timeoutSeconds": 60});
    let spec = json!({"restartPolicy": "OnFailure", "terminationGracePeriodSeconds": 600});
    let job = t.start(&node, pod("job", script, json!({"livenessProbe": probe}), spec));
    node.exec(&job, "touch /tmp/sick");
    until("the stop signal", || node.output(&job, "main", 0) == ["told"]);
    node.kill_agent();
    node.try_exec(&job, "touch /tmp/end");
    until("its clean exit", || node.running(&job).is_none());
    node.start_agent();
    assert_eq!(main_status(&t.await_restart(&job))["lastState"]["terminated"]["exitCode"], 0);
}

fn a_static_pod_waits_for_the_port_of_one_whose_manifest_has_just_gone(t: &Scope) {
    let node = t.standalone(t.spec());
    let holding = |name| pod(name, IDLE, json!({"ports": [{"containerPort": 80, "hostPort": 8080}]}), json!({}));
    node.start_agent();
    node.await_running(&node.add_manifest(&holding("old")));
    std::fs::remove_file(node.path(&format!("{MANIFESTS}/old.yaml"))).unwrap();
    node.await_running(&node.add_manifest(&holding("new")));
}

/// The fields of a container and a spec that mount the node's folder `/var/marks/NAME` at `/v`.
fn marks(name: &str) -> (Value, Value) {
    let host = json!({"path": format!("/var/marks/{name}"), "type": "DirectoryOrCreate"});
    (json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}), json!({"volumes": [{"name": "v", "hostPath": host}]}))
}

/// Takes five seconds to close, and notes its hook and its end in the file `log`.
fn database(name: &str) -> Value {
    let (main, spec) = marks(name);
    let hook = json!({"ports": [{"name": "web", "containerPort": 80}],
        "lifecycle": {"preStop": {"httpGet": {"port": "web", "path": "/cgi-bin/drain"}}}});
    let script = "mkdir /tmp/cgi-bin; printf '#!/bin/sh\\necho hook >>/v/log; echo' >/tmp/cgi-bin/drain
        chmod +x /tmp/cgi-bin/drain; httpd -h /tmp
        trap 'sleep 5; echo closed >>/v/log; exit' TERM; echo up; sleep 1d & wait";
    pod(name, script, merge(main, hook), merge(spec, json!({"terminationGracePeriodSeconds": 600})))
}

fn start_database(t: &Scope, node: &Node, name: &str) -> Value {
    let pod = t.start(node, database(name));
    until("the trap", || node.output(&pod, "main", 0) == ["up"]);
    pod
}

fn a_pod_that_went_unseen_gets_its_hook_and_its_grace_period(t: &Scope) {
    let node = t.boot(t.spec());
    let force = |pod| t.api().delete(&format!("{}?gracePeriodSeconds=0", path_of(pod)));
    let [known, unknown] = ["known", "unknown"].map(|name| start_database(t, &node, name));
    node.set_uplink(false);
    node.kill_agent();
    // Of this one, only the runtime will have a record.
    node.sh("rm $(grep -l '\"name\":\"unknown\"' /var/lib/kubelet/holdfast/store/v1/pods/*)");
    node.start_agent();
    until("the stored pod", || node.cli("why known").code == Some(0));
    force(&known);
    force(&unknown);
    node.set_uplink(true);
    for (name, pod) in [("known", &known), ("unknown", &unknown)] {
        node.await_no_remains(pod);
        assert_eq!(node.read(&format!("/var/marks/{name}/log")), "hook\nclosed\n", "{name}");
    }
}

fn a_pod_that_is_seen_to_be_deleted_by_force_gets_neither(t: &Scope) {
    let node = t.node();
    let name = t.namespace();
    let mut stubborn = database(name);
    stubborn["spec"]["containers"][0]["command"][2] = "trap '' TERM; sleep 1d".into();
    let pod = t.start(&node, stubborn);
    t.api().delete(&format!("{}?gracePeriodSeconds=0", path_of(&pod)));
    node.await_no_remains(&pod);
    assert!(t.events(&pod).iter().all(|it| it["reason"] != "FailedPreStopHook"));
}

fn a_start_hook_that_a_restart_cut_short_runs_again_before_anything_after_it(t: &Scope) {
    let node = t.boot(t.spec());
    let (main, spec) = marks("hooked");
    let script = "echo begun >>/v/log; until [ -e /v/go ]; do sleep 0.1; done; echo done >>/v/log";
    let hook = json!({"lifecycle": {"postStart": {"exec": {"command": ["sh", "-c", script]}}}});
    let containers = [container("main", IDLE, merge(main, hook)), container("later", IDLE, json!({}))];
    let pod = t.assign(&node, pod("hooked", IDLE, json!({}), merge(spec, json!({"containers": containers}))));
    let await_hooks =
        |count| until("the hook", || node.read("/var/marks/hooked/log").matches("begun").count() == count);
    await_hooks(1);
    node.kill_agent();
    node.start_agent();
    await_hooks(2);
    node.kill_runtime();
    node.start_runtime();
    await_hooks(3);
    throughout(2, "it has not started", || main_status(&t.current(&pod))["started"] != true);
    assert_eq!(node.containers(&pod).len(), 1);
    node.write("/var/marks/hooked/go", "");
    assert_eq!(main_status(&t.await_ready(&pod))["restartCount"], 0);
    assert!(node.read("/var/marks/hooked/log").ends_with("done\n"));
    node.kill_agent();
    node.start_agent();
    until("the agent", || node.cli("why hooked").code == Some(0));
    await_hooks(3);
}

fn pods_with_odd_but_valid_hooks_and_limits_run_and_stop(t: &Scope) {
    let node = t.node();
    let ages = 1_i64 << 33;
    let main = json!({"lifecycle": {"preStop": {"tcpSocket": {"port": 80}}}});
    t.delete(&t.start(&node, pod("socket", IDLE, main, json!({}))));
    let main = json!({"lifecycle": {"preStop": {"sleep": {"seconds": ages}}}});
    let sleeper = t.start(&node, pod("sleeper", IDLE, main, json!({"terminationGracePeriodSeconds": ages})));
    t.api().delete(&format!("{}?gracePeriodSeconds=1", path_of(&sleeper)));
    node.await_no_remains(&sleeper);
    let main = json!({"resources": {"requests": {"cpu": "1m"}, "limits": {"cpu": "1e18"}}});
    t.start(&node, pod("boundless", IDLE, main, json!({})));
}
