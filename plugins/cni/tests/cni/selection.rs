//! Which network is chosen, when it is ready, and when holdfast steps aside.

use std::fs;
use std::path::Path;

use holdfast_cni::Readiness;
use serde_json::{Value, json};

use crate::host::*;

fn ready(network: &str) -> Readiness {
    Readiness::Ready { network: network.into() }
}

fn single(name: &str, kind: &str) -> Value {
    json!({"cniVersion": "0.3.1", "name": name, "type": kind})
}

#[test]
fn the_first_file_is_chosen_as_the_runtime_would_choose_it() {
    let host = Host::new();
    assert_eq!(host.not_ready(), "no network configuration in /run/net.d");
    assert_eq!(sh("ls -A /run/net.d"), "");
    sh("cd /run/net.d; mkdir 01-folder.conf; touch 02-old.conf.bak");
    host.write("30-c.conflist", list("1.0.0", &["one"]));
    assert_eq!(host.prepare(), ready("net"));
    host.write("20-b.json", single("b", "two"));
    assert_eq!(host.prepare(), ready("b"));
    host.write("00-a.conf", single("a", "three"));
    assert_eq!(host.prepare(), ready("a"));
    assert_eq!(sh("cd /run/net.d; ls *holdfast*"), "!holdfast.conflist\n");
    host.call("ADD", "a").unwrap();
    assert_eq!(names(&host.calls()), ["ADD three"]);
}

#[test]
fn nothing_is_written_when_all_is_in_place_and_damage_is_repaired() {
    let host = Host::running(list("1.0.0", &["one"]));
    let installed = fs::read(LIST).unwrap();
    sh("mount -o remount,bind,ro /run");
    assert_eq!(host.prepare(), ready("net"));
    sh("mount -o remount,bind,rw /run; printf X | dd of=/run/bin/holdfast-cni bs=1 seek=99999 conv=notrunc");
    fs::write(LIST, "{").unwrap();
    assert_eq!(host.prepare(), ready("net"));
    assert_eq!(fs::read(LIST).unwrap(), installed);
    assert!(fs::read("/run/bin/holdfast-cni").unwrap() == fs::read(BINARY).unwrap());
}

#[test]
fn the_named_network_is_awaited_whatever_sorts_first() {
    let mut host = Host::new();
    host.layout.network = Some("net".into());
    host.write("01-other.conf", single("other", "three"));
    host.write("02-broken.conf", "{");
    assert_says(host.not_ready(), &["waiting for network net", "02-broken.conf: not JSON"]);
    assert_says(host.call("ADD", "a").unwrap_err(), &["waiting for network net"]);

    host.select(list("1.0.0", &["one"]));
    host.write("09-copy.conflist", list("1.0.0", &["one"]));
    assert_eq!(host.prepare(), ready("net"));
    host.call("ADD", "a").unwrap();
    assert_eq!(names(&host.calls()), ["ADD one"]);
    host.write("09-copy.conflist", list("1.0.0", &["two"]));
    assert_says(host.not_ready(), &["09-copy.conflist and /run/net.d/10-net.conflist disagree"]);
}

