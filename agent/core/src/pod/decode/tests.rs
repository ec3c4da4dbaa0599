use serde_json::json;

use super::*;
use crate::model::RestartPolicy;
use crate::pod::fixture::{pod, pod_json};
use holdfast_formats::novel::{novel_fields, novel_values};

fn from_api(spec: Value) -> Pod {
    decode_from_api(&mut pod_json(spec))
}

fn with_container(fields: Value) -> Value {
    let mut container = json!({"name": "a", "image": "i"});
    container.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    json!({"containers": [container]})
}

/// It has every kind of object and every enum of a spec.
fn rich() -> Value {
    let security = json!({"procMount": "Default", "capabilities": {"drop": ["ALL"]}, "seLinuxOptions": {},
        "seccompProfile": {"type": "RuntimeDefault"}});
    let get = json!({"port": 80, "scheme": "HTTP", "protocol": "HTTP1", "httpHeaders": [{"name": "a", "value": "b"}]});
    let key = json!({"name": "c", "key": "k"});
    let sources = json!([{"serviceAccountToken": {"path": "token"}}, {"configMap": {"name": "c"}},
        {"clusterTrustBundle": {"name": "b", "path": "b"}}]);
    let container = json!({
        "name": "main", "image": "app:1", "imagePullPolicy": "Always", "terminationMessagePolicy": "File",
        "restartPolicy": "Never",
        "restartPolicyRules": [{"action": "Restart", "exitCodes": {"operator": "In", "values": [1]}}],
        "ports": [{"containerPort": 80, "protocol": "TCP"}], "resources": {}, "securityContext": security,
        "env": [{"name": "A", "valueFrom": {"secretKeyRef": key}}], "envFrom": [{"configMapRef": {"name": "c"}}],
        "volumeMounts": [{"name": "e", "mountPath": "/e", "mountPropagation": "None", "recursiveReadOnly": "Disabled"}],
        "livenessProbe": {"httpGet": get}, "readinessProbe": {"grpc": {"port": 1, "mode": "Plaintext"}},
        "startupProbe": {"exec": {"command": ["true"]}}, "lifecycle": {"preStop": {"sleep": {"seconds": 1}}},
    });
    let mut pod = pod_json(json!({
        "containers": [container], "restartPolicy": "Always", "dnsPolicy": "ClusterFirst", "dnsConfig": {},
        "securityContext": {"fsGroupChangePolicy": "Always", "supplementalGroupsPolicy": "Merge"},
        "tolerations": [{"key": "k"}], "hostAliases": [{"ip": "10.0.0.1"}],
        "volumes": [
            {"name": "e", "emptyDir": {"medium": "Memory"}},
            {"name": "h", "hostPath": {"path": "/h", "type": "Directory"}},
            {"name": "p", "projected": {"sources": sources}},
            {"name": "i", "image": {"reference": "data:1", "pullPolicy": "Never"}},
            {"name": "c", "persistentVolumeClaim": {"claimName": "c"}},
        ],
    }));
    let running = json!({"name": "main", "state": {"running": {}}});
    pod["status"] = json!({"phase": "Running", "qosClass": "BestEffort", "containerStatuses": [running]});
    pod
}

#[test]
fn in_a_manifest_a_field_that_would_be_dropped_is_refused_by_its_path() {
    let cases = [
        (json!({"fromTheFuture": false}), "spec.fromTheFuture: this field is not supported"),
        (
            json!({"volumes": [{"name": "v", "rbd": {"image": "i"}}]}),
            "spec.volumes[0].rbd: volumes of kind rbd are not supported",
        ),
        (
            with_container(json!({"securityContext": {"allowPrivilegeEscalaton": false}})),
            "spec.containers[0].securityContext.allowPrivilegeEscalaton: this field is not supported",
        ),
    ];
    for (spec, expected) in cases {
        assert_eq!(pod(spec).refusals, [expected]);
    }
    let slip = decode(&mut pod_json(json!({"restartPolicy": "Sometimes"})), Origin::File).unwrap_err();
    assert!(slip.to_string().starts_with("spec.restartPolicy: unknown variant `Sometimes`"), "{slip}");
}

#[test]
fn defaults_nulls_and_the_schedulers_fields_are_not_refused() {
    let spec = json!({"hostUsers": true, "resources": {}, "schedulerName": "mine", "volumes": null,
        "containers": [{"name": "a", "image": "i", "env": null, "securityContext": {"procMount": "Default"}}]});
    assert_eq!(pod(spec.clone()).refusals, [""; 0]);
    assert_eq!(from_api(spec).ignored, [""; 0]);
}

