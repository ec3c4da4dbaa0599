//! Sockets in `plugins_registry/`, with CSI drivers as the plugins.

use std::sync::atomic::Ordering;

use holdfast_proto::registration::PluginInfo;
use holdfast_tests::doubles::{CsiDriver, Fault, Registrar, Script, Staging};
use holdfast_tests::image::sha256;
use holdfast_tests::prelude::*;

suite!(
    a_csi_driver_reaches_the_csinode_the_annotation_and_the_labels,
    a_drivers_limit_is_read_again_as_often_as_its_object_says,
    a_pod_fails_where_its_volume_has_no_room_and_the_limit_is_read_at_once,
    a_driver_is_deregistered_when_its_socket_goes_and_registered_when_it_returns,
    a_socket_in_a_nested_folder_is_found,
    a_socket_from_before_the_start_is_found_and_found_again_after_a_restart,
    a_socket_that_does_not_answer_yet_is_asked_again,
    a_socket_that_hangs_holds_up_no_other,
    a_plugin_of_an_unknown_type_or_version_is_told_why_it_is_refused,
);

fn driver(t: &Scope, node: &std::sync::Arc<Node>) -> CsiDriver {
    CsiDriver::start(node, &format!("{}.example", t.namespace()), Staging::Stages)
}

fn entry(t: &Scope, node: &Node, driver: &CsiDriver) -> Value {
    let csinode = t.api().get(&format!("/apis/storage.k8s.io/v1/csinodes/{}", node.name));
    item(&csinode["spec"]["drivers"], "name", &driver.name).clone()
}

fn await_entry(t: &Scope, node: &Node, driver: &CsiDriver) -> Value {
    find("the driver in the CSINode", || Some(entry(t, node, driver)).filter(Value::is_object))
}

fn annotated_id(node: &Value, driver: &CsiDriver) -> Value {
    let ids = text(&node["metadata"]["annotations"]["csi.volume.kubernetes.io/nodeid"]);
    serde_json::from_str::<Value>(ids).unwrap_or_default()[&driver.name].clone()
}

fn a_csi_driver_reaches_the_csinode_the_annotation_and_the_labels(t: &Scope) {
    let node = t.node();
    let driver = driver(t, &node);
    let registrar = driver.register();
    assert_eq!(registrar.await_verdict(), json!({"registered": true, "error": ""}));
    let id = format!("id-of-{}", node.name);
    let key = format!("{}/shelf", driver.name);
    let expected = json!({"name": driver.name, "nodeID": id, "topologyKeys": [key], "allocatable": {"count": 7}});
    assert_eq!(await_entry(t, &node, &driver), expected);
    t.await_node(&node, "the id and the label", |node| {
        annotated_id(node, &driver) == id && node["metadata"]["labels"][&key] == "top"
    });
}

fn a_drivers_limit_is_read_again_as_often_as_its_object_says(t: &Scope) {
    let node = t.node();
    let driver = driver(t, &node);
    driver.declare(t, json!({"nodeAllocatableUpdatePeriodSeconds": 10}));
    let _registrar = driver.register();
    assert_eq!(await_entry(t, &node, &driver)["allocatable"]["count"], 7);
    driver.limit.store(3, Ordering::Relaxed);
    until("the new limit", || entry(t, &node, &driver)["allocatable"]["count"] == 3);
}

fn a_pod_fails_where_its_volume_has_no_room_and_the_limit_is_read_at_once(t: &Scope) {
    let node = t.node();
    let driver = driver(t, &node);
    driver.declare(t, json!({"attachRequired": true, "nodeAllocatableUpdatePeriodSeconds": 3600}));
    let _registrar = driver.register();
    driver.script.await_call("NodeGetInfo", 2);
    let volumes = json!({"volumes": [driver.claim(t, "ledger", json!({}))]});
    let pod =
        t.assign(&node, pod("late", IDLE, json!({"volumeMounts": [{"name": "ledger", "mountPath": "/l"}]}), volumes));
    let name = sha256(format!("ledger{}{}", driver.name, node.name).as_bytes()).replace("sha256:", "csi-");
    let attachment = json!({"apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": {"name": name}});
    t.await_that(&attachment, "made by the controller", Value::is_object);
    driver.limit.store(2, Ordering::Relaxed);
    let error = json!({"attached": false, "attachError": {"message": "no free slot", "errorCode": 8}});
    t.api().patch(&format!("{}/status", path_of(&attachment)), &json!({"status": error}));
    assert_eq!(t.await_phase(&pod, "Failed")["status"]["reason"], "VolumeAttachmentLimitExceeded");
    until("the new limit", || entry(t, &node, &driver)["allocatable"]["count"] == 2);
}

