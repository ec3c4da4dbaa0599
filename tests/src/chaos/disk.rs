//! The disk's faults, and what must hold while they last.

use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::node::Node;
use crate::scope::Scope;
use crate::world::CLOUD_IP;

const STORE: &str = "/var/lib/kubelet/holdfast/store/v1";
/// How long the agent is left with a fault, at the least.
const SPELL: Duration = Duration::from_secs(3);
const LEASE: Duration = Duration::from_secs(40);

/// Drops the uplink's connection, and holds that the lease is renewed over a new one.
pub fn sit_out_stall(t: &Scope, node: &Node, online: bool) -> Vec<String> {
    sleep(SPELL);
    node.run(&format!("ss --kill --tcp dst {CLOUD_IP}"));
    let before = t.lease_time(node);
    let began = Instant::now();
    while online && t.lease_time(node) == before {
        if began.elapsed() > LEASE {
            return vec!["lease not renewed while the disk was stalled".into()];
        }
        sleep(Duration::from_millis(500));
    }
    Vec::new()
}

/// Of the store's shelves, one in eight cannot be listed, and a third of the others' records cannot be read.
pub fn begin_read_errors(node: &Node, choice: u64) {
    let mut dice = Rng::with_seed(choice);
    let mut paths = Vec::new();
    for shelf in node.sh(&format!("ls -d {STORE}/*")).lines() {
        let records = node.sh(&format!("find {shelf} -name '*.json' | sort"));
        match dice.u8(..8) {
            0 => paths.push(shelf.to_owned()),
            _ => paths.extend(records.lines().filter(|_| dice.u8(..3) == 0).map(String::from)),
        }
    }
    node.note(&format!("unreadable: {paths:?}"));
    node.fail_reads(&paths);
}

/// Holds that nothing was taken for damaged.
pub fn end_read_errors(node: &Node) -> Vec<String> {
    sleep(SPELL);
    node.mend_reads();
    let aside = node.sh(&format!("find {STORE} -name '*.damaged'"));
    aside.lines().map(|it| format!("whole record set aside: {it}")).collect()
}
