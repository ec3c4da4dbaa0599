//! NodeUnits and NodeGroups.

use holdfast_tests::prelude::*;

use crate::rig::{await_refusal, cloud, imagined, run};

suite!(; holdfast_only:
    a_member_bears_its_units_marks_and_gets_its_own_back,
    a_group_finds_units_and_labels_their_nodes,
    what_is_not_supported_is_refused_by_name,
    a_node_cannot_label_itself_into_a_site_or_into_a_shipped_workload,
);

fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "site.superedge.io/v1alpha2", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// All that a unit can set. The control plane's own taints are left out.
fn marks(node: &Value) -> Value {
    let taint = item(&node["spec"]["taints"], "key", "dedicated");
    json!([node["metadata"]["labels"], node["metadata"]["annotations"]["owner"], taint, node["spec"]["unschedulable"]])
}

fn a_member_bears_its_units_marks_and_gets_its_own_back(t: &Scope) {
    cloud(t);
    let own = t.namespace();
    let ready = t.boot(t.spec());
    let key = format!("{own}.example/shop");
    let name = format!("{own}-shop");
    let listed = t.node_object(&ready);
    let selected = imagined(t, "1", json!({&key: "1", "tier": "own"}));
    let taint = json!({"key": "dedicated", "value": "shop", "effect": "NoSchedule"});
    let set = json!({"labels": {"tier": "edge", &key: "1"}, "annotations": {"owner": "sales"}, "taints": [taint]});
    let spec =
        json!({"nodes": [ready.name], "selector": {"matchLabels": {&key: "1"}}, "setNode": set, "unschedulable": true});
    let unit = t.api().create(&object("NodeUnit", &name, spec));
    let marked = json!([{&key: "1", "tier": "edge", &name: "nodeunits.superedge.io"}, "sales", taint, true]);
    t.await_that(&selected, "marked", |it| marks(it) == marked);
    let status = t.await_that(&unit, "counted", |it| it["status"]["readyRate"] == "1/2")["status"].take();
    assert_eq!(
        (&status["readyNodes"], &status["notReadyNodes"]),
        (&json!([ready.name]), &json!([selected["metadata"]["name"]]))
    );

    let rival = json!({"nodes": [ready.name], "setNode": {"labels": {"tier": "other"}}});
    let rival = t.api().create(&object("NodeUnit", &format!("{name}-2"), rival));
    await_refusal(t, &rival, "Conflict", &format!("NodeUnit {name} sets it to \"edge\""));
    t.delete(&rival);
    t.patch(&unit, json!({"spec": {"setNode": {"labels": {"tier": "not a value"}}}}));
    await_refusal(t, &unit, "Invalid", "spec.setNode.labels");
    t.patch(&selected, json!({"metadata": {"annotations": {"owner": null}}}));
    t.await_that(&selected, "as the last valid unit had it", |it| marks(it) == marked);

    // The label that the unit gave it does not keep a node in.
    t.patch(&unit, json!({"spec": {"nodes": null, "setNode": set}}));
    t.await_that(&listed, "as it was", |it| marks(it) == marks(&listed));
    t.delete(&unit);
    t.await_that(&selected, "as it was", |it| marks(it) == marks(&selected));
}

