//! What a container is given: command, environment, names, limits and log files.

use holdfast_tests::prelude::*;

suite!(
    a_running_pod_has_a_full_status_and_events,
    command_and_args_replace_the_images_own_as_kubernetes_defines,
    variables_expand_in_commands_and_in_later_variables,
    the_environment_comes_from_every_source,
    a_pod_waits_for_a_missing_key_and_names_it,
    services_appear_in_the_environment,
    the_hosts_file_and_hostname_name_the_pod,
    the_resolver_file_follows_the_dns_policy,
    cpu_and_memory_limits_reach_the_cgroup,
    a_container_past_its_memory_limit_is_killed,
    logs_are_where_collectors_look_for_them,
);

/// Runs a pod to its end and returns what `main` printed.
fn printed(t: &Scope, name: &str, main: Value) -> Vec<String> {
    let node = t.node();
    let pod = t.assign(&node, pod(name, "", main, json!({"restartPolicy": "Never"})));
    node.output(&t.await_phase(&pod, "Succeeded"), "main", 0)
}

fn a_running_pod_has_a_full_status_and_events(t: &Scope) {
    let node = t.node();
    let pod = t.start(&node, idle_pod("plain"));
    let (status, main) = (&pod["status"], main_status(&pod));
    assert_eq!(status["phase"], "Running");
    assert_eq!(status["qosClass"], "BestEffort");
    assert_eq!(status["hostIP"], node.ip);
    assert_eq!(status["podIPs"], json!([{"ip": node.pod_ip(&pod).unwrap()}]));
    assert!(status["startTime"].is_string());
    for kind in ["PodScheduled", "PodReadyToStartContainers", "Initialized", "ContainersReady"] {
        assert_eq!(condition(&pod, kind)["status"], "True", "{kind}");
    }
    assert_eq!(main["containerID"], format!("containerd://{}", node.await_running(&pod)));
    assert_eq!(
        json!([main["image"], main["restartCount"], main["started"], main["ready"]]),
        json!([BUSYBOX, 0, true, true])
    );
    assert!(text(&main["imageID"]).contains("sha256:") && main["state"]["running"]["startedAt"].is_string(), "{main}");
    for reason in ["Created", "Started"] {
        let event = t.await_event(&pod, reason);
        assert_eq!(event["involvedObject"]["uid"], pod["metadata"]["uid"]);
        assert_eq!(event["involvedObject"]["fieldPath"], "spec.containers{main}");
        assert_eq!(event["source"]["host"], node.name);
    }
}

fn command_and_args_replace_the_images_own_as_kubernetes_defines(t: &Scope) {
    let image = "registry.test/greeter:1";
    t.node().import(&Image::new(image, json!({"Entrypoint": ["echo", "entry"], "Cmd": ["default"]})).archive());
    // Not a merge, which would drop the null that removes the default command.
    let with_image = |mut fields: Value| {
        fields["image"] = image.into();
        fields
    };
    for (name, fields, line) in [
        ("neither", json!({"command": null}), "entry default"),
        ("args", json!({"command": null, "args": ["given"]}), "entry given"),
        ("command", json!({"command": ["pwd"], "workingDir": "/tmp"}), "/tmp"),
    ] {
        assert_eq!(printed(t, name, with_image(fields)), [line]);
    }
}

fn variables_expand_in_commands_and_in_later_variables(t: &Scope) {
    let env = json!([
        {"name": "EARLY", "value": "$(SHOP)"},
        {"name": "SHOP", "value": "north; 'x'"},
        {"name": "LATE", "value": "in $(SHOP)"},
    ]);
    let args = ["$(LATE)", "$(EARLY)", "$$(SHOP)", "$(MISSING)"];
    let lines = printed(t, "expand", json!({"env": env, "command": ["printf", "%s\n", "$(SHOP)"], "args": args}));
    assert_eq!(lines, ["north; 'x'", "in north; 'x'", "$(SHOP)", "$(SHOP)", "$(MISSING)"]);
}

fn the_environment_comes_from_every_source(t: &Scope) {
    let node = t.node();
    t.create(config_map("settings", json!({"SHOP": "north", "TILLS": "3"})));
    t.create(secret("login", json!({"WORD": "otter"})));
    let from = |name: &str, source: Value| json!({"name": name, "valueFrom": source});
    let field = |name: &str, path: &str| from(name, json!({"fieldRef": {"fieldPath": path}}));
    let main = json!({
        "resources": {"limits": {"memory": "64Mi"}, "requests": {"cpu": "250m"}},
        "envFrom": [
            {"configMapRef": {"name": "settings"}},
            {"prefix": "LOGIN_", "secretRef": {"name": "login"}},
            {"configMapRef": {"name": "absent", "optional": true}},
        ],
        "env": [
            {"name": "TILLS", "value": "4"},
            from("KEY", json!({"configMapKeyRef": {"name": "settings", "key": "TILLS"}})),
            from("SECRET", json!({"secretKeyRef": {"name": "login", "key": "WORD"}})),
            from("ABSENT", json!({"secretKeyRef": {"name": "login", "key": "none", "optional": true}})),
            from("MEMORY", json!({"resourceFieldRef": {"resource": "limits.memory", "divisor": "1Mi"}})),
            from("CPU", json!({"resourceFieldRef": {"resource": "requests.cpu"}})),
            field("POD", "metadata.name"),
            field("TIER", "metadata.labels['tier']"),
            field("NODE", "spec.nodeName"),
            field("HOST_IP", "status.hostIP"),
            field("POD_IP", "status.podIP"),
        ],
    });
    let labels = json!({"metadata": {"labels": {"tier": "front"}}});
    let pod = t.start(&node, merge(pod("env", IDLE, main, json!({})), labels));
    let fixed = node.exec(&pod, "echo $SHOP $TILLS $LOGIN_WORD $KEY $SECRET ${ABSENT-unset} $MEMORY $CPU $POD $TIER");
    assert_eq!(fixed, "north 4 otter 3 otter unset 64 1 env front");
    let placed = format!("{} {} {}", node.name, node.ip, text(&pod["status"]["podIP"]));
    assert_eq!(node.exec(&pod, "echo $NODE $HOST_IP $POD_IP"), placed);
    assert!(!node.agent_log().contains("otter"));
}

