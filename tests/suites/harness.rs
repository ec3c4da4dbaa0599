//! The harness can do what other suites rely on.

use holdfast_tests::prelude::*;

suite!(
    pods_on_two_nodes_reach_each_other,
    the_kubelet_can_take_the_agents_place_on_a_live_node,
    a_cut_uplink_stops_traffic_and_leaves_pods_running,
    a_power_cut_loses_unsynced_writes_and_keeps_synced_ones,
);

fn pods_on_two_nodes_reach_each_other(t: &Scope) {
    let near = t.node();
    let far = t.boot(t.spec());
    let server = t.start(&far, pod("server", &serving("echo from afar"), json!({}), json!({})));
    let client = t.start(&near, idle_pod("client"));
    let fetch = format!("wget -qO- {}", text(&server["status"]["podIP"]));
    until("the page", || near.try_exec(&client, &fetch).stdout == "from afar\n");
    assert!(near.sandboxes(&server).is_empty(), "the nodes share a runtime");
}

fn the_kubelet_can_take_the_agents_place_on_a_live_node(t: &Scope) {
    let node = t.boot(t.spec());
    node.swap_agent(Agent::Kubelet);
    t.start(&node, idle_pod("after"));
    let running = std::fs::read_link(format!("/proc/{}/exe", node.with_agent(|agent| agent.pid()))).unwrap();
    assert_eq!(running, Agent::Kubelet.program().canonicalize().unwrap());
}

fn a_cut_uplink_stops_traffic_and_leaves_pods_running(t: &Scope) {
    let node = t.boot(t.spec());
    let site = t.start(&node, pod("site", &serving("echo here"), json!({}), json!({})));
    let container = node.running(&site);
    node.set_uplink(false);
    let late = t.assign(&node, idle_pod("late"));
    throughout(4, "the node has not heard of the new pod", || node.sandboxes(&late).is_empty());
    assert_eq!(node.fetch(text(&site["status"]["podIP"])).as_deref(), Some("here"));
    node.set_uplink(true);
    t.await_ready(&late);
    assert_eq!(node.running(&site), container);
}

fn a_power_cut_loses_unsynced_writes_and_keeps_synced_ones(t: &Scope) {
    let node = t.standalone(t.spec());
    let boot = node.sh("cat /proc/sys/kernel/random/boot_id");
    node.sh("echo kept >/var/synced; echo old >/var/changed; sync -f /var; echo new >>/var/changed; : >/run/mark");
    node.cut_power();
    node.power_on();
    assert_eq!(node.read("/var/synced"), "kept\n");
    assert_eq!(node.read("/var/changed"), "old\n");
    assert!(!node.path("/run/mark").exists());
    assert_ne!(node.sh("cat /proc/sys/kernel/random/boot_id"), boot);

    node.start_runtime();
    node.start_agent();
    node.await_running(&node.add_manifest(&idle_pod("reborn")));
}
