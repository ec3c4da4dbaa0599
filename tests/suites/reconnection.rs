//! The uplink goes in each of the ways that links do, and the node catches up by itself.

use std::time::Duration;

use holdfast_tests::doubles::{CsiDriver, Staging};
use holdfast_tests::prelude::*;
use holdfast_tests::world::{BRIDGE, CLOUD_IP};

use crate::offline::{boot_offline, reconnect};

suite!(; holdfast_only:
    after_a_silent_drop_changes_are_applied_and_status_and_events_catch_up,
    a_link_that_flaps_or_crawls_restarts_nothing_and_still_brings_pods,
    a_node_whose_address_changes_reconnects_and_reports_the_new_one,
    a_deleted_node_registers_again_and_drops_its_pods_but_not_their_data,
);

fn mounting(name: &str, volume: Value) -> Value {
    let main = json!({"volumeMounts": [{"name": volume["name"], "mountPath": "/data"}]});
    pod(name, IDLE, main, json!({"volumes": [volume]}))
}

fn after_a_silent_drop_changes_are_applied_and_status_and_events_catch_up(t: &Scope) {
    let node = t.boot(t.spec());
    let prices = t.create(config_map("prices", json!({"tea": "1"})));
    let reader = t.start(&node, mounting("reader", json!({"name": "prices", "configMap": {"name": "prices"}})));
    let [crashed, deleted] = ["crashed", "deleted"].map(|name| t.start(&node, idle_pod(name)));
    let container = node.running(&reader);

    node.sh(&format!("iptables -A INPUT -s {CLOUD_IP} -j DROP; iptables -A OUTPUT -d {CLOUD_IP} -j DROP"));
    until("the silence to be noticed", || node.logged("waiting for the API server").len() == 1);
    node.kill(&node.await_running(&crashed));
    t.patch(&prices, json!({"data": {"tea": "2"}}));
    t.api().delete(&path_of(&deleted));
    t.api().patch(&format!("/api/v1/nodes/{}", node.name), &json!({"metadata": {"labels": {"aisle": "9"}}}));
    let added = t.assign(&node, pod("added", IDLE, json!({}), json!({"nodeSelector": {"aisle": "9"}})));
    until("the restart", || node.containers(&crashed).len() == 2 && node.running(&crashed).is_some());

    node.sh("iptables -F INPUT; iptables -F OUTPUT");
    t.await_restart(&crashed);
    t.await_ready(&added);
    t.await_that(&deleted, "gone", Value::is_null);
    until("the new price", || node.exec(&reader, "cat /data/tea") == "2");
    until("the event", || t.events(&crashed).iter().any(|it| it["reason"] == "Started" && it["count"] == 2));
    assert_eq!((node.running(&reader), node.logged("waiting for the API server").len()), (container, 1));
}

fn a_link_that_flaps_or_crawls_restarts_nothing_and_still_brings_pods(t: &Scope) {
    let node = t.boot(t.spec());
    let steady = t.start(&node, idle_pod("steady"));
    let container = node.running(&steady);
    let flap = |round: u64| {
        node.set_uplink(false);
        node.run("ss --kill --tcp dport = :6443");
        let pod = t.assign(&node, idle_pod(&format!("flap-{round}")));
        std::thread::sleep(Duration::from_millis(700));
        node.set_uplink(true);
        std::thread::sleep(Duration::from_millis(100 * round));
        pod
    };
    Vec::from_iter((0..6).map(flap)).iter().for_each(|pod| drop(t.await_ready(pod)));

    // A bridge sends frames for a machine that has gone to all of its ports, and other tests' would fill this link.
    sh(&format!("ip link set {} type bridge_slave flood off mcast_flood off", node.name));
    let shaper = "root tbf rate 32kbit burst 4kb latency 5s";
    sh(&format!("tc qdisc add dev {} {shaper}", node.name));
    node.sh(&format!("tc qdisc add dev eth0 {shaper}"));
    node.kill_agent();
    node.start_agent();
    let late = t.assign(&node, idle_pod("late"));
    find_within(Duration::from_secs(240), "a pod over 4 kB/s", || is_ready(&t.current(&late)).then_some(()));
    assert_eq!(node.running(&steady), container);
}

fn a_node_whose_address_changes_reconnects_and_reports_the_new_one(t: &Scope) {
    let node = t.prepare(t.spec().flag("--node-ip="));
    node.write("/etc/hosts", "127.0.0.1 localhost\n");
    node.start_agent();
    let pod = t.start(&node, idle_pod("resident"));
    let container = node.running(&pod);
    let new = node.ip.replace("10.201.0.", "10.204.0.");
    sh(&format!("ip route add {new} dev {BRIDGE}"));
    node.sh(&format!(
        "ip address flush dev eth0; ip address add {new}/32 dev eth0; ip route replace default via {CLOUD_IP} dev eth0 onlink"
    ));
    t.await_node(&node, "its new address", |it| {
        item(&it["status"]["addresses"], "type", "InternalIP")["address"] == *new
    });
    t.await_that(&pod, "its new host", |pod| pod["status"]["hostIP"] == *new && is_ready(pod));
    assert_eq!(node.running(&pod), container);
}

fn a_deleted_node_registers_again_and_drops_its_pods_but_not_their_data(t: &Scope) {
    let node = t.boot(t.spec());
    let name = format!("{}.example", t.namespace());
    let driver = CsiDriver::start(&node, &name, Staging::Stages);
    driver.declare(t, json!({}));
    let registrar = driver.register();
    let dropped = t.start(&node, mounting("dropped", driver.claim(t, "ledger", pinned_to(&node.name))));
    node.exec(&dropped, "echo 42 >/data/total; sync /data/total /data");
    let resident = t.await_ready(&node.add_manifest(&idle_pod("resident")));
    let old = t.node_object(&node)["metadata"]["uid"].clone();

    drop((driver, registrar));
    boot_offline(&node);
    t.api().delete(&format!("/api/v1/nodes/{}", node.name));
    t.api().delete(&format!("{}?gracePeriodSeconds=0", path_of(&dropped)));
    let driver = CsiDriver::start(&node, &name, Staging::Stages);
    let _registrar = driver.register();
    node.await_running(&dropped);

    reconnect(t, &node, &resident);
    let new = t.await_node(&node, "a new Node", |it| is_ready(it) && it["metadata"]["uid"] != old);
    for path in ["coordination.k8s.io/v1/namespaces/kube-node-lease/leases", "storage.k8s.io/v1/csinodes"] {
        let owner =
            || t.api().get(&format!("/apis/{path}/{}", node.name))["metadata"]["ownerReferences"][0]["uid"].clone();
        until(path, || owner() == new["metadata"]["uid"]);
    }
    node.await_no_remains(&dropped);
    assert_eq!(node.read(&format!("{}/total", driver.data("ledger"))), "42\n");
}
