//! Raw devices, inline, `local`, host path and image volumes.

use holdfast_tests::prelude::*;

use super::{Disk, boot_offline, claim, local, read, using, write};
use crate::csi_driver::rig::{POOL, Rig, order};

suite!(
    a_local_device_is_formatted_only_when_blank_and_used_only_on_its_node;
    holdfast_only:
    each_kind_keeps_its_data_through_an_offline_power_cut,
    each_kind_passes_from_the_kubelet_to_holdfast_and_back,
    an_image_volume_is_there_after_an_offline_power_cut_unless_its_gate_is_off,
);

/// What one volume of each kind needs.
struct Stock {
    rig: Rig,
    _disks: [Disk; 2],
    volumes: Vec<Value>,
}

impl Stock {
    fn new(t: &Scope, node: &std::sync::Arc<Node>) -> Self {
        let name = format!("{}.example", t.namespace());
        let disks = [Disk::new(), Disk::new()];
        let rig = Rig::on(node, &name, &[]);
        let spec = json!({"attachRequired": false, "podInfoOnMount": true, "volumeLifecycleModes": ["Persistent", "Ephemeral"]});
        t.api().create(
            &json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSIDriver", "metadata": {"name": name}, "spec": spec}),
        );
        let handle = rig.create(order("raw", "block", 16)).unwrap().volume_id;
        // A file that cannot be given to the pod's group stops nothing.
        node.sh("mkdir /var/folder; touch /var/folder/fixed; chattr +i /var/folder/fixed; sync -f /var");
        let volumes = vec![
            claim(t, "raw-csi", merge(json!({"csi": {"driver": name, "volumeHandle": handle}}), pinned_to(&node.name))),
            claim(t, "raw-local", local(&node.name, &disks[0].0)),
            claim(t, "device", merge(local(&node.name, &disks[1].0), json!({"mountOptions": ["noatime"]}))),
            claim(t, "folder", local(&node.name, "/var/folder")),
            claim(t, "host", json!({"hostPath": {"path": "/var/host", "type": "DirectoryOrCreate"}})),
            json!({"name": "inline", "csi": {"driver": name, "volumeAttributes": {"size": "16Mi"}}}),
        ];
        Self { rig, _disks: disks, volumes }
    }

    fn names(&self) -> Vec<String> {
        self.volumes.iter().map(|it| text(&it["name"]).into()).collect()
    }

    fn await_nothing_left(&self, pod: &Value) {
        let node = &self.rig.node;
        let began = std::time::Instant::now();
        until("every mount and device to go", || {
            let left = [node.mounts("/var/lib/kubelet/p"), self.rig.devices()].concat();
            assert!(left.is_empty() || began.elapsed() < holdfast_tests::shell::PATIENCE / 2, "still there: {left:?}");
            left.is_empty()
        });
        until("the pod's folder to go", || !node.remains(pod).contains(&"folder"));
        assert_eq!(node.sh(&format!("ls {POOL}/inline; cat /var/folder/entry /var/host/entry")), "folder\nhost");
    }
}

fn each_kind_keeps_its_data_through_an_offline_power_cut(t: &Scope) {
    let node = t.boot(t.spec());
    let mut stock = Stock::new(t, &node);
    let _registrar = stock.rig.registrar(&[]);
    let pod = t.start(&node, using("till", &stock.volumes, json!({"securityContext": {"fsGroup": 2000}})));
    stock.names().iter().for_each(|name| write(&node, &pod, name));
    assert_eq!(node.exec(&pod, "stat -c %g /device/entry /folder/entry /host/entry"), "2000\n2000\n0");
    assert!(node.exec(&pod, "grep ' /device ' /proc/mounts").contains("noatime"));
    let summary = t.api().get(&format!("/api/v1/nodes/{}/proxy/stats/summary", node.name));
    let device = item(&summary["pods"][0]["volume"], "name", "device");
    assert!(device["pvcRef"]["name"] == "device" && device["capacityBytes"].as_u64() < Some(16 << 20), "{summary}");

    // A real cut takes the loop devices with it.
    let loops =
        node.sh(&format!("find {POOL} -name image -exec losetup --noheadings --output NAME --associated {{}} ';'"));
    boot_offline(&node, || loops.lines().for_each(|it| drop(sh(&format!("losetup --detach {it}")))));
    stock.rig.start();
    let _registrar = stock.rig.registrar(&[]);
    assert_eq!(Vec::from_iter(stock.names().iter().map(|name| read(&node, &pod, name))), stock.names());
    node.set_uplink(true);
    t.delete(&pod);
    stock.await_nothing_left(&pod);
}

