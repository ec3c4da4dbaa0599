//! The Node object, its lease, and the uplink.

use holdfast_tests::doubles::Proxy;
use holdfast_tests::image::architecture;
use holdfast_tests::node::KUBECONFIG;
use holdfast_tests::prelude::*;
use holdfast_tests::world::CLOUD_IP;

suite!(
    the_node_reports_its_capacity_addresses_and_conditions,
    the_node_reports_the_facts_of_its_machine,
    the_node_lists_its_images,
    the_lease_is_owned_by_the_node_and_renewed,
    labels_taints_and_reservations_are_registered,
    ready_follows_the_runtime,
    the_uplink_goes_through_https_proxy,
    the_uplink_goes_through_the_kubeconfigs_proxy_url,
    no_proxy_exempts_the_api_server;
    holdfast_only: the_agent_sets_its_allocator_and_keeps_its_name_and_the_users_tunables,
);

fn the_node_reports_its_capacity_addresses_and_conditions(t: &Scope) {
    let node = t.node();
    let object = t.await_node(&node, "its storage", |node| node["status"]["capacity"]["ephemeral-storage"].is_string());
    let status = &object["status"];
    assert_eq!(status["capacity"]["cpu"], node.sh("getconf _NPROCESSORS_ONLN"));
    assert_eq!(status["capacity"]["memory"], node.sh("awk '/^MemTotal/ { print $2 \"Ki\" }' /proc/meminfo"));
    assert_eq!(status["allocatable"]["cpu"], status["capacity"]["cpu"]);
    assert_eq!(item(&status["addresses"], "type", "InternalIP")["address"], node.ip);
    assert_eq!(item(&status["addresses"], "type", "Hostname")["address"], node.name);
    for pressure in ["MemoryPressure", "DiskPressure", "PIDPressure"] {
        assert_eq!(condition(&object, pressure)["status"], "False", "{pressure}");
    }
    for (label, value) in [("hostname", node.name.as_str()), ("os", "linux"), ("arch", architecture())] {
        assert_eq!(object["metadata"]["labels"][format!("kubernetes.io/{label}")], value);
    }
    assert_eq!(object["metadata"]["annotations"]["volumes.kubernetes.io/controller-managed-attach-detach"], "true");
}

fn the_node_reports_the_facts_of_its_machine(t: &Scope) {
    let node = t.node();
    let facts = &t.node_object(&node)["status"]["nodeInfo"];
    for (fact, script) in [
        ("machineID", "cat /etc/machine-id"),
        ("bootID", "cat /proc/sys/kernel/random/boot_id"),
        ("kernelVersion", "uname -r"),
        ("osImage", ". /etc/os-release; echo $PRETTY_NAME"),
        ("operatingSystem", "echo linux"),
    ] {
        assert_eq!(facts[fact], node.sh(script), "{fact}");
    }
    assert_eq!(facts["architecture"], architecture());
    assert!(text(&facts["kubeletVersion"]).starts_with("v1.37."));
    let runtime = text(&facts["containerRuntimeVersion"]).strip_prefix("containerd://").unwrap();
    assert!(!runtime.is_empty() && node.sh("containerd --version").contains(runtime));
}

fn the_node_lists_its_images(t: &Scope) {
    t.await_node(&t.node(), "busybox among its images", |node| {
        let is_busybox = |image: &Value| items(&image["names"]).contains(&BUSYBOX.into());
        items(&node["status"]["images"]).iter().any(|image| is_busybox(image) && image["sizeBytes"].as_u64() > Some(0))
    });
}

fn the_lease_is_owned_by_the_node_and_renewed(t: &Scope) {
    let node = t.node();
    let name = json!({"namespace": "kube-node-lease", "name": node.name});
    let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": name});
    let lease = t.await_that(&lease, "owned", |lease| lease["metadata"]["ownerReferences"].is_array());
    assert_eq!(lease["metadata"]["ownerReferences"][0]["uid"], t.node_object(&node)["metadata"]["uid"]);
    assert_eq!(lease["spec"]["holderIdentity"], node.name);
    assert_eq!(lease["spec"]["leaseDurationSeconds"], 40);
    let later =
        t.await_that(&lease, "renewed", |it| text(&it["spec"]["renewTime"]) > text(&lease["spec"]["renewTime"]));
    assert_eq!(later["metadata"]["managedFields"], Value::Null);
}