fn a_driver_is_deregistered_when_its_socket_goes_and_registered_when_it_returns(t: &Scope) {
    let node = t.node();
    let driver = driver(t, &node);
    let registrar = driver.register();
    registrar.await_verdict();
    await_entry(t, &node, &driver);
    drop(registrar);
    until("the driver to leave the CSINode", || entry(t, &node, &driver).is_null());
    t.await_node(&node, "no id", |node| annotated_id(node, &driver).is_null());
    let _upstream = driver.register_with_upstream();
    await_entry(t, &node, &driver);
}

fn a_socket_in_a_nested_folder_is_found(t: &Scope) {
    let node = t.node();
    let driver = driver(t, &node);
    let _registrar = Registrar::start(&node, "vendor/deep/reg.sock", driver.info(), Script::default());
    await_entry(t, &node, &driver);
}

fn a_socket_from_before_the_start_is_found_and_found_again_after_a_restart(t: &Scope) {
    let node = t.prepare(t.spec());
    let driver = driver(t, &node);
    let registrar = driver.register();
    node.start_agent();
    assert_eq!(registrar.await_verdict()["registered"], true);
    node.kill_agent();
    let told = registrar.script.calls("NotifyRegistrationStatus").len();
    node.start_agent();
    assert_eq!(registrar.script.await_call("NotifyRegistrationStatus", told + 1)["registered"], true);
    await_entry(t, &node, &driver);
}

fn faulty_registrar(node: &Node, driver: &CsiDriver, fault: Fault) -> Registrar {
    let script = Script::default();
    script.inject("GetInfo", fault);
    let registrar = Registrar::start(node, &format!("{}.sock", driver.name), driver.info(), script);
    registrar.script.await_call("GetInfo", 1);
    registrar
}

fn a_socket_that_does_not_answer_yet_is_asked_again(t: &Scope) {
    let node = t.node();
    let driver = driver(t, &node);
    let registrar = faulty_registrar(&node, &driver, Fault::Fail);
    registrar.script.await_call("GetInfo", 2);
    assert!(entry(t, &node, &driver).is_null());
    registrar.script.heal("GetInfo");
    await_entry(t, &node, &driver);
}

fn a_socket_that_hangs_holds_up_no_other(t: &Scope) {
    let node = t.node();
    let stuck = driver(t, &node);
    let sound = CsiDriver::start(&node, "sound.example", Staging::Stages);
    let hanging = faulty_registrar(&node, &stuck, Fault::Hang);
    assert_eq!(sound.register().await_verdict()["registered"], true);
    hanging.script.heal("GetInfo");
    await_entry(t, &node, &stuck);
}

fn a_plugin_of_an_unknown_type_or_version_is_told_why_it_is_refused(t: &Scope) {
    let node = t.node();
    let driver = driver(t, &node);
    for (socket, info, cause) in [
        ("odd-type.sock", PluginInfo { r#type: "TeaPlugin".into(), ..driver.info() }, "TeaPlugin"),
        ("old-version.sock", PluginInfo { supported_versions: vec!["0.3.0".into()], ..driver.info() }, "0.3.0"),
    ] {
        let verdict = Registrar::start(&node, socket, info, Script::default()).await_verdict();
        assert!(verdict["registered"] == false && text(&verdict["error"]).contains(cause), "{verdict}");
    }
    assert!(entry(t, &node, &driver).is_null());
}
