//! SuperEdge's resources, under their own names. The comments on their fields are what `kubectl explain` shows.
#![expect(clippy::duplicated_attributes, reason = "two columns may have one type")]

use std::collections::BTreeMap;

use holdfast_controller::custom::{Opaque, definition};
use holdfast_controller::status::Status;
use holdfast_kube::Strings;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const NO_CLUSTER: &str = "a unit cannot have a control plane of its own";
pub const NO_WORKLOAD: &str = "workload is not supported: give a grid the group's name as its gridUniqKey";

pub fn all() -> Vec<CustomResourceDefinition> {
    vec![
        definition::<DeploymentGrid>(),
        definition::<StatefulSetGrid>(),
        definition::<ServiceGrid>(),
        definition::<NodeUnit>(),
        definition::<NodeGroup>(),
    ]
}

fn unless(rule: &str, message: &str) -> Value {
    json!([{"rule": rule, "message": message}])
}

fn needs_a_cluster(rule: &str, what: &str) -> Value {
    unless(rule, &format!("{what} not supported: {NO_CLUSTER}"))
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "superedge.io", version = "v1", kind = "DeploymentGrid", shortname = "dg", namespaced)]
#[kube(status = "GridStatus", doc = "A Deployment in each unit.")]
#[kube(printcolumn(name = "Key", type_ = "string", json_path = ".spec.gridUniqKey"))]
#[kube(printcolumn(
    name = "Accepted",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Accepted\")].status"
))]
pub struct DeploymentGridSpec {
    #[serde(flatten)]
    pub pattern: Pattern,
    #[serde(flatten)]
    pub pool: Pool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "superedge.io", version = "v1", kind = "StatefulSetGrid", shortname = "ssg", namespaced)]
#[kube(status = "GridStatus", doc = "A StatefulSet in each unit.")]
#[kube(printcolumn(name = "Key", type_ = "string", json_path = ".spec.gridUniqKey"))]
#[kube(printcolumn(
    name = "Accepted",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Accepted\")].status"
))]
pub struct StatefulSetGridSpec {
    #[serde(flatten)]
    pub pattern: Pattern,
    #[serde(flatten)]
    pub pool: Pool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "superedge.io", version = "v1", kind = "ServiceGrid", shortname = "sg", namespaced)]
#[kube(status = "GridStatus", doc = "A Service whose callers stay within their unit.")]
#[kube(printcolumn(name = "Key", type_ = "string", json_path = ".spec.gridUniqKey"))]
#[kube(printcolumn(
    name = "Accepted",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Accepted\")].status"
))]
pub struct ServiceGridSpec {
    #[serde(flatten)]
    pub pattern: Pattern,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pattern {
    /// A node label's key. Each of its values is a unit.
    pub grid_uniq_key: Option<String>,
    /// The spec of what the grid makes.
    pub template: Option<Opaque>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pool {
    /// More templates, by name.
    pub template_pool: Option<BTreeMap<String, Opaque>>,
    /// The name of a template, by unit.
    pub templates: Option<Strings>,
    /// The name of the other units' template.
    pub default_template_name: Option<String>,
    /// Drop from the pool what nothing names.
    pub auto_delete_unused_template: Option<bool>,
}

pub type GridStatus = Status<ChildStates>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ChildStates {
    /// The status of each unit's workload.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub states: Option<BTreeMap<String, Value>>,
    /// That of a ServiceGrid's Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load_balancer: Option<Value>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "site.superedge.io", version = "v1alpha2", kind = "NodeUnit", shortname = "nu")]
#[kube(status = "UnitStatus", doc = "A set of nodes, and what they bear as its members.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.readyRate"))]
#[kube(printcolumn(
    name = "Accepted",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Accepted\")].status"
))]
#[serde(rename_all = "camelCase")]
pub struct NodeUnitSpec {
    /// A note, with no effect.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = "edge", "enum" = ["edge", "cloud", "master", "other"]))]
    pub type_: Option<String>,
    /// Cordon the members.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unschedulable: Option<bool>,
    /// Members, by name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<Vec<String>>,
    /// Selects more members. An empty selector selects none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<Selector>,
    /// What a node bears while it is a member.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub set_node: Option<SetNode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = "L3", "enum" = ["L3", "L4", "L5"]))]
    #[schemars(extend("x-kubernetes-validations" = needs_a_cluster("self == 'L3'", "autonomyLevel L4 and L5 are")))]
    pub autonomy_level: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("x-kubernetes-validations" = needs_a_cluster("false", "unitCredentialConfigMapRef is")))]
    pub unit_credential_config_map_ref: Option<Opaque>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("x-kubernetes-validations" = needs_a_cluster("false", "unitClusterInfo is")))]
    pub unit_cluster_info: Option<Opaque>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    #[serde(skip_serializing_if = "Strings::is_empty")]
    pub match_labels: Strings,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub match_expressions: Vec<Expression>,
    #[serde(skip_serializing_if = "Strings::is_empty")]
    pub annotations: Strings,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Expression {
    pub key: Option<String>,
    pub operator: Option<String>,
    pub values: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SetNode {
    #[serde(skip_serializing_if = "Strings::is_empty")]
    pub labels: Strings,
    #[serde(skip_serializing_if = "Strings::is_empty")]
    pub annotations: Strings,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<Taint>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    pub key: Option<String>,
    pub value: Option<String>,
    pub effect: Option<String>,
    time_added: Option<String>,
}

type UnitStatus = Status<Membership>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Membership {
    pub ready_rate: String,
    pub ready_nodes: Vec<String>,
    pub not_ready_nodes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "site.superedge.io", version = "v1alpha2", kind = "NodeGroup", shortname = "ng")]
#[kube(status = "GroupStatus", doc = "A set of units.")]
#[kube(printcolumn(name = "Units", type_ = "integer", json_path = ".status.unitNumber"))]
#[kube(printcolumn(
    name = "Accepted",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Accepted\")].status"
))]
#[serde(rename_all = "camelCase")]
pub struct NodeGroupSpec {
    /// Units, by name.
    pub node_units: Option<Vec<String>>,
    /// Selects more units. An empty selector selects none.
    pub selector: Option<Selector>,
    /// Node labels' keys. A unit is made for each set of their values.
    pub auto_find_node_keys: Option<Vec<String>>,
    #[schemars(extend("x-kubernetes-validations" = unless("self.size() == 0", NO_WORKLOAD)))]
    pub workload: Option<Vec<Opaque>>,
}

type GroupStatus = Status<Units>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Units {
    pub unit_number: usize,
    pub node_units: Vec<String>,
}