fn labels_taints_and_reservations_are_registered(t: &Scope) {
    let spec = t.spec().flag("--node-labels=site=north").flag("--register-with-taints=edge=yes:NoSchedule");
    let object =
        t.node_object(&t.boot(spec.config(json!({"systemReserved": {"cpu": "250m"}, "providerID": "rack://7"}))));
    assert_eq!(object["metadata"]["labels"]["site"], "north");
    assert_eq!(
        *item(&object["spec"]["taints"], "key", "edge"),
        json!({"key": "edge", "value": "yes", "effect": "NoSchedule"})
    );
    assert_eq!(object["spec"]["providerID"], "rack://7");
    let cores: u32 = text(&object["status"]["capacity"]["cpu"]).parse().unwrap();
    assert_eq!(object["status"]["allocatable"]["cpu"], format!("{}m", cores * 1000 - 250));
}

fn ready_follows_the_runtime(t: &Scope) {
    let node = t.boot(t.spec());
    let survivor = t.start(&node, idle_pod("survivor"));
    let container = node.running(&survivor);
    node.kill_runtime();
    let down = t.await_node(&node, "not Ready", |node| condition(node, "Ready")["status"] == "False");
    assert!(text(&condition(&down, "Ready")["message"]).contains("runtime"), "{down}");
    node.start_runtime();
    t.await_node(&node, "Ready again", is_ready);
    t.start(&node, idle_pod("newcomer"));
    assert_eq!(node.running(&survivor), container);
}

/// Shows the whole uplink to work on a node that can reach the API server only through a proxy.
fn assert_works_behind_a_firewall(t: &Scope, node: &Node, proxy: &Proxy) {
    node.sh("iptables -A OUTPUT -p tcp --dport 6443 -j DROP");
    node.start_agent();
    t.await_node(node, "Ready", is_ready);
    t.start(node, idle_pod("proxied"));
    assert!(proxy.targets().contains(&format!("{CLOUD_IP}:6443")));
}

fn the_uplink_goes_through_https_proxy(t: &Scope) {
    let proxy = Proxy::start();
    let node = t.prepare(t.spec().env("HTTPS_PROXY", &proxy.url()).env("NO_PROXY", "elsewhere.test,10.202.0.0/16"));
    assert_works_behind_a_firewall(t, &node, &proxy);
}

fn the_uplink_goes_through_the_kubeconfigs_proxy_url(t: &Scope) {
    let proxy = Proxy::start();
    let node = t.prepare(t.spec());
    let mut kubeconfig: Value = serde_json::from_str(&node.read(KUBECONFIG)).unwrap();
    kubeconfig["clusters"][0]["cluster"]["proxy-url"] = proxy.url().into();
    node.write(KUBECONFIG, kubeconfig.to_string());
    assert_works_behind_a_firewall(t, &node, &proxy);
}

fn no_proxy_exempts_the_api_server(t: &Scope) {
    let proxy = Proxy::start();
    t.boot(t.spec().env("HTTPS_PROXY", &proxy.url()).env("NO_PROXY", "elsewhere.test,10.201.0.0/24"));
    assert_eq!(proxy.targets(), [""; 0]);
}

fn the_agent_sets_its_allocator_and_keeps_its_name_and_the_users_tunables(t: &Scope) {
    let spec = t.spec().env("GLIBC_TUNABLES", "glibc.malloc.perturb=0").env("PATH", "/opt/double:/usr/sbin:/usr/bin");
    let node = t.prepare(NodeSpec { subcommand: false, ..spec });
    node.write("/opt/double/iptables", "#!/bin/sh\necho $GLIBC_TUNABLES >/run/inherited");
    node.start_agent();
    until("a child with only the user's tunables", || node.read("/run/inherited") == "glibc.malloc.perturb=0\n");
    let read = |file| std::fs::read_to_string(format!("/proc/{}/{file}", node.with_agent(|it| it.pid()))).unwrap();
    assert_eq!(read("comm"), "kubelet\n");
    // The loader may end each setting in place with a null.
    let variables = read("environ").replace('\0', ":");
    assert!(variables.contains("GLIBC_TUNABLES=glibc.malloc.perturb=0:glibc.malloc.tcache_count=0"), "{variables}");
}
