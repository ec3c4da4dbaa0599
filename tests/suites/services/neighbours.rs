//! The rules for Services beside kube-proxy, a firewall, and other shops.

use holdfast_tests::parts::kubernetes;

use super::*;

suite!(; holdfast_only:
    moving_to_and_from_kube_proxy_drops_no_connection_in_its_nftables_mode,
    moving_to_and_from_kube_proxy_drops_no_connection_in_its_iptables_mode,
    it_steps_aside_for_a_network_only_while_that_does_kube_proxys_job,
    rules_that_someone_changes_are_repaired_and_a_saved_ruleset_loads,
    services_outside_the_scope_get_no_rule_and_cost_no_traffic,
    a_missing_role_and_a_bad_selector_are_named_and_turning_it_off_leaves_nothing,
);

fn moving_to_and_from_kube_proxy_drops_no_connection_in_its_nftables_mode(t: &Scope) {
    move_both_ways(t, "nftables");
}

fn moving_to_and_from_kube_proxy_drops_no_connection_in_its_iptables_mode(t: &Scope) {
    move_both_ways(t, "iptables");
}

fn move_both_ways(t: &Scope, mode: &str) {
    let node = boot(t);
    let ticking = format!("nc -ll -p 81 -e sh -c 'while echo tick; do sleep 0.1; done' & {}", serving("echo a"));
    let [first, second, client] =
        [pod("a", &ticking, json!({}), json!({})), named("b"), idle_pod("client")].map(|it| t.start(&node, it));
    let ports = json!([{"name": "web", "port": 80}, {"name": "ticks", "port": 81}]);
    let (_, address) = service(t, "till", json!({"ports": ports}));
    let slice =
        t.create(merge(slice_object("till", "till", Value::Null, json!([endpoint(&first)])), json!({"ports": ports})));
    await_answers(&node, &address, &["a"]);
    let mut calls = Vec::new();
    let mut open_one_and_hear_all = |name: &'static str| {
        node.exec(&client, &format!("(sleep 1d | nc {address} 81 >/tmp/{name}) >/dev/null 2>&1 &"));
        calls.push(name);
        for call in &calls {
            let ticks = || node.try_exec(&client, &format!("wc -l </tmp/{call}")).stdout.trim().parse().unwrap_or(0);
            let before: u32 = ticks();
            until(&format!("the call from {call} to go on"), || ticks() > before + 5);
        }
    };
    open_one_and_hear_all("before");

    let run = |kubeconfig: &std::path::Path| {
        let flags = format!(
            "--kubeconfig={} --proxy-mode={mode} --conntrack-max-per-core=0 --oom-score-adj=0",
            quote(kubeconfig)
        );
        node.spawn("kube-proxy", &["sh", "-c", &format!("exec {} {flags}", quote(kubernetes("kube-proxy")))])
    };
    let proxy = run(&t.cluster().admin);
    until("it to step aside", || verdict(&node).starts_with("ok kube-proxy serves") && rules(&node).is_empty());
    assert_eq!(answers(&node, &address), ["a"]);
    open_one_and_hear_all("during");
    until("kube-proxy to have the health port", || node.sh("ss -Hlntp sport = 10256").contains("kube-proxy"));

    drop(proxy);
    until("it to take over", || verdict(&node) == "ok rules for 2 Services");
    open_one_and_hear_all("after");
    // What kube-proxy has left does not count.
    t.patch(&slice, json!({"endpoints": [endpoint(&second)]}));
    await_answers(&node, &address, &["b"]);
    assert!(!node.sh("nft list tables").contains("kube-proxy"));

    // One that cannot reach the API server never has rules.
    node.sh(&format!("{} --cleanup", quote(kubernetes("kube-proxy"))));
    node.write("/run/astray", std::fs::read_to_string(&t.cluster().admin).unwrap().replace(":6443", ":1"));
    let _proxy = run("/run/astray".as_ref());
    node.sh("nft add table ip news");
    until("it to be noticed", || verdict(&node).ends_with("until kube-proxy has its own"));
    assert_eq!(answers(&node, &address), ["b"]);
}

/// The test machines can run none of these, so each is a process of its name, with the mark that it would leave.
fn it_steps_aside_for_a_network_only_while_that_does_kube_proxys_job(t: &Scope) {
    let node = boot(t);
    node.sh("mount -t tmpfs none /sys/fs/bpf");
    for (name, mark) in [
        ("cilium-agent", "mkdir -p /sys/fs/bpf/cilium/socketlb/links/cgroup/cil_sock4_connect"),
        ("calico-node", "mkdir -p /sys/fs/bpf/tc/globals/cali_v4_nat_fe3"),
        ("kube-router", "ip link add kube-dummy-if type bridge"),
    ] {
        until("its own rules", || verdict(&node) == "ok rules for 1 Service");
        node.write(&format!("/opt/{name}"), "#!/bin/sh\nsleep 1d");
        let _rival = node.spawn(name, &[&format!("/opt/{name}")]);
        // Any change to nftables spares the wait for the next search.
        let is_aside =
            || node.sh("nft 'add table ip news; delete table ip news'").is_empty() && rules(&node).is_empty();
        throughout(3, "it serves beside a network alone", || !is_aside());
        node.sh(mark);
        until("it to step aside", || is_aside() && verdict(&node).starts_with(&format!("ok {name} serves this node")));
    }
}

