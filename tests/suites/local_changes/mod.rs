//! The commands that change things on a node, each with no uplink.

pub mod apply;
pub mod containers;
pub mod hold;
pub mod images;

use holdfast_tests::prelude::*;

/// The trimmed output of a command that must succeed.
#[track_caller]
fn done(node: &Node, arguments: &str) -> String {
    node.cli(arguments).checked(arguments)
}

/// Holds that a command fails with this code, and says these words.
#[track_caller]
fn assert_refused(node: &Node, arguments: &str, code: i32, words: &str) {
    let outcome = node.cli(arguments);
    assert!(outcome.code == Some(code) && outcome.stderr.contains(words), "{arguments}: {outcome:?}");
}

/// Waits until the agent has looked at its runtime.
fn await_agent(node: &Node) {
    until("the agent to answer", || node.cli("hold").code == Some(0) && !node.logged("using containerd").is_empty());
}

/// Writes a file of these documents, and returns the arguments that name it.
fn file(node: &Node, documents: &[&Value]) -> &'static str {
    node.write("/run/applied.yaml", Vec::from_iter(documents.iter().map(ToString::to_string)).join("\n---\n"));
    "-f /run/applied.yaml"
}

/// Enough of a local pod to find it in the runtime.
fn local_pod(namespace: &str, name: &str) -> Value {
    json!({"metadata": {"namespace": format!("{namespace}.local"), "name": name}})
}

/// A pod that has the ConfigMap `prices` at `/prices`, and the Secret `login` at `/login`.
fn till(script: &str, main: Value) -> Value {
    let mounts = json!([{"name": "prices", "mountPath": "/prices"}, {"name": "login", "mountPath": "/login"}]);
    let volumes = json!([
        {"name": "prices", "configMap": {"name": "prices"}},
        {"name": "login", "secret": {"secretName": "login"}},
    ]);
    pod("till", script, merge(json!({"volumeMounts": mounts}), main), json!({"volumes": volumes}))
}

/// What that pod has in those volumes.
#[track_caller]
fn content(node: &Node, pod: &Value) -> String {
    node.exec(pod, "echo $(cat /prices/tea) $(cat /login/word)")
}
