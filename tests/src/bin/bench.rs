//! What `hack/bench` runs: the agent and the kubelet on two nodes of one cluster, through the same minutes, and
//! then an offline boot, and the bundled CNI plugins beside the reference ones.

use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use holdfast_tests::parts::tool;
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
    let verdict = memory(&t);
    drop(t);
    boot(&Scope::default());
    plugins(&Scope::default());
    verdict
}

/// Times a boot with no uplink after a power cut, from the moment when the agent and the runtime are started.
fn boot(t: &Scope) {
    let node = t.boot(NodeSpec::default());
    let pod = t.start(&node, pod("till", &serving("echo open"), json!({}), json!({})));
    let ask = format!("until curl -sf --connect-timeout 0.02 {}; do sleep 0.005; done", text(&pod["status"]["podIP"]));
    node.set_uplink(false);
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..SAMPLES {
        sleep(Duration::from_secs(2));
        node.cut_power();
        node.power_on();
        let began = Instant::now();
        node.start_agent();
        node.start_runtime();
        samples[0].push(began.elapsed());
        node.sh(&ask);
        samples[1].push(began.elapsed());
    }
    let [runtime, pod] = samples.map(|samples| median(samples).as_secs_f64());
    println!("\n| Offline boot | The runtime answers | The pod serves | Ratio |\n|---|---|---|---|");
    println!("| One pod | {:.0} ms | {:.0} ms | {:.1} |", runtime * 1e3, pod * 1e3, pod / runtime);
}

fn plugins(t: &Scope) {
    let node = t.standalone(NodeSpec::default());
    let mut network = node.network();
    network["plugins"][0]["ipMasq"] = true.into();
    node.write("/run/bench/pods.conflist", network.to_string());
    let (ours, cnitool) = (quote(Agent::chosen().program().with_file_name("holdfast-cni")), quote(tool("bin/cnitool")));
    node.sh(&format!("for name in bridge host-local portmap; do ln -s {ours} /run/bench/$name; done"));
    let ports = json!({"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]});
    let mut samples = [Vec::<u64>::new(), Vec::new()];
    for _ in 0..SAMPLES {
        for (folder, samples) in ["/run/bench", "/opt/cni/bin"].into_iter().zip(&mut samples) {
            let nanoseconds = node.sh(&format!(
                "export NETCONFPATH=/run/bench CNI_PATH={folder} CAP_ARGS='{ports}'; ip netns add pod
                 began=$(date +%s%N); {cnitool} add pods /run/netns/pod >/dev/null; echo $(($(date +%s%N) - began))
                 {cnitool} del pods /run/netns/pod; ip netns delete pod"
            ));
            samples.extend(nanoseconds.parse::<u64>());
        }
    }
    let [ours, theirs] = samples.map(|samples| median(samples) as f64 / 1e6);
    println!("\n| CNI | Bundled | Reference | Ratio |\n|---|---|---|---|");
    println!("| ADD | {ours:.0} ms | {theirs:.0} ms | {:.2} |", ours / theirs);
}

fn median<T: Ord + Copy>(mut samples: Vec<T>) -> T {
    samples.sort_unstable();
    samples[samples.len() / 2]
}

fn memory(t: &Scope) -> ExitCode {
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
    let [ours, theirs] = samples.map(|samples| median(samples) as f64 / f64::from(1 << 20));
    println!("| {row} | {ours:.1} MiB | {theirs:.1} MiB | {:.3} |", ours / theirs);
    ours / theirs
}
