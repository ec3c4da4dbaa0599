//! CNI chains of the reference plugins, as the runtime and the agent run them.

use std::sync::Arc;

use holdfast_proto::cri;
use holdfast_tests::node::NETWORK_FILE;
use holdfast_tests::prelude::*;

suite!(
    chained_plugins_get_their_json_the_previous_result_and_capability_arguments,
    ready_follows_the_configuration_folder,
    a_single_plugin_file_of_an_old_version_gives_pods_their_network,
    a_failed_add_is_undone,
    add_and_del_work_with_the_agent_down;
    holdfast_only:
    the_folders_that_the_runtime_uses_are_found,
    the_agent_itself_runs_check_status_and_gc,
    disable_check_and_disable_gc_are_honoured,
    ready_needs_every_plugin_to_exist_and_to_support_the_version,
    del_replays_the_chain_that_ran_add,
    a_plugin_that_hangs_or_prints_rubbish_is_named_with_its_stderr,
    a_crowd_of_pods_whose_plugin_hangs_holds_up_no_other,
);

const RECORDS: &str = "/var/lib/cni/holdfast";

/// A node with plugins that speak 1.1.0, each behind a script that notes the call in `/run/calls`.
/// The variable `ORIGIN` tells the calls that descend from the agent.
fn observed_node(t: &Scope, change: impl FnOnce(&mut Value)) -> Arc<Node> {
    let node = t.prepare(NodeSpec { runtime: Runtime::V2, ..t.spec() }.env("ORIGIN", "agent"));
    for plugin in ["bridge", "tuning", "portmap"] {
        let script = format!(
            r#"#!/bin/sh
            input=$(cat)
            note='{{"plugin":"{plugin}","command":"%s","origin":"%s","sandbox":"%s","args":"%s","input":%s}}\n'
            printf "$note" "$CNI_COMMAND" "$ORIGIN" "$CNI_CONTAINERID" "$CNI_ARGS" "${{input:-null}}" >>/run/calls
            printf %s "$input" | {}"#,
            quote(Runtime::V2.prefix().join("lib/cni").join(plugin))
        );
        node.write(&format!("/opt/cni/bin/{plugin}"), script);
    }
    let mut network = node.network();
    network["plugins"].as_array_mut().unwrap().insert(1, json!({"type": "tuning", "mtu": 1400}));
    change(&mut network);
    node.write(NETWORK_FILE, network.to_string());
    node.write("/etc/holdfast/holdfast.yaml", "cni:\n  checkPeriod: 2s\n");
    // Or the runtime could start a pod with the list that it read before.
    node.kill_runtime();
    node.start_runtime();
    node.start_agent();
    node
}

fn calls(node: &Node, command: &str) -> Vec<Value> {
    let log = node.read("/run/calls");
    let all = serde_json::Deserializer::from_str(&log).into_iter::<Value>().map_while(Result::ok);
    all.filter(|call| call["command"] == command).collect()
}

fn plugins(calls: &[Value]) -> Vec<&str> {
    calls.iter().map(|call| text(&call["plugin"])).collect()
}

fn leases(node: &Node) -> String {
    node.sh("ls /var/lib/cni/networks/pods | grep ^10 || true")
}

/// Adds a last plugin that runs a script for ADD, and agrees to everything else.
fn install_faulty(node: &Node, add: &str) {
    let versions = r#"{"cniVersion":"1.0.0","supportedVersions":["1.0.0"]}"#;
    let script =
        format!("#!/bin/sh\ncat >/dev/null\ncase $CNI_COMMAND in VERSION) echo '{versions}';; ADD) {add};; esac");
    node.write("/opt/cni/bin/faulty", script);
}

fn faulty_node(t: &Scope, add: &str) -> Arc<Node> {
    let node = t.prepare(t.spec());
    install_faulty(&node, add);
    let mut network = merge(node.network(), json!({"pluginTimeoutSeconds": 10}));
    network["plugins"].as_array_mut().unwrap().push(json!({"type": "faulty"}));
    node.write(NETWORK_FILE, network.to_string());
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    node
}

