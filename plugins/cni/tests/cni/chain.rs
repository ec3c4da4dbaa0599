//! What plugins are given, and what the runtime gets back.

use holdfast_cni::check;
use serde_json::{Value, json};

use crate::host::*;

#[test]
fn each_plugin_gets_its_json_the_previous_result_and_only_the_capabilities_it_declares() {
    let host = Host::running(json!({"cniVersion": "0.4.0", "name": "net", "plugins": [
        {"type": "one", "name": "overruled", "own": {"deep": [1, "$(x) \"y\""]}},
        {"type": "two", "capabilities": {"portMappings": true, "bandwidth": false, "mac": true}}]}));
    let offered = json!({"runtimeConfig": {"portMappings": [{"hostPort": 80}], "bandwidth": {"egressRate": 1}}});
    let result = host.call_with("ADD", "a", offered).unwrap();
    assert_eq!(result, json!({"cniVersion": "1.0.0", "ips": [{"address": "10.9.0.2/24"}], "dns": {"domain": "two"}}));

    let calls = host.calls();
    assert_eq!(
        calls[0],
        json!({"call": "ADD one", "id": "a", "netns": "/run/netns/a", "ifname": "eth0", "path": "/run/bin",
            "args": "IgnoreUnknown=1;K8S_POD_NAME=a",
            "input": {"cniVersion": "0.4.0", "name": "net", "type": "one", "own": {"deep": [1, "$(x) \"y\""]}}})
    );
    assert_eq!(calls[1]["input"]["runtimeConfig"], json!({"portMappings": [{"hostPort": 80}]}));
    assert_eq!(
        calls[1]["input"]["prevResult"],
        json!({"cniVersion": "0.4.0", "ips": [{"version": "4", "address": "10.9.0.2/24"}], "dns": {"domain": "one"}})
    );
}

#[test]
fn del_replays_the_record_in_reverse_after_the_configuration_changed() {
    let mut network = list("1.0.0", &["one", "two"]);
    network["plugins"][1]["capabilities"] = json!({"portMappings": true});
    let host = Host::running(network);
    let result = host.call_with("ADD", "a", json!({"runtimeConfig": {"portMappings": [1]}})).unwrap();
    host.select(list("1.0.0", &["three"]));

    host.call("DEL", "a").unwrap();
    let calls = host.calls();
    assert_eq!(names(&calls), ["DEL two", "DEL one"]);
    assert_eq!(calls[0]["input"]["runtimeConfig"], json!({"portMappings": [1]}));
    assert_eq!((&calls[1]["input"]["prevResult"], &calls[1]["netns"]), (&result, &json!("/run/netns/a")));
    assert_eq!(sh("find /run/state -type f"), "");
}

#[test]
fn before_0_4_0_there_is_no_check_and_del_gets_no_result() {
    let host = Host::running(list("0.3.1", &["one"]));
    host.call("ADD", "a").unwrap();
    assert!(!check(&host.layout, "a").unwrap());
    host.call("DEL", "a").unwrap();
    let calls = host.calls();
    assert_eq!(names(&calls), ["ADD one", "DEL one"]);
    assert_eq!(calls[1]["input"].get("prevResult"), None);
}

#[test]
fn check_gives_every_plugin_the_final_result_unless_it_is_disabled() {
    let mut network = list("1.0.0", &["one", "two"]);
    let host = Host::running(network.clone());
    assert!(!check(&host.layout, "a").unwrap());
    assert_eq!(host.call("CHECK", "a").unwrap_err()["code"], 3);
    let result = host.call("ADD", "a").unwrap();
    host.calls();
    assert!(check(&host.layout, "a").unwrap());
    let calls = host.calls();
    assert_eq!(names(&calls), ["CHECK one", "CHECK two"]);
    assert_eq!(calls[0]["input"]["prevResult"], result);

    host.hook("two.CHECK", r#"echo '{"code":101,"msg":"route is gone"}'; exit 1"#);
    assert_eq!(check(&host.layout, "a").unwrap_err().to_string(), "network net: plugin two: CHECK: route is gone");
    assert_eq!(host.call("CHECK", "a").unwrap_err()["code"], 101);

    network["disableCheck"] = json!("True");
    host.select(network);
    host.call("ADD", "b").unwrap();
    assert!(!check(&host.layout, "b").unwrap());
    assert_eq!(names(&host.calls()), ["ADD one", "ADD two"]);
}

#[test]
fn the_binary_answers_in_the_version_that_it_is_asked_in() {
    let host = Host::running(list("1.1.0", &["one"]));
    let old = host.call_with("ADD", "a", json!({"cniVersion": "0.2.0"})).unwrap();
    assert_eq!(old, json!({"cniVersion": "0.2.0", "ip4": {"ip": "10.9.0.2/24"}, "dns": {"domain": "one"}}));
    let all = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
    assert_eq!(host.call("VERSION", "").unwrap(), json!({"cniVersion": "1.0.0", "supportedVersions": all}));

    let newest = json!({"cniVersion": "1.1.0"});
    assert_eq!(host.call_with("STATUS", "", newest.clone()), Ok(Value::Null));
    host.hook("one.STATUS", r#"echo '{"code":51,"msg":"uplink down"}'; exit 1"#);
    assert_eq!(host.call_with("STATUS", "", newest).unwrap_err()["code"], 51);
}

#[test]
fn a_bad_request_is_refused_with_its_code_and_runs_nothing() {
    let host = Host::running(list("1.1.0", &["one"]));
    host.call("ADD", "a").unwrap();
    host.calls();
    for (verb, id, extra, code, cause) in [
        ("ADD", "../escape", Value::Null, 4, "CNI_CONTAINERID"),
        ("ADD", "a", Value::Null, 4, "attached already"),
        ("UP", "b", Value::Null, 4, "CNI_COMMAND"),
        ("ADD", "b", json!({"cniVersion": "2.0.0"}), 1, "2.0.0"),
        ("GC", "", Value::Null, 1, "1.0.0 has no GC"),
        ("ADD", "b", json!({"chain": 7}), 7, "stdin"),
    ] {
        let error = host.call_with(verb, id, extra).unwrap_err();
        assert_eq!(error["code"], code, "{error}");
        assert_says(error, &[cause]);
    }
    assert_eq!((host.calls(), host.records()), (vec![], vec!["a".to_owned()]));
}

#[test]
fn adds_run_side_by_side() {
    let host = Host::running(list("1.0.0", &["one"]));
    // None can finish until all have begun.
    host.hook("one.ADD", r#"until [ "$(wc -l </run/calls)" -eq 4 ]; do sleep 0.05; done"#);
    for child in ["a", "b", "c", "d"].map(|id| host.start("ADD", id, Value::Null)) {
        finish(child).unwrap();
    }
    assert_eq!(host.records(), ["a", "b", "c", "d"]);
}
