//! SuperEdge's resources, under their own names.

use serde_json::{Value, json};

use crate::api::Kind;

pub const DEPLOYMENT_GRID: Kind = Kind::new("superedge.io/v1", "DeploymentGrid", "deploymentgrids");
pub const STATEFUL_SET_GRID: Kind = Kind::new("superedge.io/v1", "StatefulSetGrid", "statefulsetgrids");
pub const SERVICE_GRID: Kind = Kind::new("superedge.io/v1", "ServiceGrid", "servicegrids");
pub const UNIT: Kind = Kind::new("site.superedge.io/v1alpha2", "NodeUnit", "nodeunits");
pub const GROUP: Kind = Kind::new("site.superedge.io/v1alpha2", "NodeGroup", "nodegroups");

pub const NO_CLUSTER: &str = "a unit cannot have a control plane of its own";
pub const NO_WORKLOAD: &str = "workload is not supported: give a grid the group's name as its gridUniqKey";

fn string() -> Value {
    json!({"type": "string"})
}

fn object(properties: Value) -> Value {
    json!({"type": "object", "properties": properties})
}

fn list(items: Value) -> Value {
    json!({"type": "array", "items": items})
}

fn map(values: Value) -> Value {
    json!({"type": "object", "additionalProperties": values})
}

fn anything() -> Value {
    json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

fn about(description: &str, mut schema: Value) -> Value {
    schema["description"] = description.into();
    schema
}

fn unless(rule: &str, message: &str, mut schema: Value) -> Value {
    schema["x-kubernetes-validations"] = json!([{"rule": rule, "message": message}]);
    schema
}

fn selector(of: &str) -> Value {
    let expression = object(json!({"key": string(), "operator": string(), "values": list(string())}));
    let parts =
        json!({"matchLabels": map(string()), "matchExpressions": list(expression), "annotations": map(string())});
    about(&format!("Selects {of}. An empty selector selects none."), object(parts))
}

fn grid(child: &str) -> Value {
    let mut fields = json!({
        "gridUniqKey": about("A node label's key. Each of its values is a unit.", string()),
        "template": about(&format!("The spec of a {child}."), anything()),
    });
    if child != "Service" {
        fields["templatePool"] = about("More templates, by name.", map(anything()));
        fields["templates"] = about("The name of a template, by unit.", map(string()));
        fields["defaultTemplateName"] = about("The name of the other units' template.", string());
        fields["autoDeleteUnusedTemplate"] =
            about("Drop from the pool what nothing names.", json!({"type": "boolean"}));
    }
    object(fields)
}

fn unit() -> Value {
    let taint = object(json!({"key": string(), "value": string(), "effect": string(), "timeAdded": string()}));
    let marks = object(json!({"labels": map(string()), "annotations": map(string()), "taints": list(taint)}));
    let refused = |field| unless("false", &format!("{field} is not supported: {NO_CLUSTER}"), anything());
    let level = format!("autonomyLevel L4 and L5 are not supported: {NO_CLUSTER}");
    object(json!({
        "type": about("A note, with no effect.", json!({"type": "string", "default": "edge", "enum": ["edge", "cloud", "master", "other"]})),
        "unschedulable": about("Cordon the members.", json!({"type": "boolean"})),
        "nodes": about("Members, by name.", list(string())),
        "selector": selector("more members"),
        "setNode": about("What a node bears while it is a member.", marks),
        "autonomyLevel": unless("self == 'L3'", &level, json!({"type": "string", "default": "L3", "enum": ["L3", "L4", "L5"]})),
        "unitCredentialConfigMapRef": refused("unitCredentialConfigMapRef"),
        "unitClusterInfo": refused("unitClusterInfo"),
    }))
}

fn group() -> Value {
    object(json!({
        "nodeUnits": about("Units, by name.", list(string())),
        "selector": selector("more units"),
        "autoFindNodeKeys": about("Node labels' keys. A unit is made for each set of their values.", list(string())),
        "workload": unless("self.size() == 0", NO_WORKLOAD, list(anything())),
    }))
}

fn definition(kind: Kind, short: &str, spec: Value, [heading, path]: [&str; 2]) -> Value {
    let (group, version) = kind.api_version.split_once('/').unwrap_or_default();
    let columns = [
        (heading, if kind == GROUP { "integer" } else { "string" }, path),
        ("Accepted", "string", ".status.conditions[?(@.type==\"Accepted\")].status"),
        ("Age", "date", ".metadata.creationTimestamp"),
    ];
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{}.{group}", kind.plural)},
        "spec": {
            "group": group,
            "scope": if [UNIT, GROUP].contains(&kind) { "Cluster" } else { "Namespaced" },
            "names": {"kind": kind.name, "plural": kind.plural, "shortNames": [short]},
            "versions": [{
                "name": version, "served": true, "storage": true, "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": object(json!({"spec": spec, "status": anything()}))},
                "additionalPrinterColumns": columns.map(|(name, kind, path)| json!({"name": name, "type": kind, "jsonPath": path})),
            }],
        },
    })
}

pub fn all() -> Value {
    let key = ["Key", ".spec.gridUniqKey"];
    let items = [
        definition(DEPLOYMENT_GRID, "dg", grid("Deployment"), key),
        definition(STATEFUL_SET_GRID, "ssg", grid("StatefulSet"), key),
        definition(SERVICE_GRID, "sg", grid("Service"), key),
        definition(UNIT, "nu", unit(), ["Ready", ".status.readyRate"]),
        definition(GROUP, "ng", group(), ["Units", ".status.unitNumber"]),
    ];
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}
