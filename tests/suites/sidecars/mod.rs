//! Claims that upstream's provisioner, attacher and resizer serve with a real driver.

mod deployment;

use holdfast_tests::prelude::*;

use self::deployment::{Deployment, Registrar};

suite!(
    claims_live_their_whole_life_through_upstreams_registrar,
    claims_live_their_whole_life_through_the_bundled_registrar
);

const READ: &str = "echo $(cat /files/entry /scratch/entry) $(head -c 6 /dev/raw)";
const WRITTEN: &str = "sold jotted banked";

fn claims_live_their_whole_life_through_upstreams_registrar(t: &Scope) {
    whole_life(t, Registrar::Upstream);
}

fn claims_live_their_whole_life_through_the_bundled_registrar(t: &Scope) {
    whole_life(t, Registrar::Bundled);
}

fn claim(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec})
}

fn asking(size: &str) -> Value {
    json!({"resources": {"requests": {"storage": size}}})
}

/// A pod with the claims `files` and `raw`, and a generic ephemeral volume of this spec.
fn till(node: &Node, scratch: Value) -> Value {
    let main = json!({
        "volumeMounts": [{"name": "files", "mountPath": "/files"}, {"name": "scratch", "mountPath": "/scratch"}],
        "volumeDevices": [{"name": "raw", "devicePath": "/dev/raw"}],
    });
    let volumes = json!([
        {"name": "files", "persistentVolumeClaim": {"claimName": "files"}},
        {"name": "raw", "persistentVolumeClaim": {"claimName": "raw"}},
        {"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": scratch}}},
    ]);
    pod("till", IDLE, main, json!({"volumes": volumes, "nodeSelector": {"kubernetes.io/hostname": node.name}}))
}

/// Whether each of the driver's VolumeAttachments is attached.
fn attachments(t: &Scope, driver: &Deployment) -> Vec<bool> {
    let all = t.api().get("/apis/storage.k8s.io/v1/volumeattachments");
    let own = items(&all["items"]).iter().filter(|it| it["spec"]["attacher"] == *driver.name);
    own.map(|it| it["status"]["attached"] == true).collect()
}

fn whole_life(t: &Scope, registrar: Registrar) {
    let node = t.boot(t.spec());
    let mut driver = Deployment::start(t, &node, registrar);
    let class = json!({"storageClassName": driver.name, "accessModes": ["ReadWriteOnce"]});
    let sized = |size| merge(class.clone(), asking(size));
    let files = t.create(claim("files", sized("300Mi")));
    let raw = t.create(claim("raw", merge(sized("16Mi"), json!({"volumeMode": "Block"}))));
    let pod = t.create(till(&node, sized("300Mi")));

    driver.start_sidecar(t, "provisioner");
    until("three volumes to await the attacher", || attachments(t, &driver) == [false; 3]);
    throughout(2, "the pod waits for its volumes to be attached", || node.running(&pod).is_none());
    driver.start_sidecar(t, "attacher");
    let pod = t.await_ready(&pod);
    assert_eq!((attachments(t, &driver), driver.volumes()), (vec![true; 3], 3));
    t.await_node(&node, "three volumes in use", |it| items(&it["status"]["volumesInUse"]).len() == 3);
    node.exec(
        &pod,
        "echo sold >/files/entry; echo jotted >/scratch/entry; sync /files/entry /files /scratch/entry /scratch
         test -b /dev/raw; printf banked | dd of=/dev/raw conv=fsync",
    );

    driver.start_sidecar(t, "resizer");
    let container = node.await_running(&pod);
    expand(t, &node, &[(&files, "400Mi"), (&raw, "32Mi")]);
    if driver.enforces_sizes() {
        assert_eq!(node.exec(&pod, "blockdev --getsize64 /dev/raw"), (32 << 20).to_string());
        let mebibytes: u32 = node.exec(&pod, "df -Pm /files | awk 'END { print $2 }'").parse().unwrap();
        assert!((301..=400).contains(&mebibytes), "the filesystem has {mebibytes} MiB");
    } else {
        assert!(driver.logged_calls("/NodeExpandVolume") >= 2);
    }
    assert_eq!(node.running(&pod), Some(container));
    assert_eq!(node.exec(&pod, READ), WRITTEN);

    driver.cut_power();
    assert_eq!(node.exec(&pod, READ), WRITTEN);

    node.set_uplink(true);
    driver.start_sidecar(t, "provisioner");
    driver.start_sidecar(t, "attacher");
    remove(t, &node, &driver, &pod, [&files, &raw]);
}

/// Asks for these sizes, and sees that the claims have them only once the agent has done its part.
fn expand(t: &Scope, node: &Node, sizes: &[(&Value, &str)]) {
    let frozen = node.with_agent(|agent| agent.freeze());
    for (claim, size) in sizes {
        t.patch(claim, json!({"spec": asking(size)}));
    }
    for (claim, _) in sizes {
        let is_pending = |it: &Value| condition(it, "FileSystemResizePending")["status"] == "True";
        let pending = t.await_that(claim, "left to the node", is_pending);
        assert_eq!(pending["status"]["capacity"], claim["spec"]["resources"]["requests"]);
    }
    drop(frozen);
    for (claim, size) in sizes {
        let status = &t.await_that(claim, size, |it| it["status"]["capacity"]["storage"] == *size)["status"];
        assert!(
            !status["conditions"].to_string().contains("Resiz") && status["allocatedResourceStatuses"].is_null(),
            "{status}"
        );
    }
}

fn remove(t: &Scope, node: &Node, driver: &Deployment, pod: &Value, claims: [&Value; 2]) {
    t.delete(pod);
    until("every volume to be detached", || attachments(t, driver).is_empty());
    assert_eq!(items(&t.node_object(node)["status"]["volumesInUse"]), [Value::Null; 0]);
    assert_eq!(node.mounts("kubernetes.io"), [""; 0]);
    until("the ephemeral volume to go with its pod", || driver.volumes() == 2);
    node.await_no_remains(pod);

    claims.into_iter().for_each(|claim| t.delete(claim));
    until("the PersistentVolumes to go", || {
        let all = t.api().get("/api/v1/persistentvolumes");
        items(&all["items"]).iter().all(|it| it["spec"]["csi"]["driver"] != *driver.name)
    });
    assert_eq!(driver.volumes(), 0);
    assert_eq!(node.sh("find /var/lib/kubelet/plugins -path '*/kubernetes.io/*' ! -type d"), "");
}
