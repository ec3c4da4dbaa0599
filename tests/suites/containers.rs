//! What a container is given: command, environment, names, limits and log files.

use holdfast_tests::addons::{CLUSTER_DNS, with_cluster_dns};
use holdfast_tests::node::NETWORK_FILE;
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
    the_clusters_resolver_and_domain_reach_the_pods_that_ask_for_them,
    a_dual_stack_pod_has_both_addresses_with_ipv4_first,
    a_dual_stack_pod_has_both_addresses_with_ipv6_first,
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
    let status = &pod["status"];
    let main = main_status(&pod);
    assert_eq!(status["phase"], "Running");
    assert_eq!(status["qosClass"], "BestEffort");
    assert_eq!(status["hostIP"], node.ip);
    assert_eq!(status["podIPs"], json!([{"ip": node.pod_ip(&pod).unwrap()}]));
    assert!(status["startTime"].is_string());
    for kind in ["PodScheduled", "PodReadyToStartContainers", "Initialized", "ContainersReady"] {
        assert_eq!(condition(&pod, kind)["status"], "True", "{kind}");
    }
    assert_eq!(main["containerID"], format!("{}://{}", Runtime::chosen().name(), node.await_running(&pod)));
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

    let spec = json!({"ports": [{"name": "web", "port": 8000}]});
    let service =
        t.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "back-office"}, "spec": spec}));
    let script = json!({"command": ["sh", "-c", "echo ${BACK_OFFICE_PORT-none} ${BACK_OFFICE_SERVICE_PORT_WEB-none}"]});
    // The node hears of the Service and of the pod through different watches.
    let mut names = 1..;
    let expected = format!("tcp://{}:8000 8000", text(&service["spec"]["clusterIP"]));
    until("the Service's variables", || {
        printed(t, &format!("linked-{}", names.next().unwrap()), script.clone()) == [&*expected]
    });
    let unlinked = pod("unlinked", "", script, json!({"restartPolicy": "Never", "enableServiceLinks": false}));
    assert_eq!(t.node().output(&t.await_phase(&t.assign(&t.node(), unlinked), "Succeeded"), "main", 0), ["none none"]);
}

fn the_hosts_file_and_hostname_name_the_pod(t: &Scope) {
    let node = t.node();
    let pod = t.start(&node, idle_pod("named"));
    assert_eq!(node.exec(&pod, "hostname"), "named");
    assert_hosts(&node, &pod, &["127.0.0.1 localhost", &format!("{} named", text(&pod["status"]["podIP"]))]);
}

#[track_caller]
fn assert_hosts(node: &Node, pod: &Value, entries: &[&str]) {
    let hosts = node.exec(pod, "cat /etc/hosts");
    for entry in entries {
        assert!(hosts.lines().any(|line| line.split_whitespace().eq(entry.split(' '))), "no {entry:?} in {hosts:?}");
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

fn the_clusters_resolver_and_domain_reach_the_pods_that_ask_for_them(t: &Scope) {
    let node = t.boot(with_cluster_dns(t.spec()));
    let namespace = t.namespace();
    let start = |name, spec| t.start(&node, pod(name, IDLE, json!({}), spec));
    let search = format!("{namespace}.svc.cluster.local svc.cluster.local cluster.local site.test");
    let clusters = format!("nameserver {CLUSTER_DNS}\noptions ndots:5\nsearch {search}");
    for (name, spec, lines) in [
        ("first", json!({"dnsPolicy": "ClusterFirst"}), &*clusters),
        ("host", json!({"dnsPolicy": "ClusterFirst", "hostNetwork": true}), "nameserver 10.201.0.1\nsearch site.test"),
        ("both", json!({"dnsPolicy": "ClusterFirstWithHostNet", "hostNetwork": true}), &clusters),
    ] {
        assert_eq!(node.exec(&start(name, spec), "sort /etc/resolv.conf"), lines, "{name}");
    }

    let aliases = json!([{"ip": "10.201.0.252", "hostnames": ["printer", "scales"]}]);
    let spec = json!({"hostname": "till", "subdomain": "shop", "hostAliases": aliases});
    let full = format!("till.shop.{namespace}.svc.cluster.local");
    let short = start("short", spec.clone());
    assert_eq!(node.exec(&short, "hostname"), "till");
    assert_hosts(
        &node,
        &short,
        &[&format!("{} {full} till", text(&short["status"]["podIP"])), "10.201.0.252 printer scales"],
    );
    assert_eq!(node.exec(&start("full", merge(spec, json!({"setHostnameAsFQDN": true}))), "hostname"), full);
}

fn a_dual_stack_pod_has_both_addresses_with_ipv4_first(t: &Scope) {
    run_dual_stack(t, [0, 1]);
}

fn a_dual_stack_pod_has_both_addresses_with_ipv6_first(t: &Scope) {
    run_dual_stack(t, [1, 0]);
}

/// The node's addresses give the order of the families, whatever order the network plugin has.
fn run_dual_stack(t: &Scope, order: [usize; 2]) {
    let node = t.prepare(t.spec());
    let host_ips = order.map(|family| [&node.ip, "fd00:201::2"][family]);
    node.sh("ip address add fd00:201::2/128 dev eth0 nodad");
    let mut network = node.network();
    network["plugins"][0]["ipam"]["ranges"].as_array_mut().unwrap().push(json!([{"subnet": "fd00:202::/64"}]));
    node.write(NETWORK_FILE, network.to_string());
    node.kill_runtime();
    node.start_runtime();
    node.configure(|spec| spec.flags.push(format!("--node-ip={}", host_ips.join(","))));
    node.start_agent();
    let listed = t.await_node(&node, "Ready", is_ready);
    let internal = items(&listed["status"]["addresses"]).iter().filter(|it| it["type"] == "InternalIP");
    assert_eq!(internal.map(|it| text(&it["address"])).collect::<Vec<_>>(), host_ips);

    let fields = ["podIP", "podIPs", "hostIP", "hostIPs"];
    let env =
        fields.map(|name| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": format!("status.{name}")}}}));
    let assert_has = |pod: &Value, pod_ips: [&str; 2]| {
        let list = |ips: [&str; 2]| json!(ips.map(|ip| json!({"ip": ip})));
        let expected = [json!(pod_ips[0]), list(pod_ips), json!(host_ips[0]), list(host_ips)];
        assert_eq!(fields.map(|name| pod["status"][name].clone()), expected);
        let expected = [pod_ips[0], &pod_ips.join(","), host_ips[0], &host_ips.join(",")];
        assert_eq!(node.exec(pod, "echo $podIP $podIPs $hostIP $hostIPs"), expected.join(" "));
    };
    assert_has(&t.start(&node, pod("host", IDLE, json!({"env": env}), json!({"hostNetwork": true}))), host_ips);

    let probe = json!({"httpGet": {"port": 80}, "periodSeconds": 1, "timeoutSeconds": 20});
    let pod =
        t.start(&node, pod("dual", &serving("echo page"), json!({"env": env, "readinessProbe": probe}), json!({})));
    let real = [4, 6].map(|family| {
        node.exec(&pod, &format!("ip -o -{family} address show dev eth0 scope global | awk -F '[ /]+' '{{print $4}}'"))
    });
    assert_has(&pod, order.map(|family| real[family].as_str()));
    assert_hosts(&node, &pod, &[&format!("{} dual", real[0]), &format!("{} dual", real[1])]);
    for address in [real[0].clone(), format!("[{}]", real[1])] {
        until(&address, || node.fetch(&address).as_deref() == Some("page"));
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
