//! The source of a volume whose content is not the node's, in a pod or in a PersistentVolume.
//!
//! A manifest never meets the API server, which is lax here anyway, and these words become paths and arguments.

use std::net::Ipv6Addr;

use holdfast_formats::names::{is_subdomain, is_word};
use holdfast_formats::{Invalid, invalid};

use super::id::ISCSI_PORT;
use super::slot::Kind;
use crate::model::{CsiSource, Flex, HostPath, InlineCsi, Iscsi, LocalSource, Nfs, PersistentVolumeSpec, Volume};

/// The fields that a PersistentVolume's spec may have beside those of the model, and that are not a source.
const NOT_A_SOURCE: &[&str] =
    &["nodeAffinity", "persistentVolumeReclaimPolicy", "storageClassName", "volumeAttributesClassName"];

#[derive(Clone, Copy, Debug)]
pub enum Backing<'a> {
    Csi(&'a CsiSource),
    Inline(&'a InlineCsi),
    Local(&'a LocalSource),
    Host(&'a HostPath),
    Nfs(&'a Nfs),
    Iscsi(&'a Iscsi),
    Flex(&'a Flex),
}

/// A field, and what is wrong with it.
pub type Flaw = (&'static str, &'static str);

/// A word that is safe as one argument and as one part of a path.
fn is_plain(text: &str) -> bool {
    is_word(text) && text.len() <= 223 && !text.contains('/') && !text.starts_with(['-', '.'])
}

fn is_path(path: &str) -> bool {
    path.starts_with('/') && !path.contains('\0') && !path.split('/').any(|part| part == "..")
}

/// It becomes part of a program's name.
fn is_filesystem(name: &str) -> bool {
    name.is_empty() || (is_plain(name) && !name.contains(','))
}

/// `host:port`, from a portal that may have neither a port nor brackets.
pub fn portal(text: &str) -> String {
    match text {
        _ if text.parse::<Ipv6Addr>().is_ok() => format!("[{text}]:{ISCSI_PORT}"),
        _ if text.ends_with(']') || !text.contains(':') => format!("{text}:{ISCSI_PORT}"),
        _ => text.into(),
    }
}

/// `server:/path`, as mount takes it.
pub fn export(Nfs { server, path, .. }: &Nfs) -> String {
    if server.parse::<Ipv6Addr>().is_ok() { format!("[{server}]:{path}") } else { format!("{server}:{path}") }
}

impl<'a> Backing<'a> {
    pub fn in_pod(volume: &'a Volume) -> Option<Self> {
        (volume.csi.as_deref().map(Self::Inline))
            .or(volume.nfs.as_deref().map(Self::Nfs))
            .or(volume.iscsi.as_deref().map(Self::Iscsi))
            .or(volume.flex_volume.as_deref().map(Self::Flex))
    }

    pub fn persistent(spec: &'a PersistentVolumeSpec) -> Result<Self, Invalid> {
        let all = [
            spec.csi.as_ref().map(Self::Csi),
            spec.local.as_ref().map(Self::Local),
            spec.host_path.as_ref().map(Self::Host),
            spec.nfs.as_ref().map(Self::Nfs),
            spec.iscsi.as_deref().map(Self::Iscsi),
            spec.flex_volume.as_ref().map(Self::Flex),
        ];
        let mut all = all.into_iter().flatten();
        match (all.next(), all.next(), spec.rest.keys().find(|key| !NOT_A_SOURCE.contains(&key.as_str()))) {
            (Some(only), None, _) => {
                only.check().map(|()| only).map_err(|(field, cause)| invalid!("spec.{field}: {cause}"))
            }
            (Some(_), Some(_), _) => Err("spec: this volume has more than one kind".into()),
            (None, _, Some(kind)) => Err(invalid!("persistent volumes of kind {kind} are not supported")),
            (None, _, None) => Err("spec: this volume has no kind".into()),
        }
    }

    pub fn field(self) -> &'static str {
        match self {
            Self::Csi(_) | Self::Inline(_) => "csi",
            Self::Local(_) => "local",
            Self::Host(_) => "hostPath",
            Self::Nfs(_) => "nfs",
            Self::Iscsi(_) => "iscsi",
            Self::Flex(_) => "flexVolume",
        }
    }

    /// A host path has no slot.
    pub fn kind(self) -> Option<Kind> {
        match self {
            Self::Csi(_) | Self::Inline(_) => Some(Kind::Csi),
            Self::Local(_) => Some(Kind::Local),
            Self::Host(_) => None,
            Self::Nfs(_) => Some(Kind::Nfs),
            Self::Iscsi(_) => Some(Kind::Iscsi),
            Self::Flex(it) => Some(Kind::Flex(it.driver.clone())),
        }
    }

    pub fn check(self) -> Result<(), Flaw> {
        const PATH: &str = "must be an absolute path with no '..'";
        const WORD: &str = "must be one word with no '/', and not begin with '-' or '.'";
        let need = |holds: bool, field, cause| if holds { Ok(()) } else { Err((field, cause)) };
        let driver = |name: &str| need(is_subdomain(&name.to_ascii_lowercase()), "csi.driver", "must be a domain name");
        match self {
            Self::Csi(it) => {
                driver(&it.driver).and(need(!it.volume_handle.is_empty(), "csi.volumeHandle", "is required"))
            }
            Self::Inline(it) => driver(&it.driver),
            Self::Local(it) => {
                need(is_path(&it.path), "local.path", PATH).and(need(is_filesystem(&it.fs_type), "local.fsType", WORD))
            }
            Self::Host(it) => need(is_path(&it.path), "hostPath.path", PATH),
            Self::Nfs(it) => {
                need(is_plain(&it.server), "nfs.server", WORD)?;
                need(it.path.starts_with('/') && !it.path.contains('\0'), "nfs.path", "must be an absolute path")
            }
            Self::Iscsi(it) => {
                let is_portal = |text: &String| {
                    is_plain(text) && portal(text).rsplit_once(':').is_some_and(|(_, it)| it.parse::<u16>().is_ok())
                };
                need(is_portal(&it.target_portal), "iscsi.targetPortal", "must be a host, with or without a port")?;
                need(it.portals.iter().all(is_portal), "iscsi.portals", "must be hosts, with or without a port")?;
                need(is_plain(&it.iqn), "iscsi.iqn", WORD)?;
                need(it.iscsi_interface.is_empty() || is_plain(&it.iscsi_interface), "iscsi.iscsiInterface", WORD)?;
                need(it.initiator_name.is_empty() || is_plain(&it.initiator_name), "iscsi.initiatorName", WORD)?;
                need(is_filesystem(&it.fs_type), "iscsi.fsType", WORD)?;
                need(!it.chap_auth_session || it.secret_ref.is_some(), "iscsi.secretRef", "is required for CHAP")
            }
            Self::Flex(it) => {
                let kind = Kind::Flex(it.driver.clone());
                let is_name = it.driver.split('/').all(is_plain) && Kind::of_folder(&kind.folder()) == Some(kind);
                need(
                    is_name,
                    "flexVolume.driver",
                    "must be a name such as vendor/driver, and not that of a built-in kind",
                )?;
                need(is_filesystem(&it.fs_type), "flexVolume.fsType", WORD)?;
                let is_reserved = |key: &String| {
                    let domain = format!(".{}", key.split('/').next().unwrap_or_default().to_ascii_lowercase());
                    domain.ends_with(".kubernetes.io") || domain.ends_with(".k8s.io")
                };
                need(!it.options.keys().any(is_reserved), "flexVolume.options", "kubernetes.io and k8s.io are reserved")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::fixture::pod;

    #[test]
    fn text_that_would_become_an_option_or_another_path_is_refused() {
        let iscsi = |field: &str, value: &str| json!({"iscsi": {"targetPortal": "san", "iqn": "iqn.a", field: value}});
        for (mut volume, field) in [
            (json!({"nfs": {"server": "-oremount", "path": "/"}}), "nfs.server"),
            (json!({"nfs": {"server": "s", "path": "export"}}), "nfs.path"),
            (json!({"csi": {"driver": "../d"}}), "csi.driver"),
            (iscsi("iqn", "iqn.a/../../b"), "iscsi.iqn"),
            (iscsi("targetPortal", "san:http"), "iscsi.targetPortal"),
            (iscsi("iscsiInterface", "--help"), "iscsi.iscsiInterface"),
            (iscsi("fsType", "ext4/../../sh"), "iscsi.fsType"),
            (json!({"flexVolume": {"driver": "a/../../bin/sh"}}), "flexVolume.driver"),
            (json!({"flexVolume": {"driver": "kubernetes.io/empty-dir"}}), "flexVolume.driver"),
            (
                json!({"flexVolume": {"driver": "a/b", "options": {"kubernetes.io/pod.name": "x"}}}),
                "flexVolume.options",
            ),
            (
                json!({"flexVolume": {"driver": "a/b", "secretRef": {"name": "s", "namespace": "n"}}}),
                "secretRef.namespace",
            ),
        ] {
            volume["name"] = "v".into();
            let refusals = pod(json!({"volumes": [volume]})).refusals;
            assert!(
                matches!(&refusals[..], [it] if it.starts_with(&format!("spec.volumes[0].{field}: "))),
                "{refusals:?}"
            );
        }
    }

    #[test]
    fn a_portal_gets_the_default_port_and_an_ipv6_server_its_brackets() {
        let portals = ["san", "san:860", "fd00::1", "[fd00::1]", "[fd00::1]:860"].map(portal);
        assert_eq!(portals, ["san:3260", "san:860", "[fd00::1]:3260", "[fd00::1]:3260", "[fd00::1]:860"]);
        assert_eq!(export(&Nfs { server: "fd00::1".into(), path: "/a b".into(), read_only: false }), "[fd00::1]:/a b");
    }
}
