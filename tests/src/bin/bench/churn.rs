//! Whether the agent returns to its level after many pods have come and gone.

use std::thread::sleep;
use std::time::Duration;

use holdfast_tests::prelude::*;

use crate::gauge;
use crate::pods::{Pods, SETTLING, server};
use crate::samples::head;

const AT_ONCE: usize = 10;
/// By then every buffer has its working size.
const WARM: usize = 100;
const LIFECYCLES: usize = 2000;
const BURST: usize = 100;
/// HTTP/2's table of recent headers keeps pages of a burst until lease renewals have replaced its entries, and the agent
/// trims a quiet heap every five minutes.
const EBB: Duration = Duration::from_secs(600);

/// Prints a row, and returns the memory held, the descriptors and the threads.
fn rest(node: &Node, after: &str) -> (f64, usize, usize) {
    sleep(SETTLING);
    let held = gauge::memory(node);
    let peak = gauge::peak(node);
    let [descriptors, threads] = ["fd", "task"].map(|it| gauge::count(node, it));
    println!("| {after} | {held:.1} | {peak:.1} | {descriptors} | {threads} |");
    (held, descriptors, threads)
}

pub fn run(t: &Scope) -> bool {
    let pods = Pods::follow(t);
    let node = t.boot(NodeSpec::default());
    t.create(config_map("settings", json!({"key": "value"})));
    let live = |first: usize, count: usize| {
        let each = |n| server(&format!("pod-{n}"), json!({"configMap": {"name": "settings"}}), json!({}));
        pods.delete(&pods.start(&node, (first..first + count).map(each)).0);
    };
    head("After | Held (MiB) | Resident peak (MiB) | Descriptors | Threads");
    (0..WARM).step_by(AT_ONCE).for_each(|first| live(first, AT_ONCE));
    let level = rest(&node, &format!("{WARM} lifecycles"));
    (WARM..LIFECYCLES).step_by(AT_ONCE).for_each(|first| live(first, AT_ONCE));
    let worn = rest(&node, &format!("{LIFECYCLES} lifecycles"));
    live(LIFECYCLES, BURST);
    rest(&node, &format!("A burst of {BURST} more"));
    sleep(EBB);
    let shaken = rest(&node, "Eleven minutes more");
    // The allocator keeps pages that are partly in use, and a thread may be at work just now.
    [worn, shaken].iter().all(|it| it.0 <= level.0 * 1.5 && it.1 <= level.1 + 1 && it.2 <= level.2 + 2)
}
