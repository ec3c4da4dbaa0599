//! Kubernetes objects as JSON: making them, and reading their status.

use serde_json::{Value, json};

use crate::api::{items, text};
use crate::image::BUSYBOX;

/// The end of a script that then idles, and stops at once when asked.
pub const IDLE: &str = "trap 'exit 0' TERM; sleep 1d & wait";

/// Lays `patch` over `base` as a JSON merge patch: objects merge, null removes, and all else replaces.
pub fn merge(mut base: Value, patch: Value) -> Value {
    let (Some(fields), Value::Object(changes)) = (base.as_object_mut(), &patch) else { return patch };
    for (key, change) in changes {
        let old = fields.remove(key).unwrap_or_default();
        if !change.is_null() {
            fields.insert(key.clone(), merge(old, change.clone()));
        }
    }
    base
}

/// A busybox container that runs a script, with further fields.
pub fn container(name: &str, script: &str, fields: Value) -> Value {
    merge(json!({"name": name, "image": BUSYBOX, "command": ["sh", "-c", script]}), fields)
}

/// A pod whose one container, `main`, runs a script; `main` and `spec` hold further fields of each.
pub fn pod(name: &str, script: &str, main: Value, spec: Value) -> Value {
    let base = json!({"terminationGracePeriodSeconds": 1, "containers": [container("main", script, main)]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": merge(base, spec)})
}

/// A pod that does nothing.
pub fn idle_pod(name: &str) -> Value {
    pod(name, IDLE, json!({}), json!({}))
}

/// A script that serves the output of `command`, as it was at the start, on port 80.
pub fn serving(command: &str) -> String {
    format!("mkdir -p /tmp/www; ({command}) >/tmp/www/index.html; httpd -h /tmp/www; {IDLE}")
}

/// A ConfigMap with this data.
pub fn config_map(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})
}

/// A Secret with this data, given as plain text.
pub fn secret(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})
}

/// The fields of a PersistentVolume's spec that tie it to the node of this name or id.
pub fn pinned_to(node: &str) -> Value {
    let term = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
    json!({"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}})
}

/// The fields of an object whose owner lets its volumes be mounted with no uplink.
pub fn offline_mark() -> Value {
    json!({"metadata": {"annotations": {"holdfast.local/mount-offline": "true"}}})
}

/// The item of an array whose `key` has this value, or null.
pub fn item<'a>(array: &'a Value, key: &str, value: &str) -> &'a Value {
    items(array).iter().find(|item| item[key] == value).unwrap_or(&Value::Null)
}

/// A condition of a pod or node, or null.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    item(&object["status"]["conditions"], "type", kind)
}

/// Whether a pod or node is Ready.
pub fn is_ready(object: &Value) -> bool {
    condition(object, "Ready")["status"] == "True"
}

/// The status of a pod's container `main`, or null.
pub fn main_status(pod: &Value) -> &Value {
    item(&pod["status"]["containerStatuses"], "name", "main")
}

/// The `reason` or `message` with which the container `main` waits, or the empty string.
pub fn waiting<'a>(pod: &'a Value, field: &str) -> &'a str {
    text(&main_status(pod)["state"]["waiting"][field])
}
