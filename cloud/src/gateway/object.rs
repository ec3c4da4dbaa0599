//! KubeGateway's resource, under its own name.

use holdfast_controller::custom::{Checked, Opaque};
use holdfast_controller::status::Status;
use holdfast_kube::{annotation, name};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const GATES: &str = "proxy.kubegateway.io/feature-gates";

/// The gateway checks it, and names what is wrong in the condition Accepted.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "proxy.kubegateway.io", version = "v1alpha1", kind = "UpstreamCluster", status = "ClusterStatus")]
#[kube(doc = "The API servers that the gateway serves under one name.")]
#[kube(printcolumn(
    name = "Accepted",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Accepted\")].status"
))]
pub struct UpstreamClusterSpec(Opaque);

type ClusterStatus = Status<Shown>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Shown {
    /// For a replica that starts while the spec is refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_accepted: Option<Essence>,
}

/// What counts of an UpstreamCluster, in a cluster or in a file. It has nothing of a Secret.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Essence {
    metadata: Metadata,
    /// As it is written. [`Spec`](super::config::Spec) is its type.
    pub spec: Value,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
    annotations: Annotations,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Annotations {
    #[serde(rename = "proxy.kubegateway.io/feature-gates")]
    gates: String,
}

impl Essence {
    pub fn of(object: &Checked<UpstreamCluster>) -> Self {
        let annotations = Annotations { gates: annotation(object, GATES).unwrap_or_default().into() };
        Self { metadata: Metadata { name: name(object).into(), annotations }, spec: object.written.clone() }
    }

    pub fn last_accepted(object: &Checked<UpstreamCluster>) -> Option<&Self> {
        object.status.as_ref()?.fields.last_accepted.as_ref().filter(|it| it.name() == name(object))
    }

    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn gates(&self) -> &str {
        &self.metadata.annotations.gates
    }
}