fn await_not_ready(t: &Scope, node: &Node, cause: &str) {
    t.await_node(node, &format!("not Ready for {cause}"), |node| {
        let ready = condition(node, "Ready");
        ready["status"] == "False" && text(&ready["message"]).to_lowercase().contains(cause)
    });
}

fn chained_plugins_get_their_json_the_previous_result_and_capability_arguments(t: &Scope) {
    let node = observed_node(t, |_| ());
    let ports = json!({"ports": [{"containerPort": 80, "hostPort": 8080}]});
    let pod = t.start(&node, pod("site", &serving("cat /sys/class/net/eth0/mtu"), ports, json!({})));
    until("the page at the host port", || node.fetch(&format!("{}:8080", node.ip)).as_deref() == Some("1400"));

    let adds = calls(&node, "ADD");
    assert_eq!(plugins(&adds), ["bridge", "tuning", "portmap"]);
    let address = format!("{}/24", text(&pod["status"]["podIP"]));
    for (place, call) in adds.iter().enumerate() {
        let input = &call["input"];
        assert_eq!(
            json!([input["name"], input["cniVersion"], input["type"]]),
            json!(["pods", "1.0.0", call["plugin"]])
        );
        assert_eq!(call["sandbox"], node.sandboxes(&pod)[0].id);
        assert!(text(&call["args"]).split(';').any(|pair| pair == "K8S_POD_NAME=site"), "{call}");
        assert_eq!(input["prevResult"]["ips"][0]["address"].as_str(), (place > 0).then_some(address.as_str()));
        assert_eq!(input["runtimeConfig"]["portMappings"].is_array(), call["plugin"] == "portmap");
    }
    assert_eq!(adds[0]["input"]["bridge"], "pods0");

    t.delete(&pod);
    node.await_no_remains(&pod);
    let dels = calls(&node, "DEL");
    assert_eq!(plugins(&dels)[..3], ["portmap", "tuning", "bridge"]);
    assert_eq!(dels[0]["input"]["prevResult"]["ips"][0]["address"], address);
}

fn ready_follows_the_configuration_folder(t: &Scope) {
    let node = t.prepare(t.spec());
    node.sh(&format!("rm {NETWORK_FILE}"));
    node.start_agent();
    await_not_ready(t, &node, "network");
    let early = t.assign(&node, idle_pod("early"));
    node.write(NETWORK_FILE, node.network().to_string());
    t.await_node(&node, "Ready", is_ready);
    t.await_ready(&early);
    node.sh(&format!("rm {NETWORK_FILE}"));
    await_not_ready(t, &node, "network");
    assert!(node.running(&early).is_some());
}

fn a_single_plugin_file_of_an_old_version_gives_pods_their_network(t: &Scope) {
    let node = t.prepare(t.spec());
    let single = merge(node.network()["plugins"][0].clone(), json!({"name": "pods", "cniVersion": "0.3.1"}));
    node.sh(&format!("rm {NETWORK_FILE}"));
    node.write("/etc/cni/net.d/10-pods.conf", single.to_string());
    node.start_agent();
    let pod = t.start(&node, pod("site", &serving("echo vintage"), json!({}), json!({})));
    until("the page", || node.page_of(&pod).as_deref() == Some("vintage"));
    t.delete(&pod);
    node.await_no_remains(&pod);
}

