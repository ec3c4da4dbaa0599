//! Device plugins.

use std::sync::Arc;

use holdfast_proto::device::{CdiDevice, ContainerAllocateResponse, DeviceSpec, Mount};
use holdfast_tests::doubles::{DevicePlugin, Fault, Offer};
use holdfast_tests::prelude::*;

suite!(
    capacity_follows_the_devices_and_allocatable_their_health,
    a_plugin_can_register_through_the_registry_folder,
    a_registration_with_a_wrong_version_or_name_is_refused,
    a_container_gets_the_variables_mounts_and_devices_that_allocate_names,
    a_container_gets_the_cdi_devices_that_allocate_names,
    the_plugins_preference_is_followed_and_no_device_is_given_twice,
    an_unhealthy_device_is_not_given_and_a_freed_one_is,
    a_pods_status_follows_the_health_of_its_devices,
    no_container_starts_until_pre_start_succeeds,
    assignments_survive_a_restart_of_the_agent;
    holdfast_only:
    a_container_whose_device_has_gone_gets_another_at_its_next_start,
);

fn await_counts(t: &Scope, node: &Node, resource: &str, capacity: usize, allocatable: usize) {
    t.await_node(node, &format!("{allocatable} of {capacity} {resource}"), |node| {
        let count = |kind: &str| text(&node["status"][kind][resource]).parse();
        count("capacity") == Ok(capacity) && count("allocatable") == Ok(allocatable)
    });
}

fn resource(t: &Scope) -> String {
    format!("{}.example/sensor", t.namespace())
}

fn registered(t: &Scope, node: &Arc<Node>, offer: Offer) -> DevicePlugin {
    let count = offer.devices.len();
    let plugin = DevicePlugin::start(node, &resource(t), offer);
    plugin.register("v1beta1").unwrap();
    await_counts(t, node, &plugin.resource, count, count);
    plugin
}

fn wanting(t: &Scope, name: &str, count: u32) -> Value {
    pod(name, IDLE, json!({"resources": {"limits": {resource(t): count}}}), json!({}))
}

fn devices_of(node: &Node, pod: &Value) -> String {
    node.exec(pod, "echo $DEVICES")
}

fn capacity_follows_the_devices_and_allocatable_their_health(t: &Scope) {
    let node = t.node();
    let plugin = registered(t, &node, Offer::of(&["a", "b", "c"]));
    plugin.set_healthy("b", false);
    await_counts(t, &node, &resource(t), 3, 2);
    plugin.set_healthy("b", true);
    await_counts(t, &node, &resource(t), 3, 3);
    drop(plugin);
    t.await_node(&node, "none allocatable", |node| node["status"]["allocatable"][resource(t)] == "0");
    registered(t, &node, Offer::of(&["a", "d"]));
}

fn a_plugin_can_register_through_the_registry_folder(t: &Scope) {
    let node = t.node();
    let plugin = DevicePlugin::start(&node, &resource(t), Offer::of(&["a"]));
    let registrar = plugin.register_through_folder();
    assert_eq!(registrar.await_verdict()["registered"], true);
    await_counts(t, &node, &resource(t), 1, 1);
    assert_eq!(devices_of(&node, &t.start(&node, wanting(t, "user", 1))), "a");
}

fn a_registration_with_a_wrong_version_or_name_is_refused(t: &Scope) {
    let node = t.node();
    for (name, version, cause) in
        [(&*resource(t), "v0", "v0"), ("kubernetes.io/sensor", "v1beta1", "kubernetes.io/sensor")]
    {
        let refusal = DevicePlugin::start(&node, name, Offer::of(&["a"])).register(version).unwrap_err();
        assert!(refusal.message().contains(cause), "{refusal}");
    }
}

fn a_container_gets_the_variables_mounts_and_devices_that_allocate_names(t: &Scope) {
    let node = t.node();
    node.write("/var/lib/sensor/table", "calibrated");
    let grant = ContainerAllocateResponse {
        mounts: vec![Mount { host_path: "/var/lib/sensor".into(), container_path: "/sensor".into(), read_only: true }],
        devices: vec![DeviceSpec {
            host_path: "/dev/zero".into(),
            container_path: "/dev/sensor".into(),
            permissions: "r".into(),
        }],
        ..Default::default()
    };
    let plugin = registered(t, &node, Offer { grant, ..Offer::of(&["a", "b"]) });
    let pod = t.start(&node, wanting(t, "user", 2));
    assert_eq!(
        node.exec(&pod, "echo $DEVICES $(cat /sensor/table) $(stat -c %t:%T /dev/sensor)"),
        "a,b calibrated 1:5"
    );
    assert!(node.try_exec(&pod, "touch /sensor/new").stderr.contains("Read-only"));
    assert_eq!(plugin.script.calls("Allocate"), [json!(["a", "b"])]);
    assert_eq!(plugin.script.order(&["GetPreferredAllocation", "PreStartContainer"]), [""; 0]);
}

