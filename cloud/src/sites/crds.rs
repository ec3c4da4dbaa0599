//! SuperEdge's resources, under their own names.

use holdfast_controller::api::Kind;
use holdfast_controller::schema::{ACCEPTED, about, anything, definition, list, map, object, string, unless};
use serde_json::{Value, json};

pub const DEPLOYMENT_GRID: Kind = Kind::new("superedge.io/v1", "DeploymentGrid", "deploymentgrids");
pub const STATEFUL_SET_GRID: Kind = Kind::new("superedge.io/v1", "StatefulSetGrid", "statefulsetgrids");
pub const SERVICE_GRID: Kind = Kind::new("superedge.io/v1", "ServiceGrid", "servicegrids");
pub const UNIT: Kind = Kind::new("site.superedge.io/v1alpha2", "NodeUnit", "nodeunits");
pub const GROUP: Kind = Kind::new("site.superedge.io/v1alpha2", "NodeGroup", "nodegroups");

pub const NO_CLUSTER: &str = "a unit cannot have a control plane of its own";
pub const NO_WORKLOAD: &str = "workload is not supported: give a grid the group's name as its gridUniqKey";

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

pub fn all() -> [Value; 5] {
    let of_grid = |kind, short, child| {
        definition(kind, "Namespaced", &[short], grid(child), &[["Key", "string", ".spec.gridUniqKey"], ACCEPTED])
    };
    [
        of_grid(DEPLOYMENT_GRID, "dg", "Deployment"),
        of_grid(STATEFUL_SET_GRID, "ssg", "StatefulSet"),
        of_grid(SERVICE_GRID, "sg", "Service"),
        definition(UNIT, "Cluster", &["nu"], unit(), &[["Ready", "string", ".status.readyRate"], ACCEPTED]),
        definition(GROUP, "Cluster", &["ng"], group(), &[["Units", "integer", ".status.unitNumber"], ACCEPTED]),
    ]
}