fn a_failed_add_is_undone(t: &Scope) {
    let node = faulty_node(t, r#"echo '{"cniVersion":"1.0.0","code":100,"msg":"out of cable"}'; exit 1"#);
    let pod = t.assign(&node, idle_pod("unwired"));
    t.await_complaint(&pod, &["faulty", "out of cable"]);
    assert!(node.path("/var/lib/cni/networks/pods/last_reserved_ip.0").exists(), "no address was ever taken");
    until("the address and the link to go", || {
        leases(&node).is_empty() && node.sh("ip link show master pods0").is_empty()
    });
    t.delete(&pod);
}

fn add_and_del_work_with_the_agent_down(t: &Scope) {
    let node = t.boot(t.spec());
    let earlier = t.start(&node, idle_pod("earlier"));
    node.kill_agent();
    let metadata =
        cri::PodSandboxMetadata { name: "bare".into(), uid: "bare".into(), namespace: "x".into(), attempt: 0 };
    let linux = cri::LinuxPodSandboxConfig { cgroup_parent: "/bare".into(), ..Default::default() };
    let config = Some(cri::PodSandboxConfig { metadata: Some(metadata), linux: Some(linux), ..Default::default() });
    let request = cri::RunPodSandboxRequest { config, ..Default::default() };
    let bare = node.cri(async |runtime| runtime.run_pod_sandbox(request).await).unwrap().pod_sandbox_id;
    assert_eq!(leases(&node).lines().count(), 2);
    let is_recorded = |id: &str| node.run(&format!("grep -rq {id} {RECORDS}/records")).code == Some(0);
    assert_eq!(is_recorded(&bare), t.spec().agent != Agent::Kubelet);

    for id in [bare, node.sandboxes(&earlier)[0].id.clone()] {
        let request = cri::StopPodSandboxRequest { pod_sandbox_id: id.clone() };
        node.cri(async |runtime| runtime.stop_pod_sandbox(request).await).unwrap();
        assert!(!is_recorded(&id));
    }
    // holdfast's own pod still exists, so its address stays reserved.
    let kept = if t.spec().agent == Agent::Kubelet { "" } else { text(&earlier["status"]["podIP"]) };
    assert_eq!(leases(&node), kept);
}

fn the_agent_itself_runs_check_status_and_gc(t: &Scope) {
    let node = observed_node(t, |network| network["cniVersion"] = "1.1.0".into());
    let pod = t.start(&node, idle_pod("checked"));
    let sandbox = node.sandboxes(&pod).remove(0).id;
    let await_round = |command: &str, is_right: &dyn Fn(&Value) -> bool| {
        until(&format!("{command} from the agent to each plugin"), || {
            let mut round = calls(&node, command);
            round.retain(|call| call["origin"] == "agent" && call["input"]["cniVersion"] == "1.1.0" && is_right(call));
            ["bridge", "tuning", "portmap"].iter().all(|plugin| plugins(&round).contains(plugin))
        });
    };
    await_round("CHECK", &|call| call["sandbox"] == sandbox && call["input"]["prevResult"]["ips"].is_array());
    await_round("STATUS", &|call| call["sandbox"] == "");
    let valid = json!([{"containerID": sandbox, "ifname": "eth0"}]);
    await_round("GC", &|call| call["input"]["cni.dev/valid-attachments"] == valid);
    assert!(t.events(&pod).iter().all(|event| event["reason"] != "NetworkCheckFailed"));

    node.sh("for link in /sys/class/net/pods0/brif/*; do ip link delete ${link##*/}; done");
    assert_eq!(t.await_event(&pod, "NetworkCheckFailed")["type"], "Warning");
}

fn disable_check_and_disable_gc_are_honoured(t: &Scope) {
    let off = json!({"cniVersion": "1.1.0", "disableCheck": true, "disableGC": true});
    let node = observed_node(t, |network| *network = merge(network.take(), off));
    t.start(&node, idle_pod("unchecked"));
    let asked = || calls(&node, "STATUS").iter().filter(|call| call["origin"] == "agent").count();
    let before = asked();
    until("two more rounds over three plugins", || asked() >= before + 6);
    assert_eq!([calls(&node, "CHECK"), calls(&node, "GC")].concat(), [Value::Null; 0]);
}

fn ready_needs_every_plugin_to_exist_and_to_support_the_version(t: &Scope) {
    let node = t.prepare(NodeSpec { runtime: Runtime::V2, ..t.spec() });
    let mut network = node.network();
    network["plugins"].as_array_mut().unwrap().push(json!({"type": "faulty"}));
    node.write(NETWORK_FILE, network.to_string());
    node.start_agent();
    await_not_ready(t, &node, "faulty");
    install_faulty(&node, "exit 1");
    t.await_node(&node, "Ready", is_ready);
    node.write(NETWORK_FILE, merge(network, json!({"cniVersion": "1.1.0"})).to_string());
    await_not_ready(t, &node, "faulty");
    await_not_ready(t, &node, "1.1.0");
}

fn del_replays_the_chain_that_ran_add(t: &Scope) {
    let node = observed_node(t, |_| ());
    let before = t.start(&node, idle_pod("before"));
    let renamed = json!({"name": "later", "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.204.0.0/24"}}]});
    node.write(NETWORK_FILE, merge(node.network(), renamed).to_string());
    let mut attempt = 0;
    until("a pod on the new network", || {
        attempt += 1;
        text(&t.start(&node, idle_pod(&format!("after-{attempt}")))["status"]["podIP"]).starts_with("10.204.")
    });
    t.delete(&before);
    node.await_no_remains(&before);
    assert_eq!(plugins(&calls(&node, "DEL"))[..3], ["portmap", "tuning", "bridge"]);
}

