//! What the bundled plugins do beyond what can be compared with the reference ones.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::host::*;
use crate::reference::{new, tools};
use crate::site::*;

#[test]
fn the_burst_that_containerd_sends_and_a_rate_beyond_32_bits_are_taken() {
    let _site = site();
    let limits = json!({"IngressRate": 1000, "IngressBurst": u32::MAX,
        "EgressRate": 80_000_000_000_u64, "EgressBurst": u32::MAX});
    let ours =
        Runtime::new(OURS, &[bridge(json!({})), json!({"type": "bandwidth", "runtimeConfig": {"bandwidth": limits}})]);
    ours.check("a", &ours.add("a").unwrap()).unwrap();
    assert_says(sh("tc qdisc"), &["rate 1Kbit", "rate 80Gbit"]);
    assert_eq!(reach("a", "10.9.0.1:80", "host").unwrap(), "10.9.0.2");
}

#[test]
fn a_routes_metrics_and_scope_are_applied() {
    let _site = site();
    let routes =
        json!([{"dst": "198.51.100.0/24", "mtu": 1300, "advmss": 1200}, {"dst": "203.0.113.0/24", "scope": 253}]);
    Runtime::new(OURS, &[bridge(json!({"ipam": merged(host_local(), json!({"routes": routes}))}))]).add("a").unwrap();
    assert_says(
        sh("ip -n a route"),
        &["via 10.9.0.1 dev eth0 mtu 1300 advmss 1200", "203.0.113.0/24 dev eth0 scope link"],
    );
}

#[test]
fn a_pod_that_changes_its_ethernet_address_is_cut_off() {
    let _site = site();
    Runtime::new(OURS, &[bridge(json!({"macspoofchk": true}))]).add("a").unwrap();
    assert!(reach("a", "10.9.0.1:80", "host").is_some());
    sh("ip -n a link set eth0 address 02:00:00:00:00:01; ip neigh flush all");
    assert_eq!(reach("a", "10.9.0.1:80", "host"), None);
    sh("nft flush chain bridge holdfast_cni spoof_check; ip -n a neigh flush all");
    assert!(reach("a", "10.9.0.1:80", "host").is_some());
}

#[test]
fn traffic_is_limited_in_both_directions() {
    let _site = site();
    Runtime::new(OURS, &everything()).add("a").unwrap();
    let server = inside("a", || TcpListener::bind("0.0.0.0:80").unwrap());
    let host = TcpStream::connect("10.9.0.2:80").unwrap();
    let (pod, _) = server.accept().unwrap();
    for (mut from, mut to) in [(&host, &pod), (&pod, &host)] {
        let start = Instant::now();
        std::thread::scope(|scope| {
            scope.spawn(move || from.write_all(&vec![0; 500_000]).unwrap());
            to.read_exact(&mut vec![0; 500_000]).unwrap();
        });
        assert!(start.elapsed() > Duration::from_millis(450), "{:?}", start.elapsed());
    }
}

#[test]
fn check_notices_each_thing_that_is_lost() {
    for (damage, complaint) in [
        ("ip -n a address del 10.9.0.2/24 dev eth0", "lacks the address 10.9.0.2/24"),
        ("ip -n a route del default", "route to 0.0.0.0/0"),
        ("ip -n a link set eth0 address 02:00:00:00:00:01", "Ethernet address"),
        ("ip link set $veth nomaster", "not a port of cni0"),
        ("rm /run/leases/net/fd00:9::2", "no lease on its address fd00:9::2"),
        ("nft flush chain ip6 holdfast_cni pods_postrouting", "pods_postrouting"),
        ("nft flush chain ip holdfast_cni hostports_output", "hostports_output"),
        ("ip -n a link set eth0 txqueuelen 8", "txQLen"),
        ("ip netns exec a sh -c 'echo 8 >/proc/sys/net/core/somaxconn'", "somaxconn"),
        ("tc qdisc del dev $veth root", "ingress limit"),
        ("tc qdisc del dev $veth ingress", "egress limit"),
    ] {
        let _site = site();
        let ours = Runtime::new(OURS, &everything());
        let result = ours.add("a").unwrap();
        ours.check("a", &result).unwrap();
        sh(&format!("veth={}; {damage}", result["interfaces"][1]["name"]));
        assert_says(ours.check("a", &result).unwrap_err(), &[complaint]);
    }
}

