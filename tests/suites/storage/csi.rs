//! What a CSI driver is told, and when, beyond staging and publishing.

use std::sync::Arc;

use holdfast_tests::doubles::{CsiDriver, Fault, Registrar, Staging};
use holdfast_tests::image::sha256;
use holdfast_tests::prelude::*;

use super::{read, using, write};

suite!(
    an_inline_volume_is_only_published_and_only_where_its_driver_allows,
    a_volume_for_one_pod_waits_until_the_other_has_gone,
    a_pod_gets_its_volumes_group_and_the_volume_the_pods_as_the_driver_says,
    a_driver_gets_tokens_again_and_again_and_a_failed_expansion_shows_on_the_claim,
    a_driver_that_asks_for_it_gets_its_tokens_among_the_secrets,
);

const PUBLISH: &str = "NodePublishVolume";
const EXPAND: &str = "NodeExpandVolume";

fn driver(t: &Scope, node: &Arc<Node>, name: &str, spec: Value) -> (CsiDriver, Registrar) {
    let driver = CsiDriver::start(node, &format!("{name}.{}.example", t.namespace()), Staging::Stages);
    driver.declare(t, spec);
    let registrar = driver.register();
    registrar.await_verdict();
    (driver, registrar)
}

fn finish(t: &Scope, node: &Node, pod: &Value) {
    t.delete(pod);
    until("the drivers' mounts to go", || node.mounts(&format!("{}.example", t.namespace())).is_empty());
}

fn an_inline_volume_is_only_published_and_only_where_its_driver_allows(t: &Scope) {
    let node = t.node();
    let (open, _registrar) =
        driver(t, &node, "open", json!({"podInfoOnMount": true, "volumeLifecycleModes": ["Ephemeral"]}));
    let (closed, _registrar) = driver(t, &node, "closed", json!({}));
    t.create(secret("key", json!({"word": "stoat"})));
    let inline = |driver: &CsiDriver| {
        let source = json!({"driver": driver.name, "volumeAttributes": {"tier": "fast"}, "nodePublishSecretRef": {"name": "key"}});
        [json!({"name": "data", "csi": source})]
    };
    let barred = t.assign(&node, using("barred", &inline(&closed), json!({})));
    let pod = t.start(&node, using("user", &inline(&open), json!({})));
    let call = open.script.await_call(PUBLISH, 1);
    let handle = sha256(format!("{}data", text(&pod["metadata"]["uid"])).as_bytes()).replace("sha256:", "csi-");
    let told = json!([call["volume"], call["staging"], call["secrets"], call["context"]["tier"]]);
    assert_eq!(told, json!([handle, "", {"word": "stoat"}, "fast"]));
    t.await_complaint(&barred, &["Ephemeral"]);
    t.delete(&barred);
    finish(t, &node, &pod);
    assert!(
        open.script.order(&["NodeStageVolume", "NodeUnstageVolume"]).is_empty()
            && closed.script.calls(PUBLISH).is_empty()
    );
}

fn a_volume_for_one_pod_waits_until_the_other_has_gone(t: &Scope) {
    let node = t.node();
    let (driver, _registrar) = driver(t, &node, "d", json!({}));
    let volume = [driver.claim(t, "data", json!({"accessModes": ["ReadWriteOncePod"]}))];
    let first = t.start(&node, using("first", &volume, json!({})));
    write(&node, &first, "data");
    let second = t.assign(&node, using("second", &volume, json!({})));
    t.await_complaint(&second, &["ReadWriteOncePod"]);
    assert_eq!(driver.script.calls(PUBLISH).len(), 1);
    t.delete(&first);
    assert_eq!(read(&node, &second, "data"), "data");
    finish(t, &node, &second);
}

