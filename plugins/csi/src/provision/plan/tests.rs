use holdfast_formats::novel::novel_throughout;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;

const SITE: Site = Site { driver: "local.example", node: "till" };

/// Sets the fields that dotted paths name. Every object here has unknown fields too.
fn with<K: DeserializeOwned>(mut object: Value, changes: &[(&str, Value)]) -> K {
    for (path, value) in changes {
        *path.split('.').fold(&mut object, |at, key| &mut at[key]) = value.clone();
    }
    serde_json::from_value(novel_throughout(object)).unwrap()
}

fn claim(changes: &[(&str, Value)]) -> Claim {
    let metadata = json!({"uid": "1", "annotations": {PROVISIONER: SITE.driver, SELECTED_NODE: SITE.node}});
    with(json!({"metadata": metadata, "spec": {"resources": {"requests": {"storage": "2Gi"}}}}), changes)
}

fn bound(has: &str) -> Claim {
    claim(&[("spec.volumeName", json!("pvc-1")), ("status", json!({"phase": "Bound", "capacity": {"storage": has}}))])
}

fn volume(phase: &str, policy: &str, changes: &[(&str, Value)]) -> Volume {
    let metadata =
        json!({"name": "pvc-1", "annotations": {PROVISIONED_BY: SITE.driver}, "finalizers": [SITE.finalizer()]});
    let csi = json!({"driver": SITE.driver, "volumeHandle": "pvc-1"});
    let spec = json!({"csi": csi, "claimRef": {"uid": "1"}, "persistentVolumeReclaimPolicy": policy});
    with(json!({"metadata": metadata, "spec": spec, "status": {"phase": phase}}), changes)
}

#[test]
fn each_state_has_its_step_and_only_a_released_or_never_offered_volume_is_deleted() {
    let leaving = [("metadata.deletionTimestamp", json!("2026-01-01T00:00:00Z"))];
    let elsewhere = [("metadata.annotations", json!({PROVISIONER: SITE.driver, SELECTED_NODE: "other"}))];
    let cases = [
        (Some(claim(&[])), None, false, "Provision"),
        (Some(claim(&[])), None, true, "Provision"),
        (Some(claim(&elsewhere)), None, false, ""),
        (Some(claim(&elsewhere)), None, true, "Abandon"),
        (Some(claim(&leaving)), None, false, ""),
        (None, None, true, "Abandon"),
        (Some(bound("2Gi")), None, true, ""),
        (Some(claim(&[])), Some(volume("Pending", "Delete", &[])), true, "Settle"),
        (Some(bound("2Gi")), Some(volume("Bound", "Delete", &[])), false, ""),
        (Some(bound("1Gi")), Some(volume("Bound", "Delete", &[])), false, "Expand"),
        (Some(bound("2Gi")), Some(volume("Bound", "Delete", &leaving)), false, ""),
        (None, Some(volume("Bound", "Delete", &[])), false, ""),
        (None, Some(volume("Released", "Delete", &[])), false, "Delete"),
        (None, Some(volume("Released", "Delete", &leaving)), false, "Delete"),
        (None, Some(volume("Released", "Retain", &[])), false, ""),
        (None, Some(volume("Released", "Novel", &[])), false, ""),
        (None, Some(volume("Novel", "Delete", &[])), false, ""),
        (None, Some(volume("Released", "Retain", &leaving)), false, "Release"),
        (None, Some(volume("Available", "Delete", &leaving)), false, "Release"),
        (None, Some(volume("Released", "Delete", &[("metadata.annotations", json!({}))])), false, ""),
        (None, Some(volume("Released", "Delete", &[("spec.csi.driver", json!("other"))])), false, ""),
    ];
    for (claim, volume, is_provisional, expected) in cases {
        let provisional = is_provisional.then(|| Handle::of_name("pvc-1"));
        let steps = SITE.plan(claim.as_slice(), volume.as_slice(), provisional.as_slice());
        let kind = |step| format!("{step:?}").chars().take_while(char::is_ascii_alphabetic).collect::<String>();
        assert_eq!(steps.iter().map(kind).collect::<String>(), expected, "{claim:?} {volume:?}");
    }
}

#[test]
fn a_claim_that_cannot_be_served_is_told_why() {
    for (changes, parameters, words) in [
        (&[("spec.accessModes", json!(["ReadWriteMany"]))][..], json!({}), "ReadWriteMany"),
        (&[("spec.accessModes", json!(["Novel"]))], json!({}), "Novel"),
        (&[("spec.volumeMode", json!("Novel"))], json!({}), "Novel"),
        (&[("spec.selector", json!({}))], json!({}), "selector"),
        (&[], json!({"speed": "high"}), "speed"),
        (&[], json!({"csi.storage.k8s.io/fstype": "zfs"}), "zfs"),
    ] {
        let error = order(&claim(changes), &with(json!({"parameters": parameters}), &[]), None).err().unwrap();
        assert!(error.message.contains(words), "{error}");
    }
    assert!(source_claim(&claim(&[("spec.dataSourceRef.kind", json!("VolumeSnapshot"))])).is_err());
}

#[test]
fn naming_another_claims_volume_does_not_make_it_a_source() {
    let volumes = [volume("Bound", "Delete", &[])];
    assert_eq!(origin(&bound("1Gi"), &volumes), Ok(Origin::Volume(Handle::of_name("pvc-1"))));
    assert!(origin(&with(json!(bound("1Gi")), &[("metadata.uid", json!("2"))]), &volumes).is_err());
}
