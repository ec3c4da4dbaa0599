//! How the idle agent's cost grows with its own pods, and with the rest of the cluster.

use std::thread::sleep;

use holdfast_tests::prelude::*;

use crate::gauge::{self, Reading};
use crate::pods::{Pods, SETTLING, server};
use crate::samples::{head, short};

const SIZES: [usize; 3] = [10, 110, 250];
const SERVICES: usize = 5000;
const STRANGERS: usize = 10_000;

/// Prints a row, and returns the first node's memory and CPU.
fn idle(load: &str, nodes: &[std::sync::Arc<Node>; 2]) -> [f64; 2] {
    sleep(SETTLING / 2);
    let before = nodes.each_ref().map(|node| Reading::of(node));
    sleep(SETTLING);
    let [ours, theirs] = [0, 1].map(|it| [gauge::memory(&nodes[it]), before[it].rates(&nodes[it]).agent]);
    let cells = [0, 1].map(|it| [ours[it], theirs[it], ours[it] / theirs[it]].map(short).join(" | "));
    println!("| {load} | {} |", cells.join(" | "));
    ours
}

/// Services of another namespace, and pods of a node that has no agent.
fn crowd(t: &Scope) {
    let api = t.api();
    let namespace = format!("{}-others", t.namespace());
    t.cluster().add_namespace(&namespace);
    api.create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": namespace}}));
    let spec =
        json!({"nodeName": namespace, "automountServiceAccountToken": false, "tolerations": [{"operator": "Exists"}]});
    let make = |n: usize| {
        let metadata = json!({"name": format!("other-{n}"), "namespace": namespace});
        api.create(&merge(idle_pod(""), json!({"metadata": metadata, "spec": spec})));
        if n < SERVICES {
            api.create(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 80}]}}));
        }
    };
    std::thread::scope(|scope| {
        (0..4).for_each(|first| drop(scope.spawn(move || (first..STRANGERS).step_by(4).for_each(make))))
    });
}

pub fn run(t: &Scope) -> bool {
    let pods = Pods::follow(t);
    let roomy = NodeSpec::default().config(json!({"maxPods": 250}));
    let nodes = [Agent::chosen(), Agent::Kubelet].map(|agent| t.boot(NodeSpec { agent, ..roomy.clone() }));
    let probe = json!({"httpGet": {"port": 80}, "timeoutSeconds": 10, "failureThreshold": 30});
    let probes = json!({"readinessProbe": probe, "livenessProbe": probe});
    head("Load | Memory (MiB) | kubelet | Ratio | CPU (% of a core) | kubelet | Ratio");
    let mut figures = Vec::new();
    let mut made = 0;
    for size in SIZES {
        for node in &nodes {
            for batch in Vec::from_iter(made..size).chunks(20) {
                pods.start(
                    node,
                    batch.iter().map(|n| server(&format!("{}-{n}", node.name), Value::Null, probes.clone())),
                );
            }
        }
        made = size;
        figures.push(idle(&format!("{size} pods with two probes each"), &nodes));
    }
    crowd(t);
    let crowded = idle(&format!("The same, with {SERVICES} Services and {STRANGERS} pods elsewhere"), &nodes);
    // A quarter is allowed for noise.
    let middle = figures[1];
    let full = figures[2];
    let more = SIZES[2] as f64 / SIZES[1] as f64;
    (0..2).all(|it| full[it] <= middle[it] * more * 1.25 && crowded[it] <= full[it] * 1.25)
}