#[test]
fn a_half_written_file_stops_add_and_not_del() {
    let host = Host::running(list("1.0.0", &["one"]));
    host.write("10-net.conflist", r#"{"name": "net", "plug"#);
    host.write("20-next.conf", single("next", "two"));
    assert_says(host.not_ready(), &["10-net.conflist: not JSON"]);
    assert_eq!(host.call("ADD", "a").unwrap_err()["code"], 11);
    host.call("DEL", "adopted").unwrap();
    assert_eq!(names(&host.calls()), ["DEL one"]);
}

#[test]
fn a_pipe_in_the_folder_is_refused_and_not_waited_for() {
    let host = Host::new();
    sh("mkfifo /run/net.d/10-pipe.conf");
    assert_eq!(host.not_ready(), "/run/net.d/10-pipe.conf: not a regular file");
}

#[test]
fn the_network_is_ready_only_when_each_plugin_and_its_ipam_exist_speak_the_version_and_pass_status() {
    let host = Host::new();
    let mut network = list("1.1.0", &["one"]);
    network["plugins"][0]["ipam"] = json!({"type": "late"});
    host.write("10-net.conflist", network);
    assert_says(host.not_ready(), &["plugin late: no executable", "/run/bin"]);
    sh("cp /run/bin/one /run/bin/late");
    host.hook("late.VERSION", r#"echo '{"supportedVersions":["0.4.0","1.0.0"]}'; exit 0"#);
    assert_eq!(host.not_ready(), "network net: plugin late does not support version 1.1.0, only [0.4.0, 1.0.0]");
    host.hook("late.VERSION", "");
    host.hook("one.STATUS", r#"echo '{"code":50,"msg":"no addresses"}'; exit 1"#);
    assert_eq!(host.not_ready(), "network net: plugin one: STATUS: no addresses");
    host.hook("one.STATUS", "");
    assert_eq!(host.prepare(), ready("net"));
}

#[test]
fn the_highest_version_that_the_file_and_all_plugins_share_is_used() {
    let host = Host::new();
    let mut network = list("0.3.1", &["one", "two"]);
    network["cniVersions"] = json!(["1.1.0", "7.0.0", "0.4.0"]);
    host.hook("two.VERSION", r#"echo '{"supportedVersions":["0.3.1","0.4.0","1.0.0"]}'; exit 0"#);
    host.select(network);
    host.call("ADD", "a").unwrap();
    assert_eq!(host.calls()[0]["input"]["cniVersion"], "0.4.0");
}

#[test]
fn plugins_in_the_folder_named_after_the_network_are_appended() {
    let host = Host::new();
    sh("mkdir /run/net.d/net");
    host.write("net/1.conf", json!({"type": "two"}));
    let mut network = list("1.1.0", &["one"]);
    for (id, only_inline, calls) in [("a", false, &["ADD one", "ADD two"][..]), ("b", true, &["ADD one"])] {
        network["loadOnlyInlinedPlugins"] = json!(only_inline);
        host.select(network.clone());
        host.call("ADD", id).unwrap();
        assert_eq!(names(&host.calls()), calls);
    }
}

#[test]
fn the_list_asks_for_what_the_chain_declares_and_keeps_a_plugin_that_a_mesh_appended() {
    let host = Host::running(list("1.0.0", &["one"]));
    let read = || serde_json::from_slice::<Value>(&fs::read(LIST).unwrap()).unwrap();
    let mut edited = read();
    edited["plugins"].as_array_mut().unwrap().push(json!({"type": "mesh"}));
    fs::write(LIST, edited.to_string()).unwrap();
    host.select(json!({"name": "net", "plugins": [{"type": "two", "capabilities": {"ips": true}}]}));
    assert_eq!(read()["plugins"][1], json!({"type": "mesh"}));
    assert_eq!(
        read()["plugins"][0]["capabilities"],
        json!({"portMappings": true, "bandwidth": true, "dns": true, "cgroupPath": true, "ips": true,
            "io.kubernetes.cri.pod-annotations": true})
    );
}

#[test]
fn holdfast_steps_aside_for_cilium_and_multus_and_returns_when_they_leave() {
    let host = Host::running(list("1.0.0", &["one"]));
    for (kind, owner) in [("cilium-cni", "Cilium"), ("multus", "Multus"), ("multus-shim", "Multus")] {
        host.write("05-owner.conf", single("owner", kind));
        let Readiness::SteppedAside { reason } = host.prepare() else { panic!("{kind} was not noticed") };
        assert_says(reason, &[owner, "05-owner.conf"]);
        assert!(!Path::new(LIST).exists());
        fs::remove_file("/run/net.d/05-owner.conf").unwrap();
        assert_eq!(host.prepare(), ready("net"));
        assert!(Path::new(LIST).exists());
    }
}

#[test]
fn holdfast_does_not_fight_a_cilium_that_renames_its_list() {
    let mut host = Host::running(list("1.0.0", &["one"]));
    host.layout.network = Some("net".into());
    host.write("05-cilium.conf", single("cilium", "cilium-cni"));
    assert_eq!(host.prepare(), ready("net"));
    fs::rename(LIST, format!("{LIST}.cilium_bak")).unwrap();
    assert_says(host.not_ready(), &["network net is wanted, but Cilium"]);
    assert!(!Path::new(LIST).exists());
}

#[test]
fn a_read_only_root_leaves_cni_to_the_runtime_or_to_the_binary_that_is_there() {
    let mut host = Host::new();
    host.write("10-net.conflist", list("1.0.0", &["one"]));
    sh("mount -o remount,bind,ro /run");
    assert!(matches!(host.prepare(), Readiness::SteppedAside { reason } if reason.contains("Read-only")));
    host.layout.network = Some("net".into());
    assert_says(host.not_ready(), &["Read-only"]);

    sh("mount -o remount,bind,rw /run");
    assert_eq!(host.prepare(), ready("net"));
    sh("echo older >>/run/bin/holdfast-cni; mount -o remount,bind,ro /run");
    assert_eq!(host.prepare(), ready("net"));
}
