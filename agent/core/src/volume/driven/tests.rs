use holdfast_formats::sha256_hex;
use serde_json::{Value, json};

use super::*;
use crate::pod::fixture::{name, objects, pod};
use crate::volume::plan::{Demand, State};
use crate::volume::want::{At, Source, Wishes, wishes};

fn user(volume: Value, list: &str) -> Pod {
    let place = if list == "volumeMounts" { "mountPath" } else { "devicePath" };
    let main = json!({"name": "main", "image": "i", list: [{"name": "v", place: "/v"}]});
    pod(json!({"nodeName": "n", "volumes": [volume], "containers": [main]}))
}

fn by_claim() -> Pod {
    user(json!({"name": "v", "persistentVolumeClaim": {"claimName": "till-v"}}), "volumeMounts")
}

fn wished(pod: &Pod, mut volume: Value, driver: Value, attachment: Value) -> Wishes {
    if volume["spec"].get("claimRef").is_none() {
        volume["spec"]["claimRef"] = json!({"uid": "c1"});
    }
    let claim = json!({"metadata": {"uid": "c1"}, "spec": {"volumeName": "pv"}, "status": {"phase": "Bound"}});
    let objects = objects([
        (Key::Claim(name("till-v")), claim),
        (Key::Volume("pv".into()), volume),
        (Key::CsiDriver("d".into()), driver),
        (Key::Attachment(format!("csi-{}", sha256_hex(b"hdn"))), attachment),
    ]);
    wishes(pod, &Default::default(), &[("zone".into(), "a".into())].into(), &objects)
}

fn resolved(pod: &Pod, spec: Value, driver: Value, attachment: Value) -> Result<Driven, Blocker> {
    match wished(pod, json!({"spec": spec}), driver, attachment).wants.remove(0).source? {
        Source::Driven(driven) => Ok((*driven).clone()),
        Source::Local(_) => panic!("a volume of the node's own"),
    }
}

fn csi() -> Value {
    json!({"csi": {"driver": "d", "volumeHandle": "h"}})
}

#[test]
fn a_volume_waits_for_its_attachment_unless_the_driver_or_the_node_says_otherwise() {
    let attach = |driver, it| resolved(&by_claim(), csi(), driver, it).unwrap().attach;
    let attached = json!({"attached": true, "attachmentMetadata": {"device": "b"}});
    let leaving = json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}, "status": attached});
    assert_eq!(attach(json!({"spec": {"attachRequired": false}}), Value::Null), Attach::Never);
    assert_eq!(attach(Value::Null, json!({"isUpToNode": true})), Attach::ByNode);
    assert!(matches!(attach(Value::Null, Value::Null), Attach::ByController(_, Err(why)) if why.is_awaited()));
    assert!(matches!(attach(Value::Null, leaving), Attach::ByController(_, Err(why)) if why.is_awaited()));
    let context = Ok([("device".into(), "b".into())].into());
    assert_eq!(
        attach(Value::Null, json!({"status": attached})),
        Attach::ByController("kubernetes.io/csi/d^h".into(), context)
    );
}

#[test]
fn a_volume_that_is_not_this_pods_to_use_in_this_way_is_refused() {
    let elsewhere =
        json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "In", "values": ["b"]}]}]});
    let as_device = user(json!({"name": "v", "persistentVolumeClaim": {"claimName": "till-v"}}), "volumeDevices");
    for (pod, spec, cause) in [
        (
            by_claim(),
            json!({"capacity": {"storage": "1Gi"}, "rbd": {}}),
            "persistent volumes of kind rbd are not supported",
        ),
        (by_claim(), json!({"claimRef": {"uid": "c2"}, "csi": {"driver": "d"}}), "belongs to another claim"),
        (by_claim(), json!({"local": {"path": "/d"}, "nodeAffinity": {"required": elsewhere}}), "nodeAffinity"),
        (by_claim(), json!({"hostPath": {"path": "/d"}, "nodeAffinity": {"required": elsewhere}}), "nodeAffinity"),
        (by_claim(), json!({"local": {"path": "/d"}, "volumeMode": "Block"}), "belongs in volumeDevices"),
        (as_device.clone(), csi(), "belongs in volumeMounts"),
        (as_device, json!({"nfs": {"server": "s", "path": "/"}, "volumeMode": "Block"}), "kind nfs have no volumeMode"),
        (user(json!({"name": "v", "ephemeral": {}}), "volumeMounts"), csi(), "was not made for this pod"),
        (user(json!({"name": "v", "csi": {"driver": "d"}}), "volumeMounts"), csi(), "Ephemeral in its"),
    ] {
        let lack = resolved(&pod, spec, Value::Null, Value::Null).unwrap_err();
        assert!(!lack.is_awaited() && lack.to_string().contains(cause), "{lack:?}");
    }
}

