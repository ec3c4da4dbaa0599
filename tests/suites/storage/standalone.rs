//! Persistent volumes with no control plane.

use holdfast_tests::doubles::{CsiDriver, Fault, Staging};
use holdfast_tests::parts::checkout;
use holdfast_tests::prelude::*;

use super::{boot_offline, declare, read, using, write};
use crate::csi_driver::rig::Rig;

suite!(; holdfast_only:
    the_node_attaches_and_detaches_through_the_driver_within_its_limit,
    a_claim_of_the_shipped_class_gets_a_volume_that_outlasts_its_pod_and_the_power,
);

const ATTACH: &str = "ControllerPublishVolume";
const DETACH: &str = "ControllerUnpublishVolume";
const UNSTAGE: &str = "NodeUnstageVolume";

fn put(node: &Node, name: &str, documents: &[Value]) {
    node.write(
        &format!("{MANIFESTS}/{name}.yaml"),
        Vec::from_iter(documents.iter().map(Value::to_string)).join("\n---\n"),
    );
}

fn the_node_attaches_and_detaches_through_the_driver_within_its_limit(t: &Scope) {
    let node = t.standalone(t.spec());
    let driver = CsiDriver::start(&node, "disk.example", Staging::Stages);
    let _registrar = driver.register();
    let declared = Vec::from_iter(
        (0..8)
            .map(|it| format!("v{it}"))
            .map(|name| declare("pv", &name, json!({"csi": {"driver": driver.name, "volumeHandle": name}}))),
    );
    let entries = Vec::from_iter(declared.iter().map(|it| it[2].clone()));
    put(&node, "storage", &Vec::from_iter(declared.iter().flat_map(|it| it[..2].to_vec())));
    node.start_agent();
    node.await_running(&node.add_manifest(&using("seven", &entries[..7], json!({}))));
    assert_eq!(driver.script.await_call(ATTACH, 1)["node"], format!("id-of-{}", node.name));
    for call in [driver.script.calls("NodeStageVolume"), driver.script.calls("NodePublishVolume")].concat() {
        assert_eq!(call["publishContext"], json!({"bay": call["volume"]}));
    }
    let eighth = node.add_manifest(&using("eighth", &entries[7..], json!({})));
    until("the limit to be named", || !node.logged("at most 7 volumes").is_empty());

    // A volume that is still staged is not detached, and a new agent knows what the old one attached.
    driver.script.inject(UNSTAGE, Fault::Fail);
    node.sh(&format!("rm {MANIFESTS}/seven.yaml"));
    driver.script.await_call(UNSTAGE, 8);
    node.kill_agent();
    assert_eq!([ATTACH, DETACH].map(|it| driver.script.calls(it).len()), [7, 0]);
    driver.script.heal(UNSTAGE);
    node.start_agent();
    node.await_running(&eighth);
    driver.script.await_call(DETACH, 7);
    assert!(driver.script.calls(DETACH).iter().all(|call| call["volume"] != "v7"));
}

fn a_claim_of_the_shipped_class_gets_a_volume_that_outlasts_its_pod_and_the_power(t: &Scope) {
    let node = t.standalone(t.spec());
    let mut rig = Rig::on(&node, "csi.holdfast.local", &[]);
    let _registrar = rig.registrar(&[]);
    node.write(&format!("{MANIFESTS}/class.yaml"), std::fs::read(checkout("deploy/csi/class.yaml")).unwrap());
    let [_, claim, entry] = declare("", "data", json!({}));
    let manifest = |size: &str| {
        let spec =
            json!({"volumeName": null, "storageClassName": "holdfast", "resources": {"requests": {"storage": size}}});
        [merge(claim.clone(), json!({"spec": spec})), using("till", std::slice::from_ref(&entry), json!({}))]
    };
    put(&node, "till", &manifest("16Mi"));
    node.sh(&format!("sync -f {MANIFESTS}"));
    node.start_agent();
    let pod = node.static_pod("till");
    write(&node, &pod, "data");
    boot_offline(&node, || ());
    rig.start();
    let _registrar = rig.registrar(&[]);
    assert_eq!(read(&node, &pod, "data"), "data");
    node.sh(&format!("rm {MANIFESTS}/till.yaml"));
    until("the volume to be unmounted", || rig.devices().is_empty());
    put(&node, "till", &manifest("32Mi"));
    assert_eq!((read(&node, &pod, "data"), rig.volumes().len()), ("data".into(), 1));
}
