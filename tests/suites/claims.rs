//! Claims on CSI volumes.

use std::sync::Arc;

use holdfast_tests::doubles::{CsiDriver, Fault, Registrar, Staging};
use holdfast_tests::image::sha256;
use holdfast_tests::prelude::*;

suite!(
    a_volume_is_staged_once_for_two_pods_and_unstaged_after_the_last,
    a_driver_that_does_not_stage_only_publishes,
    the_driver_gets_secrets_attributes_options_and_the_pods_identity,
    a_volume_waits_for_its_attachment_and_is_in_use_until_unstaged,
    a_pod_waits_for_a_driver_that_comes_late,
    a_failing_call_is_retried_with_back_off,
    a_hanging_call_is_not_doubled_and_holds_up_no_other_volume,
    a_pod_whose_unpublish_fails_keeps_its_data_and_goes_once_it_succeeds,
    a_restarted_agent_unmounts_what_a_pod_deleted_meanwhile_left,
);

const STAGE: &str = "NodeStageVolume";
const PUBLISH: &str = "NodePublishVolume";
const UNPUBLISH: &str = "NodeUnpublishVolume";
const UNSTAGE: &str = "NodeUnstageVolume";
const ALL: [&str; 4] = [STAGE, PUBLISH, UNPUBLISH, UNSTAGE];

fn driver(t: &Scope, node: &Arc<Node>, staging: Staging, spec: Value) -> (CsiDriver, Registrar) {
    let driver = CsiDriver::start(node, &format!("{}.example", t.namespace()), staging);
    driver.declare(t, spec);
    let registrar = driver.register();
    registrar.await_verdict();
    (driver, registrar)
}

fn using(name: &str, volume: &Value) -> Value {
    let mounts = json!({"volumeMounts": [{"name": volume["name"], "mountPath": "/data"}]});
    pod(name, IDLE, mounts, json!({"volumes": [volume]}))
}

/// Deletes a volume's last pod while its driver is still there to unmount it.
fn finish(t: &Scope, node: &Node, driver: &CsiDriver, pod: &Value) {
    t.delete(pod);
    until("the driver's mounts to go", || node.mounts(&driver.name).is_empty());
}

fn a_volume_is_staged_once_for_two_pods_and_unstaged_after_the_last(t: &Scope) {
    let node = t.node();
    let (driver, _registrar) = driver(t, &node, Staging::Stages, json!({}));
    let volume = driver.claim(t, "ledger", json!({}));
    let [writer, reader] = ["writer", "reader"].map(|name| t.start(&node, using(name, &volume)));
    node.exec(&writer, "echo sold >/data/entry");
    t.delete(&writer);
    assert_eq!(node.exec(&reader, "cat /data/entry"), "sold");
    assert_eq!(driver.script.calls(UNSTAGE).len(), 0);
    finish(t, &node, &driver, &reader);
    assert_eq!(driver.script.order(&[UNPUBLISH, UNSTAGE]), [UNPUBLISH, UNPUBLISH, UNSTAGE]);
    assert_eq!(node.read(&format!("{}/entry", driver.data("ledger"))), "sold\n");
    assert_eq!(driver.script.order(&[STAGE, PUBLISH]), [STAGE, PUBLISH, PUBLISH]);

    let root = "/var/lib/kubelet";
    let handle = sha256(b"ledger").replace("sha256:", "");
    let publish = driver.script.await_call(PUBLISH, 1);
    assert_eq!(publish["staging"], format!("{root}/plugins/kubernetes.io/csi/{}/{handle}/globalmount", driver.name));
    let uid = text(&writer["metadata"]["uid"]);
    assert_eq!(
        publish["target"],
        format!("{root}/pods/{uid}/volumes/kubernetes.io~csi/{}-ledger/mount", t.namespace())
    );
}

