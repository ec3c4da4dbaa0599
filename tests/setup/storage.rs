//! The bundled driver as the agent runs it, with the node's own credentials.

use std::sync::Arc;

use holdfast_tests::node::KUBECONFIG;
use holdfast_tests::parts::kubernetes;
use holdfast_tests::prelude::*;

use crate::shop::apply_base;

suite!(; holdfast_only:
    a_claim_is_made_grown_and_deleted_through_kills_of_the_driver_and_the_agent,
    a_node_may_touch_only_its_own_volumes_and_a_full_pool_is_named,
);

fn boot(t: &Scope, storage: Value) -> Arc<Node> {
    apply_base(t);
    let node = t.prepare(t.spec().own(json!({"storage": storage})));
    node.remove_network();
    node.cli("setup").checked("setup");
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    node
}

/// Returns the claim, and a pod that the scheduler gives to the node.
fn ask_for(t: &Scope, node: &Node, name: &str, size: &str) -> [Value; 2] {
    let spec = json!({"storageClassName": "holdfast", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
    let claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec});
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
    let spec = json!({"volumes": volumes, "nodeSelector": {"kubernetes.io/hostname": node.name}});
    [claim, pod(name, IDLE, json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]}), spec)]
        .map(|it| t.create(it))
}

fn a_claim_is_made_grown_and_deleted_through_kills_of_the_driver_and_the_agent(t: &Scope) {
    let node = boot(t, json!({"pool": "/var/pool"}));
    let drivers = || node.run("pgrep -x holdfast-csi").stdout;
    let await_another = |earlier: String| {
        until("one new driver", || Some(drivers()).is_some_and(|it| it != earlier && it.lines().count() == 1))
    };
    let [claim, pod] = ask_for(t, &node, "ledger", "16Mi");
    node.exec(&t.await_ready(&pod), "echo sold >/data/record");
    let undone = node.cli("setup --undo --dry-run").checked("undo");
    assert!(undone.contains("Storage stays on") && !undone.contains("remove"), "{undone}");
    let first = drivers();
    node.sh(&format!("kill -KILL {first}"));
    await_another(first);
    let second = drivers();
    node.kill_agent();
    node.start_agent();
    await_another(second);

    t.patch(&claim, json!({"spec": {"resources": {"requests": {"storage": "32Mi"}}}}));
    // Without CAP_SYS_RESOURCE an ext4 grows only while it is not mounted.
    t.delete(&pod);
    until("the volume to grow", || node.sh("stat -c %s /var/pool/volumes/*/image") == (32 << 20).to_string());
    let again = t.create(merge(
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "again"}}),
        json!({"spec": pod["spec"]}),
    ));
    assert_eq!(node.exec(&t.await_ready(&again), "cat /data/record"), "sold");
    t.await_that(&claim, "grown", |it| it["status"]["capacity"]["storage"] == "32Mi");
    [again, claim].iter().for_each(|it| t.delete(it));
    until("the data to go", || node.sh("ls /var/pool/volumes").is_empty());
}

fn a_node_may_touch_only_its_own_volumes_and_a_full_pool_is_named(t: &Scope) {
    let node = boot(t, json!({"capacity": "20Mi"}));
    let [claim, _] = ask_for(t, &node, "ledger", "16Mi");
    let own = t.await_phase(&claim, "Bound");
    let own = t.api().get(&format!("/api/v1/persistentvolumes/{}", text(&own["spec"]["volumeName"])));
    let kubectl = format!("{} --kubeconfig {KUBECONFIG} --cache-dir /run/cache", quote(kubernetes("kubectl")));
    let refusal = |arguments: &str| node.run(&format!("{kubectl} {arguments}")).stderr;
    let spec = json!({"capacity": {"storage": "1Mi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/"}});
    let named = |labels: &Value| json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": t.namespace(), "labels": labels}, "spec": spec});
    node.write("/run/volume.json", named(&own["metadata"]["labels"]).to_string());
    assert!(refusal("create -f /run/volume.json").contains("only its own kind of volume"));
    // kubectl would first get it, which a node may not.
    let said = sh(&format!(
        "cd {}; curl -s --cacert ca.crt --cert {1}.crt --key {1}.key -X PATCH -H content-type:application/merge-patch+json -d {2} {3}{4}",
        quote(holdfast_tests::world::folder()),
        node.name,
        quote(json!({"metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": "other.example"}}}).to_string()),
        holdfast_tests::api::server(),
        path_of(&own)
    ));
    assert!(said.contains("ValidatingAdmissionPolicy 'holdfast-storage'"), "{said}");
    t.api().create(&named(&json!({"csi.holdfast.local/node": "another"})));
    assert!(
        refusal(&format!("delete pv {}", t.namespace())).contains("only PersistentVolumes with the label of the node")
    );
    assert!(refusal(&format!("-n {} label pvc ledger a=b", t.namespace())).contains("Forbidden"));

    let [second, _] = ask_for(t, &node, "second", "16Mi");
    let said = t.await_event(&second, "ProvisioningFailed");
    assert!(
        ["is full", "remove the claim's annotation"].iter().all(|it| text(&said["message"]).contains(it)),
        "{said}"
    );
}