fn a_pod_gets_its_volumes_group_and_the_volume_the_pods_as_the_driver_says(t: &Scope) {
    let node = t.node();
    let policies = [
        ("file", "File", ""),
        ("none", "None", "ext4"),
        ("typed", "ReadWriteOnceWithFSType", "ext4"),
        ("untyped", "ReadWriteOnceWithFSType", ""),
    ];
    let drivers = policies.map(|(name, policy, _)| driver(t, &node, name, json!({"fsGroupPolicy": policy})));
    let claim = |((name, _, kind), (driver, _)): (&(&str, &str, &str), &(CsiDriver, _))| {
        driver.claim(t, name, json!({"csi": {"fsType": kind}}))
    };
    let volumes = Vec::from_iter(policies.iter().zip(&drivers).map(claim));
    let annotated = json!({"metadata": {"annotations": {"pv.beta.kubernetes.io/gid": "77"}}});
    t.api().patch(&format!("/api/v1/persistentvolumes/{}-none", t.namespace()), &annotated);
    let pod = t.start(&node, using("user", &volumes, json!({"securityContext": {"fsGroup": 2000}})));
    assert_eq!(node.exec(&pod, "echo $(stat -c %g /file /none /typed /untyped)"), "2000 0 2000 0");
    assert!(node.exec(&pod, "id -G").split(' ').any(|it| it == "77"));
    finish(t, &node, &pod);
}

fn a_driver_gets_tokens_again_and_again_and_a_failed_expansion_shows_on_the_claim(t: &Scope) {
    let node = t.boot(t.spec().config(json!({"syncFrequency": "1s"})));
    let spec = json!({"requiresRepublish": true, "tokenRequests": [{"audience": "vault", "expirationSeconds": 900}]});
    let (driver, _registrar) = driver(t, &node, "d", spec);
    t.create(secret("key", json!({"word": "stoat"})));
    let source = json!({"nodeExpandSecretRef": {"name": "key", "namespace": t.namespace()}});
    let pod = t.start(&node, using("user", &[driver.claim(t, "data", json!({"csi": source}))], json!({})));
    let context = &driver.script.await_call(PUBLISH, 3)["context"];
    let tokens: Value = serde_json::from_str(text(&context["csi.storage.k8s.io/serviceAccount.tokens"])).unwrap();
    let spec = json!({"token": tokens["vault"]["token"], "audiences": ["vault"]});
    let review =
        t.api().create(&json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": spec}));
    assert_eq!(review["status"]["user"]["extra"]["authentication.kubernetes.io/pod-name"], json!(["user"]));
    assert!(
        text(&tokens["vault"]["expirationTimestamp"]).ends_with('Z')
            && !node.agent_log().contains(text(&spec["token"]))
    );

    // What the resizer leaves for the node.
    driver.script.inject(EXPAND, Fault::Fail);
    let claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data", "namespace": t.namespace()}});
    let size = json!({"storage": "2Gi"});
    let pending = json!([{"type": "FileSystemResizePending", "status": "True"}]);
    let status = json!({"allocatedResources": size, "allocatedResourceStatuses": {"storage": "NodeResizePending"}, "conditions": pending});
    t.api().patch(&format!("/api/v1/persistentvolumes/{}-data", t.namespace()), &json!({"spec": {"capacity": size}}));
    t.api().patch(&format!("{}/status", path_of(&claim)), &json!({"status": status}));
    let failed = t.await_that(&claim, "failed", |it| {
        text(&condition(it, "NodeResizeError")["message"]).contains("failing on request")
    });
    assert_eq!(failed["status"]["capacity"]["storage"], "1Gi");
    driver.script.heal(EXPAND);
    let grown = t.await_that(&claim, "enlarged", |it| it["status"]["capacity"] == size);
    assert!(
        !grown["status"]["conditions"].to_string().contains("Resiz")
            && grown["status"]["allocatedResourceStatuses"].is_null(),
        "{grown}"
    );
    let calls = driver.script.calls(EXPAND);
    assert_eq!(json!([calls[0]["bytes"], calls[0]["secrets"]]), json!([2_i64 << 30, {"word": "stoat"}]));
    throughout(3, "it is expanded once", || driver.script.calls(EXPAND).len() == calls.len());
    assert_eq!(main_status(&t.current(&pod))["restartCount"], 0);
}

fn a_driver_that_asks_for_it_gets_its_tokens_among_the_secrets(t: &Scope) {
    let node = t.node();
    let spec = json!({"serviceAccountTokenInSecrets": true, "tokenRequests": [{"audience": "vault"}]});
    let (driver, _registrar) = driver(t, &node, "d", spec);
    let pod = t.start(&node, using("user", &[driver.claim(t, "data", json!({}))], json!({})));
    let call = driver.script.await_call(PUBLISH, 1);
    let key = "csi.storage.k8s.io/serviceAccount.tokens";
    assert!(text(&call["secrets"][key]).contains("vault") && call["context"][key].is_null());
    finish(t, &node, &pod);
}
