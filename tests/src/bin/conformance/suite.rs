//! One run of upstream's node suite, on a node of its own.

use std::thread::sleep;
use std::time::Duration;
use std::{env, fs};

use holdfast_tests::cluster::Cluster;
use holdfast_tests::parts::{kubernetes, tool};
use holdfast_tests::prelude::*;
use holdfast_tests::shell::tail;
use holdfast_tests::{api, world};

use crate::images;
use crate::results::{self, Results};

/// Tests that would spend minutes to find that a node in namespaces lacks what they need.
const CANNOT_RUN: [&str; 4] = [
    // The kernel's NFS server.
    "failed termination due to volume failing to unmount",
    // systemd, to restart the agent or the runtime.
    "OOMKiller",
    "POD Resources API",
    "the container runtime is temporarily down",
];

/// A script that moves a process to a cgroup, as an init system would, so that its use can be reported.
fn place(pid: &str, group: &str) -> String {
    format!(
        "for tree in /sys/fs/cgroup /sys/fs/cgroup/cpu /sys/fs/cgroup/cpuacct /sys/fs/cgroup/memory; do
             [ -e $tree/cgroup.procs ] || continue
             mkdir -p $tree/{group}
             echo {pid} >$tree/{group}/cgroup.procs
         done"
    )
}

/// What the suite sets when it starts a kubelet itself, and so what its tests expect.
fn settings() -> Value {
    json!({
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupRoot": "/",
        "fileCheckFrequency": "10s",
        "kubeletCgroups": "/kubelet.slice",
        "readOnlyPort": 10255,
        "serializeImagePulls": false,
        "systemCgroups": "/system.slice",
        "volumeStatsAggPeriod": "10s",
    })
}

/// Runs the `NodeConformance` tests whose names match `focus`, or with none all but the slow ones, which take half
/// an hour. The logs are kept under the name of the side.
pub fn run(cluster: &Cluster, side: &str, agent: Agent, focus: &str, preloaded: &[Image]) -> Results {
    let spec = NodeSpec { agent, ..NodeSpec::default() }.config(settings()).flag("--runtime-cgroups=/runtime.slice");
    let node = Node::prepare(spec, Some(cluster));
    node.sh(&place("$(pidof -s containerd)", "runtime.slice"));
    images::redirect(&node);
    preloaded.iter().for_each(|image| node.import(&image.archive()));
    node.start_agent();
    let object = format!("/api/v1/nodes/{}", node.name);
    until("the node to be Ready", || {
        node.assert_no_crash();
        is_ready(&cluster.api.get(&object))
    });

    let report = world::folder().join(format!("{side}.json"));
    let log = node.log_path("suite");
    eprintln!("== testing {side}; the output is in {}", log.display());
    // The suite's own check of the kernel's options needs a file that many machines lack. This asks for none.
    node.write("/var/tmp/suite/system.json", json!({"os": "Linux"}).to_string());
    let tokens = fs::read_to_string(world::folder().join("tokens.csv")).unwrap();
    let arguments = [
        "sh".into(),
        "-ec".into(),
        place("$$", "system.slice") + "\nexec \"$0\" \"$@\"",
        tool("conformance/bin/ginkgo").display().to_string(),
        format!("--procs={}", env::var("HOLDFAST_PROCS").as_deref().unwrap_or("16")),
        format!("--label-filter=NodeConformance{}", if focus.is_empty() { " && !Slow" } else { "" }),
        format!("--skip={}", CANNOT_RUN.join("|")),
        format!("--focus={focus}"),
        format!("--output-dir={}", world::folder().display()),
        format!("--json-report={side}.json"),
        "--no-color".into(),
        "--silence-skips".into(),
        "--timeout=2h".into(),
        tool("conformance/bin/e2e_node.test").display().to_string(),
        "--".into(),
        format!("--host={}", api::server()),
        format!("--bearer-token={}", tokens.split_once(',').unwrap().0),
        format!("--node-name={}", node.name),
        format!("--kubectl-path={}", kubernetes("kubectl").display()),
        "--container-runtime-endpoint=unix:///run/containerd/containerd.sock".into(),
        "--prepull-images=false".into(),
        "--start-services=false".into(),
        "--system-spec-file=/var/tmp/suite/system.json".into(),
        "--config-dir=/var/tmp/suite".into(),
    ];
    let mut ginkgo = node.spawn("suite", &arguments.each_ref().map(String::as_str));
    while ginkgo.is_running() {
        node.assert_no_crash();
        sleep(Duration::from_secs(1));
    }

    // The suite wants its node to be the only one.
    node.kill_agent();
    cluster.api.delete(&object);
    for name in ["suite", "agent", "containerd"] {
        fs::copy(node.log_path(name), crate::kept(&format!("{side}.{name}.log"))).unwrap();
    }
    let report = fs::read(report).unwrap_or_else(|_| panic!("the suite left no report:\n{}", tail(&log, 30)));
    let results = results::from_report(&serde_json::from_slice(&report).unwrap());
    assert!(!results.is_empty(), "no test ran with the focus {focus:?}:\n{}", tail(&log, 30));
    results
}
