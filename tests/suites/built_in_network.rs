//! The network that needs no configuration.

use std::sync::Arc;

use holdfast_tests::node::NETWORK_FILE;
use holdfast_tests::prelude::*;
use holdfast_tests::world::CLOUD_IP;

suite!(; holdfast_only:
    pods_of_two_nodes_meet_under_their_own_addresses_also_after_a_power_cut_with_no_control_plane,
    routes_need_the_role_follow_the_nodes_and_leave_the_hosts_own_alone,
    pods_follow_a_node_that_is_registered_anew_into_its_new_range,
    standalone_it_has_host_ports_and_limits_on_containerd_1_6,
    standalone_it_has_host_ports_and_limits_on_containerd_1_7,
    standalone_it_has_host_ports_and_limits_on_containerd_2,
    standalone_it_follows_its_range_and_gives_way_to_another_network,
    the_setting_turns_it_off_or_puts_it_before_any_list,
);

const LIST: &str = "/etc/cni/net.d/00-holdfast.conflist";

/// Its page `/cgi-bin/caller` is the address from which it was fetched.
pub fn mirror(name: &str) -> Value {
    let script = r#"mkdir /tmp/www/cgi-bin; cd /tmp/www/cgi-bin; echo open
        printf '#!/bin/sh\necho; echo $REMOTE_ADDR' >caller; chmod +x caller"#;
    pod(name, &serving(script), json!({}), json!({}))
}

fn with_host_port(mut pod: Value) -> Value {
    pod["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80, "hostPort": 8080}]);
    pod
}

/// Waits until a pod's call to a mirror at `HOST[:PORT]` is seen to come from `source`.
#[track_caller]
pub fn await_seen(node: &Node, pod: &Value, address: &str, source: &str) {
    until(&format!("{address} to be called by {source}"), || {
        let seen = node.try_exec(pod, &format!("timeout 3 wget -qO- http://{address}/cgi-bin/caller")).stdout;
        seen.trim().trim_matches(['[', ']']).trim_start_matches("::ffff:") == source
    });
}

/// The destination and gateway of each route of ours.
fn routes(node: &Node) -> Vec<String> {
    let listed = node.sh("ip -4 route show proto 104; ip -6 route show proto 104");
    listed.lines().map(|it| it.split(" dev ").next().unwrap().into()).collect()
}

/// A node that follows only the Nodes of its own test. The harness has no route to the ranges that tests give it.
pub fn clustered(t: &Scope) -> Arc<Node> {
    let node = t.prepare(t.spec().flag(&format!("--node-labels=holdfast.local/link={}", t.namespace())));
    node.remove_network();
    node.set_built_in_network(true);
    node
}

pub fn give_ranges(t: &Scope, node: &Node, ranges: &[&str]) {
    let is_waiting = |it: &Value| text(&condition(it, "Ready")["message"]).contains("podCIDRs");
    let object = t.await_node(node, "to wait for its range", is_waiting);
    t.patch(&object, json!({"spec": {"podCIDR": ranges[0], "podCIDRs": ranges}}));
    t.await_node(node, "Ready", is_ready);
}

fn pods_of_two_nodes_meet_under_their_own_addresses_also_after_a_power_cut_with_no_control_plane(t: &Scope) {
    let add_address =
        |node: &Node, number: u8| node.sh(&format!("ip address add fd00:201::{number}/64 dev eth0 nodad"));
    let [one, two] = [1, 2].map(|number| {
        let node = clustered(t);
        add_address(&node, number);
        node.configure(|spec| spec.flags.push(format!("--node-ip={},fd00:201::{number}", node.ip)));
        t.grant(&node, "network");
        node.start_agent();
        give_ranges(t, &node, &[&format!("10.205.{number}.0/24"), &format!("fd00:205:{number}::/64")]);
        node
    });
    let till = t.start(&one, mirror("till"));
    let scale = t.start(&two, with_host_port(mirror("scale")));
    let ips = |pod: &Value| [0, 1].map(|index| text(&pod["status"]["podIPs"][index]["ip"]).to_owned());
    let [till_v4, till_v6] = ips(&till);
    let [scale_v4, scale_v6] = ips(&scale);
    let meet = || {
        await_seen(&one, &till, &scale_v4, &till_v4);
        await_seen(&one, &till, &format!("[{scale_v6}]"), &till_v6);
        await_seen(&two, &scale, &till_v4, &scale_v4);
        // Any other address is outside, a host port's included.
        await_seen(&one, &till, &format!("{}:8080", two.ip), &one.ip);
        await_seen(&one, &till, "[fd00:201::2]:8080", "fd00:201::1");
    };
    meet();
    assert_eq!(one.sh("cat /proc/sys/net/ipv6/conf/eth0/accept_ra"), "2");

    // A Node's reports, which change no route, write nothing.
    let record = "/var/lib/kubelet/holdfast/store/v1/node/peers.json";
    until("the peer on disk", || one.read(record).contains("fd00:205:2::/64"));
    let inode = one.sh(&format!("sync -f /var; stat -c %i {record}"));
    t.patch(&t.node_object(&two), json!({"metadata": {"annotations": {"news": "none"}}}));
    throughout(2, "the record stays", || one.sh(&format!("stat -c %i {record}")) == inode);

    one.cut_power();
    one.power_on();
    one.sh(&format!("ip route add unreachable {CLOUD_IP}"));
    one.start_runtime();
    one.start_agent();
    one.await_running(&till);
    // This address comes late, as one from DHCP may.
    assert_eq!(routes(&one), [format!("10.205.2.0/24 via {}", two.ip)]);
    add_address(&one, 1);
    meet();

    one.sh("ip link set eth0 down");
    assert_eq!(routes(&one), [""; 0]);
    one.sh("ip link set eth0 up");
    add_address(&one, 1);
    meet();
}

fn routes_need_the_role_follow_the_nodes_and_leave_the_hosts_own_alone(t: &Scope) {
    let node = clustered(t);
    let move_to = |peer: &Value, address: &str| {
        let status = json!({"status": {"addresses": [{"type": "InternalIP", "address": address}]}});
        t.api().patch(&format!("{}/status", path_of(peer)), &status);
    };
    let add_peer = |number: u8, link: &str, address: &str| {
        let metadata = json!({"name": format!("{}-{number}", node.name), "labels": {"holdfast.local/link": link}});
        let spec = json!({"podCIDR": format!("10.206.{number}.0/24")});
        let peer = t.api().create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec}));
        move_to(&peer, address);
        peer
    };
    let near = add_peer(2, t.namespace(), "10.201.0.252");
    let taken = add_peer(4, t.namespace(), "10.201.0.253");
    let far = add_peer(6, t.namespace(), "192.0.2.6");
    let elsewhere = add_peer(8, "elsewhere", "10.201.0.254");
    let foreign = "10.206.4.0/24 via 10.201.0.251 dev eth0 metric 50";
    node.sh(&format!("ip route add {foreign}"));
    node.start_agent();
    give_ranges(t, &node, &["10.206.0.0/24"]);

    let advice = || node.logged("deploy/network-role.yaml").len();
    until("the advice", || advice() == 1);
    t.start(&node, idle_pod("alone"));
    throughout(3, "it is given once", || advice() == 1 && routes(&node).is_empty());
    t.grant(&node, "network");
    until("a route", || routes(&node) == ["10.206.2.0/24 via 10.201.0.252"]);
    until("word of the route in the way", || !node.logged("a route of its own to 10.206.4.0/24").is_empty());
    assert_eq!(node.sh("ip route show 10.206.4.0/24"), foreign);
    let is_exempt = |number: u8| node.sh("nft list ruleset").contains(&format!("daddr 10.206.{number}.0/24 accept"));
    assert_eq!([2, 4, 6, 8].map(is_exempt), [true, true, true, false]);

    move_to(&near, "10.201.0.250");
    until("the route to move", || routes(&node) == ["10.206.2.0/24 via 10.201.0.250"]);
    t.delete(&near);
    until("the route to go", || routes(&node).is_empty() && !is_exempt(2));
    node.sh(&format!("ip route delete {foreign}"));
    until("the place to be taken", || routes(&node) == ["10.206.4.0/24 via 10.201.0.253"]);

    node.kill_agent();
    node.set_built_in_network(false);
    node.start_agent();
    until("routes and exemptions to go with the network", || routes(&node).is_empty() && !is_exempt(4));
    [taken, far, elsewhere].iter().for_each(|peer| t.delete(peer));
}

