//! Real chains of the reference plugins.

use std::collections::BTreeSet;
use std::env::var_os;
use std::net::TcpListener;
use std::path::{Path, PathBuf};

use holdfast_cni::check;
use serde_json::{Value, json};

use crate::host::*;

/// Debian 12's, which speak up to 1.0.0.
const OLD: &str = "/usr/lib/cni";

/// Those that speak 1.1.0.
fn new() -> PathBuf {
    let default = || Path::new(&var_os("HOME").unwrap()).join(".cache/holdfast");
    var_os("HOLDFAST_TOOLS").map_or_else(default, PathBuf::from).join("containerd-2/usr/lib/cni")
}

fn bridged(plugins: impl Into<PathBuf>, version: &str, then: &[Value]) -> Host {
    let mut host = Host::new();
    host.layout.bin_dirs.push(plugins.into());
    let bridge = json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "ipam": {"type": "host-local",
        "dataDir": "/run/leases", "subnet": "10.9.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}});
    host.select(json!({"cniVersion": version, "name": "net", "plugins": ([&[bridge], then].concat())}));
    host
}

fn leases() -> Vec<String> {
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

#[test]
fn no_host_port_rule_points_at_a_pod_whose_del_was_lost() {
    let host = bridged(new(), "1.1.0", &[json!({"type": "portmap", "capabilities": {"portMappings": true}})]);
    let port = json!({"runtimeConfig": {"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]}});
    host.call_with("ADD", "a", port.clone()).unwrap();
    sh("ip netns delete a; ip netns add b");
    host.backdate("a");
    host.call_with("ADD", "b", port).unwrap();
    assert_says(sh("iptables-save -t nat"), &["10.9.0.2:80", "10.9.0.3:80"]);
    host.collect(&["b"]).unwrap();
    let rules = sh("iptables-save -t nat");
    assert!(!rules.contains("10.9.0.2") && rules.contains("10.9.0.3:80"), "{rules}");
    assert_eq!(leases(), ["10.9.0.3"]);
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
