//! The commands that only read: `status`, `pods`, `volumes`, `plugins`, `events` and `why`.

pub mod status;
pub mod stuck;
pub mod terminal;

use holdfast_tests::prelude::*;

/// An idle pod with further fields of its container.
fn with(name: &str, main: Value) -> Value {
    pod(name, IDLE, main, json!({}))
}

/// An idle pod that mounts one volume, which is called `data`.
fn mounting(name: &str, volume: Value) -> Value {
    let volumes = json!({"volumes": [merge(volume, json!({"name": "data"}))]});
    pod(name, IDLE, json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]}), volumes)
}

fn probe(script: &str) -> Value {
    json!({"exec": {"command": ["sh", "-c", script]}, "periodSeconds": 1, "timeoutSeconds": 30, "failureThreshold": 1})
}

/// Puts a script in front of the node's `portmap`. For ADD it first runs these arms of a `case` on the pod's name.
fn wrap_plugin(node: &Node, arms: &str) {
    let real = node.sh("readlink -f /opt/cni/bin/portmap");
    let first = format!("[ $CNI_COMMAND != ADD ] || case ${{CNI_ARGS##*K8S_POD_NAME=}} in {arms} esac");
    node.write("/opt/cni/bin/portmap", format!("#!/bin/sh\n{first}\nexec {}", quote(real)));
}

/// Waits until a command's JSON is so, and returns it.
#[track_caller]
fn await_report(node: &Node, arguments: &str, is_so: impl Fn(&Value) -> bool) -> Value {
    let began = std::time::Instant::now();
    find(arguments, || {
        node.assert_no_crash();
        let report = node.cli_json(arguments);
        assert!(is_so(&report) || began.elapsed().as_secs() < 80, "`holdfast {arguments}` still says {report:#}");
        Some(report).filter(&is_so)
    })
}

/// Waits until a pod runs with nothing in its way, and returns what `why` says of it.
#[track_caller]
fn await_well(node: &Node, name: &str) -> Value {
    await_report(node, &format!("why {name}"), |it| it["findings"] == json!([]))
}
