//! Pods on the bundled network plugins alone.

use holdfast_tests::prelude::*;

use crate::offline::boot_offline;

suite!(; holdfast_only:
    with_no_plugin_installed_a_pod_and_its_host_port_outlast_an_offline_power_cut,
    the_kubelet_runs_a_pod_on_them,
);

fn till() -> Value {
    pod("till", &serving("echo open"), json!({"ports": [{"containerPort": 80, "hostPort": 8080}]}), json!({}))
}

#[track_caller]
fn await_pages(node: &Node, pod: &Value) {
    for address in [text(&pod["status"]["podIP"]), &format!("{}:8080", node.ip)] {
        until(address, || node.fetch(address).as_deref() == Some("open"));
    }
}

fn with_no_plugin_installed_a_pod_and_its_host_port_outlast_an_offline_power_cut(t: &Scope) {
    let node = t.prepare(t.spec());
    node.sh("rm /opt/cni/bin/*; sync -f /var");
    node.start_agent();
    let pod = t.start(&node, till());
    await_pages(&node, &pod);
    boot_offline(&node);
    await_pages(&node, &pod);
    node.set_uplink(true);
    assert!(node.sh("nft list ruleset").contains("8080"));
    t.delete(&pod);
    node.await_no_remains(&pod);
    assert!(!node.sh("nft list ruleset").contains("8080"));
}

fn the_kubelet_runs_a_pod_on_them(t: &Scope) {
    let node = t.prepare(NodeSpec { agent: Agent::Kubelet, ..t.spec() });
    let ours = quote(Agent::chosen().program().with_file_name("holdfast-cni"));
    node.sh(&format!(
        "cd /opt/cni/bin; rm *; for name in bridge host-local portmap loopback; do ln -s {ours} $name; done"
    ));
    node.start_agent();
    let pod = t.start(&node, till());
    await_pages(&node, &pod);
    t.delete(&pod);
    until("its rule to go", || !node.sh("nft list ruleset").contains("8080"));
}
