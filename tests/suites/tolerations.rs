//! The shipped ways to keep the control plane from evicting pods in an outage.

use std::fs;
use std::time::Duration;

use holdfast_tests::node::KUBECONFIG;
use holdfast_tests::parts::{checkout, kubernetes};
use holdfast_tests::prelude::*;

suite!(
    tolerating_pods_outlast_an_outage_that_evicts_the_control_pod,
    an_autonomous_node_keeps_its_pods_until_it_is_released,
    the_kustomize_patch_reaches_every_workload_and_keeps_its_other_tolerations,
);

const KEYS: [&str; 2] = ["node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready"];

fn kubectl(t: &Scope, arguments: &str) -> String {
    sh(&format!("{} {arguments}", t.cluster().kubectl()))
}

/// What the API server would store for these objects, through a kustomization that uses the shipped component.
fn kustomized(t: &Scope, objects: &[Value]) -> Vec<Value> {
    let folder = tempfile::tempdir().unwrap();
    sh(&format!("cp -r {} {}", quote(checkout("deploy/tolerations")), quote(folder.path())));
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    let kustomization = json!({"namespace": t.namespace(), "resources": ["all.json"], "components": ["tolerations"]});
    fs::write(folder.path().join("all.json"), list.to_string()).unwrap();
    fs::write(folder.path().join("kustomization.yaml"), kustomization.to_string()).unwrap();
    let printed = kubectl(t, &format!("create --dry-run=server -o json -k {}", quote(folder.path())));
    serde_json::Deserializer::from_str(&printed).into_iter().map(Result::unwrap).collect()
}

/// Each toleration's key, with its seconds where it has a bound, in order of key.
fn tolerated(spec: &Value) -> Vec<String> {
    let short = |it: &Value| format!("{} {}", text(&it["key"]).rsplit('/').next().unwrap(), it["tolerationSeconds"]);
    let mut all: Vec<_> = items(&spec["tolerations"]).iter().map(short).collect();
    all.sort();
    all
}

/// A pod that is evicted two seconds after its node is lost. The cluster's own default stays, for other tests' sake.
fn hasty(name: &str) -> Value {
    let bounded =
        KEYS.map(|key| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 2}));
    let tolerations = [&bounded[..], &[json!({"key": "own", "operator": "Exists"})]].concat();
    pod(name, IDLE, json!({}), json!({"tolerations": tolerations}))
}

fn tolerating_pods_outlast_an_outage_that_evicts_the_control_pod(t: &Scope) {
    kubectl(t, &format!("apply -f {}", quote(checkout("deploy/tolerations-policy.yaml"))));
    let node = t.boot(t.spec());
    let other = t.boot(t.spec());
    // The controller stops evicting in a zone with too many lost nodes, and other tests lose theirs.
    for node in [&node, &other] {
        let zone = json!({"metadata": {"labels": {"topology.kubernetes.io/zone": t.namespace()}}});
        t.patch(&t.node_object(node), zone);
    }
    let edge = Scope::default();
    kubectl(t, &format!("label namespace {} holdfast/edge=true", edge.namespace()));
    let admitted = |scope: &Scope| {
        let path = format!("/api/v1/namespaces/{}/pods?dryRun=All", scope.namespace());
        let (code, pod) = t.api().request("POST", &path, &idle_pod("plain")).unwrap();
        assert!(matches!(code, 201 | 503), "{pod}");
        tolerated(&pod["spec"])
    };
    until("the policy to replace the default", || admitted(&edge) == ["not-ready null", "unreachable null"]);
    assert_eq!(admitted(t), ["not-ready 300", "unreachable 300"]);

    let control = t.start(&node, hasty("control"));
    let patched = json!({"spec": kustomized(t, &[hasty("patched")])[0]["spec"]});
    let kept = [t.start(&node, merge(hasty("patched"), patched)), edge.start(&node, hasty("admitted"))];
    for pod in &kept {
        assert_eq!(tolerated(&pod["spec"]), ["not-ready null", "own null", "unreachable null"]);
    }
    let containers = kept.each_ref().map(|pod| node.await_running(pod));
    let is_evicted = |pod: &Value| t.current(pod)["metadata"]["deletionTimestamp"].is_string();

    node.set_uplink(false);
    find_within(Duration::from_secs(240), "the control pod's eviction", || is_evicted(&control).then_some(()));
    throughout(4, "the others are not evicted", || !kept.iter().any(is_evicted));
    assert!(is_ready(&t.node_object(&other)) && node.running(&control).is_some());

    node.set_uplink(true);
    until("the node to remove the control pod", || t.current(&control).is_null());
    node.await_no_remains(&control);
    for (pod, container) in kept.iter().zip(containers) {
        assert_eq!(main_status(&t.await_ready(pod))["restartCount"], 0);
        assert_eq!((node.running(pod), is_evicted(pod)), (Some(container), false));
    }
}