fn rules_that_someone_changes_are_repaired_and_a_saved_ruleset_loads(t: &Scope) {
    let node = boot(t);
    let till = t.start(&node, named("till"));
    let [(_, address), _] = [("till", "None"), ("sticky", "ClientIP")].map(|(name, affinity)| {
        slice(t, name, json!([endpoint(&till)]));
        service(t, name, json!({"type": "NodePort", "sessionAffinity": affinity}))
    });
    await_answers(&node, &address, &["till"]);
    until("the last Service", || rules(&node).contains("affinity-"));
    let size = || node.run("nft --stateless list table ip holdfast-services").stdout.split_whitespace().count();
    let whole = size();
    // Another program's own tables are no cause.
    node.sh("nft add table ip other");
    throughout(5, "no repair", || node.logged("another program changed").is_empty());
    for harm in [
        "flush ruleset",
        "flush table ip holdfast-services",
        "flush map ip holdfast-services endpoints",
        "insert rule ip holdfast-services output accept",
    ] {
        node.sh(&format!("nft {harm}"));
        until(&format!("the repair after {harm}"), || size() == whole);
    }
    await_answers(&node, &address, &["till"]);
    t.await_event(&t.node_object(&node), "ServiceRulesLost");

    // A firewall that is saved whole must load at the next boot.
    node.kill_agent();
    node.sh("nft list ruleset >/run/saved; nft flush ruleset; nft --file /run/saved");
    assert_eq!(answers(&node, &address), ["till"]);
    node.start_agent();
    until("the agent's own again", || verdict(&node) == "ok rules for 3 Services");
    assert_eq!(answers(&node, &address), ["till"]);
}

fn services_outside_the_scope_get_no_rule_and_cost_no_traffic(t: &Scope) {
    let scope = json!({"labelSelector": format!("shop in ({}, all)", t.namespace())});
    let node = t.prepare(t.spec().own(json!({"services": {"enabled": true, "scope": scope}})));
    t.grant(&node, "dns");
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    let till = t.start(
        &node,
        merge(named("till"), json!({"metadata": {"labels": {"app": "till"}}, "spec": {"enableServiceLinks": false}})),
    );
    let (own, address) = service(t, "till", json!({"selector": {"app": "till"}}));
    t.patch(&own, json!({"metadata": {"labels": {"shop": t.namespace()}}}));
    await_answers(&node, &address, &["till"]);
    assert!(rules(&node).contains("10.203.0.1 . tcp . 443"));

    // Only what the API server sends counts, as the link also has other tests' broadcasts.
    node.sh("nft 'add table ip gauge; add chain ip gauge uplink { type filter hook input priority 0; }; add rule ip gauge uplink tcp sport 6443 counter'");
    let padding = "x".repeat(100_000);
    for shop in 0..10 {
        let metadata = json!({"metadata": {"labels": {"shop": "other"}, "annotations": {"padding": padding}}});
        let name = format!("other-{shop}");
        t.create(merge(service_object(&name, json!({})), metadata.clone()));
        t.create(merge(slice_object(&name, &name, json!({"port": 80}), json!([endpoint(&till)])), metadata));
    }
    t.patch(&own, json!({"metadata": {"labels": {"shop": "other"}}}));
    until("the Service to leave the scope", || verdict(&node) == "ok rules for 1 Service");
    let counted = node.sh("nft list chain ip gauge uplink | grep -o 'bytes [0-9]*'");
    assert!(counted["bytes ".len()..].parse::<usize>().unwrap() < padding.len(), "{counted}");
    sh(&format!("{} -n {} delete services,endpointslices -l shop=other", t.cluster().kubectl(), t.namespace()));
}

fn a_missing_role_and_a_bad_selector_are_named_and_turning_it_off_leaves_nothing(t: &Scope) {
    let node = t.boot(t.spec().own(settings(t)));
    let restart_with = |services: Value| {
        node.configure(|spec| spec.own = merge(settings(t), json!({"services": services})));
        node.kill_agent();
        node.start_agent();
    };
    until("the advice", || verdict(&node).starts_with("failing ") && verdict(&node).ends_with("deploy/dns-role.yaml"));
    assert!(text(&t.await_event(&t.node_object(&node), "ServicesFailed")["message"]).contains("dns-role.yaml"));
    t.grant(&node, "dns");
    service(t, "till", json!({}));
    until("the rules", || verdict(&node) == "ok rules for 2 Services");
    until("them on disk", || node.sh("ls /var/lib/kubelet/holdfast/store/v1/dns 2>/dev/null | wc -l") == "2");

    restart_with(json!({"scope": {"labelSelector": "shop in east"}}));
    until("the selector's fault", || verdict(&node).starts_with("failing services.scope.labelSelector: "));
    assert_eq!(rules(&node).matches(" : goto ").count(), 2);

    restart_with(json!({"enabled": false, "scope": null}));
    until("no table", || !node.sh("nft list tables").contains("holdfast-services"));
    assert_eq!(node.sh("ss -Hlnt sport = 10256"), "");
}
