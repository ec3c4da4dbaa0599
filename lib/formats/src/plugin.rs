//! Which plugins may register.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use crate::names::{is_extended_resource, is_subdomain};
use crate::{Invalid, invalid};

const DEVICE_VERSION: &str = "v1beta1";
/// The one that we prefer is first. Their messages are the same.
const DRA_VERSIONS: [&str; 2] = ["v1", "v1beta1"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Csi,
    Device,
    /// With the version of the service to call.
    Dra(&'static str),
}

/// Judges what a plugin says of itself.
pub fn admit(kind: &str, name: &str, versions: &[String]) -> Result<Kind, Invalid> {
    match kind {
        "CSIPlugin" | "DRAPlugin" if name.len() > 63 || !is_subdomain(&name.to_ascii_lowercase()) => {
            Err(invalid!("driver name {name:?} is not a domain name of at most 63 characters"))
        }
        "CSIPlugin" if !versions.iter().any(|version| is_csi_1(version)) => {
            Err(invalid!("CSI driver {name} offers versions {versions:?}, and this node needs 1.x"))
        }
        "CSIPlugin" => Ok(Kind::Csi),
        "DevicePlugin" => admit_device(name, versions).map(|()| Kind::Device),
        "DRAPlugin" => {
            let version = DRA_VERSIONS.into_iter().find(|it| versions.contains(&format!("{it}.DRAPlugin")));
            let needed = "this node needs v1.DRAPlugin or v1beta1.DRAPlugin";
            version.map(Kind::Dra).ok_or_else(|| invalid!("DRA driver {name} offers {versions:?}, and {needed}"))
        }
        _ => {
            Err(invalid!("plugin {name:?} is of type {kind:?}; this node serves CSIPlugin, DevicePlugin and DRAPlugin"))
        }
    }
}

/// Judges a device plugin, whichever way it registers.
pub fn admit_device(resource: &str, versions: &[String]) -> Result<(), Invalid> {
    // A quota names the resource with this prefix, and that name must be valid too.
    if !is_extended_resource(resource)
        || resource.starts_with("requests.")
        || !is_label_key(&format!("requests.{resource}"))
    {
        return Err(invalid!("{resource:?} is not an extended resource name such as vendor.example/sensor"));
    }
    if !versions.iter().any(|version| version == DEVICE_VERSION) {
        return Err(invalid!(
            "the plugin for {resource} offers versions {versions:?}, and this node needs {DEVICE_VERSION}"
        ));
    }
    Ok(())
}

/// Judges a driver's NodeGetInfo. One bad value would make the API server refuse every driver's entry.
pub fn admit_node_info(node_id: &str, topology: &BTreeMap<String, String>) -> Result<(), Invalid> {
    if !(1..=256).contains(&node_id.len()) {
        return Err(invalid!("NodeGetInfo gave a node id of {} bytes; it must have 1 to 256", node_id.len()));
    }
    match topology.iter().find(|(key, value)| !is_label_key(key) || !(value.is_empty() || is_label_word(value))) {
        Some((key, value)) => {
            Err(invalid!("NodeGetInfo gave the topology {key:?}={value:?}, which is not a valid label"))
        }
        None => Ok(()),
    }
}

/// Where a plugin that was found at `socket` does its work.
pub fn announced_endpoint(socket: &Path, endpoint: &str) -> Result<PathBuf, Invalid> {
    match endpoint.strip_prefix("unix://").unwrap_or(endpoint) {
        "" => Ok(socket.to_owned()),
        path if path.starts_with('/') => Ok(path.into()),
        _ => Err(invalid!("endpoint {endpoint:?} is not an absolute path")),
    }
}

/// Where a plugin that called the socket in `folder` does its work.
pub fn endpoint_within(folder: &Path, endpoint: &str) -> Result<PathBuf, Invalid> {
    let inside = Path::new(endpoint.trim_start_matches('/'));
    if inside.file_name().is_none() || inside.components().any(|step| step == Component::ParentDir) {
        return Err(invalid!("endpoint {endpoint:?} does not name a socket in {}", folder.display()));
    }
    Ok(folder.join(inside))
}

fn is_csi_1(version: &str) -> bool {
    let minor = version.trim().trim_start_matches('v').strip_prefix("1.");
    minor.is_some_and(|minor| minor.starts_with(|c: char| c.is_ascii_digit()))
}

fn is_label_key(key: &str) -> bool {
    match key.split_once('/') {
        Some((domain, name)) => is_subdomain(domain) && is_label_word(name),
        None => is_label_word(key),
    }
}

fn is_label_word(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || "-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plugin_is_admitted_by_type_name_and_version() {
        let long = "a".repeat(64);
        for (kind, name, versions, expected) in [
            ("CSIPlugin", "Disk.example", "0.3.0 v1.2 2.0.0", Ok(Kind::Csi)),
            ("CSIPlugin", "disk.example", "0.3.0 2.0.0 10.1 1.x", Err("needs 1.x")),
            ("CSIPlugin", "disk.example", "", Err("needs 1.x")),
            ("CSIPlugin", "../disk", "1.0.0", Err("not a domain name")),
            ("CSIPlugin", &long, "1.0.0", Err("not a domain name")),
            ("DevicePlugin", "a.example/Gpu_1", "v1alpha v1beta1", Ok(Kind::Device)),
            ("DevicePlugin", "a.example/gpu", "v1alpha", Err("needs v1beta1")),
            ("DevicePlugin", "cpu", "v1beta1", Err("not an extended resource")),
            ("DevicePlugin", "/gpu", "v1beta1", Err("not an extended resource")),
            ("DevicePlugin", "a.example/b/c", "v1beta1", Err("not an extended resource")),
            ("DevicePlugin", "x.kubernetes.io/gpu", "v1beta1", Err("not an extended resource")),
            ("DevicePlugin", "requests.example/gpu", "v1beta1", Err("not an extended resource")),
            ("DRAPlugin", "a.example", "v1beta1.DRAPlugin v1.DRAPlugin", Ok(Kind::Dra("v1"))),
            ("DRAPlugin", "a.example", "v1alpha1.DRAResourceHealth v1beta1.DRAPlugin", Ok(Kind::Dra("v1beta1"))),
            ("DRAPlugin", "a.example", "1.0.0", Err("needs v1.DRAPlugin")),
            ("DRAPlugin", "a,b", "v1.DRAPlugin", Err("not a domain name")),
            ("NetworkPlugin", "a.example", "v1", Err("of type \"NetworkPlugin\"")),
        ] {
            let versions: Vec<_> = versions.split_whitespace().map(String::from).collect();
            match (admit(kind, name, &versions), expected) {
                (Err(error), Err(cause)) => assert!(error.to_string().contains(cause), "{error}"),
                (outcome, expected) => assert_eq!(outcome.ok(), expected.ok(), "{name}"),
            }
        }
    }

    #[test]
    fn node_info_that_the_api_server_would_refuse_is_refused() {
        let admitted = |id, key: &str, value: &str| admit_node_info(id, &[(key.into(), value.into())].into()).is_ok();
        assert!(admitted("n", "a.example/zone", "north") && admitted("n", "zone", ""));
        assert!(!admitted("", "zone", "north") && !admitted("n", "zone", "far north") && !admitted("n", "A/b", "c"));
    }

    #[test]
    fn an_endpoint_resolves_to_a_socket_or_is_refused() {
        let base = Path::new("/base");
        assert_eq!(announced_endpoint(base, ""), Ok("/base".into()));
        assert_eq!(announced_endpoint(base, "unix:///csi.sock"), Ok("/csi.sock".into()));
        assert!(announced_endpoint(base, "csi.sock").is_err());
        assert_eq!(endpoint_within(base, "/a/b.sock"), Ok("/base/a/b.sock".into()));
        assert!(["", ".", "../b.sock", "a/../../b"].iter().all(|endpoint| endpoint_within(base, endpoint).is_err()));
    }
}
