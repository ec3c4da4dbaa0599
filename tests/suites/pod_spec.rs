//! The corners of the pod spec: security contexts, namespaces, sidecars, hooks and deadlines.

use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;

suite!(
    users_groups_and_sysctls_reach_the_container_and_its_volumes,
    a_seccomp_profile_of_the_nodes_own_is_enforced,
    a_pod_can_share_its_processes_or_the_hosts_namespaces,
    a_sidecar_starts_first_stops_last_and_does_not_keep_a_job_alive,
    an_ephemeral_container_joins_its_targets_processes,
    hooks_run_after_the_start_and_before_the_stop,
    a_readiness_gate_holds_the_pod_back_until_it_opens,
    a_pod_past_its_deadline_fails_and_keeps_its_last_words,
    a_bidirectional_mount_reaches_the_host,
    pods_in_user_namespaces_get_ids_of_their_own;
    holdfast_only:
    what_the_runtime_or_the_host_cannot_enforce_is_refused_by_name,
);

fn with_scratch(mut spec: Value) -> Value {
    spec["volumes"] = json!([{"name": "v", "emptyDir": {}}]);
    spec
}

fn scratch() -> Value {
    json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]})
}

/// A folder on the node that outlives the pod, as the volume `v`.
fn kept(t: &Scope) -> (String, Value) {
    let path = format!("/var/tmp/{}", t.namespace());
    (path.clone(), json!([{"name": "v", "hostPath": {"path": path, "type": "DirectoryOrCreate"}}]))
}

fn users_groups_and_sysctls_reach_the_container_and_its_volumes(t: &Scope) {
    let node = t.node();
    let sysctls = json!([{"name": "net.ipv4.ip_unprivileged_port_start", "value": "77"}]);
    let security =
        json!({"runAsUser": 5, "runAsGroup": 6, "fsGroup": 7, "supplementalGroups": [8], "sysctls": sysctls});
    let pod = t.start(&node, pod("member", IDLE, scratch(), with_scratch(json!({"securityContext": security}))));
    let script =
        "touch /v/a; echo $(id -u) $(id -G) $(stat -c %g /v/a) $(cat /proc/sys/net/ipv4/ip_unprivileged_port_start)";
    assert_eq!(node.exec(&pod, script), "5 6 7 8 7 77");
}

fn a_seccomp_profile_of_the_nodes_own_is_enforced(t: &Scope) {
    let (node, name) = (t.node(), format!("{}.json", t.namespace()));
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]});
    node.write(&format!("/var/lib/kubelet/seccomp/{name}"), profile.to_string());
    let security = json!({"securityContext": {"seccompProfile": {"type": "Localhost", "localhostProfile": name}}});
    let pod = t.start(&node, pod("confined", IDLE, security, json!({})));
    assert_eq!(node.exec(&pod, "mkdir /tmp/a 2>/dev/null || echo denied"), "denied");
}

fn a_pod_can_share_its_processes_or_the_hosts_namespaces(t: &Scope) {
    let node = t.node();
    let shared = t.start(&node, pod("shared", IDLE, json!({}), json!({"shareProcessNamespace": true})));
    assert_eq!(node.exec(&shared, "grep -c trap /proc/1/cmdline || true"), "0");
    let pod =
        t.start(&node, pod("host", IDLE, json!({}), json!({"hostNetwork": true, "hostPID": true, "hostIPC": true})));
    let namespaces = "for it in net pid ipc; do readlink /proc/self/ns/$it; done";
    assert_eq!(node.exec(&pod, namespaces), node.sh(namespaces));
    assert_eq!(text(&pod["status"]["podIP"]), node.ip.to_string());
}

