//! The corners of the pod spec: security contexts, namespaces, sidecars, hooks and deadlines.

use std::sync::Arc;

use holdfast_tests::doubles::{CsiDriver, Staging};
use holdfast_tests::image::layer;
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
    a_later_mount_of_the_hosts_reaches_only_a_container_that_asks,
    a_recursive_read_only_mount_covers_the_mounts_below_it,
    a_sub_path_expression_is_expanded_and_a_memory_volume_is_as_large_as_its_limit,
    a_container_has_the_powers_that_it_asks_for_and_no_others,
    the_nodes_settings_give_a_default_seccomp_profile_and_allow_unsafe_sysctls,
    strict_groups_leave_out_those_of_the_image,
    the_change_policy_decides_whether_a_claims_files_are_given_to_the_group_again,
    a_pod_that_does_not_tolerate_the_nodes_taint_is_refused,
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
    let node = t.node();
    let name = format!("{}.json", t.namespace());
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
    let node = t.node();
    let (path, volumes) = kept(t);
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
    let node = t.node();
    let (path, volumes) = kept(t);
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

/// A pod with the folder of [`kept`] mounted at `/NAME`, once for each name and with its further fields.
fn mounting(t: &Scope, mounts: Value) -> Value {
    let mount = |(name, fields): (&String, &Value)| {
        merge(json!({"name": "v", "mountPath": format!("/{name}")}), fields.clone())
    };
    let mounts: Vec<_> = mounts.as_object().unwrap().iter().map(mount).collect();
    pod("mounting", IDLE, json!({"volumeMounts": mounts}), json!({"volumes": kept(t).1}))
}

fn a_later_mount_of_the_hosts_reaches_only_a_container_that_asks(t: &Scope) {
    let node = t.node();
    let path = kept(t).0;
    let follower = t.start(&node, mounting(t, json!({"v": {"mountPropagation": "HostToContainer"}})));
    let private = t.start(&node, merge(mounting(t, json!({"v": {}})), json!({"metadata": {"name": "private"}})));
    node.sh(&format!("mkdir {path}/inner; mount -t tmpfs inner {path}/inner; touch {path}/inner/seen"));
    assert_eq!([&follower, &private].map(|pod| node.exec(pod, "ls /v/inner")), ["seen", ""]);
}

fn a_recursive_read_only_mount_covers_the_mounts_below_it(t: &Scope) {
    let node = with_recent_runtime(t);
    let path = kept(t).0;
    node.sh(&format!("mkdir -p {path}/inner; mount -t tmpfs inner {path}/inner"));
    let mode = |mode| json!({"readOnly": true, "recursiveReadOnly": mode});
    let pod =
        t.start(&node, mounting(t, json!({"a": mode("Disabled"), "b": mode("Enabled"), "c": mode("IfPossible")})));
    let written = "for it in a a/inner b b/inner c c/inner; do ! touch /$it/file 2>/dev/null || echo $it; done";
    assert_eq!(node.exec(&pod, written), "a/inner");
    let reported = |path| item(&main_status(&pod)["volumeMounts"], "mountPath", path)["recursiveReadOnly"].clone();
    assert_eq!(["/a", "/b", "/c"].map(reported), ["Disabled", "Enabled", "Enabled"]);
}

