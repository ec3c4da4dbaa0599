//! One pod that needs everything, from its start through a restart of the agent to its end, on each containerd.

use std::sync::Arc;

use holdfast_tests::doubles::{CsiDriver, Staging};
use holdfast_tests::node::HANDLER;
use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;

suite!(
    a_pod_runs_is_adopted_and_leaves_nothing_on_containerd_1_6,
    a_pod_runs_is_adopted_and_leaves_nothing_on_containerd_1_7,
    a_pod_runs_is_adopted_and_leaves_nothing_on_containerd_2_3,
    a_pod_runs_is_adopted_and_leaves_nothing_on_containerd_2_4,
    a_pod_runs_is_adopted_and_leaves_nothing_under_crun,
);

const SENSOR: &str = "devices.example/sensor";

fn a_pod_runs_is_adopted_and_leaves_nothing_on_containerd_1_6(t: &Scope) {
    live_a_whole_life(t, &boot(t, Runtime::System, "1.6."));
}

fn a_pod_runs_is_adopted_and_leaves_nothing_on_containerd_1_7(t: &Scope) {
    live_a_whole_life(t, &boot(t, Runtime::V1_7, "1.7."));
}

fn a_pod_runs_is_adopted_and_leaves_nothing_on_containerd_2_3(t: &Scope) {
    live_a_whole_life(t, &boot(t, Runtime::V2, "2.3."));
}

fn a_pod_runs_is_adopted_and_leaves_nothing_on_containerd_2_4(t: &Scope) {
    live_a_whole_life(t, &boot(t, Runtime::V2_4, "2.4."));
}

fn a_pod_runs_is_adopted_and_leaves_nothing_under_crun(t: &Scope) {
    let node = t.prepare(NodeSpec { runtime: Runtime::V2, shim: Shim::Stock, ..t.spec() });
    let program = tool("crun/bin/crun");
    let handler = format!(
        "[{HANDLER}]
runtime_type = 'io.containerd.runc.v2'
options.BinaryName = {program:?}
"
    );
    let config = "/etc/containerd/config.toml";
    node.write(config, node.read(config) + &handler);
    node.kill_runtime();
    node.start_runtime();
    node.start_agent();
    assert_made_by_crun(&node, &t.start(&node, idle_pod("probe")));
    live_a_whole_life(t, &node);
}

pub fn assert_made_by_crun(node: &Node, pod: &Value) {
    let crun = quote(tool("crun/bin/crun"));
    node.sh(&format!("{crun} --root /run/containerd/runc/k8s.io state {}", node.await_running(pod)));
}

fn boot(t: &Scope, runtime: Runtime, version: &str) -> Arc<Node> {
    let node = t.boot(NodeSpec { runtime, ..t.spec() });
    let reported = t.node_object(&node)["status"]["nodeInfo"]["containerRuntimeVersion"].clone();
    assert!(text(&reported).starts_with(&format!("containerd://{version}")), "{reported}");
    node
}

fn shop(t: &Scope, claim: Value) -> Value {
    t.create(config_map("settings", json!({"shop": "north"})));
    t.create(secret("login", json!({"word": "beaver"})));
    let mounts = ["ledger", "settings", "login"].map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    let main = json!({
        "volumeMounts": mounts,
        "resources": {"limits": {SENSOR: 1, "memory": "64Mi"}},
        "ports": [{"containerPort": 80, "hostPort": 8080}],
        "readinessProbe": {"httpGet": {"port": 80}, "periodSeconds": 1, "timeoutSeconds": 20},
    });
    let spec = json!({
        "initContainers": [container("count", "printf + >>/ledger/starts", json!({"volumeMounts": mounts}))],
        "volumes": [claim, {"name": "settings", "configMap": {"name": "settings"}}, {"name": "login", "secret": {"secretName": "login"}}],
    });
    pod("shop", &serving("cat /settings/shop /ledger/starts /login/word; stat -c %t:%T /dev/sensor"), main, spec)
}

pub fn live_a_whole_life(t: &Scope, node: &Arc<Node>) {
    let driver = CsiDriver::start(node, &format!("{}.example", t.namespace()), Staging::Stages);
    driver.declare(t, json!({}));
    let _registrar = driver.register_with_upstream();
    let device = json!({"name": "sensor", "groups": [{"paths": [{"path": "/dev/zero", "mountPath": "/dev/sensor"}]}]});
    let program = tool("bin/generic-device-plugin");
    let flags = ["--domain=devices.example", "--listen=127.0.0.1:8090", &format!("--device={device}")];
    let _plugin = node.spawn("device-plugin", &[&[&*program.to_string_lossy()], &flags[..]].concat());
    t.await_node(node, "a sensor", |node| node["status"]["allocatable"][SENSOR] == "1");

    let pod = t.start(node, shop(t, driver.claim(t, "ledger", json!({}))));
    let assert_serves = || {
        for address in [text(&pod["status"]["podIP"]), &format!("{}:8080", node.ip)] {
            assert_eq!(node.fetch(address).as_deref(), Some("north+beaver1:5"), "at {address}");
        }
    };
    assert_serves();
    assert_eq!(node.remains(&pod), ["sandbox", "container", "mount", "folder", "address", "rule"]);

    let container = node.await_running(&pod);
    node.kill_agent();
    node.start_agent();
    t.start(node, idle_pod("witness"));
    throughout(5, "the container runs on", || node.running(&pod).as_ref() == Some(&container));
    assert_eq!(main_status(&t.await_ready(&pod))["restartCount"], 0);
    assert_eq!(driver.script.calls("NodeUnpublishVolume").len(), 0);
    assert_serves();

    node.kill(&container);
    t.await_restart(&pod);
    assert_serves();

    t.delete(&pod);
    node.await_no_remains(&pod);
    until("the volume to be unstaged", || node.mounts(&driver.name).is_empty());
    assert_eq!(node.read(&format!("{}/starts", driver.data("ledger"))), "+");
}
