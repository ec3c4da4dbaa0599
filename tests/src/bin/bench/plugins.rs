//! The bundled CNI plugins beside the reference ones: one ADD, and a whole pod's start.

use std::thread::sleep;
use std::time::Duration;

use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;

use crate::pods::{Pods, server};
use crate::samples::{Samples, head, short};

const TURNS: usize = 15;
/// The most of the reference's time that an ADD may take.
const BOUND: f64 = 0.5;

fn add(t: &Scope) -> [Samples; 2] {
    let node = t.standalone(NodeSpec::default());
    let mut network = node.network();
    network["plugins"][0]["ipMasq"] = true.into();
    node.write("/run/bench/pods.conflist", network.to_string());
    let ours = quote(Agent::chosen().program().with_file_name("holdfast-cni"));
    let cnitool = quote(tool("bin/cnitool"));
    node.sh(&format!("for name in bridge host-local portmap; do ln -s {ours} /run/bench/$name; done"));
    let ports = json!({"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]});
    let mut both = [(); 2].map(|()| Samples::default());
    for _ in 0..TURNS {
        for (folder, samples) in ["/run/bench", "/opt/cni/bin"].into_iter().zip(&mut both) {
            let nanoseconds = node.sh(&format!(
                "export NETCONFPATH=/run/bench CNI_PATH={folder} CAP_ARGS='{ports}'; ip netns add pod
                 began=$(date +%s%N); {cnitool} add pods /run/netns/pod >/dev/null; echo $(($(date +%s%N) - began))
                 {cnitool} del pods /run/netns/pod; ip netns delete pod"
            ));
            samples.time(Duration::from_nanos(nanoseconds.parse().unwrap()));
        }
    }
    both
}

fn start(t: &Scope) -> [Samples; 2] {
    let pods = Pods::follow(t);
    let nodes = [(); 2].map(|()| t.prepare(NodeSpec::default()));
    nodes[0].sh("rm /opt/cni/bin/*");
    for node in &nodes {
        node.start_agent();
        t.await_node(node, "Ready", is_ready);
    }
    let mut both = [(); 2].map(|()| Samples::default());
    for turn in 0..TURNS {
        for (node, samples) in nodes.iter().zip(&mut both) {
            sleep(Duration::from_millis(500));
            let (pod, took) = pods.start(node, [server(&format!("{}-{turn}", node.name), Value::Null, json!({}))]);
            samples.time(took);
            pods.delete(&pod);
        }
    }
    both
}

pub fn run(t: &Scope) -> bool {
    let rows = [("ADD", add(t)), ("Pod created to Ready", start(t))];
    head("CNI (ms) | Bundled | Reference | Ratio");
    let ratios = rows.map(|(title, [ours, theirs])| {
        let ratio = ours.median() / theirs.median();
        println!("| {title} | {} | {} | {} |", ours.summary(), theirs.summary(), short(ratio));
        ratio
    });
    ratios[0] <= BOUND
}