#[test]
fn a_persistent_host_path_needs_no_mount_and_brings_its_group() {
    let metadata = json!({"annotations": {"pv.beta.kubernetes.io/gid": "77"}});
    let volume = json!({"metadata": metadata, "spec": {"hostPath": {"path": "/d"}}});
    let Wishes { wants, spots } = wished(&by_claim(), volume, Value::Null, Value::Null);
    assert!(wants.is_empty() && matches!(&spots.by_name["v"].at, At::Host(it) if it.path == "/d"));
    assert_eq!(spots.groups, [77].into());
}

/// Whether the pod's volume is planned with no word from the API server, on a node that its driver calls `id`.
fn mounts_offline(pod: &Pod, volume: Value, driver: Value) -> bool {
    let mut state = State { offline: true, node_ids: [("d".into(), "id".into())].into(), ..State::default() };
    let driver =
        merged(json!({"spec": {"attachRequired": false, "volumeLifecycleModes": ["Persistent", "Ephemeral"]}}), driver);
    state.demand(pod.uid(), Demand::Needs(wished(pod, volume, driver, Value::Null).wants));
    let is_planned = !state.plan(|_| true).is_empty();
    assert_eq!(state.survey(&|_| None)[0].1.waits_offline, !is_planned);
    state.confirmed.insert(pod.uid().clone());
    assert_eq!(state.plan(|_| true).len(), 1);
    is_planned
}

#[test]
fn with_no_uplink_only_what_cannot_have_moved_or_be_harmed_is_mounted() {
    let term = |key, values: &[&str]| json!({"matchExpressions": [{"key": key, "operator": "In", "values": values}]});
    let affinity = |terms: &[Value]| json!({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}});
    let modes = |modes: &[&str]| json!({"spec": {"accessModes": modes}});
    let mark = |value| json!({"metadata": {"annotations": {custody::ANNOTATION: value}}});
    let by_field = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]});
    let not_here = json!({"matchExpressions": [{"key": "host", "operator": "NotIn", "values": ["n"]}]});
    for (volume, driver, expected) in [
        (json!({}), json!({}), false),
        (modes(&["ReadWriteOncePod"]), json!({}), false),
        (modes(&["ReadWriteOnce", "ReadOnlyMany"]), json!({}), false),
        (modes(&["ReadOnlyMany"]), json!({}), true),
        (modes(&["ReadWriteMany"]), json!({}), true),
        (affinity(&[term("topology.topolvm.io/node", &["n"])]), json!({}), true),
        (affinity(&[term("d/node", &["id"])]), json!({}), true),
        (affinity(&[by_field, term("d/node", &["id"])]), json!({}), true),
        (affinity(&[term("zone", &["a"])]), json!({}), false),
        (affinity(&[term("host", &["n", "m"])]), json!({}), false),
        (affinity(&[term("host", &["n"]), term("host", &["m"])]), json!({}), false),
        (affinity(&[not_here]), json!({}), false),
        (mark("true"), json!({}), true),
        (mark("false"), json!({}), false),
        (json!({}), mark("true"), true),
    ] {
        let whole = merged(json!({"spec": csi()}), volume);
        assert_eq!(mounts_offline(&by_claim(), whole.clone(), driver.clone()), expected, "{whole} {driver}");
    }
    let lun = |read_only| json!({"name": "v", "iscsi": {"targetPortal": "san", "iqn": "iqn.2001-04.a:b", "readOnly": read_only}});
    for (volume, expected) in [
        (json!({"name": "v", "csi": {"driver": "d"}}), true),
        (json!({"name": "v", "nfs": {"server": "s", "path": "/"}}), true),
        (lun(true), true),
        (lun(false), false),
    ] {
        let mut pod = user(volume.clone(), "volumeMounts");
        assert_eq!(mounts_offline(&pod, json!({}), json!({})), expected, "{volume}");
        pod.metadata.annotations.insert(custody::ANNOTATION.into(), "true".into());
        assert!(mounts_offline(&pod, json!({}), json!({})), "{volume}");
    }
}

fn merged(mut base: Value, more: Value) -> Value {
    for (part, fields) in more.as_object().unwrap() {
        fields.as_object().unwrap().iter().for_each(|(name, value)| base[part][name] = value.clone());
    }
    base
}
