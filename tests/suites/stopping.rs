//! Stops that meet a hook, a restart of the agent, or a successor.

use holdfast_tests::prelude::*;

suite!(
    a_sidecars_hook_runs_while_the_app_is_still_stopping;
    holdfast_only:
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
