//! Volumes of every kind whose content is not the node's. NFS and iSCSI need a virtual machine.

pub mod csi;
pub mod flex;
pub mod kinds;
pub mod standalone;

use holdfast_tests::prelude::*;
use holdfast_tests::world;

/// A pod with each of these volumes under its name: at `/NAME`, or as `/dev/NAME` where the name begins with `raw`.
fn using(name: &str, volumes: &[Value], spec: Value) -> Value {
    let (devices, mounts): (Vec<_>, Vec<_>) =
        volumes.iter().map(|it| text(&it["name"])).partition(|it| it.starts_with("raw"));
    let devices =
        Vec::from_iter(devices.iter().map(|name| json!({"name": name, "devicePath": format!("/dev/{name}")})));
    let mounts = Vec::from_iter(mounts.iter().map(|name| json!({"name": name, "mountPath": format!("/{name}")})));
    pod(name, IDLE, json!({"volumeMounts": mounts, "volumeDevices": devices}), merge(json!({"volumes": volumes}), spec))
}

/// A PersistentVolume with these fields, a claim on it, and the entry for a pod's `volumes`.
fn declare(prefix: &str, name: &str, spec: Value) -> [Value; 3] {
    let volume = format!("{prefix}-{name}");
    let size = json!({"storage": "16Mi"});
    let mode = if name.starts_with("raw") { "Block" } else { "Filesystem" };
    let terms = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": "", "volumeMode": mode});
    let object = |kind, name: &str, spec| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": merge(terms.clone(), spec)});
    [
        object("PersistentVolume", &volume, merge(json!({"capacity": size}), spec)),
        object("PersistentVolumeClaim", name, json!({"volumeName": volume, "resources": {"requests": size}})),
        json!({"name": name, "persistentVolumeClaim": {"claimName": name}}),
    ]
}

/// Creates those objects, and returns the entry.
fn claim(t: &Scope, name: &str, spec: Value) -> Value {
    let [volume, claim, entry] = declare(t.namespace(), name, spec);
    t.await_phase(&t.api().create(&volume), "Available");
    t.await_phase(&t.create(claim), "Bound");
    entry
}

/// The spec of a `local` volume.
fn local(node: &str, path: &str) -> Value {
    merge(json!({"local": {"path": path}}), pinned_to(node))
}

/// Writes a volume's name to it, and syncs.
fn write(node: &Node, pod: &Value, name: &str) {
    match name.starts_with("raw") {
        true => node.exec(pod, &format!("echo {name} | dd of=/dev/{name} conv=fsync")),
        false => node.exec(pod, &format!("echo {name} >/{name}/entry; sync /{name}/entry /{name}")),
    };
}

fn read(node: &Node, pod: &Value, name: &str) -> String {
    node.exec(
        pod,
        &if name.starts_with("raw") { format!("head -n 1 /dev/{name}") } else { format!("cat /{name}/entry") },
    )
}

fn boot_offline(node: &Node, drop_doubles: impl FnOnce()) {
    node.set_uplink(false);
    node.cut_power_and(drop_doubles);
    node.power_on();
    node.start_runtime();
    node.start_agent();
}

/// A blank device of the test's own, beside the node's disk.
struct Disk(String);

impl Disk {
    fn new() -> Self {
        let (_, file) = tempfile::NamedTempFile::new_in(world::folder()).unwrap().keep().unwrap();
        Self(sh(&format!("truncate --size 16M {0}; losetup --find --show {0}", quote(file))))
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // The kubelet holds a raw device by a loop device of its own, which a failed test leaves.
        sh(&format!("losetup --detach $(losetup --noheadings --output NAME --associated {0}) {0}", self.0));
    }
}