fn a_sidecar_starts_first_stops_last_and_does_not_keep_a_job_alive(t: &Scope) {
    let (node, (path, volumes)) = (t.node(), kept(t));
    let started = json!({"restartPolicy": "Always", "startupProbe": {"exec": {"command": ["cat", "/v/log"]}, "periodSeconds": 1, "failureThreshold": 99, "timeoutSeconds": 20}});
    let script = "trap 'printf 3 >>/v/log; exit' TERM; sleep 1; printf 1 >>/v/log; sleep 9999 & wait";
    let sidecar = container("side", script, merge(scratch(), started));
    let spec = json!({"restartPolicy": "Never", "initContainers": [sidecar], "volumes": volumes, "terminationGracePeriodSeconds": 30});
    t.await_phase(&t.assign(&node, pod("job", "printf 2 >>/v/log", scratch(), spec)), "Succeeded");
    assert_eq!(node.read(&format!("{path}/log")), "123");
}

fn an_ephemeral_container_joins_its_targets_processes(t: &Scope) {
    let node = t.node();
    let mut pod = t.start(&node, pod("patient", "exec sleep 4321", json!({}), json!({})));
    let probe = container("debug", "tr '\\0' ' ' </proc/1/cmdline; echo", json!({"targetContainerName": "main"}));
    (pod["spec"]["ephemeralContainers"], pod["metadata"]["resourceVersion"]) = (json!([probe]), Value::Null);
    let (code, answer) = t.api().request("PUT", &format!("{}/ephemeralcontainers", path_of(&pod)), &pod).unwrap();
    assert_eq!(code, 200, "{answer}");
    t.await_that(&pod, "debugged", |pod| {
        pod["status"]["ephemeralContainerStatuses"][0]["state"]["terminated"]["exitCode"] == 0
    });
    assert_eq!(node.output(&pod, "debug", 0).concat().trim(), "sleep 4321");
}

fn hooks_run_after_the_start_and_before_the_stop(t: &Scope) {
    let (node, (path, volumes)) = (t.node(), kept(t));
    let hook = |word: &str| json!({"exec": {"command": ["sh", "-c", format!("printf {word} >>/v/log")]}});
    let main = merge(scratch(), json!({"lifecycle": {"postStart": hook("1"), "preStop": hook("2")}}));
    let script = "trap 'printf 3 >>/v/log; exit' TERM; touch /v/up; sleep 9999 & wait";
    let hooked =
        t.start(&node, pod("hooked", script, main, json!({"volumes": volumes, "terminationGracePeriodSeconds": 60})));
    until("the trap", || node.path(&format!("{path}/up")).exists());
    t.delete(&hooked);
    assert_eq!(node.read(&format!("{path}/log")), "123");

    let failing = json!({"lifecycle": {"postStart": {"exec": {"command": ["false"]}}}});
    let pod = t.assign(&node, pod("failing", "exec sleep 9999", failing, json!({"restartPolicy": "Never"})));
    t.await_event(&pod, "FailedPostStartHook");
    t.await_phase(&pod, "Failed");
}

fn a_readiness_gate_holds_the_pod_back_until_it_opens(t: &Scope) {
    let gates = json!({"readinessGates": [{"conditionType": "shop.example/open"}]});
    let pod = t.assign(&t.node(), pod("gated", IDLE, json!({}), gates));
    let mut held = t.await_that(&pod, "up", |pod| condition(pod, "ContainersReady")["status"] == "True");
    assert_eq!(condition(&held, "Ready")["reason"], "ReadinessGatesNotReady");
    held["status"]["conditions"].as_array_mut().unwrap().push(json!({"type": "shop.example/open", "status": "True"}));
    t.api()
        .patch(&format!("{}/status", path_of(&pod)), &json!({"status": {"conditions": held["status"]["conditions"]}}));
    t.await_ready(&pod);
}

fn a_pod_past_its_deadline_fails_and_keeps_its_last_words(t: &Scope) {
    let node = t.node();
    let pod = t.start(&node, pod("late", "printf bye >/dev/termination-log; exec sleep 9999", json!({}), json!({})));
    until("the message", || node.exec(&pod, "cat /dev/termination-log") == "bye");
    t.patch(&pod, json!({"spec": {"activeDeadlineSeconds": 1}}));
    assert_eq!(t.await_phase(&pod, "Failed")["status"]["reason"], "DeadlineExceeded");
    t.await_that(&pod, "its last words", |pod| main_status(pod)["state"]["terminated"]["message"] == "bye");
}

