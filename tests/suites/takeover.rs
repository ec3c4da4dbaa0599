//! Either agent takes a running node over from the other.

use holdfast_tests::doubles::{CsiDriver, Staging};
use holdfast_tests::node::{CONFIG_FILE, NETWORK_FILE};
use holdfast_tests::parts::{checkout, kubernetes, tool};
use holdfast_tests::prelude::*;
use nix::sys::signal::Signal;

suite!(; holdfast_only:
    pods_with_a_claim_and_a_device_run_on_from_the_kubelet_to_holdfast_and_back,
    a_static_pod_whose_manifest_changed_between_the_agents_is_replaced,
    the_manuals_commands_move_a_node_to_holdfast_and_back,
);

const SENSOR: &str = "devices.example/sensor";

fn pods_with_a_claim_and_a_device_run_on_from_the_kubelet_to_holdfast_and_back(t: &Scope) {
    let node = t.boot(NodeSpec { agent: Agent::Kubelet, ..t.spec() });
    let driver = CsiDriver::start(&node, &format!("{}.example", t.namespace()), Staging::Stages);
    driver.declare(t, json!({}));
    let _registrar = driver.register_with_upstream();
    let device = json!({"name": "sensor", "groups": [{"count": 2, "paths": [{"path": "/dev/zero", "mountPath": "/dev/sensor"}]}]});
    let program = tool("bin/generic-device-plugin");
    let flags = ["--domain=devices.example", "--listen=127.0.0.1:8090", &format!("--device={device}")];
    let _plugin = node.spawn("device-plugin", &[&[&*program.to_string_lossy()], &flags[..]].concat());
    let await_sensors = || t.await_node(&node, "sensors", |node| node["status"]["allocatable"][SENSOR] == "2");
    await_sensors();
    t.create(secret("login", json!({"word": "otter"})));
    let shop = |name: &str| {
        let mounts = json!([
            {"name": name, "mountPath": "/ledger"},
            {"name": "login", "mountPath": "/word", "subPath": "word"},
            {"name": "scratch", "mountPath": "/scratch"},
        ]);
        let volumes = json!([
            driver.claim(t, name, json!({})),
            {"name": "login", "secret": {"secretName": "login"}},
            {"name": "scratch", "emptyDir": {"medium": "Memory"}},
        ]);
        let main = json!({"volumeMounts": mounts, "resources": {"limits": {SENSOR: 1}}});
        let pod = t.start(&node, pod(name, IDLE, main, json!({"volumes": volumes})));
        node.exec(&pod, "printf a >/ledger/a; printf b >/scratch/b");
        pod
    };
    let first = shop("first");
    let fixed = node.add_manifest(&idle_pod("fixed"));
    let mut running: Vec<(Value, String)> =
        [first.clone(), fixed].map(|pod| (pod.clone(), node.await_running(&pod))).into();
    let mirror = || t.api().get(&path_of(&running[1].0))["metadata"]["uid"].clone();
    until("the mirror pod", || !mirror().is_null());
    let mirror_path = path_of(&running[1].0);
    let mirror_uid = mirror();
    let assert_undisturbed = |running: &[(Value, String)], witness: &str| {
        t.start(&node, idle_pod(witness));
        throughout(5, "every container runs on", || {
            running.iter().all(|(pod, id)| node.running(pod).as_ref() == Some(id))
        });
        assert_eq!(node.exec(&first, "cat /ledger/a /scratch/b /word"), "abotter");
        assert_eq!(main_status(&t.await_ready(&first))["restartCount"], 0);
        assert_eq!(t.api().get(&mirror_path)["metadata"]["uid"], mirror_uid);
        assert_eq!(driver.script.calls("NodeUnpublishVolume").len(), 0);
    };

    node.swap_agent(Agent::chosen());
    assert_undisturbed(&running, "under-holdfast");
    let second = shop("second");
    running.push((second.clone(), node.await_running(&second)));
    node.swap_agent(Agent::chosen());
    assert_undisturbed(&running, "after-a-restart");

    node.swap_agent(Agent::Kubelet);
    assert_undisturbed(&running, "under-the-kubelet");
    await_sensors();
    t.delete(&second);
    node.swap_agent(Agent::chosen());
    t.delete(&first);
    until("both volumes to be unstaged", || node.mounts(&driver.name).is_empty());
}

fn a_static_pod_whose_manifest_changed_between_the_agents_is_replaced(t: &Scope) {
    let node = t.standalone(NodeSpec { agent: Agent::Kubelet, ..t.spec() });
    let edition = |number: &str| pod("edited", IDLE, json!({"env": [{"name": "EDITION", "value": number}]}), json!({}));
    let pod = node.add_manifest(&edition("1"));
    node.start_agent();
    let old = node.await_running(&pod);
    node.kill_agent();
    node.add_manifest(&edition("2"));
    node.configure(|spec| spec.agent = Agent::chosen());
    node.start_agent();
    until("the old pod to be replaced", || {
        node.sandboxes(&pod).len() == 1 && node.running(&pod).is_some_and(|id| id != old)
    });
    assert_eq!(node.exec(&pod, "echo $EDITION"), "2");
}

/// The harness starts and stops the agents in systemd's place.
fn the_manuals_commands_move_a_node_to_holdfast_and_back(t: &Scope) {
    let node = t.boot(NodeSpec { agent: Agent::Kubelet, ..t.spec() });
    let pod = t.start(&node, idle_pod("till"));
    let container = node.await_running(&pod);
    let program = Agent::chosen().program();
    let manual = std::fs::read_to_string(checkout("docs/start/moving.md")).unwrap().replace("sudo ", "");
    let follow = |words: &str| {
        let block = manual.split("```sh").skip(1).flat_map(|it| it.split("```").next()).find(|it| it.contains(words));
        let folders = format!("{}:{}", quote(program.parent().unwrap()), quote(kubernetes("")));
        let script = block.unwrap().replace("till-7", &node.name).replace("/var/lib/kubelet/config.yaml", CONFIG_FILE);
        node.sh(&format!(
            "cd /run; export HOME=/run PATH={folders}:$PATH KUBECONFIG={}; {script}",
            quote(&t.cluster().admin)
        ))
    };
    follow("holdfast check");
    assert!(node.read("/run/pods.yaml").contains("name: till"));
    assert!(follow("HOLDFAST_FLAGS=").contains("a node of a cluster, by the flags from /etc/default/holdfast"));

    node.kill_agent();
    let line = format!("exec {} agent $(sed s/^HOLDFAST_FLAGS=// /etc/default/holdfast)", quote(&program));
    let mut agent = node.spawn("agent", &["sh", "-c", &line]);
    let second = t.start(&node, idle_pod("second"));
    assert_eq!(agent.stop(Signal::SIGTERM), Some(0));
    follow("00-holdfast.conflist");
    assert_eq!(node.sh("ls /etc/cni/net.d/*"), NETWORK_FILE);
    node.start_agent();
    t.start(&node, idle_pod("third"));
    t.delete(&second);
    assert_eq!(node.running(&pod), Some(container));
}
