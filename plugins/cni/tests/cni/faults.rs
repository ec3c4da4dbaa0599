//! Plugins that fail, and records, namespaces and disks that are not as they were left.

use std::fs;

use serde_json::{Value, json};

use crate::host::*;

#[test]
fn a_failed_add_is_undone_in_reverse_and_its_error_is_passed_on() {
    let host = Host::running(list("1.0.0", &["one", "two", "three"]));
    host.hook("two.ADD", r#"echo oops >&2; echo '{"code":11,"msg":"busy","details":"try later"}'; exit 1"#);
    let message = r#"network net: plugin two: ADD: busy; try later; stderr: "oops""#;
    assert_eq!(host.call("ADD", "a"), Err(json!({"cniVersion": "1.0.0", "code": 11, "msg": message})));
    assert_eq!(names(&host.calls()), ["ADD one", "ADD two", "DEL two", "DEL one"]);
    assert!(host.records().is_empty());
}

#[test]
fn rubbish_floods_and_crashes_yield_an_error_with_the_plugin_and_its_stderr() {
    let host = Host::running(list("1.0.0", &["one"]));
    for (script, cause) in [
        ("echo hello; exit 0", "hello"),
        ("exit 0", "EOF"),
        (r#"echo '{"ips":[{"address":"nowhere"}]}'; exit 0"#, "prefix length"),
        ("exec yes", "limit of 1048576 bytes"),
        ("kill -KILL $$", "SIGKILL"),
        ("head -c 5000000 /dev/zero >&2; echo last words >&2; exit 3", "exit status: 3"),
    ] {
        host.hook("one.ADD", &format!("echo last words >&2; {script}"));
        let error = host.call("ADD", "a").unwrap_err();
        assert_says(&error, &["plugin one: ADD", "last words", cause]);
        assert!(error.to_string().len() < 16 << 10);
        assert_eq!(names(&host.calls()), ["ADD one", "DEL one"]);
    }
}

#[test]
fn a_plugin_that_hangs_is_killed_with_its_children() {
    let host = Host::new();
    let mut network = list("1.0.0", &["one"]);
    network["pluginTimeoutSeconds"] = json!(5);
    host.select(network);
    host.hook("one.ADD", "echo stuck >&2; sleep 1000 & echo $! >/run/pid; wait");
    assert_says(host.call("ADD", "a").unwrap_err(), &["plugin one: ADD: killed after 5 s", "stuck"]);
    until("the end of the plugin's child", || has_ended(&pid_in("/run/pid")));
    assert_eq!(names(&host.calls()), ["ADD one", "DEL one"]);
}

#[test]
fn a_daemon_that_keeps_the_pipes_open_neither_delays_add_nor_is_killed() {
    let host = Host::running(list("1.0.0", &["one"]));
    host.hook("one.ADD", "sleep 100 & echo $! >/run/pid");
    host.call("ADD", "a").unwrap();
    let daemon = pid_in("/run/pid");
    assert!(!has_ended(&daemon));
    sh(&format!("kill {daemon}"));
}

#[test]
fn input_larger_than_a_pipe_reaches_the_plugin_whole() {
    let mut network = list("1.0.0", &["one"]);
    network["plugins"][0]["bulk"] = json!("x".repeat(300_000));
    let host = Host::running(network.clone());
    host.call("ADD", "a").unwrap();
    assert!(host.calls()[0]["input"]["bulk"] == network["plugins"][0]["bulk"]);
}

#[test]
fn after_a_kill_during_add_del_ends_the_orphaned_plugin_and_runs_the_recorded_chain() {
    let host = Host::running(list("1.0.0", &["one", "two"]));
    host.hook("two.ADD", "echo $$ >/run/pid; sleep 100");
    let mut add = host.start("ADD", "a", Value::Null);
    let orphan = pid_in("/run/pid");
    add.kill().unwrap();
    add.wait().unwrap();
    host.select(list("1.0.0", &["three"]));
    assert!(!has_ended(&orphan));

    host.call("DEL", "a").unwrap();
    until("the end of the orphan", || has_ended(&orphan));
    assert_eq!(names(&host.calls()), ["DEL two", "DEL one"]);
}

#[test]
fn a_failed_del_keeps_the_record_and_the_address_until_a_retry_succeeds() {
    let host = Host::running(list("1.0.0", &["one", "two"]));
    host.call("ADD", "a").unwrap();
    host.hook("two.DEL", "exit 1");
    assert_says(host.call("DEL", "a").unwrap_err(), &["plugin two: DEL"]);
    assert_eq!(names(&host.calls()), ["ADD one", "ADD two", "DEL two"]);
    assert_eq!(host.records(), ["a"]);
    host.hook("two.DEL", "");
    host.call("DEL", "a").unwrap();
    assert_eq!(names(&host.calls()), ["DEL two", "DEL one"]);
    assert!(host.records().is_empty());
}

#[test]
fn del_runs_however_much_of_the_record_a_power_cut_left() {
    let host = Host::running(list("1.0.0", &["one"]));
    host.call("ADD", "a").unwrap();
    let whole = fs::read(host.record("a")).unwrap();
    let intent = whole.iter().position(|&byte| byte == b'\n').unwrap();
    host.select(list("1.0.0", &["three"]));
    let newer = String::from_utf8_lossy(&whole).replace(r#""format":1"#, r#""format":2"#);
    for (left, call) in [
        (&whole[..intent], "DEL one"),
        (&whole[..whole.len() - 9], "DEL one"),
        (&[&whole[..intent], &[0; 90]].concat(), "DEL one"),
        (&whole[..intent / 2], "DEL three"),
        (&[], "DEL three"),
        (newer.as_bytes(), "DEL three"),
    ] {
        fs::write(host.record("a"), left).unwrap();
        host.call("DEL", "a").unwrap();
        let calls = host.calls();
        assert_eq!((names(&calls), calls[0]["input"].get("prevResult")), (vec![call], None));
        assert!(host.records().is_empty());
    }
    assert_eq!(fs::read_to_string("/run/state/damaged-record").unwrap(), newer);
}

#[test]
fn del_with_no_record_runs_the_current_chain_with_what_the_runtime_remembers() {
    let mut network = list("1.0.0", &["one"]);
    network["plugins"][0]["capabilities"] = json!({"portMappings": true});
    let host = Host::running(network);
    let cached = json!({"cniVersion": "1.0.0", "ips": [{"address": "10.9.0.7/24"}]});
    host.call_with("DEL", "a", json!({"prevResult": cached, "runtimeConfig": {"portMappings": [1]}})).unwrap();
    host.call_with("DEL", "a", json!({"prevResult": {"ips": "damaged"}})).unwrap();
    let calls = host.calls();
    assert_eq!(names(&calls), ["DEL one", "DEL one"]);
    assert_eq!(calls[0]["input"]["prevResult"], cached);
    assert_eq!(calls[0]["input"]["runtimeConfig"], json!({"portMappings": [1]}));
}

#[test]
fn a_full_disk_stops_add_before_any_plugin_and_does_not_stop_check_or_del() {
    for fill in ["cat /dev/zero >/run/state/fill", "for i in $(seq 20); do touch /run/state/$i; done"] {
        let host = Host::running(list("1.0.0", &["one"]));
        sh("mkdir /run/state; mount -t tmpfs -o size=64k,nr_inodes=16 tmpfs /run/state");
        host.call("ADD", "a").unwrap();
        sh(&format!("{fill} || true"));
        assert_says(host.call("ADD", "b").unwrap_err(), &["/run/state/", "No space left"]);
        assert!(holdfast_cni::check(&host.layout, "a").unwrap());
        host.call("DEL", "a").unwrap();
        assert_eq!(names(&host.calls()), ["ADD one", "CHECK one", "DEL one"]);
        assert!(host.records().is_empty());
    }
}

#[test]
fn a_del_from_an_earlier_boot_that_keeps_failing_frees_the_pod_and_stays_owed() {
    let host = Host::running(list("1.0.0", &["one"]));
    host.call("ADD", "a").unwrap();
    host.hook("one.DEL", "exit 1");
    assert!(host.call("DEL", "a").is_err() && host.call("DEL", "a").is_err());
    host.backdate("a");
    host.call("DEL", "a").unwrap();
    assert!(host.collect(&[]).is_err() && host.records().len() == 1);
    host.hook("one.DEL", "");
    host.collect(&[]).unwrap();
    assert!(host.records().is_empty());
}

#[test]
fn del_after_a_reboot_names_no_address_since_another_pod_may_have_it() {
    let host = Host::running(list("1.0.0", &["one"]));
    let result = host.call("ADD", "a").unwrap();
    host.backdate("a");
    host.calls();
    assert!(!holdfast_cni::check(&host.layout, "a").unwrap());
    host.call_with("DEL", "a", json!({"prevResult": result})).unwrap();
    let calls = host.calls();
    assert_eq!((names(&calls), calls[0]["input"].get("prevResult")), (vec!["DEL one"], None));
}

#[test]
fn a_late_del_names_no_address_that_is_in_use_again() {
    // The scripted plugin gives every sandbox the same address.
    let host = Host::running(list("1.0.0", &["one"]));
    let cached = json!({"prevResult": host.call("ADD", "a").unwrap()});
    let named = |id| {
        let _ = host.call_with("DEL", id, cached.clone());
        host.calls().last().unwrap()["input"].get("prevResult").is_some()
    };
    assert!(!named("gone"), "a sandbox with no record and no namespace may be of an earlier boot");
    host.hook("one.DEL", "exit 1");
    assert!(named("a"));
    sh("ip netns add b");
    host.call("ADD", "b").unwrap();
    host.hook("one.DEL", "");
    assert!(!named("a"), "from its record");
    assert!(!named("a"), "from the runtime's cache");
    assert!(named("b"));
}

#[test]
fn only_damaged_results_are_dropped_from_the_runtimes_cache() {
    let _host = Host::new();
    sh(r#"mkdir /run/results; cd /run/results; touch empty; echo '{"kind":' >torn; echo '{}' >whole; mkdir folder"#);
    assert_eq!(holdfast_cni::drop_damaged_results("/run/results".as_ref()).unwrap().len(), 2);
    assert_eq!(sh("ls /run/results"), "folder\nwhole\n");
}
