//! Grids and their children, on Nodes that have no machines.

use holdfast_tests::fleet;
use holdfast_tests::prelude::*;

use crate::rig::{self, await_refusal, cloud, grid, imagined, kubectl, workload};

suite!(; holdfast_only:
    children_follow_labels_and_a_removed_unit_keeps_its_claims,
    drift_is_reverted_and_orphans_are_adopted_by_one_leader_or_the_next,
    an_invalid_grid_names_the_cause_and_disturbs_nothing,
);

fn idle(app: &str) -> Value {
    workload(app, IDLE, json!({}), json!({}))
}

fn child(t: &Scope, kind: &str, name: &str) -> Value {
    let version = if kind == "Service" { "v1" } else { "apps/v1" };
    json!({"apiVersion": version, "kind": kind, "metadata": {"namespace": t.namespace(), "name": name}})
}

#[track_caller]
fn await_listed(t: &Scope, kinds: &str, expected: &str) {
    let columns = "--no-headers -o custom-columns=:.metadata.name,:.spec.replicas";
    let list = || sh(&format!("{} get {kinds} {columns} | xargs", kubectl(t))).replace(" <none>", "");
    until(expected, || list() == expected);
}

fn children_follow_labels_and_a_removed_unit_keeps_its_claims(t: &Scope) {
    cloud(t);
    let key = t.namespace();
    let nodes =
        [("1", "a"), ("2", "a"), ("3", "b"), ("4", "")].map(|(name, unit)| imagined(t, name, json!({key: unit})));
    let big = merge(idle("till"), json!({"replicas": 2}));
    let pool = json!({"templatePool": {"big": big, "spare": big}, "templates": {"b": "big"}, "autoDeleteUnusedTemplate": true});
    let more = json!({"metadata": {"labels": {"team": "sales"}}, "spec": pool});
    let till = t.create(merge(grid("DeploymentGrid", "till", key, idle("till")), more));
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}});
    let claims = json!({"volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}]});
    t.create(grid("StatefulSetGrid", "db", key, merge(idle("db"), claims)));
    await_listed(t, "deploy,sts,pvc", "till-a 1 till-b 2 db-a 1 db-b 1 data-db-a-0 data-db-b-0");
    let made = t.current(&child(t, "Deployment", "till-b"));
    let labels = json!({"team": "sales", "superedge.io/grid-selector": "till", "superedge.io/grid-uniq-key": key});
    assert_eq!(
        (&made["metadata"]["labels"], &made["spec"]["template"]["spec"]["nodeSelector"]),
        (&labels, &json!({key: "b"}))
    );
    let shown = t.await_that(&till, "a status", |it| it["status"]["states"]["b"]["replicas"] == 2);
    assert_eq!(Vec::from_iter(shown["spec"]["templatePool"].as_object().unwrap().keys()), ["big"]);
    assert_eq!(condition(&shown, "Accepted")["status"], "True");

    t.patch(&nodes[2], json!({"metadata": {"labels": {key: "c"}}}));
    t.delete(&nodes[0]);
    let claims = "data-db-a-0 data-db-b-0 data-db-c-0";
    await_listed(t, "deploy,sts,pvc", &format!("till-a 1 till-c 1 db-a 1 db-c 1 {claims}"));
    t.await_that(&till, "no state of the removed unit", |it| it["status"]["states"]["b"].is_null());
    sh(&format!("{} delete dg,ssg --all", kubectl(t)));
    await_listed(t, "deploy,sts,pvc", claims);
}

fn drift_is_reverted_and_orphans_are_adopted_by_one_leader_or_the_next(t: &Scope) {
    let cloud = cloud(t);
    let key = t.namespace();
    imagined(t, "1", json!({key: "a"}));
    let service = json!({"type": "NodePort", "selector": {"app": "till"}, "ports": [{"port": 80}]});
    let grids = [grid("DeploymentGrid", "till", key, idle("till")), grid("ServiceGrid", "till", key, service)];
    grids.iter().for_each(|it| drop(t.create(it.clone())));
    let made = [child(t, "Deployment", "till-a"), child(t, "Service", "till-svc")]
        .map(|it| t.await_that(&it, "made", |it| !it.is_null()));
    assert_eq!(made[1]["metadata"]["annotations"]["topologyKeys"], json!([key]).to_string());
    let await_as_made = |made: &Value| {
        let parts = [
            "/spec",
            "/metadata/uid",
            "/metadata/labels",
            "/metadata/annotations/topologyKeys",
            "/metadata/ownerReferences/0/name",
        ];
        t.await_that(made, "as it was made", |it| parts.iter().all(|part| it.pointer(part) == made.pointer(part)))
    };
    for (which, drift) in [
        (0, json!({"spec": {"replicas": 0, "template": {"spec": {"hostname": "added", "nodeSelector": null}}}})),
        (0, json!({"metadata": {"labels": null}})),
        (1, json!({"spec": {"selector": {"more": "yes"}}})),
        (1, json!({"metadata": {"annotations": null}})),
    ] {
        t.patch(&made[which], drift);
        await_as_made(&made[which]);
    }

    let leaders = || {
        let leads = |pod: &Value| {
            fleet::metric(&format!("{}:8142", text(&pod["status"]["podIP"])), "holdfast_cloud_leader") == 1.0
        };
        Vec::from_iter(rig::pods(t, "sites").into_iter().filter(leads))
    };
    let [leader] = &leaders()[..] else { panic!("there is not one leader") };
    // Frozen, it cannot resign, and wakes believing that it leads.
    let id = cloud.node.await_running(leader);
    cloud.node.sh(&format!("ctr -n k8s.io task kill -s STOP {id}"));
    sh(&format!("{} delete dg,sg till --cascade=orphan", kubectl(t)));
    for (grid, made) in grids.iter().zip(&made) {
        let again = t.create(grid.clone());
        assert_eq!(await_as_made(made)["metadata"]["ownerReferences"][0]["uid"], again["metadata"]["uid"]);
    }
    cloud.node.sh(&format!("ctr -n k8s.io task kill -s CONT {id}"));
    until(
        "the other to lead alone",
        || matches!(&leaders()[..], [one] if one["metadata"]["name"] != leader["metadata"]["name"]),
    );
}

fn an_invalid_grid_names_the_cause_and_disturbs_nothing(t: &Scope) {
    cloud(t);
    let key = t.namespace();
    imagined(t, "1", json!({key: "a"}));
    t.create(merge(child(t, "Deployment", "taken-a"), json!({"spec": merge(idle("taken"), json!({"replicas": 0}))})));
    for (name, key, template, reason, words) in [
        ("keyless", "", idle("x"), "Empty", "gridUniqKey"),
        ("misspelt", key, merge(idle("x"), json!({"replica": 2})), "Invalid", "unknown field \"spec.replica\""),
        ("unitless", "nowhere", merge(idle("x"), json!({"selector": null})), "Invalid", "spec.selector: Required"),
        ("taken", key, idle("taken"), "Conflict", "Deployment taken-a: it exists"),
    ] {
        await_refusal(t, &t.create(grid("DeploymentGrid", name, key, template)), reason, words);
    }
    let till = t.create(grid("DeploymentGrid", "till", key, idle("till")));
    await_listed(t, "deploy", "taken-a 0 till-a 1");
    t.patch(&till, json!({"spec": {"defaultTemplateName": "big", "template": {"replicas": 2}}}));
    await_refusal(t, &till, "Invalid", "has no template \"big\"");
    await_listed(t, "deploy", "taken-a 0 till-a 1");
    t.patch(&till, json!({"spec": {"defaultTemplateName": null}}));
    await_listed(t, "deploy", "taken-a 0 till-a 2");
    t.await_that(&till, "accepted", |it| condition(it, "Accepted")["status"] == "True");
}
