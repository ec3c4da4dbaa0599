//! A boot with no uplink after a power cut, from the moment when the agent and the runtime are started.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use holdfast_tests::prelude::*;

use crate::pods::{PODS, Pods, server};
use crate::samples::{Samples, head, short};
use crate::services::inside;

/// A process for each try would take a good part of the two cores from the node.
fn serves(address: &str) -> bool {
    let mut page = String::new();
    let fetch = |mut it: TcpStream| it.write_all(b"GET / HTTP/1.0\r\n\r\n").and_then(|()| it.read_to_string(&mut page));
    let address = SocketAddr::new(address.parse().unwrap(), 80);
    TcpStream::connect_timeout(&address, Duration::from_millis(20)).and_then(fetch).is_ok() && page.ends_with("open\n")
}

/// Until the runtime answers, and until each of these addresses serves. The uplink stays out.
pub fn time(node: &Node, addresses: &[String]) -> [Duration; 2] {
    node.set_uplink(false);
    sleep(Duration::from_secs(2));
    node.cut_power();
    node.power_on();
    let began = Instant::now();
    node.start_agent();
    node.start_runtime();
    let answered = began.elapsed();
    inside(node, || {
        for address in addresses {
            while !serves(address) {
                assert!(began.elapsed() < Duration::from_secs(300), "{address} has not come back");
                sleep(Duration::from_millis(5));
            }
        }
    });
    [answered, began.elapsed()]
}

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
        let addresses = Vec::from_iter(all.iter().flat_map(|pod| node.pod_ip(pod)));
        let [mut runtime, mut served] = [(); 2].map(|()| Samples::default());
        for _ in 0..boots {
            let [answered, done] = time(&node, &addresses);
            runtime.time(answered);
            served.time(done);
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