fn a_pod_waits_for_a_missing_key_and_names_it(t: &Scope) {
    let node = t.node();
    let settings = t.create(config_map("settings", json!({"other": "x"})));
    let env = json!([{"name": "SHOP", "valueFrom": {"configMapKeyRef": {"name": "settings", "key": "shopname"}}}]);
    let pod = t.assign(&node, pod("patient", IDLE, json!({"env": env}), json!({})));
    t.await_that(&pod, "the key named", |pod| waiting(pod, "message").contains("shopname"));
    t.patch(&settings, json!({"data": {"shopname": "north"}}));
    assert_eq!(node.exec(&t.await_ready(&pod), "echo $SHOP"), "north");
}

fn services_appear_in_the_environment(t: &Scope) {
    let script = "echo $KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT";
    assert_eq!(printed(t, "client", json!({"command": ["sh", "-c", script]})), ["10.203.0.1:443"]);
}

fn the_hosts_file_and_hostname_name_the_pod(t: &Scope) {
    let node = t.node();
    let pod = t.start(&node, idle_pod("named"));
    assert_eq!(node.exec(&pod, "hostname"), "named");
    let hosts = node.exec(&pod, "cat /etc/hosts");
    for entry in [["127.0.0.1", "localhost"], [text(&pod["status"]["podIP"]), "named"]] {
        assert!(hosts.lines().any(|line| line.split_whitespace().eq(entry)), "no {entry:?} in {hosts:?}");
    }
}

fn the_resolver_file_follows_the_dns_policy(t: &Scope) {
    let node = t.node();
    let own = json!({"nameservers": ["10.201.0.253"], "searches": ["own.test"], "options": [{"name": "ndots", "value": "2"}]});
    for (name, spec, lines) in [
        ("default", json!({"dnsPolicy": "Default"}), "nameserver 10.201.0.1\nsearch site.test"),
        (
            "none",
            json!({"dnsPolicy": "None", "dnsConfig": own}),
            "nameserver 10.201.0.253\noptions ndots:2\nsearch own.test",
        ),
    ] {
        assert_eq!(node.exec(&t.start(&node, pod(name, IDLE, json!({}), spec)), "sort /etc/resolv.conf"), lines);
    }
}

fn cpu_and_memory_limits_reach_the_cgroup(t: &Scope) {
    let node = t.node();
    let limits = json!({"resources": {"limits": {"cpu": "500m", "memory": "48Mi"}}});
    let pod = t.start(&node, pod("limited", IDLE, limits, json!({})));
    assert_eq!(pod["status"]["qosClass"], "Guaranteed");
    let read = "cd /sys/fs/cgroup
        [ -e cpu.max ] && set memory.max cpu.max || set memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us
        cat $@ | xargs";
    assert_eq!(node.exec(&pod, read), format!("{} 50000 100000", 48 << 20));
}

fn a_container_past_its_memory_limit_is_killed(t: &Scope) {
    let limits = json!({"resources": {"limits": {"memory": "32Mi"}}});
    // The pause lets the runtime begin to watch the cgroup, or it could miss the cause.
    let script = "sleep 2; exec dd if=/dev/zero of=/dev/null bs=200M count=1";
    let pod = t.assign(&t.node(), pod("greedy", script, limits, json!({"restartPolicy": "Never"})));
    assert_eq!(main_status(&t.await_phase(&pod, "Failed"))["state"]["terminated"]["exitCode"], 137);
}

fn logs_are_where_collectors_look_for_them(t: &Scope) {
    let node = t.node();
    let pod = t.start(&node, pod("talker", &format!("echo out; echo err >&2; {IDLE}"), json!({}), json!({})));
    until("both lines", || node.output(&pod, "main", 0).len() == 2);
    let link = format!("/var/log/containers/talker_{}_main-{}.log", t.namespace(), node.await_running(&pod));
    let log = node.sh(&format!("cat {link}"));
    assert!(log.contains(" stdout F out") && log.contains(" stderr F err"), "{log}");
}
