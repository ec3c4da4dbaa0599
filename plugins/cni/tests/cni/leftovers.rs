//! Which of the things on the host DEL and GC take to be an attachment's.

use std::net::UdpSocket;

use serde_json::{Value, json};

use crate::host::*;
use crate::reference::new;
use crate::site::*;

const BACKENDS: [&str; 2] = ["iptables", "nftables"];

fn chain(backend: &str) -> Vec<Value> {
    let limits = json!({"type": "bandwidth", "egressRate": 8_000_000, "egressBurst": 80_000});
    vec![bridge(json!({"ipMasq": true, "ipMasqBackend": backend})), portmap(json!({"backend": backend})), limits]
}

fn without_ports(mut plugins: Vec<Value>) -> Vec<Value> {
    plugins[1]["runtimeConfig"] = json!({});
    plugins
}

fn devices() -> usize {
    sh("ip -o link show type ifb | grep bwp || true").lines().count()
}

#[test]
fn gc_frees_a_lease_together_with_what_the_reference_made_for_its_owner() {
    for backend in BACKENDS {
        let _site = site();
        let [ours, reference] = [OURS.into(), new()].map(|folder| Runtime::new(folder, &chain(backend)));
        reference.add("a").and(reference.add("b")).unwrap();
        sh("ip -n a link del eth0; ip netns delete a");
        ours.gc(&["b"]).unwrap();
        assert!(!remains().contains("10.9.0.2") && !remains().contains("fd00:9::2"), "{}", remains());
        assert_eq!((reach("out", "192.0.2.1:8080", "b").as_deref(), devices()), (Some("192.0.2.2"), 1));
        sh("ip -n b link del eth0");
        ours.gc(&[]).unwrap();
        assert_eq!(remains(), "", "{backend}");
    }
}

#[test]
fn gc_ends_the_udp_flows_that_a_host_port_sent_to_the_freed_address() {
    for folder in [OURS.into(), new()] {
        let _site = site();
        Runtime::new(folder, &chain("nftables")).add("a").unwrap();
        for address in ["192.0.2.1:8080", "[2001:db8::1]:8080"] {
            assert!(reach("out", address, "a").is_some());
        }
        UdpSocket::bind("0.0.0.0:0").unwrap().send_to(b"?", "192.0.2.2:8080").unwrap();
        let flows = || sh("conntrack -L -p udp -f ipv4; conntrack -L -p udp -f ipv6");
        assert_says(flows(), &["src=10.9.0.2", "src=fd00:9::2"]);
        Runtime::new(OURS, &chain("nftables")).gc(&[]).unwrap();
        assert!(!flows().contains("src=10.9.0.2") && !flows().contains("src=fd00:9::2"), "{}", flows());
        assert_says(flows(), &["dst=192.0.2.2"]);
    }
}

#[test]
fn a_del_that_is_told_neither_ports_nor_result_still_leaves_no_rule_for_the_address() {
    for backend in BACKENDS {
        let _site = site();
        Runtime::new(new(), &chain(backend)).add("a").unwrap();
        Runtime::new(OURS, &without_ports(chain(backend))).del("a").unwrap();
        assert_eq!(remains(), "", "{backend}");
    }
}

#[test]
fn del_of_a_second_interface_leaves_what_the_first_has() {
    for (folder, backend) in [(OURS.into(), "nftables"), (new(), "nftables"), (new(), "iptables")] {
        let _site = site();
        Runtime::new(&folder, &chain(backend)).add("a").unwrap();
        let rules = || pod_rules().lines().map(|it| it.split(" counter ").next().unwrap().to_owned()).collect();
        let before: Vec<String> = rules();
        for network in ["net", "other"] {
            let named = chain(backend).into_iter().map(|it| merged(it, json!({"name": network})));
            let mut plugins = without_ports(named.collect());
            plugins[0]["ipam"]["routes"] = json!([]);
            plugins[0]["ipam"]["ranges"] = json!([[{"subnet": "10.8.0.0/24"}]]);
            plugins[0]["bridge"] = json!("cni1");
            let second = Runtime { ifname: "net1", ..Runtime::new(OURS, &plugins) };
            let result = Runtime { plugins: plugins[..2].into(), ..second.clone() }.add("a").unwrap();
            if network == "net" { second.del_with("a", &result) } else { second.del("a") }.unwrap();
            assert_eq!((&rules(), devices()), (&before, 1), "{folder:?} {backend} {network}");
        }
        assert_eq!(reach("out", "192.0.2.1:8080", "a").unwrap(), "192.0.2.2");
    }
}
