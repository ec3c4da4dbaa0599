//! Pods on the bundled CSI driver, which the bundled registrar introduces.

use holdfast_proto::registration::RegistrationStatus;
use holdfast_proto::registration::registration_client::RegistrationClient;
use holdfast_tests::prelude::*;
use holdfast_tests::{block_on, dial};
use nix::sys::signal::Signal;

use crate::csi_driver::rig::{Rig, order};

suite!(
    a_claim_is_bounded_and_keeps_its_data_through_a_power_cut;
    holdfast_only:
    the_registrar_waits_for_its_driver_tells_its_health_and_ends_when_refused,
);

fn using(name: &str, claim: &str) -> Value {
    let mounts = json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    pod(name, IDLE, mounts, json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]}))
}

fn claim(name: &str, size: &str, fields: Value) -> Value {
    let spec = merge(json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}), fields);
    json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec})
}

/// The kubelet starts no pod without its control plane, so it keeps its uplink.
fn cut_power(node: &Node) {
    node.set_uplink(Agent::chosen() == Agent::Kubelet);
    node.cut_power();
    node.power_on();
    node.start_runtime();
    node.start_agent();
}

fn a_claim_is_bounded_and_keeps_its_data_through_a_power_cut(t: &Scope) {
    let (node, name) = (t.boot(t.spec()), format!("{}.example", t.namespace()));
    let mut rig = Rig::on(&node, &name, &[]);
    let _registrar = rig.registrar(&[]);
    let handle = rig.create(order("ledger", "ext4", 32)).unwrap().volume_id;
    let (metadata, spec) = (json!({"name": name}), json!({"attachRequired": false}));
    t.api()
        .create(&json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": metadata, "spec": spec}));
    let csi = json!({"driver": name, "volumeHandle": handle});
    let spec = json!({"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "32Mi"}, "csi": csi, "mountOptions": ["noatime"]});
    t.api().create(&json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}));
    t.await_phase(&t.create(claim("ledger", "32Mi", json!({"volumeName": name, "storageClassName": ""}))), "Bound");

    let pod = t.start(&node, using("till", "ledger"));
    assert!(node.exec(&pod, "grep ' /data ' /proc/mounts").contains("noatime"));
    let filled = node.try_exec(&pod, "dd if=/dev/zero of=/data/fill bs=1M count=33");
    assert!(filled.stderr.contains("No space left"), "{filled:?}");
    node.exec(&pod, "rm /data/fill; sync -f /data; echo sold >/data/entry; sync /data/entry /data");

    cut_power(&node);
    rig.start();
    let _registrar = rig.registrar(&[]);
    assert_eq!(node.exec(&pod, "cat /data/entry"), "sold");
    node.set_uplink(true);
    t.delete(&pod);
    until("the volume's device to go", || rig.devices().is_empty());
    rig.delete(&handle).unwrap();
}

fn the_registrar_waits_for_its_driver_tells_its_health_and_ends_when_refused(t: &Scope) {
    let mut rig = Rig::alone(t, &[]);
    let (node, socket) = (rig.node.clone(), "/var/lib/kubelet/plugins_registry/local.example-reg.sock");
    let log = || std::fs::read_to_string(node.log_path("registrar")).unwrap();
    let health = || node.run("curl --silent --output /dev/null --write-out %{http_code} 127.0.0.1:9809/healthz").stdout;
    rig.kill();
    let mut registrar = rig.registrar(&["-v=5", "--http-endpoint=:9809"]);
    until("the registrar to wait", || log().contains("waiting for the driver"));
    assert!(!node.path(socket).exists());
    rig.start();
    until("health", || health() == "200");
    assert_eq!(registrar.stop(Signal::SIGTERM), Some(0));
    assert!(!node.path(socket).exists());

    let mut registrar = rig.registrar(&["--health-port=9809"]);
    until("health", || health() == "200");
    node.sh(&format!("mv {socket} /var/lib/kubelet/aside.sock"));
    assert_eq!(health(), "404");
    node.sh(&format!("touch {socket}"));
    assert_eq!(health(), "500");
    let refusal = RegistrationStatus { plugin_registered: false, error: "not today".into() };
    // The registrar may end before it answers.
    let _ = block_on(async {
        let channel = dial(&node.path("/var/lib/kubelet/aside.sock")).await.unwrap();
        RegistrationClient::new(channel).notify_registration_status(refusal).await
    });
    assert_eq!(registrar.wait(), Some(1));
    assert!(log().contains("refused local.example: not today"), "{}", log());
}