fn a_driver_that_does_not_stage_only_publishes(t: &Scope) {
    let node = t.node();
    let (driver, _registrar) = driver(t, &node, Staging::PublishesOnly, json!({}));
    let volume = merge(driver.claim(t, "ledger", json!({})), json!({"persistentVolumeClaim": {"readOnly": true}}));
    node.write(&format!("{}/entry", driver.data("ledger")), "sold");
    let pod = t.start(&node, using("reader", &volume));
    assert_eq!(node.exec(&pod, "cat /data/entry"), "sold");
    assert!(node.try_exec(&pod, "touch /data/new").stderr.contains("Read-only"));
    finish(t, &node, &driver, &pod);
    assert_eq!(driver.script.order(&ALL), [PUBLISH, UNPUBLISH]);
    let publish = driver.script.await_call(PUBLISH, 1);
    assert_eq!(json!([publish["staging"], publish["readOnly"]]), json!(["", true]));
}

fn the_driver_gets_secrets_attributes_options_and_the_pods_identity(t: &Scope) {
    let node = t.node();
    let (driver, _registrar) = driver(t, &node, Staging::Stages, json!({"podInfoOnMount": true}));
    let reference = |name: &str, word: &str| {
        t.create(secret(name, json!({"word": word})));
        json!({"name": name, "namespace": t.namespace()})
    };
    let csi = json!({
        "fsType": "xfs",
        "volumeAttributes": {"tier": "fast"},
        "nodeStageSecretRef": reference("stage", "badger"),
        "nodePublishSecretRef": reference("publish", "weasel"),
    });
    let pod =
        t.start(&node, using("user", &driver.claim(t, "ledger", json!({"csi": csi, "mountOptions": ["noatime"]}))));
    let [stage, publish] = [STAGE, PUBLISH].map(|method| driver.script.await_call(method, 1));
    for (call, word) in [(&stage, "badger"), (&publish, "weasel")] {
        assert_eq!(call["volume"], "ledger");
        assert_eq!(call["secrets"], json!({"word": word}));
        assert_eq!(call["context"]["tier"], "fast");
        assert_eq!(call["capability"], json!({"mode": "SINGLE_NODE_WRITER", "fsType": "xfs", "flags": ["noatime"]}));
        assert!(!node.agent_log().contains(word));
    }
    for field in ["name", "namespace", "uid"] {
        assert_eq!(publish["context"][format!("csi.storage.k8s.io/pod.{field}")], pod["metadata"][field]);
    }
    finish(t, &node, &driver, &pod);
}

fn a_volume_waits_for_its_attachment_and_is_in_use_until_unstaged(t: &Scope) {
    let node = t.node();
    let (driver, _registrar) = driver(t, &node, Staging::Stages, json!({"attachRequired": true}));
    let pod = t.assign(&node, using("user", &driver.claim(t, "disk", json!({}))));
    let name = sha256(format!("disk{}{}", driver.name, node.name).as_bytes()).replace("sha256:", "csi-");
    let attachment = json!({"apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": {"name": name}});
    t.await_that(&attachment, "made by the controller", Value::is_object);
    throughout(3, "nothing is staged", || driver.script.order(&ALL).is_empty());

    let attached = json!({"status": {"attached": true, "attachmentMetadata": {"lun": "7"}}});
    t.api().patch(&format!("{}/status", path_of(&attachment)), &attached);
    t.await_ready(&pod);
    for method in [STAGE, PUBLISH] {
        assert_eq!(driver.script.await_call(method, 1)["publishContext"], json!({"lun": "7"}));
    }
    let unique = json!(format!("kubernetes.io/csi/{}^disk", driver.name));
    let is_in_use = || items(&t.node_object(&node)["status"]["volumesInUse"]).contains(&unique);
    assert!(is_in_use());

    driver.script.inject(UNSTAGE, Fault::Fail);
    t.api().delete(&path_of(&pod));
    driver.script.await_call(UNSTAGE, 1);
    throughout(3, "the volume is in use", is_in_use);
    driver.script.heal(UNSTAGE);
    t.await_that(&attachment, "removed by the controller", Value::is_null);
    assert!(!is_in_use() && node.mounts(&driver.name).is_empty());
}

