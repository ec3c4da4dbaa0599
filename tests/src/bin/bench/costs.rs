//! What each option adds to an idle node. The nodes idle together, through one whole renewal of their pods' tokens.

use std::thread::sleep;
use std::time::{Duration, Instant};

use holdfast_tests::parts::checkout;
use holdfast_tests::prelude::*;
use holdfast_tests::{fleet, world};

use crate::gauge::{self, Reading};
use crate::pods::{PODS, Pods, SETTLING, server};
use crate::samples::{head, short};

const SITE: &str = "holdfast.node-restriction.kubernetes.io/site";
const SCRAPE_PERIOD: Duration = Duration::from_secs(15);
const SCRAPED: [&str; 4] = ["metrics", "metrics/cadvisor", "metrics/resource", "stats/summary"];
/// The shortest life that a token may have, and the time after which each has been renewed once.
const TOKEN_SECONDS: u64 = 600;
const CYCLE: Duration = Duration::from_secs(TOKEN_SECONDS * 4 / 5);

#[derive(Clone, Default)]
struct Case {
    title: &'static str,
    is_kubelet: bool,
    is_scraped: bool,
    has_tokens: bool,
    config: Option<Value>,
    own: Option<Value>,
}

fn cases(tunnel: &str) -> Vec<Case> {
    let on = json!({"enabled": true});
    let tunnel = json!({"servers": [tunnel]});
    let fleet = json!({"tunnel": tunnel, "peerHealth": on, "sites": on, "localApi": on, "dns": on});
    let case = |title| Case { title, ..Case::default() };
    let metered = json!({"nodeLeaseDurationSeconds": 900, "nodeStatusReportFrequency": "6h", "syncFrequency": "1h"});
    vec![
        case("As it comes"),
        Case { is_scraped: true, ..case("Scraped every 15 s") },
        Case { is_scraped: true, is_kubelet: true, ..case("The kubelet, scraped alike") },
        Case { has_tokens: true, ..case("Each pod's token is renewed every 8 minutes") },
        Case { own: Some(json!({"localApi": {"enabled": true}})), ..case("The local API") },
        Case { own: Some(json!({"dns": {"enabled": true}})), ..case("Local DNS") },
        Case { own: Some(json!({"cni": {"builtIn": true}})), ..case("The built-in network") },
        Case { own: Some(json!({"tunnel": tunnel})), ..case("The tunnel") },
        Case { own: Some(fleet), ..case("The tunnel, peer health and sites, with the local API and DNS") },
        Case { config: Some(metered), ..case("A metered link") },
    ]
}

fn open(t: &Scope, pods: &Pods<'_>, case: &Case) -> std::sync::Arc<Node> {
    let agent = if case.is_kubelet { Agent::Kubelet } else { Agent::chosen() };
    let node = t.prepare(NodeSpec { agent, ..NodeSpec::default() }.config(case.config.clone().unwrap_or(json!({}))));
    case.own.iter().for_each(|it| node.write("/etc/holdfast/holdfast.yaml", it.to_string()));
    let range = &node.network()["plugins"][0]["ipam"]["ranges"][0][0]["subnet"];
    let metadata = json!({"name": node.name, "labels": {SITE: "shop"}});
    t.api().create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"podCIDRs": [range]}}));
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    let token = json!({"projected": {"sources": [{"serviceAccountToken": {"path": "token", "expirationSeconds": TOKEN_SECONDS}}]}});
    let each =
        |n| server(&format!("{}-{n}", node.name), if case.has_tokens { token.clone() } else { Value::Null }, json!({}));
    pods.start(&node, (0..PODS).map(each));
    node
}

pub fn run(t: &Scope) -> bool {
    for role in ["dns-role.yaml", "network-role.yaml", "peer-health/node-role.yaml"] {
        sh(&format!("{} apply -f {}", t.cluster().kubectl(), quote(checkout("deploy").join(role))));
    }
    let tunnel = crate::tunnel::server(t, "ca.crt");
    let admin = t.cluster().admin.to_str().unwrap();
    world::daemon(&fleet::program("cloud"), &["peer-health", "--kubeconfig", admin]);
    let metadata = json!({"name": "confined", "annotations": {"topologyKeys": json!([SITE]).to_string()}});
    t.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 80}]}}));
    let pods = Pods::follow(t);
    let cases = cases(&tunnel.address);
    let nodes = Vec::from_iter(cases.iter().map(|case| open(t, &pods, case)));
    sleep(SETTLING);
    assert_eq!(tunnel.metric("holdfast_tunnel_nodes"), 2.0);
    let before = Vec::from_iter(nodes.iter().map(|node| Reading::of(node)));
    let began = Instant::now();
    for round in 1..=CYCLE.div_duration_f32(SCRAPE_PERIOD) as u32 {
        for (_, node) in cases.iter().zip(&nodes).filter(|(case, _)| case.is_scraped) {
            SCRAPED.iter().for_each(|route| drop(t.api().get(&format!("/api/v1/nodes/{}/proxy/{route}", node.name))));
        }
        sleep((SCRAPE_PERIOD * round).saturating_sub(began.elapsed()));
    }
    head("With 30 idle pods | Memory (MiB) | CPU (% of a core) | Uplink (MiB a day) | Writes (MiB a day)");
    for ((case, node), before) in cases.iter().zip(&nodes).zip(&before) {
        let rates = before.rates(node);
        println!(
            "| {} | {} |",
            case.title,
            [gauge::memory(node), rates.agent, rates.uplink, rates.written].map(short).join(" | ")
        );
    }
    true
}
