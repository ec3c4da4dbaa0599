//! A boot with no uplink after a power cut, from the moment when the agent and the runtime are started.

use std::thread::sleep;
use std::time::{Duration, Instant};

use holdfast_tests::prelude::*;

use crate::pods::{PODS, Pods, server};
use crate::samples::{Samples, head, short};

pub fn run(t: &Scope) -> bool {
    let pods = Pods::follow(t);
    let node = t.boot(NodeSpec::default());
    head("Offline boot (ms) | The runtime answers | Every pod serves | Ratio");
    let mut all = Vec::new();
    for (count, boots) in [(1, 9), (PODS, 5)] {
        node.set_uplink(true);
        all.extend(
            pods.start(&node, (all.len()..count).map(|n| server(&format!("till-{n}"), Value::Null, json!({})))).0,
        );
        let addresses = Vec::from_iter(all.iter().flat_map(|pod| node.pod_ip(pod))).join(" ");
        let ask =
            format!("for it in {addresses}; do until curl -sf --connect-timeout 0.02 $it; do sleep 0.005; done; done");
        node.set_uplink(false);
        let [mut runtime, mut served] = [(); 2].map(|()| Samples::default());
        for _ in 0..boots {
            sleep(Duration::from_secs(2));
            node.cut_power();
            node.power_on();
            let began = Instant::now();
            node.start_agent();
            node.start_runtime();
            runtime.time(began.elapsed());
            assert_eq!(node.sh(&ask).lines().count(), count);
            served.time(began.elapsed());
        }
        let title = if count == 1 { "One pod".into() } else { format!("{count} pods") };
        println!(
            "| {title} | {} | {} | {} |",
            runtime.summary(),
            served.summary(),
            short(served.median() / runtime.median())
        );
    }
    true
}
