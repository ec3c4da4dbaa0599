//! Real chains of the reference plugins.

use std::collections::BTreeSet;
use std::env::var_os;
use std::fs::File;
use std::net::{TcpListener, UdpSocket};
use std::path::{Path, PathBuf};

use holdfast_cni::check;
use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};

use crate::host::*;

/// Debian 12's, which speak up to 1.0.0.
pub const OLD: &str = "/usr/lib/cni";

/// Where `hack/install` puts what the tests need.
pub fn tools() -> PathBuf {
    let default = || Path::new(&var_os("HOME").unwrap()).join(".cache/holdfast");
    var_os("HOLDFAST_TOOLS").map_or_else(default, PathBuf::from)
}

/// Those that speak 1.1.0.
pub fn new() -> PathBuf {
    tools().join("containerd-2/usr/lib/cni")
}

pub fn bridged(plugins: impl Into<PathBuf>, version: &str, then: &[Value]) -> Host {
    let mut host = Host::new();
    host.layout.bin_dirs.push(plugins.into());
    let bridge = json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "ipam": {"type": "host-local",
        "dataDir": "/run/leases", "subnet": "10.9.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}});
    host.select(json!({"cniVersion": version, "name": "net", "plugins": ([&[bridge], then].concat())}));
    host
}

pub fn leases() -> Vec<String> {
    sh("find /run/leases -name '10.*' -printf '%f\n' | sort").lines().map(String::from).collect()
}

#[test]
fn a_bridge_works_at_every_version() {
    let old = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0"].map(|version| (PathBuf::from(OLD), version));
    for (plugins, version) in old.into_iter().chain(["0.1.0", "1.1.0"].map(|version| (new(), version))) {
        let host = bridged(plugins, version, &[]);
        let result = host.call("ADD", "a").unwrap();
        assert_eq!((&result["cniVersion"], &result["ips"][0]["address"]), (&json!("1.0.0"), &json!("10.9.0.2/24")));
        assert_eq!(result["routes"][0]["dst"], "0.0.0.0/0", "{version}");
        let gateway = TcpListener::bind("10.9.0.1:80").unwrap();
        sh("ip netns exec a bash -c ': >/dev/tcp/10.9.0.1/80'");
        assert_eq!(gateway.accept().unwrap().1.ip().to_string(), "10.9.0.2");
        assert_eq!(check(&host.layout, "a").unwrap(), version >= "0.4.0");
        host.call("DEL", "a").unwrap();
        assert_eq!((leases(), sh("ip -n a link show type veth")), (vec![], String::new()), "{version}");
    }
}

#[test]
fn check_notices_a_lost_address_and_status_and_gc_pass_at_1_1_0() {
    let host = bridged(new(), "1.1.0", &[json!({"type": "tuning", "dataDir": "/run/tuning"})]);
    host.call("ADD", "a").unwrap();
    host.call_with("STATUS", "", json!({"cniVersion": "1.1.0"})).unwrap();
    host.collect(&["a"]).unwrap();
    assert!(check(&host.layout, "a").unwrap());
    assert_eq!(leases(), ["10.9.0.2"]);
    sh("ip -n a address flush dev eth0");
    assert_says(check(&host.layout, "a").unwrap_err(), &["plugin bridge: CHECK", "10.9.0.2"]);

    host.write(
        "10-net.conflist",
        json!({"cniVersion": "1.1.0", "name": "net", "type": "bridge", "ipam": {"type": "one"}}),
    );
    host.hook("one.STATUS", r#"echo '{"code":50,"msg":"pool is empty"}'; exit 1"#);
    assert_says(host.not_ready(), &["plugin bridge: STATUS", "pool is empty"]);
}

#[test]
fn plugins_too_old_for_the_list_keep_the_network_from_being_ready() {
    let host = bridged(OLD, "1.0.0", &[]);
    host.write("10-net.conflist", list("1.1.0", &["bridge"]));
    assert_says(host.not_ready(), &["plugin bridge does not support version 1.1.0"]);
}

#[test]
fn no_address_is_lost_per_retry_when_a_later_plugin_fails_add_and_del() {
    let host = bridged(new(), "1.1.0", &[json!({"type": "one"})]);
    host.hook("one.ADD", "exit 1");
    host.hook("one.DEL", "exit 1");
    for id in ["try1", "try2", "try3"] {
        sh(&format!("ip netns add {id}"));
        assert_says(host.call("ADD", id).unwrap_err(), &["plugin one: ADD", "undoing it failed too"]);
        assert!(leases().is_empty());
        host.call("DEL", id).unwrap_err();
    }
    assert_eq!(host.records().len(), 3);
    host.hook("one.DEL", "");
    host.calls();
    host.collect(&[]).unwrap();
    assert!(host.records().is_empty());
    // The addresses may be other pods' by now.
    assert!(host.calls().iter().all(|call| call["input"].get("prevResult").is_none()));
}

#[test]
fn del_frees_the_address_when_the_namespace_is_gone_or_only_its_file_is_left() {
    for (plugins, removal) in [(PathBuf::from(OLD), "umount /run/netns/a"), (new(), "ip netns delete a")] {
        let host = bridged(plugins, "1.0.0", &[]);
        host.call("ADD", "a").unwrap();
        sh(removal);
        host.call("DEL", "a").unwrap();
        assert!(leases().is_empty());
    }
}

fn with_host_ports(plugins: PathBuf) -> Host {
    bridged(plugins, "1.0.0", &[json!({"type": "portmap", "capabilities": {"portMappings": true}})])
}

fn host_port(port: u16, protocol: &str) -> Value {
    json!({"runtimeConfig": {"portMappings": [{"HostPort": port, "ContainerPort": 80, "Protocol": protocol}]}})
}

#[test]
fn no_host_port_rule_points_at_a_pod_whose_del_was_lost() {
    for plugins in [OLD.into(), new()] {
        let host = with_host_ports(plugins);
        sh("ip netns add b; ip netns add c");
        host.call_with("ADD", "a", host_port(8080, "tcp")).unwrap();
        host.call_with("ADD", "b", host_port(8081, "tcp")).unwrap();
        sh("ip netns delete a; ip netns delete b");
        // The one whose port is wanted goes at once, and the other with the next collection.
        host.call_with("ADD", "c", host_port(8080, "tcp")).unwrap();
        let targets = || sh("iptables-save -t nat | grep -o '10[.0-9]*:80' | sort | xargs");
        assert_eq!(targets(), "10.9.0.3:80 10.9.0.4:80\n");
        host.backdate("b");
        host.collect(&["c"]).unwrap();
        assert_eq!((targets(), leases()), ("10.9.0.4:80\n".into(), vec!["10.9.0.4".into()]));
    }
}

#[test]
fn a_udp_flow_to_a_host_port_follows_the_pod_that_replaces_another() {
    for (plugins, del_is_lost) in [(OLD.into(), false), (OLD.into(), true), (new(), false), (new(), true)] {
        let host = with_host_ports(plugins);
        sh("ip netns add b");
        let client = UdpSocket::bind("0.0.0.0:0").unwrap();
        let send = || client.send_to(b"ping", "10.9.0.1:5353").unwrap();
        let await_flow = |id: &str| {
            let namespace = File::open(format!("/run/netns/{id}")).unwrap();
            let bind = move || setns(namespace, CloneFlags::CLONE_NEWNET).map(|()| UdpSocket::bind("0.0.0.0:80"));
            let server = std::thread::spawn(bind).join().unwrap().unwrap().unwrap();
            server.set_nonblocking(true).unwrap();
            // Each datagram renews the flow's entry, so a stale one never runs out.
            until("a datagram in the pod", || send() > 0 && server.recv(&mut [0; 8]).is_ok());
        };
        host.call_with("ADD", "a", host_port(5353, "udp")).unwrap();
        await_flow("a");
        if !del_is_lost {
            host.call("DEL", "a").unwrap();
        }
        sh("ip netns delete a");
        send();
        assert_says(sh("conntrack -L -p udp"), &["src=10.9.0.2"]);
        host.call_with("ADD", "b", host_port(5353, "udp")).unwrap();
        await_flow("b");
        assert!(!sh("conntrack -L -p udp").contains("src=10.9.0.2"));
    }
}

#[test]
fn pods_added_at_once_get_distinct_addresses() {
    let host = bridged(new(), "1.1.0", &[]);
    sh("for i in $(seq 10); do ip netns add pod$i; done");
    let adds: Vec<_> = (1..=10).map(|i| host.start("ADD", &format!("pod{i}"), Value::Null)).collect();
    let addresses: BTreeSet<_> =
        adds.into_iter().map(|add| finish(add).unwrap()["ips"][0]["address"].to_string()).collect();
    assert_eq!((addresses.len(), leases().len()), (10, 10));
}