#[test]
fn a_new_pod_runs_without_an_unknown_field_unless_that_is_in_a_security_context() {
    let known = decode_from_api(&mut rich());
    assert_eq!((known.refusals.len(), known.ignored.len()), (0, 0), "{:?} {:?}", known.refusals, known.ignored);
    let all = novel_fields(&rich());
    assert!(all.len() > 80, "{}", all.len());
    for (path, mut value) in all {
        let pod = decode_from_api(&mut value);
        assert_eq!(pod.spec, known.spec, "{path}");
        let named = Vec::from_iter((path.starts_with("spec.") || path == "novel").then_some(path.clone()));
        match path.contains("securityContext") {
            true => assert_eq!(pod.refusals, [format!("{path}: this field is not supported")]),
            false => assert_eq!((pod.refusals, pod.ignored), (vec![], named), "{path}"),
        }
    }
}

#[test]
fn a_new_pod_is_refused_for_an_unknown_value_only_where_the_kubelet_would_fail() {
    let mut refused = Vec::new();
    for (path, mut value) in novel_values(&rich()) {
        let pod = decode_from_api(&mut value);
        assert_eq!(pod.spec.containers.len(), 1, "{path}");
        assert!(pod.refusals.iter().chain(&pod.ignored).all(|it| it.starts_with(&path)), "{path}: {pod:?}");
        refused.extend(pod.refusals.first().map(|_| path.rsplit('.').next().unwrap().to_owned()));
    }
    refused.sort();
    let expected = "fsGroupChangePolicy medium mode mountPropagation procMount protocol recursiveReadOnly scheme \
        supplementalGroupsPolicy type type";
    assert_eq!(refused.join(" "), expected);
    let pod = from_api(json!({"restartPolicy": "Sometimes"}));
    assert_eq!((pod.spec.restart_policy, pod.ignored), (RestartPolicy::Always, vec!["spec.restartPolicy".into()]));
}

#[test]
fn a_pod_that_was_accepted_stays_so_whatever_appears_in_it_and_after_a_reboot_too() {
    let earlier = decode_from_api(&mut rich());
    for (path, mut value) in novel_fields(&rich()).into_iter().chain(novel_values(&rich())) {
        let pod = decode_next(&mut value.clone(), Some(&earlier));
        assert_eq!(pod.refusals, [""; 0], "{path}");
        assert_eq!(decode_next(&mut value, Some(&pod)), pod, "{path}");
        assert_eq!(decode_from_api(&mut value), pod, "{path}");
    }
}

#[test]
fn a_pod_that_was_refused_is_not_let_in_by_its_next_version() {
    let value = pod_json(json!({"securityContext": {"novel": true}}));
    let first = decode_next(&mut value.clone(), None);
    assert_eq!(decode_next(&mut value.clone(), Some(&first)).refusals.len(), 1);
}

#[test]
fn an_unknown_kind_is_refused_by_name() {
    let cases = [
        (json!({"volumes": [{"name": "v", "novel": {}}]}), "spec.volumes[0].novel: volumes"),
        (
            json!({"volumes": [{"name": "v", "projected": {"sources": [{"novel": {}}]}}]}),
            "spec.volumes[0].projected.sources[0].novel: projected sources",
        ),
        (
            with_container(json!({"livenessProbe": {"periodSeconds": 1, "novel": {}}})),
            "spec.containers[0].livenessProbe.novel: probes",
        ),
        (
            with_container(json!({"lifecycle": {"preStop": {"novel": {}}}})),
            "spec.containers[0].lifecycle.preStop.novel: hooks",
        ),
        (
            with_container(json!({"env": [{"name": "A", "valueFrom": {"novel": {}}}]})),
            "spec.containers[0].env[0].valueFrom.novel: variables",
        ),
        (
            with_container(json!({"envFrom": [{"prefix": "A", "novel": {}}]})),
            "spec.containers[0].envFrom[0].novel: variables",
        ),
    ];
    let earlier = from_api(json!({}));
    for (spec, expected) in cases {
        let pod = decode_next(&mut pod_json(spec), Some(&earlier));
        assert_eq!(pod.refusals[0], format!("{expected} of kind novel are not supported"));
    }
}

#[test]
fn an_ephemeral_container_is_refused_alone_even_in_an_accepted_pod() {
    let debug = json!({"name": "debug", "image": "i", "securityContext": {"novel": 1}});
    let mut value = pod_json(json!({"securityContext": {"novel": 1}, "ephemeralContainers": [debug]}));
    let pod = decode_next(&mut value, Some(&from_api(json!({}))));
    assert_eq!(pod.refusals, [""; 0]);
    let refusal = pod.spec.ephemeral_containers[0].refusal.as_deref();
    assert_eq!(refusal, Some("spec.ephemeralContainers[0].securityContext.novel: this field is not supported"));
}

#[test]
fn an_unreadable_pod_from_the_api_keeps_its_identity_and_names_the_field() {
    let ports = vec![json!({"containerPort": 1, "protocol": "Novel"}); MAX_UNREADABLE + 1];
    let pod = from_api(with_container(json!({"ports": ports})));
    assert_eq!(pod.uid().as_str(), "u1");
    assert!(
        pod.refusals[0].starts_with("spec.containers[0].ports[200].protocol: unknown variant"),
        "{:?}",
        pod.refusals
    );
}
