//! The releases of Kubernetes that the agent works with, and the one that it says that it is.

use serde_json::Value;

/// A minor release of Kubernetes 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32);

pub const OLDEST: Release = Release(34);
pub const NEWEST: Release = Release(37);

/// What a control plane may ask of this node, by the names of the kubelet's gates.
pub const DECLARED_FEATURES: [&str; 4] = [
    "ExtendWebSocketsToKubelet",
    "InPlacePodLevelResourcesVerticalScaling",
    "InPlacePodVerticalScalingInitContainers",
    "RestartAllContainersOnContainerExits",
];

impl Release {
    /// From an API server's `/version`. One that emulates an older release counts as that.
    pub fn of_server(version: &Value) -> Option<Self> {
        // Vendors add to the number, as in `34+`.
        let number = |field: &str| version[field].as_str()?.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok();
        (number("major") == Some(1)).then(|| number("emulationMinor").or(number("minor")).map(Self))?
    }

    /// The one to report beside this control plane. A node may not be newer than its API server, and kubeadm will not upgrade
    /// a cluster far past its oldest node. With none known it is the oldest, which every supported kubeadm takes.
    pub fn reported_to(control_plane: Option<Self>) -> Self {
        control_plane.unwrap_or(OLDEST).min(NEWEST)
    }

    /// As a kubelet's version, with our own as its build.
    pub fn kubelet_version(self) -> String {
        format!("v{self}.0+holdfast.{}", env!("CARGO_PKG_VERSION"))
    }

    /// What is wrong with a control plane of this release, and the remedy.
    pub fn skew(self) -> Option<(String, &'static str)> {
        let remedy = match self {
            _ if self < OLDEST => "upgrade the control plane",
            _ if self > NEWEST => "upgrade holdfast; until then pods run without the fields that it does not know",
            _ => return None,
        };
        Some((
            format!("the control plane is Kubernetes {self}, and this holdfast supports {OLDEST} to {NEWEST}"),
            remedy,
        ))
    }

    /// The path of the API that has trust bundles and pods' certificates.
    pub fn certificates_api(control_plane: Option<Self>) -> &'static str {
        match control_plane {
            Some(Self(..37)) => "/apis/certificates.k8s.io/v1beta1",
            _ => "/apis/certificates.k8s.io/v1",
        }
    }
}

impl std::fmt::Display for Release {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "1.{}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_node_is_never_newer_than_its_server_and_says_when_that_is_out_of_range() {
        let cases = [
            (json!({"major": "1", "minor": "33"}), 33, true),
            (json!({"major": "1", "minor": "34+"}), 34, false),
            (json!({"major": "1", "minor": "37", "emulationMinor": "35"}), 35, false),
            (json!({"major": "1", "minor": "37", "emulationMinor": ""}), 37, false),
            (json!({"major": "1", "minor": "38"}), 37, true),
            (json!({"major": "", "minor": ""}), 34, false),
            (json!(null), 34, false),
        ];
        for (version, reported, is_skewed) in cases {
            let server = Release::of_server(&version);
            assert_eq!(Release::reported_to(server), Release(reported), "{version}");
            assert_eq!(server.and_then(Release::skew).is_some(), is_skewed, "{version}");
        }
    }
}
