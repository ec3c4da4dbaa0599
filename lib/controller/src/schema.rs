//! Writing CustomResourceDefinitions.

use serde_json::{Value, json};

use crate::api::Kind;

/// A heading, a type and a path.
pub type Column = [&'static str; 3];

pub const ACCEPTED: Column = ["Accepted", "string", ".status.conditions[?(@.type==\"Accepted\")].status"];

pub fn string() -> Value {
    json!({"type": "string"})
}

pub fn object(properties: Value) -> Value {
    json!({"type": "object", "properties": properties})
}

pub fn list(items: Value) -> Value {
    json!({"type": "array", "items": items})
}

pub fn map(values: Value) -> Value {
    json!({"type": "object", "additionalProperties": values})
}

pub fn anything() -> Value {
    json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

pub fn about(description: &str, mut schema: Value) -> Value {
    schema["description"] = description.into();
    schema
}

pub fn unless(rule: &str, message: &str, mut schema: Value) -> Value {
    schema["x-kubernetes-validations"] = json!([{"rule": rule, "message": message}]);
    schema
}

/// `scope` is `Cluster` or `Namespaced`.
pub fn definition(kind: Kind, scope: &str, short: &[&str], spec: Value, columns: &[Column]) -> Value {
    let (group, version) = kind.api_version.split_once('/').unwrap_or_default();
    let columns = columns.iter().chain(&[["Age", "date", ".metadata.creationTimestamp"]]);
    let columns =
        Vec::from_iter(columns.map(|[name, kind, path]| json!({"name": name, "type": kind, "jsonPath": path})));
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{}.{group}", kind.plural)},
        "spec": {
            "group": group, "scope": scope,
            "names": {"kind": kind.name, "plural": kind.plural, "shortNames": short},
            "versions": [{
                "name": version, "served": true, "storage": true, "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": object(json!({"spec": spec, "status": anything()}))},
                "additionalPrinterColumns": columns,
            }],
        },
    })
}

pub fn bundle(all: impl IntoIterator<Item = Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(all)})
}
