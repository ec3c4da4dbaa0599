//! The kustomize base on the real API server, and the rules and the dashboard on a real Prometheus.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use holdfast_tests::doubles::{CsiDriver, Staging};
use holdfast_tests::parts::{checkout, tool};
use holdfast_tests::prelude::*;
use holdfast_tests::shell::PATIENCE;

use super::new_folder;
use crate::eviction::{begin, watchful, with_scratch};

suite!(; holdfast_only:
    the_base_applies_and_its_roles_grant_no_more_than_the_manual_says,
    each_alert_fires_for_its_own_trouble_and_no_other,
    a_prometheus_with_the_shipped_role_finds_all_that_the_rules_and_the_dashboard_name,
);

/// The objects of a kustomization, as the API server takes them.
fn apply(t: &Scope, folder: &Path, options: &str) -> Vec<Value> {
    let applied = sh(&format!("{} apply --output=json {options} -k {}", t.cluster().kubectl(), quote(folder)));
    items(&serde_json::from_str::<Value>(&applied).unwrap()["items"]).to_vec()
}

/// Applies the base with the test's own names, and its roles bound to a service account of the test's, as other tests
/// need nodes that lack them.
fn apply_privately(t: &Scope) {
    let folder = new_folder();
    let own = t.namespace();
    sh(&format!("cp -r {} {}", quote(checkout("deploy")), quote(&folder)));
    let subjects = json!([{"kind": "ServiceAccount", "name": "default", "namespace": own}]);
    let patch = json!([{"op": "replace", "path": "/subjects", "value": subjects}]).to_string();
    let patches = json!([{"target": {"kind": "ClusterRoleBinding"}, "patch": patch}]);
    let overlay = json!({"resources": ["deploy"], "nameSuffix": format!("-{own}"), "patches": patches});
    fs::write(folder.join("kustomization.yaml"), overlay.to_string()).unwrap();
    apply(t, &folder, "--server-side --force-conflicts");
}

fn the_base_applies_and_its_roles_grant_no_more_than_the_manual_says(t: &Scope) {
    let trial = "--server-side --force-conflicts --dry-run=server";
    let base = apply(t, &checkout("deploy"), trial);
    let mut rights = BTreeSet::new();
    for rule in base.iter().flat_map(|it| items(&it["rules"])) {
        for resource in items(&rule["resources"]) {
            rights.insert(format!("{} {}", text(resource), rule["verbs"]).replace('"', ""));
        }
    }
    let expected = [
        "endpointslices [list,watch]",
        "namespaces [list,watch]",
        "networkpolicies [list,watch]",
        "nodes [list,watch]",
        "nodes/metrics [get]",
        "persistentvolumeclaims [get,list,watch]",
        "persistentvolumes [list,watch,create,patch,delete]",
        "podaddresses [list,watch,create,update,delete]",
        "services [list,watch]",
        "storageclasses [get]",
    ];
    assert_eq!(Vec::from_iter(rights), expected);
    let dashboard = base.iter().find(|it| it["metadata"]["labels"]["grafana_dashboard"] == "1").unwrap();
    assert_eq!(dashboard["data"]["holdfast.json"], shipped("dashboard.json"));

    let driver = apply(t, &checkout("deploy/csi"), "--dry-run=client");
    assert_eq!(driver.len(), t.cluster().objects_in(&checkout("deploy/csi")).len());
}

fn each_alert_fires_for_its_own_trouble_and_no_other(_: &Scope) {
    let cases = checkout("tests/suites/shipped/alerts.yaml");
    sh(&format!("{} test rules {}", quote(tool("promtool/usr/bin/promtool")), quote(&cases)));
    let cases = fs::read_to_string(cases).unwrap();
    let rules = shipped("alerts.yaml");
    for (_, name) in rules.lines().filter_map(|line| line.split_once("- alert: ")) {
        assert!(cases.contains(&format!("alertname=\"{name}\"")), "{name} has no case");
    }
}

fn shipped(name: &str) -> String {
    fs::read_to_string(checkout("deploy/monitoring").join(name)).unwrap()
}

/// Each series that a query reads, with its matchers. A series with none would escape this, so it is refused.
fn selectors(query: &str) -> Vec<String> {
    let mut found = Vec::new();
    let mut rest = query;
    while let Some(start) = rest.find(|it: char| it.is_ascii_alphabetic()) {
        rest = &rest[start..];
        let word = rest.split(|it: char| !it.is_ascii_alphanumeric() && !"_:".contains(it)).next().unwrap();
        let end = match (word, rest[word.len()..].chars().next()) {
            ("by" | "on", _) => rest.find(')').unwrap(),
            (_, Some('{')) => rest.find('}').unwrap() + 1,
            _ => word.len(),
        };
        if rest[..end].ends_with('}') || word.contains(':') {
            found.push(rest[..end].to_owned());
        } else {
            assert!(!word.contains('_') || rest[end..].starts_with('('), "{word} has no matcher in {query}");
        }
        rest = &rest[end..];
    }
    found
}