/// Starts a static pod, and returns it with its uid and address.
fn start_static(node: &Node, pod: &Value) -> Value {
    let pod = node.add_manifest(pod);
    node.await_running(&pod);
    let uid = node.sandboxes(&pod).remove(0).metadata.unwrap().uid;
    merge(pod.clone(), json!({"metadata": {"uid": uid}, "status": {"podIP": node.pod_ip(&pod)}}))
}

fn remove_static(node: &Node, name: &str, pod: &Value) {
    node.sh(&format!("rm {MANIFESTS}/{name}.yaml"));
    node.await_no_remains(pod);
}

fn assert_ports_and_limits(t: &Scope, runtime: Runtime) {
    let node = t.standalone(NodeSpec { runtime, ..t.spec() });
    node.remove_network();
    node.start_agent();
    let limits = json!({"kubernetes.io/ingress-bandwidth": "8M", "kubernetes.io/egress-bandwidth": "1M"});
    let till =
        start_static(&node, &merge(with_host_port(mirror("till")), json!({"metadata": {"annotations": limits}})));
    assert_eq!(till["status"]["podIP"], "10.199.0.2");

    let port = format!("{}:8080", node.ip);
    await_seen(&node, &till, &port, "10.199.0.1");
    assert_eq!([node.fetch(&port), node.fetch("127.0.0.1:8080")], [Some("open".into()), Some("open".into())]);
    assert!(sh(&format!("curl --silent --max-time 10 http://{port}/cgi-bin/caller")).contains(CLOUD_IP));

    let queues = node.sh("tc qdisc");
    let has = |device: &str, limit: &str| queues.lines().any(|it| it.contains(device) && it.contains(limit));
    assert!(has("tbf 1: dev veth", "rate 8Mbit") && has("tbf 1: dev bwp", "rate 1Mbit burst 64Kb"), "{queues}");
    remove_static(&node, "till", &till);
    assert!(!node.sh("ip link").contains("bwp"));
}