fn a_pod_waits_for_a_driver_that_comes_late(t: &Scope) {
    let node = t.node();
    let driver = CsiDriver::start(&node, &format!("{}.example", t.namespace()), Staging::Stages);
    driver.declare(t, json!({}));
    let pod = t.assign(&node, using("early", &driver.claim(t, "ledger", json!({}))));
    t.await_complaint(&pod, &[&driver.name]);
    let _registrar = driver.register();
    finish(t, &node, &driver, &t.await_ready(&pod));
}

fn a_failing_call_is_retried_with_back_off(t: &Scope) {
    let node = t.node();
    let (driver, _registrar) = driver(t, &node, Staging::Stages, json!({}));
    driver.script.inject(STAGE, Fault::Fail);
    let pod = t.assign(&node, using("user", &driver.claim(t, "ledger", json!({}))));
    driver.script.await_call(STAGE, 2);
    t.await_complaint(&pod, &["failing on request"]);
    throughout(3, "the calls are few", || driver.script.calls(STAGE).len() < 12);
    assert!(driver.script.calls(PUBLISH).is_empty() && node.containers(&pod).is_empty());
    driver.script.heal(STAGE);
    finish(t, &node, &driver, &t.await_ready(&pod));
}

fn a_hanging_call_is_not_doubled_and_holds_up_no_other_volume(t: &Scope) {
    let node = t.node();
    let (driver, _registrar) = driver(t, &node, Staging::Stages, json!({}));
    let [slow, other] = ["slow", "other"].map(|name| driver.claim(t, name, json!({})));
    driver.script.inject(STAGE, Fault::Hang);
    let pods =
        [("one", &slow), ("two", &slow), ("three", &other)].map(|(name, volume)| t.assign(&node, using(name, volume)));
    driver.script.await_call(STAGE, 2);
    throughout(3, "each volume has one call", || driver.script.order(&ALL).len() == 2);
    let staging = driver.script.calls(STAGE);
    assert_ne!(staging[0]["volume"], staging[1]["volume"]);
    driver.script.heal(STAGE);
    let [one, two, three] = pods.map(|pod| t.await_ready(&pod));
    [one, two].iter().for_each(|pod| t.delete(pod));
    finish(t, &node, &driver, &three);
}

fn a_pod_whose_unpublish_fails_keeps_its_data_and_goes_once_it_succeeds(t: &Scope) {
    let node = t.node();
    let (driver, _registrar) = driver(t, &node, Staging::Stages, json!({}));
    let pod = t.start(&node, using("user", &driver.claim(t, "ledger", json!({}))));
    node.exec(&pod, "echo sold >/data/entry");
    driver.script.inject(UNPUBLISH, Fault::Fail);
    t.api().delete(&path_of(&pod));
    driver.script.await_call(UNPUBLISH, 3);
    assert!(driver.script.calls(UNSTAGE).is_empty() && t.current(&pod).is_object());
    driver.script.heal(UNPUBLISH);
    finish(t, &node, &driver, &pod);
    assert_eq!(node.read(&format!("{}/entry", driver.data("ledger"))), "sold\n");
}

fn a_restarted_agent_unmounts_what_a_pod_deleted_meanwhile_left(t: &Scope) {
    let node = t.boot(t.spec());
    let (driver, _registrar) = driver(t, &node, Staging::Stages, json!({}));
    let [kept, dropped] =
        ["kept", "dropped"].map(|name| t.start(&node, using(name, &driver.claim(t, name, json!({})))));
    node.kill_agent();
    t.api().delete(&format!("{}?gracePeriodSeconds=0", path_of(&dropped)));
    node.start_agent();
    until("the dropped volume's mounts to go", || node.mounts(&format!("{}/dropped", driver.name)).is_empty());
    for method in [UNPUBLISH, UNSTAGE] {
        let calls = driver.script.calls(method);
        assert!(!calls.is_empty() && calls.iter().all(|call| call["volume"] == "dropped"), "{calls:?}");
    }
    node.exec(&kept, "echo sold >/data/entry");
    assert_eq!(node.read(&format!("{}/entry", driver.data("kept"))), "sold\n");
}
