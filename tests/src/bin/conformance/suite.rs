//! One run of upstream's node suite, on a node of its own.

use std::thread::sleep;
use std::time::Duration;
use std::{env, fs};

use holdfast_tests::cluster::{self, Cluster};
use holdfast_tests::node::{CONFIG_FILE, HANDLER};
use holdfast_tests::parts::{kubernetes, tool};
use holdfast_tests::prelude::*;
use holdfast_tests::shell::tail;
use holdfast_tests::{api, world};

use crate::images;
use crate::results::{self, Results};
use crate::service::Service;

/// What a whole run has besides: upstream's tests of the features that Kubernetes has turned on since 1.34.
const WHOLE: [&str; 10] = [
    r"\[NodeConformance\]",
    r"\[FeatureGate:(AtomicWriteVolumeUserFields|ContainerStopSignals|EmptyDirVolumeMode)\]",
    r"\[FeatureGate:(GRPCContainerProbeTLS|H2CContainerProbe|ResourceHealthStatus)\]",
    r"\] Downward API .*pod.level",
    r"\] Ensure Credential Pulled Images",
    r"\] FileKeyRef",
    r"\] ImageVolume ",
    r"\] Kubelet Pods API",
    r"\] Pod (InPlace Resize Container|Level Resources)",
    r"\] RestartAllContainersWithKubeletRestarts",
];

/// They take half an hour, and so run only when they are named.
pub const LONGEST: [&str; 2] = ["cap back-off at MaxContainerBackOff", "back-off timer reset on image update"];

/// Tests that would spend minutes to find that a node in namespaces lacks what they need.
const CANNOT_RUN: [&str; 3] = [
    // The kernel's NFS server.
    "failed termination due to volume failing to unmount",
    // systemd, to stop the runtime.
    "the container runtime is temporarily down",
    // Upstream's sample device plugin.
    r"\[Feature:(DevicePlugin|CriProxy)\]",
];

/// Off in 1.37, and on in 1.38.
const GATES: [&str; 5] = [
    "AtomicWriteVolumeUserFields",
    "ContainerStopSignals",
    "EmptyDirVolumeMode",
    "GRPCContainerProbeTLS",
    "H2CContainerProbe",
];

const RUNTIME_FILE: &str = "/etc/containerd/config.toml";
/// The suite expects it.
const TEST_HANDLER: &str = r#"[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.test-handler]
runtime_type = "io.containerd.runc.v2"
"#;
const FOLDER: &str = "/var/tmp/suite";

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
        "featureGates": Value::from_iter(GATES.map(|gate| (gate, true))),
        "fileCheckFrequency": "10s",
        "kubeletCgroups": "/kubelet.slice",
        "readOnlyPort": 10255,
        "serializeImagePulls": false,
        "systemCgroups": "/system.slice",
        "volumeStatsAggPeriod": "10s",
    })
}

pub fn cluster() -> Cluster {
    // A test changes the authority of the agent's callers, so the API server calls with no certificate.
    cluster::set_flags(["--kubelet-client-certificate=", "--kubelet-client-key="].map(String::from).into(), Vec::new());
    // As in the suite's own API server. A token's volume in every pod would fail the tests that count volumes.
    Cluster::start_without("ServiceAccount")
}

/// Runs the tests whose names match `focus`, or with none those of a whole run. The logs are kept under the name of the side.
pub fn run(cluster: &Cluster, side: &str, agent: Agent, focus: &str, preloaded: &[Image]) -> Results {
    let spec = NodeSpec { agent, ..NodeSpec::default() }.config(settings()).flag("--runtime-cgroups=/runtime.slice");
    let node = Node::prepare(spec, Some(cluster));
    // containerd 1 has no default handler once the file names another.
    let usual = (node.shim() == Shim::Stock).then(|| format!("[{HANDLER}]\nruntime_type = 'io.containerd.runc.v2'\n"));
    node.write(RUNTIME_FILE, node.read(RUNTIME_FILE) + &usual.unwrap_or_default() + TEST_HANDLER);
    node.kill_runtime();
    node.start_runtime();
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
    node.write(&format!("{FOLDER}/system.json"), json!({"os": "Linux"}).to_string());
    // A test changes the agent's settings through a file of this name, beside the suite's program.
    let program = quote(tool("conformance/bin/e2e_node.test"));
    node.sh(&format!("cd {FOLDER}; ln -s {program} .; ln -s {CONFIG_FILE} kubelet-config"));
    let mut service = Service::install(&node, FOLDER);
    let skipped = CANNOT_RUN.iter().chain(LONGEST.iter().filter(|_| focus.is_empty()));
    let tokens = fs::read_to_string(world::folder().join("tokens.csv")).unwrap();
    let start = [
        "sh".into(),
        "-ec".into(),
        place("$$", "system.slice") + &format!("\nPATH={FOLDER}:$PATH exec \"$0\" \"$@\""),
        tool("conformance/bin/ginkgo").display().to_string(),
    ];
    let focused = if focus.is_empty() { WHOLE.join("|") } else { focus.into() };
    let flags = ginkgo_flags(side, &focused, &Vec::from_iter(skipped.copied()).join("|"), "16");
    let own = [
        format!("{FOLDER}/e2e_node.test"),
        "--".into(),
        format!("--host={}", api::server()),
        format!("--bearer-token={}", tokens.split_once(',').unwrap().0),
        format!("--node-name={}", node.name),
        format!("--kubectl-path={}", kubernetes("kubectl").display()),
        "--container-runtime-endpoint=unix:///run/containerd/containerd.sock".into(),
        "--prepull-images=false".into(),
        "--start-services=false".into(),
        format!("--feature-gates={}", GATES.map(|gate| format!("{gate}=true")).join(",")),
        format!("--system-spec-file={FOLDER}/system.json"),
        format!("--config-dir={FOLDER}"),
    ];
    let mut ginkgo = node.spawn("suite", &Vec::from_iter(start.iter().chain(&flags).chain(&own).map(String::as_str)));
    while ginkgo.is_running() {
        service.tend();
        sleep(Duration::from_millis(100));
    }

    // The suite wants its node to be the only one.
    service.stop();
    cluster.api.delete(&object);
    for name in ["suite", "agent", "containerd"] {
        fs::copy(node.log_path(name), crate::kept(&format!("{side}.{name}.log"))).unwrap();
    }
    let mut results = results::read(&report);
    assert!(!results.is_empty(), "no test ran with the focus {focus:?}:\n{}", tail(&log, 30));
    let state = if service.crashes == 0 { "passed" } else { "failed" };
    results.insert("The agent never ends by itself".into(), json!({"state": state, "why": "see the agent's log"}));
    results
}

/// A further filter in Ginkgo's words, such as `!Serial`.
pub fn labels() -> String {
    env::var("HOLDFAST_LABELS").unwrap_or_default()
}

/// The report is `SIDE.json` in the run's folder. `at_once` holds unless the environment has another number.
pub fn ginkgo_flags(side: &str, focus: &str, skipped: &str, at_once: &str) -> [String; 9] {
    [
        format!("--procs={}", env::var("HOLDFAST_PROCS").as_deref().unwrap_or(at_once)),
        format!("--label-filter={}", labels()),
        format!("--skip={skipped}"),
        format!("--focus={focus}"),
        format!("--output-dir={}", world::folder().display()),
        format!("--json-report={side}.json"),
        "--no-color".into(),
        "--silence-skips".into(),
        "--timeout=2h".into(),
    ]
}