/// The shipped configuration, with what a pod would have been given, and for this node alone.
fn configure_prometheus(t: &Scope, node: &Node) -> String {
    let folder = new_folder();
    let own = t.namespace();
    apply_privately(t);
    let role = format!("--clusterrole=holdfast:metrics-{own} --serviceaccount={own}:prometheus");
    let kubectl = format!("{} -n {own}", t.cluster().kubectl());
    sh(&format!(
        "{kubectl} create serviceaccount prometheus; {kubectl} create clusterrolebinding {own} {role}
         {kubectl} create token prometheus >{}",
        quote(folder.join("token"))
    ));
    let discovery = json!({
        "role": "node",
        "api_server": holdfast_tests::api::server(),
        "authorization": {"credentials_file": folder.join("token")},
        "tls_config": {"ca_file": holdfast_tests::cluster::authority()},
        "selectors": [{"role": "node", "field": format!("metadata.name={}", node.name)}],
    });
    let config = shipped("prometheus.yaml")
        .replace("{role: node}", &discovery.to_string())
        .replace("/var/run/secrets/kubernetes.io/serviceaccount/", "");
    let pace = "global: {scrape_interval: 2s, evaluation_interval: 2s}\n";
    fs::write(folder.join("prometheus.yaml"), config + pace).unwrap();
    fs::write(folder.join("alerts.yaml"), shipped("alerts.yaml")).unwrap();
    folder.display().to_string()
}

/// Gives the node a claim, a probe that fails and an eviction, since each has series only once it has happened.
fn stage_troubles(t: &Scope, node: &Node, driver: &CsiDriver) {
    let volume = driver.claim(t, "ledger", json!({}));
    let main = json!({
        "volumeMounts": [{"name": volume["name"], "mountPath": "/data"}],
        "readinessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 1},
    });
    t.assign(node, pod("till", IDLE, main, json!({"volumes": [volume]})));
    let hog = t.start(node, with_scratch("hog", json!({"sizeLimit": "1Mi"}), json!({})));
    begin(node, &hog, "head -c 2m /dev/zero >/scratch/file");
}

fn a_prometheus_with_the_shipped_role_finds_all_that_the_rules_and_the_dashboard_name(t: &Scope) {
    let node = t.boot(watchful(t));
    let driver = CsiDriver::start(&node, &format!("{}.example", t.namespace()), Staging::Stages);
    driver.declare(t, json!({}));
    let _registrar = driver.register();
    stage_troubles(t, &node, &driver);
    let program = tool("prometheus/bin/prometheus");
    let folder = configure_prometheus(t, &node);
    let config = format!("--config.file={folder}/prometheus.yaml");
    let data = format!("--storage.tsdb.path={folder}");
    let _prometheus =
        node.spawn("prometheus", &[program.to_str().unwrap(), &config, &data, "--web.listen-address=127.0.0.1:9090"]);
    let ask = |path: &str| -> Value {
        let answer = node.run(&format!("curl --silent 127.0.0.1:9090/api/v1/{path}")).stdout;
        serde_json::from_str::<Value>(&answer).unwrap_or_default()["data"].take()
    };
    let rules = find("the rules to run", || {
        let rules = items(&ask("rules")["groups"][0]["rules"]).to_vec();
        (!rules.is_empty() && rules.iter().all(|it| it["health"] == "ok")).then_some(rules)
    });

    let dashboard: Value = serde_json::from_str(&shipped("dashboard.json")).unwrap();
    let panels = items(&dashboard["panels"]).iter().flat_map(|it| items(&it["targets"]));
    let mut wanted: BTreeSet<String> =
        panels.map(|it| text(&it["expr"]).replace("$node", &node.name).replace("$__rate_interval", "1m")).collect();
    assert_eq!(wanted.len(), items(&dashboard["panels"]).len());
    let nodes = text(&item(&dashboard["templating"]["list"], "name", "node")["query"]);
    wanted.insert(nodes.strip_prefix("label_values(").unwrap().replace(", node)", "{node!=''}"));
    wanted.extend(rules.iter().flat_map(|it| selectors(text(&it["query"]))));
    let start = std::time::Instant::now();
    while !wanted.is_empty() {
        assert!(start.elapsed() < PATIENCE, "these have no series: {wanted:#?}");
        std::thread::sleep(std::time::Duration::from_secs(1));
        wanted.retain(|it| {
            items(&ask(&format!("query --data-urlencode {}", quote(format!("query={it}"))))["result"]).is_empty()
        });
    }
}