fn an_autonomous_node_keeps_its_pods_until_it_is_released(t: &Scope) {
    const LABEL: &str = "holdfast.node-restriction.kubernetes.io/autonomous";
    kubectl(t, &format!("apply -f {}", quote(checkout("deploy/autonomy.yaml"))));
    // The controller stops evicting in a zone whose nodes are all lost.
    let zone = format!("--node-labels=topology.kubernetes.io/zone={}", t.namespace());
    let [node, _other] = [(); 2].map(|()| t.boot(t.spec().flag(&zone)));
    let label = format!("label node {} {LABEL}=true", node.name);
    let own =
        node.run(&format!("{} --kubeconfig {KUBECONFIG} --cache-dir /run/cache {label}", quote(kubernetes("kubectl"))));
    assert!(own.stderr.contains("is not allowed to modify labels"), "{own:?}");
    kubectl(t, &label);
    let pod = t.start(&node, hasty("till"));
    let is_evicted = || t.current(&pod)["metadata"]["deletionTimestamp"].is_string();

    node.set_uplink(false);
    let is_missed = || condition(&t.node_object(&node), "Ready")["status"] == "Unknown";
    find_within(Duration::from_secs(240), "the node to be missed", || is_missed().then_some(()));
    // The controller taints one node of a zone in ten seconds.
    throughout(25, "the pod stays", || !is_evicted());
    kubectl(t, &format!("label node {} {LABEL}-", node.name));
    until("its eviction", is_evicted);
}

fn the_kustomize_patch_reaches_every_workload_and_keeps_its_other_tolerations(t: &Scope) {
    let labels = json!({"app": "till"});
    let template = |pod: Value| json!({"metadata": {"labels": labels}, "spec": pod["spec"]});
    let once = merge(template(idle_pod("")), json!({"spec": {"restartPolicy": "Never"}}));
    let replicated = |pod| json!({"selector": {"matchLabels": labels}, "template": template(pod)});
    let workloads = [
        ("apps/v1", "Deployment", replicated(hasty(""))),
        ("apps/v1", "StatefulSet", replicated(idle_pod(""))),
        ("apps/v1", "ReplicaSet", replicated(idle_pod(""))),
        ("batch/v1", "Job", json!({"template": once})),
        ("batch/v1", "CronJob", json!({"schedule": "@daily", "jobTemplate": {"spec": {"template": once}}})),
        ("v1", "Pod", idle_pod("")["spec"].clone()),
    ];
    let object = |(version, kind, spec)| json!({"apiVersion": version, "kind": kind, "metadata": {"name": "till"}, "spec": spec});
    let built = kustomized(t, &workloads.map(object));
    assert_eq!(built.len(), 6);
    for object in built {
        let places = ["/spec/jobTemplate/spec/template/spec", "/spec/template/spec", "/spec"];
        let spec = places.into_iter().find_map(|place| object.pointer(place)).unwrap();
        let own = (object["kind"] == "Deployment").then_some("own null");
        let expected: Vec<_> = ["not-ready null"].into_iter().chain(own).chain(["unreachable null"]).collect();
        assert_eq!(tolerated(spec), expected, "{}", object["kind"]);
    }
}