fn a_plugin_that_hangs_or_prints_rubbish_is_named_with_its_stderr(t: &Scope) {
    let node = faulty_node(t, "echo loose wire >&2; echo '<html>'");
    let pod = t.assign(&node, idle_pod("confused"));
    t.await_complaint(&pod, &["faulty", "loose wire"]);
    t.delete(&pod);
    install_faulty(&node, "echo still thinking >&2; sleep 1d");
    t.await_complaint(&t.assign(&node, idle_pod("stalled")), &["faulty", "still thinking"]);
}

fn the_folders_that_the_runtime_uses_are_found(t: &Scope) {
    for (name, runtime) in [("old", Runtime::System), ("new", Runtime::V2)] {
        let node = t.prepare(NodeSpec { runtime, ..t.spec() });
        node.kill_runtime();
        node.sh("cp -a /opt/cni/bin /opt/plugins; cp -a /etc/cni/net.d /etc/lists; rm -r /opt/cni/bin /etc/cni/net.d
                 sed -i 's|/opt/cni/bin|/opt/plugins|; s|/etc/cni/net.d|/etc/lists|' /etc/containerd/config.toml");
        node.start_runtime();
        node.start_agent();
        t.await_node(&node, "Ready", is_ready);
        let pod = t.start(&node, idle_pod(name));
        assert!(node.sh(&format!("find {RECORDS}")).contains(&node.sandboxes(&pod)[0].id));
    }
}

fn a_crowd_of_pods_whose_plugin_hangs_holds_up_no_other(t: &Scope) {
    let node = t.boot(t.spec());
    let hang = "case $CNI_COMMAND,$CNI_ARGS in ADD,*=hung-*) echo >>/run/hung; sleep 1d;; esac";
    let real = quote(Runtime::V2.prefix().join("lib/cni/portmap"));
    node.write("/opt/cni/bin/portmap", format!("#!/bin/sh\n{hang}\nexec {real}"));
    let crowd = std::thread::available_parallelism().unwrap().get() + 2;
    let hung = Vec::from_iter((0..crowd).map(|n| t.assign(&node, idle_pod(&format!("hung-{n}")))));
    until("every call", || node.read("/run/hung").lines().count() >= crowd);
    t.await_event(&t.start(&node, idle_pod("till")), "Started");
    for pod in &hung {
        t.await_that(pod, "its status", |it| main_status(it)["state"]["waiting"]["reason"] == "ContainerCreating");
    }
}