fn standalone_it_has_host_ports_and_limits_on_containerd_1_6(t: &Scope) {
    assert_ports_and_limits(t, Runtime::System);
}

fn standalone_it_has_host_ports_and_limits_on_containerd_1_7(t: &Scope) {
    assert_ports_and_limits(t, Runtime::V1_7);
}

fn standalone_it_has_host_ports_and_limits_on_containerd_2(t: &Scope) {
    assert_ports_and_limits(t, Runtime::V2);
}

/// The runtime reads its list some time after a change, and at once when it starts.
fn await_list(node: &Node, word: &str) {
    until(word, || node.read(LIST).contains(word));
    node.kill_runtime();
    node.start_runtime();
}

fn standalone_it_follows_its_range_and_gives_way_to_another_network(t: &Scope) {
    let node = t.standalone(t.spec().config(json!({"podCIDR": "10.207.1.0/24"})));
    node.remove_network();
    node.start_agent();
    let first = start_static(&node, &with_host_port(mirror("first")));

    node.kill_agent();
    node.configure(|spec| spec.config["podCIDR"] = "10.207.2.0/24".into());
    node.start_agent();
    await_list(&node, "10.207.2.0/24");
    let second = start_static(&node, &mirror("second"));
    await_seen(&node, &second, "10.207.1.2", "10.207.1.1");
    assert_eq!(second["status"]["podIP"], "10.207.2.2");
    remove_static(&node, "first", &first);
    until("the earlier gateway to go", || !node.sh("ip address").contains("10.207.1.1"));

    node.write(NETWORK_FILE, node.network().to_string());
    await_list(&node, "pods0");
    let third = start_static(&node, &mirror("third"));
    assert!(text(&third["status"]["podIP"]).starts_with("10.202."), "{third}");
    await_seen(&node, &third, "10.207.2.2", text(&third["status"]["podIP"]));
    remove_static(&node, "second", &second);
    until("the bridge to go", || !node.sh("ip link").contains("holdfast0"));
}

fn the_setting_turns_it_off_or_puts_it_before_any_list(t: &Scope) {
    let node = t.standalone(t.spec().config(json!({"podCIDR": "fd00:207::/64"})));
    node.remove_network();
    node.set_built_in_network(false);
    node.sh(&format!("ip route add 10.207.9.0/24 via {CLOUD_IP} proto 104"));
    node.start_agent();
    let pod = node.add_manifest(&mirror("till"));
    until("word of the missing network", || !node.logged("no network configuration").is_empty());
    throughout(2, "the pod waits", || node.sandboxes(&pod).is_empty() && !node.path(LIST).exists());
    assert_eq!(routes(&node).len(), 1, "a network that was never on has no routes to remove");

    node.kill_agent();
    node.sh(&format!("rm {MANIFESTS}/till.yaml"));
    node.write(NETWORK_FILE, node.network().to_string());
    for plugin in ["bridge", "host-local", "portmap", "bandwidth"] {
        node.write(&format!("/opt/cni/bin/{plugin}"), "#!/bin/sh\ntouch /run/started; exit 1");
    }
    node.set_built_in_network(true);
    node.start_agent();
    await_list(&node, "holdfast0");
    let pod = start_static(&node, &mirror("till"));
    assert_eq!(pod["status"]["podIP"], "fd00:207::2");
    until("its page", || node.fetch("[fd00:207::2]").as_deref() == Some("open"));
    assert!(!node.path("/run/started").exists());
}

fn pods_follow_a_node_that_is_registered_anew_into_its_new_range(t: &Scope) {
    let node = clustered(t);
    node.start_agent();
    give_ranges(t, &node, &["10.208.1.0/24"]);
    let till = t.start(&node, pod("till", IDLE, json!({}), json!({"restartPolicy": "OnFailure"})));
    let job = t.start(&node, pod("job", IDLE, json!({}), json!({"restartPolicy": "Never"})));
    let old = t.node_object(&node);
    let container = node.running(&job);
    t.api().delete(&path_of(&old));
    let new = t.await_node(&node, "a new Node", |it| it.is_object() && it["metadata"]["uid"] != old["metadata"]["uid"]);
    t.patch(&new, json!({"spec": {"podCIDR": "10.208.2.0/24"}}));
    t.await_that(&till, "moved", |it| is_ready(it) && text(&it["status"]["podIP"]).starts_with("10.208.2."));
    t.await_event(&till, "SandboxChanged");
    assert_eq!(node.running(&job), container);
}
