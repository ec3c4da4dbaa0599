//! The bundled plugins and the reference ones, on the same configurations.

use std::path::Path;

use serde_json::{Value, json};

use crate::host::*;
use crate::reference::new;
use crate::site::*;

/// A client, what it calls, the server, and the source that the server must see.
type Probe<'a> = (&'a str, &'a str, &'a str, Option<&'a str>);

fn listing(command: &str) -> Vec<Value> {
    serde_json::from_str(&sh(command)).unwrap()
}

fn picked(from: &Value, pointers: &str) -> String {
    let found = pointers.split_whitespace().filter_map(|it| Some(format!("{it}={}", from.pointer(it)?)));
    found.collect::<Vec<_>>().join(" ")
}

/// A line for each fact, with what is random named after its place.
fn observe(results: &[Value]) -> Vec<String> {
    let mut facts = Vec::new();
    let mut random = Vec::new();
    // A reference bridge that is no gateway borrows a port's Ethernet address, and ours never does.
    let borrows = results.iter().all(|it| it.get("ips").or(it.get("ip4")).is_none());
    for mut result in results.iter().cloned() {
        // The reference prints this at some versions.
        result.as_object_mut().unwrap().retain(|name, value| name != "dns" || *value != json!({}));
        facts.push(result.to_string());
    }
    for namespace in ["host", "a", "b"] {
        for (position, link) in listing(&format!("ip -n {namespace} -d -j address")).iter().enumerate() {
            let name = link["ifname"].as_str().unwrap();
            let mac = link["address"].as_str().unwrap();
            random.extend(name.starts_with("veth").then(|| (name.to_owned(), format!("veth-{position}"))));
            let owner = if borrows { namespace.into() } else { format!("{namespace}-{position}") };
            random.extend((!mac.starts_with("02:00:00")).then(|| (mac.to_owned(), owner)));
            let own = "/ifname /address /mtu /master /txqlen /linkinfo/info_kind /linkinfo/info_data/mode \
                /linkinfo/info_data/bcqueuelen /linkinfo/info_slave_data/hairpin /linkinfo/info_slave_data/isolated";
            let flags = ["UP", "PROMISC", "ALLMULTI"].map(|it| link["flags"].as_array().unwrap().contains(&json!(it)));
            // On the host, the reference sets a queue length of zero, and ours keep the kernel's default.
            let own = if namespace == "host" { own.replace("/txqlen", "") } else { own.into() };
            facts.push(format!("{namespace} link {} {flags:?}", picked(link, &own)));
            let addresses = link["addr_info"].as_array().unwrap().iter().filter(|it| it["scope"] != "link");
            facts.extend(
                addresses.map(|it| format!("{namespace} {name} {}", picked(it, "/local /prefixlen /broadcast"))),
            );
        }
        let routes = sh(&format!("ip -n {namespace} route show table all"));
        let routes = routes.lines().filter(|it| !it.contains("table local") && !it.starts_with("fe80"));
        facts.extend(routes.map(|it| format!("{namespace} route {}", it.replace(" linkdown", ""))));
        let sysctls = "cd /proc/sys/net; grep -s . ipv4/ip_forward ipv6/conf/all/forwarding core/somaxconn \
            ipv4/conf/*/route_localnet ipv4/conf/*/arp_notify ipv4/conf/*/arp_filter ipv6/conf/*/accept_ra";
        facts.extend(
            sh(&format!("ip netns exec {namespace} sh -c '{sysctls}'")).lines().map(|it| format!("{namespace} {it}")),
        );
    }
    let queues = listing("tc -j qdisc").into_iter().filter(|it| it["kind"] == "tbf" || it["kind"] == "ingress");
    facts.extend(queues.map(|it| picked(&it, "/kind /dev /handle /options/rate /options/burst /options/lat")));
    facts.extend(lease_files().iter().map(|file| format!("{file:?}")));
    let named = |fact: String| random.iter().fold(fact, |fact, (value, name)| fact.replace(value, name));
    let mut facts: Vec<_> = facts.into_iter().map(named).collect();
    facts.sort();
    facts
}

/// Adds the pod `a` with all of the runtime's plugins and `b` with the first, probes, checks, and deletes them.
fn run(runtime: &Runtime, pods: &[&str], probes: &[Probe]) -> Vec<String> {
    let _site = site();
    let resolver = "# a note\nnameserver 10.9.0.53\ndomain shop\nsearch a b\nsearch c\noptions ndots:2\n";
    std::fs::write("/run/resolv.conf", resolver).unwrap();
    let who = runtime.folder.display();
    let of = |pod: &str| match pod {
        "a" => runtime.clone(),
        _ => Runtime { plugins: runtime.plugins[..1].into(), ..runtime.clone() },
    };
    let results: Vec<Value> =
        pods.iter().map(|pod| of(pod).add(pod).unwrap_or_else(|it| panic!("{who}: {it}"))).collect();
    let mut facts = observe(&results);
    for &(client, address, server, source) in probes {
        assert_eq!(reach(client, address, server).as_deref(), source, "{who}: from {client} to {address}");
    }
    for (pod, result) in pods.iter().zip(&results) {
        // Ours must also accept what the reference made, as after a takeover.
        if runtime.version >= "0.4.0" {
            let ours = Runtime { folder: OURS.into(), ..of(pod) };
            ours.check(pod, result).unwrap_or_else(|error| panic!("CHECK of what {who} made: {error}"));
        }
        (0..2).for_each(|_| of(pod).del(pod).unwrap());
    }
    assert!(runtime.folder != Path::new(OURS) || pod_rules().is_empty(), "{}", pod_rules());
    facts.extend(observe(&[]).into_iter().map(|fact| format!("after DEL: {fact}")));
    facts
}