fn a_group_finds_units_and_labels_their_nodes(t: &Scope) {
    cloud(t);
    let own = t.namespace();
    let [key, north, south, named] = ["town", "north", "south", "named"].map(|it| format!("{own}-{it}"));
    let nodes =
        [("1", json!({&key: north})), ("2", json!({&key: south})), ("3", json!({}))].map(|it| imagined(t, it.0, it.1));
    t.api().create(&object("NodeUnit", &named, json!({"nodes": [nodes[2]["metadata"]["name"]]})));
    let group = t.api().create(&object("NodeGroup", own, json!({"nodeUnits": [named], "autoFindNodeKeys": [key]})));
    for (node, unit) in nodes.iter().zip([&north, &south, &named]) {
        t.await_that(node, "labelled", |it| it["metadata"]["labels"][own] == **unit);
    }
    t.await_that(&group, "counted", |it| {
        it["status"]["unitNumber"] == 3 && it["status"]["nodeUnits"] == json!([named, north, south])
    });
    let found = |name| t.current(&object("NodeUnit", name, json!({})));
    assert_eq!(found(&south)["metadata"]["labels"][own], "nodegroups.superedge.io");

    t.patch(&nodes[1], json!({"metadata": {"labels": {&key: north}}}));
    let moved = json!({&key: north, &north: "nodeunits.superedge.io", own: north});
    t.await_that(&nodes[1], "moved", |it| it["metadata"]["labels"] == moved);
    until("the empty unit to go", || found(&south).is_null());
    t.delete(&group);
    t.await_that(&nodes[0], "as it was", |it| marks(it) == marks(&nodes[0]));
    assert!(found(&north).is_null() && !found(&named).is_null());
}

fn what_is_not_supported_is_refused_by_name(t: &Scope) {
    cloud(t);
    for (kind, field, value) in [
        ("NodeUnit", "autonomyLevel", json!("L4")),
        ("NodeUnit", "unitClusterInfo", json!({"storageType": "etcd"})),
        ("NodeUnit", "unitCredentialConfigMapRef", json!({"name": "x"})),
        ("NodeGroup", "workload", json!([{"name": "x"}])),
    ] {
        let path = format!("/apis/site.superedge.io/v1alpha2/{}s", kind.to_lowercase());
        let (status, answer) =
            t.api().request("POST", &path, &object(kind, t.namespace(), json!({field: value}))).unwrap();
        let message = text(&answer["message"]);
        assert!(
            status == 422 && message.contains(&format!("spec.{field}")) && message.contains("not supported"),
            "{answer}"
        );
    }
}

fn a_node_cannot_label_itself_into_a_site_or_into_a_shipped_workload(t: &Scope) {
    cloud(t);
    let own = t.namespace();
    let node = imagined(t, "stolen", json!({}));
    let name = text(&node["metadata"]["name"]);
    let kubeconfig = holdfast_tests::cluster::kubeconfig(name, &format!("/O=system:nodes/CN=system:node:{name}"));
    let may_set = |label: &str| {
        let kubectl = format!("{} --kubeconfig {}", t.cluster().kubectl(), quote(&kubeconfig));
        let done = run(&format!("{kubectl} label node {name} --dry-run=server {label}"));
        assert!(done.code == Some(0) || done.stderr.contains("forbidden"), "{done:?}");
        done.code == Some(0)
    };
    let shop = format!("{own}.example/shop");
    let chosen = format!("{own}.example/chosen");
    let unit = format!("{own}-unit");
    t.create(crate::rig::grid("ServiceGrid", "till", &shop, json!({"ports": [{"port": 80}]})));
    t.api().create(&object("NodeUnit", &unit, json!({"selector": {"matchLabels": {&chosen: "1"}}})));
    for key in [&shop, &chosen, &unit] {
        until(&format!("{key} to be guarded"), || !may_set(&format!("{key}=1")));
    }
    assert!(may_set(&format!("{own}.example/other=1")) && !may_set(&format!("{}=a", crate::rig::SITE)));

    let workloads = ["daemonsets", "deployments"].map(|it| t.api().get(&format!("/apis/apps/v1/{it}")));
    let all = workloads.iter().flat_map(|it| items(&it["items"]));
    let shipped = Vec::from_iter(all.filter(|it| text(&it["metadata"]["namespace"]).starts_with("holdfast-")));
    assert_eq!(shipped.len(), 5);
    for workload in shipped {
        let (key, value) =
            workload["spec"]["template"]["spec"]["nodeSelector"].as_object().unwrap().iter().next().unwrap();
        assert!(!may_set(&format!("{key}={}", text(value))), "{key}");
    }
}
