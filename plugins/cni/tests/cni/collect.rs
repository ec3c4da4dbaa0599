//! Freeing what is gone, and nothing else.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::host::*;

fn valid(ids: &[&str]) -> Value {
    ids.iter().map(|id| json!({"containerID": id, "ifname": "eth0"})).collect()
}

#[test]
fn a_sandbox_that_is_gone_is_deleted_and_live_starting_and_adopted_ones_are_valid() {
    let host = Host::running(list("1.1.0", &["one", "two"]));
    for id in ["gone", "live", "starting"] {
        host.call("ADD", id).unwrap();
    }
    host.backdate("gone");
    host.backdate("live");
    host.calls();
    host.collect(&["live", "adopted"]).unwrap();
    let calls = host.calls();
    assert_eq!(names(&calls), ["DEL two", "DEL one", "GC one", "GC two"]);
    assert_eq!((&calls[0]["id"], &calls[0]["netns"]), (&json!("gone"), &json!("")));
    assert_eq!(calls[2]["input"]["cni.dev/valid-attachments"], valid(&["adopted", "live", "starting"]));
    assert_eq!(host.records(), ["live", "starting"]);
}

#[test]
fn nothing_is_freed_when_the_runtime_cannot_be_asked() {
    let host = Host::running(list("1.1.0", &["one"]));
    let unreachable =
        || holdfast_cni::collect(&host.layout, &|| Err(std::io::Error::other("socket closed"))).unwrap_err();
    assert_says(unreachable(), &["socket closed"]);
    host.call("ADD", "a").unwrap();
    host.backdate("a");
    assert_says(unreachable(), &["socket closed"]);
    assert_eq!(names(&host.calls()), ["ADD one"]);
}

#[test]
fn gc_is_skipped_where_it_is_disabled_or_the_version_lacks_it() {
    let mut disabled = list("1.1.0", &["one"]);
    disabled["disableGC"] = json!(true);
    let host = Host::new();
    for network in [disabled, list("1.0.0", &["one"])] {
        host.select(network);
        host.call("ADD", "a").unwrap();
        host.backdate("a");
        host.collect(&[]).unwrap();
        assert_eq!(names(&host.calls()), ["ADD one", "DEL one"]);
    }
}

#[test]
fn a_failure_is_reported_and_the_rest_is_still_collected() {
    let host = Host::running(list("1.1.0", &["one", "two"]));
    host.call("ADD", "a").unwrap();
    host.call("ADD", "b").unwrap();
    host.hook("two.DEL", r#"[ "$CNI_CONTAINERID" != a ] || exit 1"#);
    host.hook("one.GC", "exit 1");
    // The runtime gave up on this DEL, so there is no start to wait for.
    host.call("DEL", "a").unwrap_err();
    fs::write(host.record("b"), "damaged").unwrap();
    host.calls();
    assert_says(host.collect(&[]).unwrap_err(), &["sandbox a: network net: plugin two: DEL", "plugin one: GC"]);
    let calls = host.calls();
    assert_eq!(names(&calls), ["DEL two", "DEL one", "DEL two", "DEL one", "GC one", "GC two"]);
    assert_eq!(calls[0]["input"].get("prevResult"), None);
    assert_eq!(host.records(), ["a"]);
}

#[test]
fn an_add_in_flight_is_left_alone_and_keeps_gc_out() {
    let host = Host::running(list("1.1.0", &["one"]));
    host.hook("one.ADD", "echo $$ >/run/pid; until [ -e /run/go ]; do sleep 0.05; done");
    let add = host.start("ADD", "a", Value::Null);
    pid_in("/run/pid");
    host.backdate("a");
    assert_says(host.collect(&[]).unwrap_err(), &["GC", "locked"]);
    fs::write("/run/go", "").unwrap();
    finish(add).unwrap();
    assert_eq!(names(&host.calls()), ["ADD one"]);
}

#[test]
fn an_add_waits_for_gc() {
    let host = Host::running(list("1.1.0", &["one"]));
    host.hook("one.GC", "echo $$ >/run/pid; sleep 1; touch /run/collected");
    host.hook("one.ADD", "[ -e /run/collected ] || exit 1");
    std::thread::scope(|scope| {
        scope.spawn(|| host.collect(&[]).unwrap());
        pid_in("/run/pid");
        host.call("ADD", "a").unwrap();
    });
}

#[test]
fn a_runtime_can_ask_the_binary_for_gc() {
    let host = Host::running(list("1.1.0", &["one"]));
    for id in ["a", "b"] {
        host.call("ADD", id).unwrap();
        host.backdate(id);
    }
    host.calls();
    host.call_with("GC", "", json!({"cniVersion": "1.1.0", "cni.dev/valid-attachments": valid(&["b"])})).unwrap();
    let calls = host.calls();
    assert_eq!(names(&calls), ["DEL one", "GC one"]);
    assert_eq!(calls[1]["input"]["cni.dev/valid-attachments"], valid(&["b"]));
}

#[test]
fn records_are_still_collected_after_the_list_is_withdrawn() {
    let host = Host::running(list("1.1.0", &["one"]));
    host.call("ADD", "a").unwrap();
    host.backdate("a");
    holdfast_cni::withdraw(&host.layout).unwrap();
    assert!(!Path::new(LIST).exists());
    host.collect(&[]).unwrap();
    assert_eq!(names(&host.calls()), ["ADD one", "DEL one"]);
}