fn compare_with(ours: Runtime, pods: &[&str], probes: &[Probe]) {
    let reference = run(&Runtime { folder: new(), ..ours.clone() }, pods, probes);
    let ours = run(&ours, pods, probes);
    let only =
        |these: &[String], those: &[String]| Vec::from_iter(these.iter().filter(|it| !those.contains(it)).cloned());
    let extra = only(&ours, &reference).join("\n");
    let missing = only(&reference, &ours).join("\n");
    assert!(ours == reference, "only ours:\n{extra}\nonly the reference's:\n{missing}");
}

fn compare(plugins: &[Value], probes: &[Probe]) {
    compare_with(Runtime::new(OURS, plugins), &["a", "b"], probes);
}

#[test]
fn a_bridge_with_masquerade_and_host_ports() {
    compare(
        &[bridge(json!({"ipMasq": true, "hairpinMode": true, "mtu": 1400})), portmap(json!({}))],
        &[
            ("b", "10.9.0.2:80", "a", Some("10.9.0.3")),
            ("b", "[fd00:9::2]:80", "a", Some("fd00:9::3")),
            ("a", "192.0.2.2:80", "out", Some("192.0.2.1")),
            ("a", "[2001:db8::2]:80", "out", Some("2001:db8::1")),
            ("out", "192.0.2.1:8080", "a", Some("192.0.2.2")),
            ("out", "[2001:db8::1]:8080", "a", Some("2001:db8::2")),
            ("host", "192.0.2.1:8080", "a", Some("192.0.2.1")),
            ("host", "[2001:db8::1]:8080", "a", Some("2001:db8::1")),
            ("host", "127.0.0.1:8080", "a", Some("10.9.0.1")),
            ("a", "192.0.2.1:8080", "a", Some("10.9.0.1")),
            ("a", "[2001:db8::1]:8080", "a", Some("fd00:9::1")),
            ("b", "192.0.2.1:8080", "a", Some("10.9.0.1")),
            ("b", "192.0.2.2:8080", "a", None),
            ("out", "192.0.2.1:8081", "a", None),
        ],
    );
}

#[test]
fn host_ports_on_one_address_with_all_or_nothing_masqueraded() {
    let ports =
        ["tcp", "udp"].map(|it| json!({"HostPort": 8080, "ContainerPort": 80, "Protocol": it, "HostIP": "192.0.2.1"}));
    compare(
        &[
            bridge(json!({"hairpinMode": true})),
            portmap(json!({"masqAll": true, "runtimeConfig": {"portMappings": ports}})),
        ],
        &[
            ("out", "192.0.2.1:8080", "a", Some("10.9.0.1")),
            ("out", "10.9.0.1:8080", "a", None),
            ("out", "[2001:db8::1]:8080", "a", None),
            ("a", "192.0.2.2:80", "out", Some("10.9.0.2")),
        ],
    );
    compare(
        &[bridge(json!({})), portmap(json!({"snat": false}))],
        &[("out", "192.0.2.1:8080", "a", Some("192.0.2.2"))],
    );
}

#[test]
fn a_bridge_at_every_older_version() {
    for version in ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0"] {
        let plugins = [bridge(json!({"dns": {"nameservers": ["10.9.0.1"]}}))];
        compare_with(Runtime { version, ..Runtime::new(OURS, &plugins) }, &["a"], &[]);
    }
}

#[test]
fn a_bridges_other_fields() {
    let ipam = json!({"type": "host-local", "dataDir": "/run/leases", "subnet": "10.9.0.0/24", "gateway": "10.9.0.254",
        "rangeStart": "10.9.0.10", "rangeEnd": "10.9.0.20", "resolvConf": "/run/resolv.conf",
        "routes": [{"dst": "198.51.100.0/24", "gw": "10.9.0.9", "priority": 7, "table": 100}]});
    compare(
        &[json!({"type": "bridge", "bridge": "br7", "isDefaultGateway": true, "promiscMode": true,
            "portIsolation": true, "ipam": ipam})],
        &[("a", "192.0.2.2:80", "out", Some("10.9.0.10")), ("a", "10.9.0.11:80", "b", None)],
    );
    compare(&[json!({"type": "bridge", "ipam": {}})], &[]);
    compare(&[json!({"type": "bridge", "disableContainerInterface": true})], &[]);
    let chosen = json!({"enabledad": true, "runtimeConfig": {"mac": "02:00:00:00:00:07", "ips": ["10.9.0.77/24"],
        "ipRanges": [[{"subnet": "fd00:8::/64"}]]}, "args": {"cni": {"ips": ["fd00:9::77"]}}});
    compare_with(Runtime::new(OURS, &[bridge(chosen)]), &["a"], &[("host", "[fd00:9::77]:80", "a", Some("fd00:9::1"))]);
}

