//! The kinds that are read, and the definitions of those that are Contour's and Tengine's.

use holdfast_controller::api::Kind;
use holdfast_controller::schema::{about, anything, bundle, definition, list, object, string};
use serde_json::{Value, json};

pub const ROUTE: Kind = Kind::new("contour.heptio.com/v1beta1", "IngressRoute", "ingressroutes");
pub const DELEGATION: Kind =
    Kind::new("contour.heptio.com/v1beta1", "TLSCertificateDelegation", "tlscertificatedelegations");
pub const CHECKSUM: Kind = Kind::new("tengine.taobao.org/v1", "SecretCheckSum", "secretchecksums");
pub const OLD_CHECKSUM: Kind = Kind { api_version: "tengine.taobao.org/v1alpha1", ..CHECKSUM };
pub const INGRESS: Kind = Kind::new("networking.k8s.io/v1", "Ingress", "ingresses");
pub const CLASS: Kind = Kind::new("networking.k8s.io/v1", "IngressClass", "ingressclasses");
pub const SECRET: Kind = Kind::new("v1", "Secret", "secrets");
pub const SERVICE: Kind = Kind::new("v1", "Service", "services");
pub const SLICE: Kind = Kind::new("discovery.k8s.io/v1", "EndpointSlice", "endpointslices");

pub fn all() -> Value {
    let route = about("The ingress checks it, and names what is wrong in the status.", anything());
    let columns = [
        ["FQDN", "string", ".spec.virtualhost.fqdn"],
        ["Status", "string", ".status.currentStatus"],
        ["Description", "string", ".status.description"],
    ];
    let delegations = list(object(json!({"secretName": string(), "targetNamespaces": list(string())})));
    let mut sum = object(
        json!({"timestamp": {"type": "string", "format": "date-time"}, "checksum": string(), "ids": list(string())}),
    );
    sum["required"] = json!(["timestamp"]);
    let mut checksum = definition(CHECKSUM, "Namespaced", &[], sum, &[["Checksum", "string", ".spec.checksum"]]);
    let current = checksum["spec"]["versions"][0].clone();
    let mut old = checksum["spec"]["versions"][0].clone();
    (old["name"], old["storage"]) = ("v1alpha1".into(), false.into());
    checksum["spec"]["versions"] = json!([current, old]);
    bundle([
        definition(ROUTE, "Namespaced", &[], route, &columns),
        definition(DELEGATION, "Namespaced", &[], object(json!({"delegations": delegations})), &[]),
        checksum,
    ])
}
