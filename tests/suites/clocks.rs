//! An agent whose wall clock is wrong. libfaketime shifts it for that process alone.

use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;

use crate::offline::{await_page, black_out, reconnect, with_secret};

suite!(; holdfast_only:
    a_node_that_has_never_known_the_time_joins_from_1970,
    a_node_that_boots_offline_in_1970_runs_its_pods_and_reconnects,
    a_node_that_boots_offline_past_every_certificates_end_runs_its_pods_and_reconnects,
    a_clock_that_jumps_a_year_either_way_ends_no_pod_and_sets_no_heartbeat_back,
);

const OFFSET: &str = "/var/clock";
pub const YEAR: i64 = 365 * 86_400;

fn now() -> i64 {
    sh("date +%s").parse().unwrap()
}

fn seconds(time: &Value) -> i64 {
    sh(&format!("date +%s -d {}", text(time))).parse().unwrap()
}

fn library() -> std::path::PathBuf {
    tool(&format!("faketime/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH))
}

/// The variables to put before a command, to shift its wall clock.
pub fn with_clock(offset: &str) -> String {
    format!("LD_PRELOAD={} FAKETIME_DONT_FAKE_MONOTONIC=1 FAKETIME_DISABLE_SHM=1 FAKETIME={offset}", quote(library()))
}

pub fn shiftable(t: &Scope) -> NodeSpec {
    let spec = t.spec().config(json!({"rotateCertificates": true, "nodeLeaseDurationSeconds": 4}));
    let spec = spec.env("LD_PRELOAD", &library().to_string_lossy()).env("FAKETIME_TIMESTAMP_FILE", OFFSET);
    ["NO_CACHE", "DONT_FAKE_MONOTONIC", "DISABLE_SHM"]
        .iter()
        .fold(spec, |spec, it| spec.env(&format!("FAKETIME_{it}"), "1"))
}

pub fn shift(node: &Node, seconds: i64) {
    node.write(OFFSET, format!("{seconds:+}\n"));
}

/// Waits for a renewal of the lease that is later than the last, and holds that it has the true time.
#[track_caller]
fn await_true_heartbeat(t: &Scope, node: &Node) {
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{}", node.name);
    let renewed = || t.api().get(&path)["spec"]["renewTime"].clone();
    let began = now();
    let last = renewed();
    let next = find("a renewal", || Some(renewed()).filter(|it| *it != last));
    assert!(text(&next) > text(&last) && (began - 60..now() + 60).contains(&seconds(&next)), "{next} after {last}");
}

fn assert_serves_logs(t: &Scope, pod: &Value) {
    assert_eq!(t.api().request("GET", &format!("{}/log", path_of(pod)), &Value::Null).unwrap().0, 200);
}

fn a_node_that_has_never_known_the_time_joins_from_1970(t: &Scope) {
    let node = t.prepare(shiftable(t));
    let began = now();
    shift(&node, 86_400 - began);
    node.start_agent();
    let pod = t.start(&node, idle_pod("first"));
    assert_eq!(node.logged("this host's clock says 1970-01-02").len(), 1);
    assert!(seconds(&pod["status"]["startTime"]) >= began - 60, "{}", pod["status"]);
    await_true_heartbeat(t, &node);
    assert_serves_logs(t, &pod);
}

fn a_node_that_boots_offline_in_1970_runs_its_pods_and_reconnects(t: &Scope) {
    boot_shifted(t, 86_400 - now());
}

fn a_node_that_boots_offline_past_every_certificates_end_runs_its_pods_and_reconnects(t: &Scope) {
    boot_shifted(t, 20 * YEAR);
}

fn with_deadline(t: &Scope) -> Value {
    merge(with_secret(t, "till"), json!({"spec": {"activeDeadlineSeconds": 3600}}))
}

fn boot_shifted(t: &Scope, offset: i64) {
    let node = t.prepare(shiftable(t));
    shift(&node, 0);
    node.start_agent();
    let pod = t.start(&node, with_deadline(t));
    black_out(&node);
    shift(&node, offset);
    node.start_runtime();
    node.start_agent();
    await_page(&node, &pod, "beaver");
    assert_eq!(main_status(&reconnect(t, &node, &pod))["restartCount"], 1);
    await_true_heartbeat(t, &node);
    assert_serves_logs(t, &pod);
    let trusting = format!("curl -s --cacert /var/lib/kubelet/pki/kubelet.crt https://{}:10250/healthz", node.name);
    until("a certificate that is valid now", || node.run(&trusting).code == Some(0));
    assert_eq!((node.logged("this host's clock says").len(), node.logged("client certificate").len()), (1, 0));
}

fn a_clock_that_jumps_a_year_either_way_ends_no_pod_and_sets_no_heartbeat_back(t: &Scope) {
    let node = t.prepare(shiftable(t));
    shift(&node, 0);
    node.start_agent();
    let pod = t.start(&node, with_deadline(t));
    for (attempt, offset) in [(1, YEAR), (2, -YEAR), (3, 0)] {
        shift(&node, offset);
        (0..2).for_each(|_| await_true_heartbeat(t, &node));
        node.kill(&node.await_running(&pod));
        t.await_that(&pod, "the next attempt", |pod| main_status(pod)["restartCount"] == attempt && is_ready(pod));
    }
    assert_eq!(node.logged("Started container").len(), 4);
}
