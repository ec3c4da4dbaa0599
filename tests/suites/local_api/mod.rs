//! The node-local API. Each test has a node of its own, since nearly all pull its uplink.

mod cache;
mod clients;
mod identity;
pub mod inside;
mod restarts;
mod steering;

use std::sync::Arc;

use holdfast_tests::addons::{self, Addon};
use holdfast_tests::cluster;
use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;
use holdfast_tests::shell::Output;
use nix::sys::signal::Signal;

use self::inside::Inside;

pub fn tests() -> Vec<holdfast_tests::runner::Test> {
    [clients::tests(), steering::tests(), identity::tests(), cache::tests(), restarts::tests()]
        .into_iter()
        .flatten()
        .collect()
}

const SERVICE: &str = "https://10.203.0.1";
const CONTROL_PLANE: &str = "https://10.201.0.1:6443";
const SETTINGS: &str = "/etc/holdfast/holdfast.yaml";
const OWN_AUTHORITY: &str = "/run/holdfast/local-api/ca.crt";
const CACHE: &str = "/var/lib/kubelet/holdfast/local-api/v1";
const JSON: &str = "application/json";
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

fn configure(node: &Node, settings: Value) {
    node.write(SETTINGS, json!({"localApi": merge(json!({"enabled": true}), settings)}).to_string());
    node.sh("sync -f /var");
}

fn boot(t: &Scope, settings: Value) -> Arc<Node> {
    let node = t.prepare(t.spec());
    configure(&node, settings);
    node.start_agent();
    t.await_node(&node, "Ready", is_ready);
    node
}

fn stop_agent(node: &Node) {
    assert_eq!(node.with_agent(|agent| agent.stop(Signal::SIGTERM)), Some(0));
}

/// Makes an account that may do these things in the test's namespace.
fn account(t: &Scope, name: &str, verbs: &[&str], resources: &[&str]) -> Value {
    let rbac = "rbac.authorization.k8s.io/v1";
    let metadata = json!({"name": name});
    t.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
    let rules = json!([{"apiGroups": [""], "verbs": verbs, "resources": resources}]);
    t.create(json!({"apiVersion": rbac, "kind": "Role", "metadata": metadata, "rules": rules}));
    t.create(json!({
        "apiVersion": rbac, "kind": "RoleBinding", "metadata": metadata,
        "roleRef": {"kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": t.namespace()}],
    }))
}

fn pod_of(name: &str, account: &str) -> Value {
    pod(name, IDLE, json!({}), json!({"serviceAccountName": account}))
}

fn host_pod(name: &str) -> Value {
    pod(name, IDLE, json!({}), json!({"hostNetwork": true}))
}

fn path(t: &Scope, rest: &str) -> String {
    format!("/api/v1/namespaces/{}/{rest}", t.namespace())
}

fn bearer(token: &str) -> String {
    format!("-H 'Authorization: Bearer {token}'")
}

fn names(list: &Value) -> Vec<&str> {
    items(&list["items"]).iter().map(|it| text(&it["metadata"]["name"])).collect()
}

/// Each of the cache's files with its inode and time, once they have been the same for longer than a write is put off.
fn settled_files(node: &Node) -> String {
    let look = || node.sh(&format!("find {CACHE} -type f -printf '%f %i %T@\\n' | sort"));
    find("the cache to be written", || {
        let before = node.path(CACHE).exists().then(look)?;
        std::thread::sleep(std::time::Duration::from_secs(3));
        Some(before).filter(|it| *it == look())
    })
}
