//! How the bundled plugins get into the plugin folder, and how the chain runs them.

use std::fs;

use holdfast_cni::{Readiness, check};
use serde_json::json;

use crate::host::*;
use crate::reference::{bridged, leases};
use crate::site::{bridge, reach};

fn stubs() -> String {
    sh("cd /run/bin; grep -lsxF '#!/run/bin/holdfast-cni' * | xargs")
}

#[test]
fn only_what_the_chain_needs_and_no_folder_has_is_added() {
    let mut host = Host::new();
    host.layout.bin_dirs.push("/run/more".into());
    sh("mkdir /run/more; cp /run/bin/one /run/more/portmap; cp /run/bin/one /run/bin/tuning");
    let plugins = [bridge(json!({})), json!({"type": "portmap"}), json!({"type": "tuning"})];
    host.select(json!({"cniVersion": "1.0.0", "name": "net", "plugins": plugins}));
    assert_eq!(stubs(), "bridge host-local loopback\n");
    host.call("ADD", "a").unwrap();
    assert_eq!(names(&host.calls()), ["ADD portmap", "ADD tuning"]);
}

#[test]
fn what_flannel_delegates_to_is_added() {
    for (delegate, linked) in
        [(json!({}), "bridge host-local loopback\n"), (json!({"type": "ptp"}), "host-local loopback ptp\n")]
    {
        let host = Host::new();
        sh("cp /run/bin/one /run/bin/flannel");
        host.select(
            json!({"cniVersion": "1.0.0", "name": "net", "plugins": [{"type": "flannel", "delegate": delegate}]}),
        );
        assert_eq!(stubs(), linked);
    }
}

#[test]
fn what_multus_delegates_to_is_added() {
    let host = Host::new();
    let delegates = json!([{"plugins": [{"type": "flannel"}, {"type": "portmap"}]}, {"type": "tuning"}]);
    host.write("00-multus.conf", json!({"name": "multus", "type": "multus", "delegates": delegates}));
    host.write("10-net.conflist", list("1.0.0", &["macvlan"]));
    assert!(matches!(host.prepare(), Readiness::SteppedAside { .. }));
    assert_eq!(stubs(), "bridge host-local loopback macvlan portmap tuning\n");
    sh(&format!("cmp {BINARY} /run/bin/holdfast-cni"));
}

#[test]
fn a_stub_gives_way_to_a_plugin_in_a_later_folder_and_someones_link_does_not() {
    let mut host = Host::new();
    host.layout.bin_dirs.push("/run/more".into());
    sh("mkdir /run/more; ln -s holdfast-cni /run/bin/bandwidth");
    let network = list("1.0.0", &["one", "tuning", "portmap", "bandwidth"]);
    host.select(network.clone());
    assert_eq!(stubs(), "loopback portmap tuning\n");
    sh("cd /run/more; cp ../bin/one tuning; cp ../bin/one bandwidth; echo half >portmap; cp ../bin/loopback .");
    host.select(network);
    assert_eq!(stubs(), "loopback portmap\n");
    host.call("ADD", "a").unwrap();
    assert_eq!(names(&host.calls()), ["ADD one", "ADD tuning"]);
}

#[test]
fn a_file_that_someone_else_put_there_is_never_replaced() {
    let host = Host::new();
    sh("cd /run/bin; echo half >bridge; ln -s /run/elsewhere loopback");
    host.write("10-net.conflist", list("1.0.0", &["bridge"]));
    assert_says(host.not_ready(), &["plugin bridge: no executable"]);
    assert_eq!((fs::read_to_string("/run/bin/bridge").unwrap(), stubs()), ("half\n".into(), "\n".into()));
}

#[test]
fn a_stub_is_the_plugin_until_an_installer_copies_its_own_onto_it() {
    let host = Host::running(list("1.0.0", &["one", "tuning"]));
    let call =
        r#"echo '{"cniVersion": "1.1.0", "name": "net", "mtu": "odd"}' | CNI_COMMAND=STATUS /run/bin/tuning || true"#;
    assert_says(sh(call), &["odd"]);
    sh(&format!("cp /run/bin/one /run/bin/tuning; cmp {BINARY} /run/bin/holdfast-cni"));
    host.select(list("1.0.0", &["one", "tuning"]));
    host.call("ADD", "a").unwrap();
    assert_eq!(names(&host.calls()), ["ADD one", "ADD tuning"]);
}

#[test]
fn the_chain_runs_its_own_plugins_without_starting_them() {
    let host = bridged("/run/empty", "1.1.0", &[json!({"type": "tuning", "sysctl": {"net.core.somaxconn": "9"}})]);
    // The links now lead to a program of our name that only fails.
    sh("cd /run/bin; mkdir /run/trap; cp /bin/false /run/trap/holdfast-cni
        for name in bridge host-local tuning; do ln -sf /run/trap/holdfast-cni $name; done
        touch /run/netns/host; mount --bind /proc/self/ns/net /run/netns/host");
    host.call("ADD", "a").unwrap();
    assert_eq!(reach("a", "10.9.0.1:80", "host").unwrap(), "10.9.0.2");
    assert!(check(&host.layout, "a").unwrap());
    // The library has been in the pod, and its caller has not.
    assert_says(sh("ip link"), &["cni0"]);
    host.call("DEL", "a").unwrap();
    assert!(leases().is_empty());
}

#[test]
fn a_refused_field_keeps_the_network_from_being_ready_at_any_version() {
    let host = Host::new();
    for version in ["0.3.1", "1.1.0"] {
        for (plugin, field) in [
            (json!({"type": "portmap", "conditionsV6": ["-s", "::1"]}), "conditionsV6: ["),
            (bridge(json!({"ipam": {"type": "host-local", "subnet": "10.9.0.0/31"}})), "ipam.subnet"),
        ] {
            host.write("10-net.conflist", json!({"cniVersion": version, "name": "net", "plugins": [plugin]}));
            assert_says(host.not_ready(), &[field]);
        }
    }
}

#[test]
fn an_ipam_plugin_that_is_not_ours_gets_every_verb_and_its_address_back_after_a_failure() {
    let host = Host::running(json!({"cniVersion": "1.1.0", "name": "net", "plugins": [
        {"type": "bridge", "ipam": {"type": "one", "its": "own"}}]}));
    assert_eq!(host.call("ADD", "a").unwrap()["dns"]["domain"], "one");
    assert!(check(&host.layout, "a").unwrap());
    host.collect(&["a"]).unwrap();
    host.call("DEL", "a").unwrap();
    let calls = host.calls();
    assert_eq!(names(&calls), ["ADD one", "CHECK one", "GC one", "DEL one"]);
    assert_eq!((&calls[0]["input"]["ipam"]["its"], &calls[0]["netns"]), (&json!("own"), &json!("/run/netns/a")));

    host.hook("one.ADD", "echo '{}'; exit");
    assert_says(host.call("ADD", "a").unwrap_err(), &["gave no address"]);
    // Once from the bridge's ADD, and once from the chain's undoing.
    assert_eq!(names(&host.calls()), ["ADD one", "DEL one", "DEL one"]);
}
