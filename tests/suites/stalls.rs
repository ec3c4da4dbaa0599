//! The lease, probes and status go on while the disk or the log's reader has stalled.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use holdfast_tests::prelude::*;
use holdfast_tests::world::CLOUD_IP;

suite!(; holdfast_only:
    a_stalled_disk_stops_neither_the_lease_nor_probes_nor_status,
    a_log_that_nobody_reads_stops_neither_the_lease_nor_new_pods,
);

fn quick_lease(t: &Scope) -> NodeSpec {
    t.spec().config(json!({"nodeLeaseDurationSeconds": 6}))
}

fn await_renewal(t: &Scope, node: &Node) {
    let before = t.lease_time(node);
    until("a renewal of the lease", || t.lease_time(node) != before);
}

fn a_stalled_disk_stops_neither_the_lease_nor_probes_nor_status(t: &Scope) {
    let node = t.boot(quick_lease(t));
    let settings = t.create(config_map("settings", json!({"word": "old"})));
    // More volumes than the pool has threads.
    let names = Vec::from_iter((0..100).map(|number| format!("v{number}")));
    let volumes = Value::from_iter(names.iter().map(|it| json!({"name": it, "configMap": {"name": "settings"}})));
    let mounts = Value::from_iter(names.iter().map(|it| json!({"name": it, "mountPath": format!("/{it}")})));
    let main = json!({"volumeMounts": mounts, "readinessProbe": {"httpGet": {"port": 80}, "periodSeconds": 1}});
    let pod = t.start(&node, pod("till", &serving("echo ok"), main, json!({"volumes": volumes})));

    let stalled = node.stall_disk();
    t.patch(&settings, json!({"data": {"word": "new"}}));
    until("writes to hang", || node.sh("ps -eLo stat,comm | grep -c '^D.*tokio' || :").parse::<u32>().unwrap() > 0);
    await_renewal(t, &node);
    assert_ne!(node.sh(&format!("ss --kill --no-header --tcp dst {CLOUD_IP}")), "");
    await_renewal(t, &node);
    await_renewal(t, &node);
    let address = text(&pod["status"]["podIP"]);
    node.sh(&format!("ip route add unreachable {address}"));
    t.await_that(&pod, "not Ready", |pod| !is_ready(pod));
    node.sh(&format!("ip route delete unreachable {address}"));
    t.await_ready(&pod);

    drop(stalled);
    until("the edit", || node.exec(&pod, "cat /v99/word") == "new");
}

fn a_log_that_nobody_reads_stops_neither_the_lease_nor_new_pods(t: &Scope) {
    let node = t.prepare(quick_lease(t));
    let log = node.log_path("agent");
    sh(&format!("mkfifo {}", quote(&log)));
    let mut pipe =
        std::fs::File::options().read(true).write(true).custom_flags(nix::libc::O_NONBLOCK).open(&log).unwrap();
    while pipe.write(b"x").is_ok() {}
    node.start_agent();
    // Whoever reports a failure reads the log.
    std::fs::remove_file(&log).unwrap();
    t.start(&node, idle_pod("till"));
    await_renewal(t, &node);
    assert_eq!(node.with_agent(|agent| agent.stop(nix::sys::signal::Signal::SIGTERM)), Some(0));
}