#[test]
fn static_addresses_from_each_source() {
    let ipam = json!({"type": "static", "addresses": [{"address": "10.9.0.5/24", "gateway": "10.9.0.1"}],
        "routes": [{"dst": "0.0.0.0/0"}], "dns": {"domain": "shop", "search": ["shop"]}});
    let args = "IgnoreUnknown=1;IP=fd00:9::5/64;GATEWAY=fd00:9::9;MAC=02:00:00:00:00:05";
    let runtime = Runtime { args, ..Runtime::new(OURS, &[bridge(json!({"ipam": ipam}))]) };
    compare_with(runtime, &["a"], &[("host", "[fd00:9::5]:80", "a", Some("fd00:9::9"))]);
    let plugins = [bridge(json!({"ipam": ipam, "runtimeConfig": {"ips": ["10.9.0.6/24"]}}))];
    compare_with(Runtime::new(OURS, &plugins), &["a"], &[("out", "10.9.0.6:80", "a", Some("192.0.2.2"))]);
}

#[test]
fn loopback_is_brought_up_and_down() {
    let runtime = Runtime::new(OURS, &[json!({"type": "loopback"})]);
    compare_with(runtime.clone(), &["a"], &[("a", "127.0.0.1:80", "a", Some("127.0.0.1"))]);
    // containerd asks at this version, where the reference leaves out the family that the specification wants.
    let _site = site();
    let result = Runtime { version: "0.3.1", ..runtime }.add("a").unwrap();
    assert_eq!(result["ips"][0], json!({"address": "127.0.0.1/8", "interface": 0, "version": "4"}));
}

#[test]
fn a_bridge_after_loopback_reports_only_its_own_addresses() {
    let runtime = Runtime::new(OURS, &[json!({"type": "loopback"}), bridge(json!({}))]);
    compare_with(runtime, &["a"], &[("host", "10.9.0.2:80", "a", Some("10.9.0.1"))]);
}

#[test]
fn ptp_with_masquerade_and_host_ports() {
    compare(
        &[json!({"type": "ptp", "ipMasq": true, "mtu": 1300, "ipam": host_local()}), portmap(json!({}))],
        &[
            ("b", "10.9.0.2:80", "a", Some("10.9.0.3")),
            ("b", "[fd00:9::2]:80", "a", Some("fd00:9::3")),
            ("a", "192.0.2.2:80", "out", Some("192.0.2.1")),
            ("out", "[2001:db8::1]:8080", "a", Some("2001:db8::2")),
            ("host", "127.0.0.1:8080", "a", Some("10.9.0.1")),
            ("a", "192.0.2.1:8080", "a", Some("10.9.0.1")),
        ],
    );
}

#[test]
fn macvlan_in_two_modes() {
    let ipam = json!({"type": "host-local", "dataDir": "/run/leases", "ranges": [
        [{"subnet": "192.0.2.0/24", "rangeStart": "192.0.2.10"}],
        [{"subnet": "2001:db8::/64", "rangeStart": "2001:db8::10"}]]});
    let outside = ("a", "[2001:db8::2]:80", "out", Some("2001:db8::10"));
    compare(&[json!({"type": "macvlan", "ipam": ipam})], &[outside, ("b", "192.0.2.10:80", "a", Some("192.0.2.11"))]);
    compare(
        &[json!({"type": "macvlan", "master": "up0", "mode": "private", "mtu": 1400,
                "bcqueuelen": 2000, "ipam": ipam})],
        &[outside, ("b", "192.0.2.10:80", "a", None)],
    );
}

#[test]
fn tuning_and_bandwidth() {
    let tuning = json!({"type": "tuning", "dataDir": "/run/tuning", "mac": "02:00:00:00:00:09", "mtu": 1300,
        "promisc": true, "allmulti": true, "txQLen": 77, "args": {"cni": {"mtu": 1350}},
        "sysctl": {"net.core.somaxconn": "500", "net.ipv4.conf.IFNAME.arp_filter": "1"}});
    let limits =
        json!({"ingressRate": 8_000_000, "ingressBurst": 800_000, "egressRate": 16_000_000, "egressBurst": 1_600_000});
    compare(
        &[bridge(json!({})), tuning, json!({"type": "bandwidth", "runtimeConfig": {"bandwidth": limits}})],
        &[("a", "192.0.2.2:80", "out", Some("10.9.0.2"))],
    );
}