fn a_container_gets_the_cdi_devices_that_allocate_names(t: &Scope) {
    let node = t.prepare(NodeSpec { runtime: Runtime::V2, ..t.spec() });
    let devices = json!([{"name": "left", "containerEdits": {"env": ["LENS=left"]}}]);
    node.write(
        "/etc/cdi/lens.json",
        json!({"cdiVersion": "0.5.0", "kind": "optics.example/lens", "devices": devices}).to_string(),
    );
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    let cdi_devices = vec![CdiDevice { name: "optics.example/lens=left".into() }];
    let grant = ContainerAllocateResponse { cdi_devices, ..Default::default() };
    let _plugin = registered(t, &node, Offer { grant, ..Offer::of(&["a"]) });
    assert_eq!(node.exec(&t.start(&node, wanting(t, "user", 1)), "echo $LENS"), "left");
}

fn the_plugins_preference_is_followed_and_no_device_is_given_twice(t: &Scope) {
    let node = t.node();
    let plugin =
        registered(t, &node, Offer { preferred: vec!["d", "b", "e"], ..Offer::of(&["a", "b", "c", "d", "e"]) });
    assert_eq!(devices_of(&node, &t.start(&node, wanting(t, "first", 2))), "b,d");
    assert_eq!(devices_of(&node, &t.start(&node, wanting(t, "second", 1))), "e");
    assert_eq!(plugin.script.await_call("GetPreferredAllocation", 2), json!({"free": ["a", "c", "e"], "size": 1}));
}

fn an_unhealthy_device_is_not_given_and_a_freed_one_is(t: &Scope) {
    let node = t.node();
    let plugin = registered(t, &node, Offer::of(&["a", "b"]));
    plugin.set_healthy("a", false);
    await_counts(t, &node, &resource(t), 2, 1);
    for name in ["first", "second"] {
        let pod = t.start(&node, wanting(t, name, 1));
        assert_eq!(devices_of(&node, &pod), "b");
        t.delete(&pod);
    }
}

fn a_pods_status_follows_the_health_of_its_devices(t: &Scope) {
    let node = t.node();
    let plugin = registered(t, &node, Offer::of(&["a"]));
    let pod = t.start(&node, wanting(t, "user", 1));
    for (is_healthy, health) in [(true, "Healthy"), (false, "Unhealthy"), (true, "Healthy")] {
        plugin.set_healthy("a", is_healthy);
        let expected = json!([{"name": resource(t), "resources": [{"resourceID": "a", "health": health}]}]);
        t.await_that(&pod, health, |pod| pod["status"]["containerStatuses"][0]["allocatedResourcesStatus"] == expected);
    }
}

fn no_container_starts_until_pre_start_succeeds(t: &Scope) {
    let node = t.node();
    let plugin = registered(t, &node, Offer { pre_start: true, ..Offer::of(&["a"]) });
    plugin.script.inject("PreStartContainer", Fault::Fail);
    let pod = t.assign(&node, wanting(t, "user", 1));
    assert_eq!(plugin.script.await_call("PreStartContainer", 1), json!(["a"]));
    t.await_that(&pod, "the cause", |pod| waiting(pod, "message").contains("failing on request"));
    assert_eq!(node.running(&pod), None);
    plugin.script.heal("PreStartContainer");
    t.await_ready(&pod);
}

fn assignments_survive_a_restart_of_the_agent(t: &Scope) {
    let node = t.boot(t.spec());
    let offer = Offer { preferred: vec!["b", "c", "a"], ..Offer::of(&["a", "b", "c"]) };
    let plugin = registered(t, &node, offer.clone());
    let first = t.start(&node, wanting(t, "first", 1));
    let container = node.await_running(&first);

    node.kill_agent();
    node.start_agent();
    // Some plugins learn of a restart only from this.
    until("the plugin's socket to be removed", || {
        node.sh("ls /var/lib/kubelet/device-plugins | grep -c sensor || true") == "0"
    });
    drop(plugin);
    let plugin = registered(t, &node, offer);
    plugin.set_healthy("a", false);
    await_counts(t, &node, &resource(t), 3, 2);
    assert_eq!(devices_of(&node, &t.start(&node, wanting(t, "second", 1))), "c");
    assert_eq!(node.running(&first).as_ref(), Some(&container));

    node.kill(&container);
    t.await_restart(&first);
    assert_eq!(devices_of(&node, &first), "b");
}

fn a_container_whose_device_has_gone_gets_another_at_its_next_start(t: &Scope) {
    let node = t.node();
    let plugin = registered(t, &node, Offer::of(&["a"]));
    let pod = t.start(&node, wanting(t, "user", 1));
    drop(plugin);
    let _plugin = registered(t, &node, Offer::of(&["b", "c"]));
    assert_eq!(devices_of(&node, &pod), "a");
    node.kill(&node.await_running(&pod));
    assert_eq!(devices_of(&node, &t.await_restart(&pod)), "b");
}