fn a_sub_path_expression_is_expanded_and_a_memory_volume_is_as_large_as_its_limit(t: &Scope) {
    let node = t.node();
    let main = json!({
        "env": [{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
        "volumeMounts": [{"name": "v", "mountPath": "/v"}, {"name": "v", "mountPath": "/own", "subPathExpr": "by/$(POD)"}],
    });
    let volumes = json!([{"name": "v", "emptyDir": {"medium": "Memory", "sizeLimit": "3Mi"}}]);
    let pod = t.start(&node, pod("parted", IDLE, main, json!({"volumes": volumes})));
    assert_eq!(node.exec(&pod, "echo mine >/own/file; cat /v/by/parted/file"), "mine");
    assert_eq!(node.exec(&pod, "echo $(($(stat -f -c '%b * %S' /v)))"), (3 << 20).to_string());
}

fn a_container_has_the_powers_that_it_asks_for_and_no_others(t: &Scope) {
    let node = t.node();
    let script = "! ip link add spare type bridge || echo links; ! test -e /dev/loop0 || echo devices
                  ! echo 1 >/proc/sys/net/ipv4/ip_forward || echo sysctls";
    for (name, context, powers) in [
        ("plain", json!({}), ""),
        ("capable", json!({"capabilities": {"add": ["NET_ADMIN"]}}), "links"),
        ("privileged", json!({"privileged": true}), "links\ndevices\nsysctls"),
    ] {
        let pod = t.start(&node, pod(name, IDLE, json!({"securityContext": context}), json!({})));
        assert_eq!(node.exec(&pod, script), powers, "{name}");
    }
}

fn the_nodes_settings_give_a_default_seccomp_profile_and_allow_unsafe_sysctls(t: &Scope) {
    let node = t.boot(t.spec().config(json!({"seccompDefault": true, "allowedUnsafeSysctls": ["kernel.msg*"]})));
    let sysctls = json!({"sysctls": [{"name": "kernel.msgmax", "value": "4321"}]});
    let pod_with = |name, context| t.start(&node, pod(name, IDLE, json!({}), json!({"securityContext": context})));
    let plain = pod_with("plain", sysctls);
    let free = pod_with("free", json!({"seccompProfile": {"type": "Unconfined"}}));
    assert_eq!(node.exec(&plain, "cat /proc/sys/kernel/msgmax"), "4321");
    // A count, since the machine may have put a filter of its own on everything.
    let filters = |pod| node.exec(pod, "awk '/^Seccomp_filters/ {print $2}' /proc/1/status").parse::<u32>().unwrap();
    assert!(filters(&plain) > filters(&free));
}

fn strict_groups_leave_out_those_of_the_image(t: &Scope) {
    let node = t.boot(t.spec().recent());
    let image = "registry.test/grouped:1";
    let accounts = layer("mkdir etc; echo clerk:x:5:6::/:/bin/sh >etc/passwd; echo safe:x:9:clerk >etc/group");
    node.import(&Image::layered(image, json!({}), vec![accounts]).archive());
    for (policy, groups) in [("Merge", json!([6, 8, 9])), ("Strict", json!([6, 8]))] {
        let context =
            json!({"runAsUser": 5, "runAsGroup": 6, "supplementalGroups": [8], "supplementalGroupsPolicy": policy});
        let pod = t.start(
            &node,
            pod(&policy.to_lowercase(), IDLE, json!({"image": image}), json!({"securityContext": context})),
        );
        assert_eq!(node.exec(&pod, "echo [$(id -G | xargs -n 1 | sort -n | xargs | tr ' ' ,)]"), groups.to_string());
        let user = &main_status(&pod)["user"]["linux"];
        assert_eq!(
            (&user["uid"], items(&user["supplementalGroups"]).contains(&json!(9))),
            (&json!(5), policy == "Merge")
        );
    }
}

fn the_change_policy_decides_whether_a_claims_files_are_given_to_the_group_again(t: &Scope) {
    let node = t.node();
    let driver = CsiDriver::start(&node, &format!("{}.example", t.namespace()), Staging::PublishesOnly);
    driver.declare(t, json!({"fsGroupPolicy": "File"}));
    let _registrar = driver.register();
    let volume = driver.claim(t, "v", json!({}));
    let file = format!("{}/deep/file", driver.data("v"));
    node.write(&file, "");
    for (name, policy, owner) in
        [("first", "OnRootMismatch", "7 775"), ("trusting", "OnRootMismatch", "0 755"), ("thorough", "Always", "7 775")]
    {
        node.sh(&format!("chgrp 0 {file}; chmod 755 {file}"));
        let spec = json!({"volumes": [volume], "securityContext": {"fsGroup": 7, "fsGroupChangePolicy": policy}});
        let pod = t.start(&node, pod(name, IDLE, scratch(), spec));
        assert_eq!(node.exec(&pod, "stat -c '%g %a' /v/deep/file"), owner, "{name}");
        t.delete(&pod);
    }
}

fn a_pod_that_does_not_tolerate_the_nodes_taint_is_refused(t: &Scope) {
    let node = t.boot(t.spec().flag("--register-with-taints=flooded=yes:NoExecute,crowded=yes:NoSchedule"));
    let tolerant =
        t.start(&node, pod("tolerant", IDLE, json!({}), json!({"tolerations": [{"key": "flooded", "value": "yes"}]})));

    // Or the controller manager would delete the next pod before the node had judged it.
    let version = "admissionregistration.k8s.io/v1";
    let name = t.namespace();
    let object = |kind, spec| {
        t.api().create(&json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}))
    };
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["DELETE"]});
    let own = json!({"matchLabels": {"kubernetes.io/metadata.name": name}});
    let matching = json!({"resourceRules": [rule], "namespaceSelector": own});
    object(
        "ValidatingAdmissionPolicy",
        json!({"matchConstraints": matching, "validations": [{"expression": "false"}]}),
    );
    let binding =
        object("ValidatingAdmissionPolicyBinding", json!({"policyName": name, "validationActions": ["Deny"]}));
    let trial = format!("{}?dryRun=All", path_of(&tolerant));
    until("deletion to be denied", || t.api().request("DELETE", &trial, &Value::Null).unwrap().0 == 422);

    let refused = t.await_phase(&t.assign(&node, idle_pod("intolerant")), "Failed");
    assert_eq!(refused["status"]["reason"], "TaintToleration");
    assert!(node.sandboxes(&refused).is_empty());
    t.delete(&binding);
}

/// A Ready node with a runtime and a runc that offer user namespaces and recursive read-only mounts.
pub fn with_recent_runtime(t: &Scope) -> Arc<Node> {
    let node = t.prepare(t.spec().recent());
    node.kill_runtime();
    // A script, since runc starts itself again from its own folder, where a mount would not be seen.
    node.write("/run/runc", format!("#!/bin/sh\nexec {} \"$@\"\n", quote(tool("runc/bin/runc"))));
    node.sh("chmod +x /run/runc; mount --bind /run/runc $(command -v runc)");
    // A user namespace may mount proc only where one is wholly visible, and the node's has sysctls covered.
    node.sh("mkdir /run/proc; mount -t proc proc /run/proc");
    node.start_runtime();
    node.start_agent();
    t.await_node(&node, "ready", is_ready);
    node
}

fn pods_in_user_namespaces_get_ids_of_their_own(t: &Scope) {
    let node = with_recent_runtime(t);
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
