//! Each of Kubernetes' kinds that the cloud, the ingress and the driver read, as a newer API server might send it.
#![cfg(test)]

use holdfast_formats::novel::{novel_fields, novel_values};
use holdfast_kube::Object;
use k8s_openapi::api::{admissionregistration, apps, certificates, coordination, core, discovery, networking, storage};
use serde_json::{Value, json};

fn assert_read<K: Object + PartialEq>(mut sample: Value) {
    sample["metadata"] =
        json!({"name": "a", "ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": "a", "uid": "u"}]});
    let known: K = serde_json::from_value(sample.clone()).unwrap();
    for (path, value) in novel_fields(&sample) {
        assert_eq!(serde_json::from_value::<K>(value).unwrap(), known, "{path}");
    }
    for (path, value) in novel_values(&sample) {
        assert!(serde_json::from_value::<K>(value).is_ok_and(|it| it != known), "{}: {path}", K::kind(&()));
    }
}

#[test]
fn an_unknown_field_changes_nothing_and_an_unknown_value_is_kept() {
    let conditions = json!([{"type": "Ready", "status": "True"}]);
    let probe = json!({"httpGet": {"port": 80, "scheme": "HTTP"}});
    let pod = json!({"restartPolicy": "Always", "containers": [{"name": "a", "readinessProbe": probe, "securityContext": {}}]});
    let workload = json!({"spec": {"selector": {}, "template": {"spec": pod}}, "status": {"conditions": conditions}});
    let backend = json!({"service": {"name": "a", "port": {"number": 80}}});
    let hook = json!({"name": "a", "clientConfig": {"service": {"name": "a"}}, "sideEffects": "None", "rules": [{"operations": ["UPDATE"]}]});

    assert_read::<core::v1::Pod>(json!({"spec": pod, "status": {"phase": "Running", "conditions": conditions}}));
    assert_read::<core::v1::Node>(json!({"spec": {"taints": [{"key": "k", "effect": "NoExecute"}]},
        "status": {"conditions": conditions, "addresses": [{"type": "InternalIP", "address": "1"}]}}));
    assert_read::<core::v1::Service>(json!({"spec": {"type": "ClusterIP", "ports": [{"port": 1, "protocol": "TCP"}]}}));
    assert_read::<core::v1::Secret>(json!({"type": "Opaque", "data": {"k": "dg=="}}));
    assert_read::<core::v1::ConfigMap>(json!({"data": {"k": "v"}}));
    assert_read::<core::v1::PersistentVolume>(json!({"status": {"phase": "Bound"},
        "spec": {"csi": {"driver": "d"}, "claimRef": {}, "persistentVolumeReclaimPolicy": "Delete"}}));
    assert_read::<core::v1::PersistentVolumeClaim>(json!({"status": {"phase": "Bound", "conditions": conditions},
        "spec": {"accessModes": ["ReadWriteOnce"], "volumeMode": "Block", "resources": {}}}));
    assert_read::<storage::v1::StorageClass>(json!({"reclaimPolicy": "Delete", "allowedTopologies": [{}]}));
    assert_read::<discovery::v1::EndpointSlice>(json!({"addressType": "IPv4", "ports": [{"protocol": "TCP"}],
        "endpoints": [{"conditions": {"ready": true}, "hints": {}}]}));
    assert_read::<networking::v1::Ingress>(
        json!({"spec": {"tls": [{}], "rules": [{"http": {"paths": [{"pathType": "Prefix", "backend": backend}]}}]}}),
    );
    assert_read::<networking::v1::IngressClass>(json!({"spec": {"controller": "c"}}));
    assert_read::<coordination::v1::Lease>(json!({"spec": {"strategy": "OldestEmulationVersion"}}));
    assert_read::<certificates::v1::CertificateSigningRequest>(
        json!({"spec": {}, "status": {"conditions": conditions}}),
    );
    assert_read::<admissionregistration::v1::MutatingWebhookConfiguration>(json!({"webhooks": [hook]}));
    assert_read::<apps::v1::Deployment>(workload.clone());
    assert_read::<apps::v1::StatefulSet>(workload);
}
