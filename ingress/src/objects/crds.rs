//! Contour's and Tengine's resources, under their own names. The comments on their fields are what `kubectl explain` shows.
#![expect(clippy::duplicated_attributes, reason = "two columns may have one type")]

use holdfast_controller::custom::{Opaque, definition};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResource;
use kube::core::crd::merge_crds;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub fn all() -> anyhow::Result<[CustomResourceDefinition; 3]> {
    let checksum = merge_crds(vec![definition::<SecretCheckSum>(), definition::<OldSecretCheckSum>()], "v1")?;
    Ok([definition::<IngressRoute>(), definition::<TLSCertificateDelegation>(), checksum])
}

/// The ingress checks it, and names what is wrong in the status.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "contour.heptio.com", version = "v1beta1", kind = "IngressRoute", namespaced)]
#[kube(status = "RouteStatus", doc = "The routes of a host, or of the paths that another IngressRoute delegates.")]
#[kube(printcolumn(name = "FQDN", type_ = "string", json_path = ".spec.virtualhost.fqdn"))]
#[kube(printcolumn(name = "Status", type_ = "string", json_path = ".status.currentStatus"))]
#[kube(printcolumn(name = "Description", type_ = "string", json_path = ".status.description"))]
pub struct IngressRouteSpec(Opaque);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(with = "Opaque")]
pub struct RouteStatus {
    pub current_status: String,
    pub description: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "contour.heptio.com", version = "v1beta1", kind = "TLSCertificateDelegation", namespaced)]
#[kube(status = "Opaque", doc = "Lets other namespaces serve this one's certificates.")]
pub struct DelegationSpec {
    pub delegations: Option<Vec<Grant>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    pub secret_name: Option<String>,
    pub target_namespaces: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "tengine.taobao.org", version = "v1", kind = "SecretCheckSum", namespaced)]
#[kube(status = "Opaque", doc = "The set of certificates that may be served together.")]
#[kube(printcolumn(name = "Checksum", type_ = "string", json_path = ".spec.checksum"))]
pub struct ChecksumSpec {
    #[schemars(required, extend("format" = "date-time"))]
    pub timestamp: Option<String>,
    pub checksum: Option<String>,
    pub ids: Option<Vec<String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "tengine.taobao.org", version = "v1alpha1", kind = "SecretCheckSum", namespaced)]
#[kube(root = "OldSecretCheckSum", status = "Opaque", doc = "The same as in v1.")]
#[kube(printcolumn(name = "Checksum", type_ = "string", json_path = ".spec.checksum"))]
pub struct OldChecksumSpec(ChecksumSpec);

impl From<OldChecksumSpec> for ChecksumSpec {
    fn from(old: OldChecksumSpec) -> Self {
        old.0
    }
}
