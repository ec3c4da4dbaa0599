use holdfast_formats::{Invalid, sha256_hex};
use serde_json::{Value, json};

use super::check::{self, Ground};
use super::item::{Content, Id, Item, Kind};
use crate::model::{Amounts, Key};
use crate::pod::fixture::{pod_json, pod_with};
use crate::volume::declared::{Declared, History};

fn read(document: Value) -> Result<Item, Invalid> {
    let id = Id::of(&document, None)?;
    let document = id.tidy(document);
    let hash = sha256_hex(document.to_string().as_bytes());
    let is_immutable = document["immutable"] == true;
    let content = Content::read(&id, document, "u1", "box")?;
    match &content {
        Content::Pod(it) if !it.pod.refusals.is_empty() => Err(it.pod.refusals.join("; ").into()),
        _ => Ok(Item { id, hash, is_immutable, seniority: 0, content }),
    }
}

fn object(kind: &str, name: &str, mut fields: Value) -> Value {
    (fields["kind"], fields["metadata"]) = (kind.into(), json!({"name": name, "namespace": "shop"}));
    fields
}

fn mounting(mut source: Value) -> Value {
    source["name"] = "v".into();
    let main = json!({"name": "main", "image": "i", "volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    pod_json(json!({"containers": [main], "volumes": [source]}))
}

fn items(documents: &[&Value]) -> Vec<Item> {
    documents.iter().map(|it| read((*it).clone()).unwrap()).collect()
}

fn faults(before: &[&Value], after: &[&Value]) -> String {
    let ground = Ground { history: &History::default(), labels: &Default::default(), place: &Default::default() };
    check::faults(&items(before), &items(after), &ground).join("\n")
}

#[test]
fn every_key_that_a_local_pod_leads_to_is_local() {
    let secret = json!({"name": "login", "namespace": "kube-system"});
    let sources = [
        (json!({"csi": {"driver": "d.example", "volumeHandle": "h", "nodeStageSecretRef": secret}}), 5),
        (
            json!({"iscsi": {"targetPortal": "p", "iqn": "iqn.2020-01.a:b", "chapAuthSession": true, "secretRef": secret}}),
            4,
        ),
    ];
    for (source, count) in sources {
        let all = items(&[
            &mounting(json!({"persistentVolumeClaim": {"claimName": "data"}})),
            &object("PersistentVolumeClaim", "data", json!({"spec": {"volumeName": "disk"}})),
            &object("PersistentVolume", "disk", json!({"spec": source})),
        ]);
        let pod = all[0].pod().unwrap();
        let objects = check::objects(pod, &Declared(&check::declarations(&all), &History::default()));
        let keys = crate::pod::needs::keys(pod, &objects);
        assert!(keys.len() == count && keys.iter().all(Key::is_local), "{keys:?}");
        assert_eq!((pod.title().as_str(), pod.written_namespace()), ("shop.local/till", "shop"));
    }
}

#[test]
fn a_manifest_that_cannot_be_served_names_its_field_and_no_secret() {
    let foreign = json!({"driver": "a/b", "secretRef": {"name": "s", "namespace": "kube-system"}});
    let cases = [
        (object("Deployment", "a", json!({})), "found \"Deployment\", and a node can keep only these: Pod,"),
        (object("Secret", "../a", json!({})), "metadata.name"),
        (json!({"kind": "Secret", "metadata": {"name": "a", "namespace": "a.b"}}), "metadata.namespace"),
        (json!({"kind": "Secret", "metadata": 7}), "metadata.name"),
        (object("Secret", "a", json!({"data": {"k": "hunter2!"}})), "data.k: is not base64"),
        (object("Secret", "a", json!({"stringdata": {"k": "hunter2"}})), "stringdata: this field"),
        (object("ConfigMap", "a", json!({"data": {"port": 80}})), "data.port: must be text"),
        (object("ConfigMap", "a", json!({"data": {"../k": ""}})), "the key \"../k\""),
        (object("ConfigMap", "a", json!({"data": {"k": ""}, "binaryData": {"k": ""}})), "in data too"),
        (object("ConfigMap", "a", json!({"data": {"k": "x".repeat((1 << 20) + 1)}})), "the limit is"),
        (object("RuntimeClass", "a", json!({"handler": "h", "overhead": {}})), "overhead: this field"),
        (object("CSIDriver", "a", json!({"spec": {"tokenRequests": [{}]}})), "needs a control plane"),
        (object("PersistentVolume", "a", json!({"spec": 1})), "spec"),
        (pod_json(json!({"nodeName": "other"})), "this node is \"box\""),
        (pod_json(json!({"serviceAccountName": "admin"})), "a local pod cannot use a service account"),
        (mounting(json!({"projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}})), "cannot use a token"),
        (mounting(json!({"flexVolume": foreign})), "cannot use secret"),
    ];
    for (document, part) in cases {
        let why = read(document).unwrap_err();
        assert!(why.to_string().contains(part) && !why.to_string().contains("hunter2"), "{why}");
    }
}

#[test]
fn a_change_is_refused_if_a_pod_could_not_start_after_it() {
    let pod = mounting(json!({"configMap": {"name": "prices", "items": [{"key": "tea", "path": "t"}]}}));
    let prices = |fields| object("ConfigMap", "prices", fields);
    let good = prices(json!({"data": {"tea": "2"}}));
    let bare = prices(json!({}));
    let fixed = prices(json!({"data": {"tea": "3"}, "immutable": true}));
    let claimant = mounting(json!({"persistentVolumeClaim": {"claimName": "data"}}));
    let claim = object("PersistentVolumeClaim", "data", json!({"spec": {"storageClassName": "fast"}}));
    let class = object("StorageClass", "fast", json!({"provisioner": "d.example"}));
    assert_eq!(faults(&[], &[&pod, &good]), "");
    assert_eq!(faults(&[], &[&mounting(json!({"secret": {"secretName": "s", "optional": true}}))]), "");
    assert_eq!(faults(&[], &[&claimant, &claim, &class]), "");
    assert_eq!(faults(&[&pod], &[&pod, &class]), "", "it was broken before");
    assert!(faults(&[], &[&pod]).ends_with("configmap \"prices\" not found among the local objects"));
    assert!(faults(&[&pod, &good], &[&pod]).starts_with("pod shop.local/till could not start again"));
    assert!(faults(&[&pod, &good], &[&pod, &bare]).contains("tea"));
    assert!(faults(&[&fixed], &[&good]).contains("is immutable"));
    assert!(faults(&[], &[&claimant, &claim]).contains("storageClassName"));
}

#[test]
fn an_object_is_found_by_kubectls_words() {
    let id = |namespace: &str| Id { kind: Kind::ConfigMap, namespace: super::namespace(namespace), name: "db".into() };
    let shop = id("shop");
    let lab = id("lab");
    let find = |typed, namespace| check::find(&[&shop, &lab], Kind::typed("cm").unwrap(), typed, namespace);
    assert_eq!([find("shop/db", None), find("db", Some("shop.local"))], [Ok(&shop), Ok(&shop)]);
    assert!(find("db", None).unwrap_err().to_string().contains("ambiguous"));
    assert!(find("shop/db", Some("lab")).is_err());
    assert!(find("bd", None).unwrap_err().to_string().contains("did you mean configmap shop.local/db or"));
    assert_eq!(["Pods", "storageclasses", "till"].map(Kind::typed), [Some(Kind::Pod), Some(Kind::StorageClass), None]);
}

#[test]
fn requests_come_off_the_allocatable_and_never_below_nothing() {
    let mut left: Amounts = serde_json::from_value(json!({"cpu": "2", "memory": "1Gi", "pods": "110"})).unwrap();
    check::reserve(&mut left, &pod_with(json!({"resources": {"limits": {"cpu": "250m", "memory": "2Gi"}}})));
    assert_eq!([left["cpu"].milli(), left["memory"].value(), left["pods"].value()], [1750, 0, 109]);
}
