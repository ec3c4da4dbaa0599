//! `--cloud-provider=external`. The test does what a cloud controller would.

use holdfast_tests::prelude::*;

suite!(
    the_node_waits_tainted_and_leaves_its_addresses_to_the_cloud_controller,
    an_address_that_is_given_is_offered_to_the_cloud_controller,
);

const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
const PROVIDED: &str = "alpha.kubernetes.io/provided-node-ip";

fn taint(node: &Value) -> &Value {
    item(&node["spec"]["taints"], "key", UNINITIALIZED)
}

fn the_node_waits_tainted_and_leaves_its_addresses_to_the_cloud_controller(t: &Scope) {
    let node = t.boot(
        t.spec().flag("--cloud-provider=external").flag("--node-ip=").config(json!({"providerID": "site://rack/7"})),
    );
    let first = t.node_object(&node);
    let host_name = json!({"type": "Hostname", "address": node.name});
    assert_eq!(taint(&first), &json!({"key": UNINITIALIZED, "value": "true", "effect": "NoSchedule"}));
    assert_eq!(first["spec"]["providerID"], "site://rack/7");
    assert_eq!(first["status"]["addresses"], json!([host_name]));
    assert!(first["metadata"]["annotations"][PROVIDED].is_null());

    let early = t.start(&node, idle_pod("early"));
    let theirs =
        json!([{"type": "ExternalIP", "address": "127.0.2.9"}, {"type": "InternalIP", "address": "127.0.2.7"}]);
    t.api().patch(&format!("{}/status", path_of(&first)), &json!({"status": {"addresses": theirs}}));
    t.patch(&first, json!({"spec": {"taints": null}}));
    t.await_that(&early, "the cloud's address", |it| it["status"]["hostIP"] == "127.0.2.7");

    node.configure(|spec| spec.config["maxPods"] = json!(50));
    node.swap_agent(Agent::chosen());
    let after = t.await_node(&node, "a new status", |it| it["status"]["capacity"]["pods"] == "50");
    assert_eq!((&after["status"]["addresses"], taint(&after)), (&theirs, &Value::Null));
    let variable = json!({"name": "HOST", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}});
    let late = t.start(&node, pod("late", IDLE, json!({"env": [variable]}), json!({"hostNetwork": true})));
    assert_eq!((node.exec(&late, "echo $HOST").as_str(), text(&late["status"]["podIP"])), ("127.0.2.7", "127.0.2.7"));
}

fn an_address_that_is_given_is_offered_to_the_cloud_controller(t: &Scope) {
    let node = t.prepare(t.spec().flag("--cloud-provider=external"));
    let ip = node.sh("ip -4 -o address show scope global | awk '{print $4; exit}' | cut -d/ -f1");
    node.configure(|spec| spec.flags.push(format!("--node-ip={ip}")));
    node.start_agent();
    let first = t.await_node(&node, "Ready", is_ready);
    assert_eq!(first["metadata"]["annotations"][PROVIDED], ip);
    let expected = json!([{"type": "InternalIP", "address": ip}, {"type": "Hostname", "address": node.name}]);
    assert_eq!(first["status"]["addresses"], expected);

    node.configure(|spec| spec.flags.retain(|it| !it.starts_with("--cloud-provider")));
    node.swap_agent(Agent::chosen());
    t.await_node(&node, "the annotation to go", |it| it["metadata"]["annotations"][PROVIDED].is_null());
}