#[test]
fn gc_and_a_del_with_no_namespace_each_leave_nothing() {
    let _site = site();
    let ours = Runtime::new(OURS, &everything());
    ours.status().unwrap();
    let kept = ours.add("a").unwrap();
    ours.add("b").unwrap();
    sh("ip -n b link del eth0; ip netns delete b");
    let elsewhere = Vec::from_iter(everything().into_iter().map(|it| merged(it, json!({"name": "other"}))));
    Runtime::new(OURS, &elsewhere).gc(&[]).and(ours.gc(&["a"])).unwrap();
    ours.check("a", &kept).unwrap();
    assert!(!remains().contains("10.9.0.3"), "{}", remains());
    // The namespace lives on, and the runtime has lost its name.
    let _held = inside("a", || UdpSocket::bind("0.0.0.0:0").unwrap());
    sh("ip netns delete a");
    ours.del("a").unwrap();
    assert_eq!(remains(), "");
}

#[test]
fn a_failed_add_takes_nothing_and_the_hosts_own_namespace_is_refused() {
    let _site = site();
    let unreachable = merged(host_local(), json!({"routes": [{"dst": "198.51.100.0/24", "gw": "203.0.113.1"}]}));
    for kind in ["bridge", "ptp", "macvlan"] {
        let ours = Runtime::new(OURS, &[json!({"type": kind, "ipam": unreachable})]);
        assert_says(ours.add("a").unwrap_err(), &["route to 198.51.100.0/24 via 203.0.113.1"]);
        assert_eq!((remains(), sh("ip -n a -o link | grep -vc lo: || true")), ("".into(), "0\n".into()), "{kind}");
    }
    sh("ip link add eth0 type veth peer name other");
    let ours = Runtime::new(OURS, &[bridge(json!({}))]);
    assert_eq!(ours.add("host").unwrap_err()["code"], 8);
    ours.del("host").unwrap();
    assert_says(sh("ip link"), &["eth0@other"]);
}

#[test]
fn a_bridges_address_is_replaced_only_by_force() {
    let _site = site();
    sh("ip link add cni0 type bridge; ip address add 10.8.0.1/24 dev cni0");
    assert_says(Runtime::new(OURS, &[bridge(json!({}))]).add("a").unwrap_err(), &["10.8.0.1/24", "forceAddress"]);
    Runtime::new(OURS, &[bridge(json!({"forceAddress": true}))]).add("a").unwrap();
    assert_eq!(sh("ip -4 -br address show cni0 | grep -o '10[.].*' | xargs"), "10.9.0.1/24\n");
}

#[test]
fn a_macvlans_master_can_be_in_the_pod_and_a_duplicate_address_is_refused() {
    let _site = site();
    let with = |address| json!({"type": "macvlan", "ipam": {"type": "static", "addresses": [{"address": address}]}});
    assert_says(Runtime::new(OURS, &[with("2001:db8::2/64")]).add("b").unwrap_err(), &["another host", "2001:db8::2"]);
    sh("ip link set up0 netns a; ip -n a link set up0 up");
    let inner = merged(with("192.0.2.7/24"), json!({"master": "up0", "linkInContainer": true}));
    Runtime::new(OURS, &[inner]).add("a").unwrap();
    assert_eq!(reach("a", "192.0.2.2:80", "out").unwrap(), "192.0.2.7");
}

