//! One run of upstream's tests of Services, DNS and NetworkPolicy, on nodes of their own.

use std::fs;
use std::process::Command;

use holdfast_tests::cluster::Cluster;
use holdfast_tests::parts::{checkout, kubernetes, tool};
use holdfast_tests::prelude::*;
use holdfast_tests::shell::tail;
use holdfast_tests::world;
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

use crate::results::{self, Results};
use crate::{images, suite};

pub const PEER: &str = "kube-proxy";
const SERVICES: &str =
    r"\[sig-network\] (Services|Conntrack|Traffic Distribution|Networking Granular Checks: Services) ";
/// kube-proxy has no part in these.
const OTHERS: &str = r"\[sig-network\] (DNS|Netpol) ";
/// They restart a cloud provider's machines or a DaemonSet's pods, or change the settings of a CoreDNS.
const CANNOT_RUN: &str = r"\[Disruptive\]|\[Provider:|DNS (configMap|horizontal)|\[Feature:PerformanceDNS\]";

fn boot(cluster: &Cluster, side: &str, zone: u8, preloaded: &[Image]) -> Node {
    let own = json!({"services": {"enabled": side != PEER}});
    let spec = NodeSpec::default().own(own).config(json!({"clusterDomain": "cluster.local"}));
    let node = Node::prepare(spec, Some(cluster));
    node.remove_network();
    node.cli("setup").checked("setup");
    // The node's own resolver would be a host that does not answer.
    node.write("/etc/resolv.conf", "");
    preloaded.iter().for_each(|image| node.import(&image.archive()));
    images::redirect(&node);
    let spec = json!({"podCIDR": node.pod_subnet()});
    let metadata = json!({"name": node.name, "labels": {"topology.kubernetes.io/zone": format!("zone-{zone}")}});
    cluster.api.create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec}));
    node.start_agent();
    until("the node to be Ready", || is_ready(&cluster.api.get(&format!("/api/v1/nodes/{}", node.name))));
    node
}

/// Runs the tests whose names match `focus`, or with none those of a whole run.
pub fn run(cluster: &Cluster, side: &str, focus: &str, preloaded: &[Image]) -> Results {
    sh(&format!("{} apply -k {}", cluster.kubectl(), quote(checkout("deploy"))));
    // The tests of traffic distribution want three zones of two nodes.
    let nodes = [1, 1, 2, 2, 3, 3].map(|zone| boot(cluster, side, zone, preloaded));
    let kubeconfig = format!("--kubeconfig={}", cluster.admin.display());
    let start_proxy = |node: &Node| {
        let program = kubernetes(PEER).display().to_string();
        let mode = ["--proxy-mode=nftables", "--detect-local-mode=NodeCIDR"];
        let confined = ["--conntrack-max-per-core=0", "--oom-score-adj=0"];
        node.sh("echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables");
        node.spawn(PEER, &[[program.as_str(), &kubeconfig], mode, confined].concat())
    };
    let _proxies = Vec::from_iter(nodes.iter().filter(|_| side == PEER).map(start_proxy));

    let whole = if side == PEER { SERVICES.into() } else { format!("{SERVICES}|{OTHERS}") };
    let log = crate::kept(&format!("network/{side}.suite.log"));
    let _ = fs::remove_file(&log);
    eprintln!("== testing {side}; the output is in {}", log.display());
    let has_sctp = socket(AddressFamily::Inet, SockType::Stream, SockFlag::empty(), SockProtocol::Sctp).is_ok();
    let skipped = format!("{CANNOT_RUN}{}", if has_sctp { "" } else { "|SCTPConnectivity" });
    let mut ginkgo = Command::new(tool("conformance/bin/ginkgo"));
    ginkgo.args(suite::ginkgo_flags(side, if focus.is_empty() { &whole } else { focus }, &skipped, "10"));
    ginkgo.arg(tool("conformance/bin/e2e.test")).args(["--", &kubeconfig, "--provider=skeleton"]);
    ginkgo.arg(format!("--kubectl-path={}", kubernetes("kubectl").display())).arg("--dump-logs-on-failure=false");
    ginkgo.arg(format!("--num-nodes={}", nodes.len()));
    // kubectl keeps a cache in the home folder.
    ginkgo.current_dir(world::folder()).env("HOME", world::folder());
    world::log_to(&mut ginkgo, &log).status().unwrap();

    for (number, node) in nodes.iter().enumerate() {
        // Or it would register again.
        node.kill_agent();
        fs::copy(node.log_path("agent"), crate::kept(&format!("network/{side}.agent-{number}.log"))).unwrap();
        cluster.api.delete(&format!("/api/v1/nodes/{}", node.name));
    }
    let results = results::read(&world::folder().join(format!("{side}.json")));
    assert!(!results.is_empty(), "no test ran with the focus {focus:?}:\n{}", tail(&log, 30));
    results
}