fn a_bidirectional_mount_reaches_the_host(t: &Scope) {
    let node = t.node();
    let mounts = json!([{"name": "v", "mountPath": "/v", "mountPropagation": "Bidirectional"}]);
    let main = json!({"volumeMounts": mounts, "securityContext": {"capabilities": {"add": ["SYS_ADMIN"]}, "privileged": true}});
    let pod = t.start(&node, pod("mounter", IDLE, main, with_scratch(json!({}))));
    node.exec(&pod, "mkdir /v/inner; mount -t tmpfs inner /v/inner");
    assert_eq!(
        node.mounts(&format!("{}/volumes/kubernetes.io~empty-dir/v/inner", text(&pod["metadata"]["uid"]))).len(),
        1
    );
    node.exec(&pod, "umount /v/inner");
}

fn pods_in_user_namespaces_get_ids_of_their_own(t: &Scope) {
    let node = t.prepare(NodeSpec { runtime: Runtime::V2, ..t.spec() });
    node.kill_runtime();
    // A script, since runc starts itself again from its own folder, where a mount would not be seen.
    node.write("/run/runc", format!("#!/bin/sh\nexec {} \"$@\"\n", quote(tool("runc/bin/runc"))));
    node.sh("chmod +x /run/runc; mount --bind /run/runc $(command -v runc)");
    // A user namespace may mount proc only where one is wholly visible, and the node's has sysctls covered.
    node.sh("mkdir /run/proc; mount -t proc proc /run/proc");
    node.start_runtime();
    node.start_agent();
    t.await_node(&node, "ready", is_ready);
    let first_ids = ["one", "two"].map(|name| {
        let mut own = pod(
            name,
            IDLE,
            scratch(),
            with_scratch(json!({"hostUsers": false, "automountServiceAccountToken": false})),
        );
        own["spec"]["containers"][0]["securityContext"] = json!({"procMount": "Unmasked"});
        let pod = t.start(&node, own);
        assert_eq!(node.exec(&pod, "touch /v/a; stat -c %u /v/a; grep -c ' /proc/' /proc/mounts || true"), "0\n0");
        node.exec(&pod, "awk '{print $2}' /proc/self/uid_map").parse::<u32>().unwrap()
    });
    assert!(first_ids.iter().all(|id| *id >= 65_536) && first_ids[0] != first_ids[1], "{first_ids:?}");
}

fn what_the_runtime_or_the_host_cannot_enforce_is_refused_by_name(t: &Scope) {
    // A node's own /sys has no security filesystem, so it has no AppArmor, whatever the machine has.
    let node = t.boot(NodeSpec { runtime: Runtime::V1_7, ..t.spec() });
    let security = |context: Value| json!({"securityContext": context});
    let cases = [
        ("hostUsers", "Unsupported", json!({"hostUsers": false})),
        ("appArmorProfile", "AppArmor", security(json!({"appArmorProfile": {"type": "RuntimeDefault"}}))),
        ("supplementalGroupsPolicy", "Unsupported", security(json!({"supplementalGroupsPolicy": "Strict"}))),
        ("sysctls", "SysctlForbidden", security(json!({"sysctls": [{"name": "kernel.msgmax", "value": "1"}]}))),
    ];
    for (field, reason, spec) in cases {
        let pod = t.assign(&node, pod(&field.to_lowercase(), IDLE, json!({}), spec));
        let refused = t.await_that(&pod, "refused", |pod| pod["status"]["reason"] == reason);
        assert!(text(&refused["status"]["message"]).contains(field), "{}", refused["status"]);
        assert!(node.sandboxes(&pod).is_empty());
    }
}