#[test]
fn tuning_obeys_the_allowlist_and_restores_what_either_plugin_changed() {
    let _site = site();
    let result = Runtime::new(OURS, &[bridge(json!({}))]).add("a").unwrap();
    let link = || sh("ip -n a link show eth0");
    let before = link();
    let previous = json!({"prevResult": result});
    let tuning = json!({"type": "tuning", "dataDir": "/run/tuning", "mtu": 1300, "promisc": true,
        "mac": "02:00:00:00:00:09"});
    let [ours, reference] = [OURS.into(), new()].map(|folder| Runtime::new(folder, std::slice::from_ref(&tuning)));
    for (first, second) in [(&ours, &ours), (&ours, &reference), (&reference, &ours)] {
        finish(first.start("ADD", "a", &tuning, previous.clone())).unwrap();
        assert_says(link(), &["mtu 1300", "PROMISC"]);
        second.del("a").unwrap();
        assert_eq!(link(), before);
    }
    sh("mount -t tmpfs tmpfs /etc; mkdir -p /etc/cni/tuning
        echo '^net[.]core[.]so.*$' >/etc/cni/tuning/allowlist.conf");
    let set = |name: &str| {
        finish(ours.start("ADD", "a", &json!({"type": "tuning", "sysctl": {name: "1"}}), previous.clone()))
    };
    set("net.core.somaxconn").unwrap();
    assert_says(set("net.ipv4.ip_forward").unwrap_err(), &["net.ipv4.ip_forward", "not allowed"]);
}

#[test]
fn tunings_del_restores_the_rest_where_one_thing_is_refused() {
    let _site = site();
    let tuning = json!({"type": "tuning", "dataDir": "/run/tuning", "mtu": 1300, "txQLen": 7, "promisc": true});
    let chain = Runtime::new(OURS, &[json!({"type": "macvlan"}), tuning.clone()]);
    chain.add("a").unwrap();
    sh("ip link set up0 mtu 1400");
    Runtime::new(OURS, &[tuning]).del("a").unwrap();
    assert_says(sh("ip -d -n a link show eth0"), &["mtu 1300", "qlen 1000", "promiscuity 0"]);
    assert_eq!(remains(), "");
}

#[test]
fn a_bridge_that_does_not_filter_vlans_is_given_no_pod_that_needs_one() {
    let _site = site();
    sh("ip link add cni0 type bridge");
    assert_says(Runtime::new(OURS, &[bridge(json!({"vlan": 5}))]).add("a").unwrap_err(), &["vlan_filtering off"]);
    assert_eq!(remains(), "");
}

#[test]
fn a_field_that_is_not_honoured_or_makes_no_sense_is_refused_by_name() {
    let _site = site();
    let port = |it: Value| portmap(json!({"runtimeConfig": {"portMappings": [it]}}));
    let ipam = |more| bridge(json!({"ipam": merged(host_local(), more)}));
    let cases = [
        (bridge(json!({"vlan": 4095})), 7, "vlan: 4095"),
        (bridge(json!({"vlanTrunk": [{"id": 0}]})), 7, "vlanTrunk[0].id"),
        (bridge(json!({"vlanTrunk": [{"maxID": 5}]})), 7, "vlanTrunk[0].minID"),
        (bridge(json!({"vlanTrunk": [{"minID": 6, "maxID": 5}]})), 7, "vlanTrunk[0].minID"),
        (bridge(json!({"vlan": 100, "bridge": "twelve-chars"})), 7, "too long"),
        (bridge(json!({"ipMasqBackend": "ebtables"})), 7, "ipMasqBackend"),
        (bridge(json!({"mtu": -1})), 7, "mtu"),
        (bridge(json!({"bridge": "x".repeat(70_000)})), 7, "bridge: "),
        (bridge(json!({"name": "../up"})), 7, "name: "),
        (ipam(json!({"type": "bridge"})), 7, "ipam.type"),
        (ipam(json!({"type": "../bin/one"})), 7, "ipam.type"),
        (portmap(json!({"backend": "ebtables"})), 7, "backend"),
        (portmap(json!({"conditionsV4": ["-s", "192.0.2.2"]})), 2, "conditionsV4"),
        (port(json!({"hostPort": 65536, "containerPort": 80})), 7, "portMappings[0].hostPort"),
        (port(json!({"hostPort": 1, "containerPort": 80, "protocol": "gre"})), 7, "protocol"),
        (json!({"type": "ptp"}), 7, "ipam.type: missing"),
        (json!({"type": "macvlan", "mode": "source"}), 7, "mode"),
        (json!({"type": "macvlan", "mtu": 9000}), 7, "mtu"),
        (json!({"type": "tuning", "sysctl": {"nets.core.somaxconn": "1"}}), 7, "nets.core.somaxconn"),
        (json!({"type": "bandwidth", "egressRate": 800}), 7, "egressBurst"),
    ];
    for (plugin, code, field) in cases {
        let error = Runtime::new(OURS, &[plugin]).add("a").unwrap_err();
        assert_says(&error["msg"], &[field]);
        assert_eq!(error["code"], code, "{field}");
    }
    assert_eq!(sh("ip -n a -o link | wc -l"), "1\n");
}

#[test]
fn cnitool_drives_every_verb() {
    let host = site();
    let mut plugins = everything();
    plugins[1] = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    host.write("10-net.conflist", json!({"cniVersion": "1.1.0", "name": "net", "plugins": plugins}));
    // cnitool keeps its results there.
    sh("mount -t tmpfs tmpfs /var/lib");
    let ports = &portmap(json!({}))["runtimeConfig"];
    let program = tools().join("bin/cnitool");
    let setting = format!("NETCONFPATH=/run/net.d CNI_PATH={OURS} CAP_ARGS='{ports}'");
    let cnitool = |verb| sh(&format!("{setting} {} {verb} net /run/netns/a", program.display()));
    cnitool("status");
    for removal in ["del", "gc"] {
        assert_says(cnitool("add"), &["10.9.0.", "fd00:9::"]);
        assert_eq!(reach("out", "192.0.2.1:8080", "a").unwrap(), "192.0.2.2");
        cnitool("check");
        cnitool(removal);
        assert_eq!(remains(), "", "{removal}");
    }
}