fn each_kind_passes_from_the_kubelet_to_holdfast_and_back(t: &Scope) {
    let node = t.boot(NodeSpec { agent: Agent::Kubelet, ..t.spec() });
    let stock = Stock::new(t, &node);
    let _registrar = stock.rig.registrar(&[]);
    let mut pod = t.start(&node, using("first", &stock.volumes, json!({})));
    for (next, agent) in [("second", Agent::chosen()), ("third", Agent::Kubelet)] {
        stock.names().iter().for_each(|name| write(&node, &pod, name));
        let before = node.await_running(&pod);
        node.swap_agent(agent);
        t.delete(&t.start(&node, idle_pod(next)));
        assert_eq!(node.running(&pod), Some(before));
        assert_eq!(Vec::from_iter(stock.names().iter().map(|name| read(&node, &pod, name))), stock.names());
        t.delete(&pod);
        stock.await_nothing_left(&pod);
        if next == "second" {
            pod = t.start(&node, using(next, &stock.volumes, json!({})));
        }
    }
}

fn a_local_device_is_formatted_only_when_blank_and_used_only_on_its_node(t: &Scope) {
    let node = t.node();
    let disk = Disk::new();
    sh(&format!("mkswap {}", disk.0));
    let taken = t.assign(&node, using("taken", &[claim(t, "data", local(&node.name, &disk.0))], json!({})));
    let astray = t.assign(&node, using("astray", &[claim(t, "other", local("elsewhere", "/var"))], json!({})));
    t.await_complaint(&astray, &["odeAffinity"]);
    t.await_complaint(&taken, &["swap"]);
    assert_eq!(sh(&format!("blkid -p -o value -s TYPE {}", disk.0)), "swap");
    sh(&format!("wipefs --all {}", disk.0));
    write(&node, &t.await_ready(&taken), "data");
    t.delete(&taken);
    let entry = json!({"name": "data", "persistentVolumeClaim": {"claimName": "data", "readOnly": true}});
    let reader = t.start(&node, using("reader", &[entry], json!({})));
    assert_eq!(read(&node, &reader, "data"), "data");
    assert!(node.try_exec(&reader, "touch /data/new").stderr.contains("Read-only"));
    t.delete(&reader);
    until("the device to be unmounted", || node.mounts(&format!("{} ", disk.0)).is_empty());
}

fn an_image_volume_is_there_after_an_offline_power_cut_unless_its_gate_is_off(t: &Scope) {
    let name = format!("registry.test/{}:latest", t.namespace());
    Image::with_file(&name, "model/entry", "weights").push();
    let spec = using("till", &[json!({"name": "whole", "image": {"reference": name}})], json!({}));
    let node = t.boot(t.spec().recent().config(json!({"featureGates": {"ImageVolume": false}})));
    let pod = t.assign(&node, spec);
    t.await_complaint(&pod, &["spec.volumes[0].image", "ImageVolume"]);
    node.configure(|spec| spec.config["featureGates"] = json!({}));
    node.sh("sync -f /etc");
    node.swap_agent(Agent::chosen());
    let look = || node.exec(&pod, "cat /whole/model/entry; ! touch /whole/new");
    assert_eq!(look(), "weights");
    boot_offline(&node, || ());
    assert_eq!(look(), "weights");
}
