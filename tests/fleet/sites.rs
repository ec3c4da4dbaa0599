//! Traffic and names within a site, with the real kube-proxy.

use std::collections::BTreeSet;

use holdfast_tests::addons::{self, Addon};
use holdfast_tests::prelude::*;
use nix::sys::signal::Signal;

use crate::rig::{Site, cloud, grid, pods_of, workload};

suite!(; holdfast_only: requests_and_names_stay_in_their_site_online_and_after_an_offline_reboot);

const KEY: &str = "example.com/shop";

/// The nodes that answer so many requests, each over a new connection, if all are answered.
fn answers(node: &Node, service: &Value, count: usize) -> Option<BTreeSet<String>> {
    let url = format!("http://{}/?[1-{count}]", text(&service["spec"]["clusterIP"]));
    let pages = node.run(&format!("curl -s --fail-early --connect-timeout 5 '{url}'")).stdout;
    (pages.lines().count() == count).then(|| pages.lines().map(String::from).collect())
}

fn names<'a>(sites: impl IntoIterator<Item = &'a Site>) -> Option<BTreeSet<String>> {
    Some(sites.into_iter().flat_map(|it| &it.nodes).map(|it| it.name.clone()).collect())
}

#[track_caller]
fn await_answers(node: &Node, service: &Value, expected: Option<BTreeSet<String>>) {
    let what = format!("answers from {expected:?}");
    find_within(addons::PATIENCE, &what, || (answers(node, service, 100) == expected).then_some(()));
}

fn requests_and_names_stay_in_their_site_online_and_after_an_offline_reboot(t: &Scope) {
    cloud(t);
    let on = json!({"enabled": true});
    let sites = ["a", "b"].map(|it| Site::boot(t, (KEY, it), 2, json!({"localApi": on, "dns": on, "sites": on})));
    sites.iter().for_each(|it| Addon::KubeProxy.assign(t, &it.nodes[0]));
    let main = json!({"env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}], "ports": [{"containerPort": 80, "hostPort": 8080}]});
    t.create(grid(
        "DeploymentGrid",
        "till",
        KEY,
        merge(workload("till", &serving("echo $NODE"), main, json!({})), json!({"replicas": 2})),
    ));
    t.create(grid(
        "StatefulSetGrid",
        "db",
        KEY,
        merge(workload("db", IDLE, json!({}), json!({})), json!({"serviceName": "db-svc"})),
    ));
    let spec = |app| json!({"selector": {"app": app}, "ports": [{"port": 80}]});
    let till = t.create(grid("ServiceGrid", "till", KEY, spec("till")));
    t.create(grid("ServiceGrid", "db", KEY, merge(spec("db"), json!({"clusterIP": "None"}))));
    let plain =
        t.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "plain"}, "spec": spec("till")}));
    let confined =
        t.await_that(&merge(plain.clone(), json!({"metadata": {"name": "till-svc"}})), "made", |it| !it.is_null());

    let client = &sites[0].nodes[0];
    await_answers(client, &plain, names(&sites));
    // Keys are tried in order. No node has the first, and only this one the second.
    for (keys, expected) in [
        (json!(["rack", "kubernetes.io/hostname", KEY]), Some([client.name.clone()].into())),
        (json!(["rack"]), None),
        (json!(["rack", "*"]), names(&sites)),
    ] {
        t.patch(&till, json!({"metadata": {"annotations": {"topologyKeys": keys.to_string()}}}));
        await_answers(client, &confined, expected);
    }
    t.patch(&till, json!({"metadata": {"annotations": null}}));
    until("the databases", || pods_of(t, "db").iter().filter(|it| is_ready(it)).count() == 2);
    let databases = pods_of(t, "db");
    let assert_confined = |site: &Site| {
        let node = &site.nodes[0];
        await_answers(node, &confined, names([site]));
        assert_eq!(answers(node, &confined, 1000), names([site]));
        let own = databases.iter().find(|it| it["metadata"]["name"] == format!("db-{}-0", site.name)).unwrap();
        for name in ["db-svc", "db-0.db-svc"] {
            let dig = format!("dig @169.254.53.53 +short {name}.{}.svc.cluster.local", t.namespace());
            until(name, || node.run(&dig).stdout.trim() == own["status"]["podIP"]);
        }
    };
    sites.iter().for_each(assert_confined);

    sites.iter().flat_map(|it| &it.nodes).for_each(|it| it.set_uplink(false));
    for site in &sites {
        let node = &site.nodes[0];
        assert_eq!(node.with_agent(|agent| agent.stop(Signal::SIGTERM)), Some(0));
        node.sh("sync -f /var");
        node.cut_power();
        node.power_on();
        site.plug(0);
        assert!(!node.sh("iptables-save").contains("KUBE-SVC"));
        node.start_runtime();
        node.start_agent();
    }
    sites.iter().for_each(assert_confined);
}
