//! What `hack/bench` runs: the agent and the kubelet on two nodes of one cluster, through the same minutes.

use std::process::ExitCode;
use std::thread::sleep;
use std::time::Duration;

use holdfast_tests::prelude::*;
use holdfast_tests::world;

const PODS: usize = 30;
/// The most of the kubelet's memory that the agent may hold with those pods.
const LIMIT: f64 = 0.25;
/// Long enough for the burst of work to end, and for Go to collect after it.
const SETTLING: Duration = Duration::from_secs(60);
const SAMPLES: usize = 9;

fn main() -> ExitCode {
    world::enter();
    let t = Scope::default();
    let nodes = [Agent::chosen(), Agent::Kubelet].map(|agent| t.boot(NodeSpec { agent, ..NodeSpec::default() }));
    println!("| Resident memory | holdfast | kubelet | Ratio |\n|---|---|---|---|");
    compare("No pods", [&nodes[0], &nodes[1]]);

    let mut pods = Vec::new();
    for node in &nodes {
        let assigned: Vec<_> = (0..PODS).map(|n| t.assign(node, idle_pod(&format!("{}-{n}", node.name)))).collect();
        pods.extend(assigned.iter().map(|pod| t.await_ready(pod)));
    }
    let ratio = compare(&format!("{PODS} idle pods"), [&nodes[0], &nodes[1]]);
    assert!(pods.iter().all(|pod| is_ready(&t.current(pod))), "a pod stopped during the measurement");
    if ratio > LIMIT {
        eprintln!("With {PODS} idle pods the ratio is above {LIMIT}.");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

/// Prints a row of medians, and returns the first node's as a share of the second's.
fn compare(row: &str, nodes: [&Node; 2]) -> f64 {
    sleep(SETTLING);
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..SAMPLES {
        for (node, samples) in nodes.iter().zip(&mut samples) {
            node.assert_no_crash();
            samples.push(node.agent_memory());
        }
        sleep(Duration::from_secs(1));
    }
    let [ours, theirs] = samples.map(|mut samples| {
        samples.sort_unstable();
        samples[SAMPLES / 2] as f64 / f64::from(1 << 20)
    });
    println!("| {row} | {ours:.1} MiB | {theirs:.1} MiB | {:.3} |", ours / theirs);
    ours / theirs
}
