//! Host ports through the bundled portmap.

use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use serde_json::json;

use crate::host::*;
use crate::reference::new;
use crate::site::*;

#[test]
fn del_removes_what_the_reference_plugins_left_for_that_pod_alone() {
    for backend in ["iptables", "nftables"] {
        let _site = site();
        let chain = [bridge(json!({"ipMasq": true, "ipMasqBackend": backend})), portmap(json!({"backend": backend}))];
        let ours = Runtime::new(OURS, &chain);
        let reference = Runtime::new(new(), &chain);
        reference.add("a").and(reference.add("b")).unwrap();
        assert_says(pod_rules(), &["10.9.0.2:80", "[fd00:9::2]:80"]);
        ours.del("a").unwrap();
        assert!(!pod_rules().contains("10.9.0.2") && !pod_rules().contains("fd00:9::2"), "{}", pod_rules());
        assert_eq!(reach("out", "192.0.2.1:8080", "b").unwrap(), "192.0.2.2");
        ours.del("b").unwrap();
        assert_eq!(remains(), "", "{backend}");
    }
}

#[test]
fn a_udp_flow_follows_the_pod_that_takes_its_port_and_other_flows_stay() {
    for (address, del_is_lost) in [("192.0.2.1:8080", false), ("192.0.2.1:8080", true), ("[2001:db8::1]:8080", true)] {
        let _site = site();
        let ours = Runtime::new(OURS, &[bridge(json!({"ipMasq": true})), portmap(json!({}))]);
        let client = inside("out", || UdpSocket::bind("[::]:0").unwrap());
        let await_flow = |pod| {
            let server = inside(pod, || UdpSocket::bind("[::]:80").unwrap());
            server.set_nonblocking(true).unwrap();
            until("a datagram", || client.send_to(b"?", address).is_ok() && server.recv(&mut [0]).is_ok());
        };
        ours.add("a").unwrap();
        await_flow("a");
        UdpSocket::bind("0.0.0.0:0").unwrap().send_to(b"?", "192.0.2.2:8080").unwrap();
        if !del_is_lost {
            ours.del("a").unwrap();
            assert!(!sh("conntrack -L -p udp").contains("src=10.9.0.2"));
            client.send_to(b"?", address).unwrap();
        }
        ours.add("b").unwrap();
        await_flow("b");
        assert_says(sh("conntrack -L -p udp --orig-dst 192.0.2.2"), &["dport=8080"]);
    }
}

#[test]
fn a_pod_reaches_its_own_host_port_whether_or_not_bridged_packets_are_filtered() {
    for (filtered, mode) in [(0, json!({})), (1, json!({"promiscMode": true})), (1, json!({}))] {
        let _site = site();
        sh(&format!("echo {filtered} | tee /proc/sys/net/bridge/bridge-nf-call-ip*tables"));
        let ours = Runtime::new(OURS, &[bridge(mode), portmap(json!({}))]);
        ours.add("a").unwrap();
        assert_eq!(reach("a", "192.0.2.1:8080", "a").as_deref(), Some("10.9.0.1"), "{:?}", ours.plugins[0]);
    }
}

#[test]
fn a_pod_still_reaches_its_own_host_port_once_bridged_packets_come_to_be_filtered() {
    let _site = site();
    sh("echo 0 | tee /proc/sys/net/bridge/bridge-nf-call-ip*tables");
    Runtime::new(OURS, &[bridge(json!({})), portmap(json!({}))]).add("a").unwrap();
    sh("echo 1 | tee /proc/sys/net/bridge/bridge-nf-call-ip*tables");
    assert_eq!(reach("a", "192.0.2.1:8080", "a").unwrap(), "10.9.0.1");
}

#[test]
fn fields_that_choose_the_references_mechanism_or_that_it_ignores_change_nothing() {
    for mark in [json!({"markMasqBit": 13}), json!({"externalSetMarkChain": "KUBE-MARK-MASQ"})] {
        let _site = site();
        let ipam = merged(host_local(), json!({"gateway": "10.9.0.99", "name": "x", "dns": {"domain": "shop"}}));
        let first = bridge(json!({"ipMasq": true, "ipMasqBackend": "iptables", "addIf": "true", "ipam": ipam}));
        let second = portmap(merged(mark, json!({"backend": "iptables", "noSnat": true, "dns": {"domain": "shop"}})));
        Runtime::new(OURS, &[first, second]).add("a").unwrap();
        assert_eq!(reach("a", "192.0.2.1:8080", "a").unwrap(), "10.9.0.1");
        assert_eq!(reach("a", "192.0.2.2:80", "out").unwrap(), "192.0.2.1");
    }
}

#[test]
fn a_port_on_the_hosts_loopback_address_is_for_the_host_alone() {
    let _site = site();
    let ports = ["tcp", "udp", "sctp"]
        .map(|it| json!({"hostPort": 8080, "containerPort": 80, "protocol": it, "hostIP": "127.0.0.1"}));
    let ours = Runtime::new(OURS, &[bridge(json!({})), portmap(json!({"runtimeConfig": {"portMappings": ports}}))]);
    ours.add("a").unwrap();
    assert_eq!(reach("host", "127.0.0.1:8080", "a").unwrap(), "10.9.0.1");
    assert_says(pod_rules(), &["sctp dport 8080"]);
    sh("ip netns exec out sh -c 'echo 1 >/proc/sys/net/ipv4/conf/wire/route_localnet'");
    assert_eq!(reach("out", "127.0.0.1:8080", "a"), None);
}

#[test]
fn the_rules_survive_being_saved_and_restored_by_nft() {
    let _site = site();
    let ours = Runtime::new(OURS, &everything());
    let result = ours.add("a").unwrap();
    sh("nft list ruleset >/run/rules; nft flush ruleset; nft -f /run/rules");
    assert_eq!(reach("host", "127.0.0.1:8080", "a").unwrap(), "10.9.0.1");
    ours.check("a", &result).and(ours.del("a")).unwrap();
    assert_eq!(remains(), "");
}

#[test]
fn a_thousand_host_ports_come_and_go() {
    let _site = site();
    let port = |port| ["tcp", "udp"].map(|it| json!({"hostPort": port, "containerPort": 80, "protocol": it}));
    let ports = json!({"runtimeConfig": {"portMappings": Vec::from_iter((8000..8500).flat_map(port))}});
    let ours = Runtime::new(OURS, &[bridge(json!({})), portmap(ports)]);
    let result = ours.add("a").unwrap();
    assert_eq!(reach("out", "192.0.2.1:8499", "a").unwrap(), "192.0.2.2");
    ours.check("a", &result).and(ours.del("a")).unwrap();
    assert_eq!(remains(), "");
}

#[test]
fn a_host_port_opens_none_of_the_hosts_loopback_to_pods() {
    let _site = site();
    Runtime::new(OURS, &[bridge(json!({})), portmap(json!({}))]).add("a").unwrap();
    sh("ip netns exec a sh -c 'echo 1 >/proc/sys/net/ipv4/conf/eth0/route_localnet'");
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let to = server.local_addr().unwrap();
    let connects = || inside("a", || TcpStream::connect_timeout(&to, Duration::from_secs(2)).is_ok());
    assert!(!connects());
    TcpStream::connect(to).unwrap();
    sh("nft flush chain ip holdfast_cni localnet_guard");
    assert!(connects(), "only the rule should have been in the way");
}
