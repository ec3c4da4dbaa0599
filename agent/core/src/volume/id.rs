//! What names a volume on the node, however many pods use it. An id is enough to take its volume down.

use std::fmt;

use holdfast_formats::sha256_hex;
use serde::{Deserialize, Serialize};

use crate::model::PodUid;

pub const ISCSI_PORT: &str = "3260";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum VolumeId {
    Csi(CsiId),
    /// By the name of its slots.
    Local(String),
    Nfs(String),
    Iscsi(Lun),
    Flex {
        driver: String,
        name: String,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CsiId {
    pub driver: String,
    pub handle: String,
    pub form: Form,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    #[default]
    Files,
    /// It lives and ends with its pod, and is neither attached nor staged.
    Inline,
    /// With the PersistentVolume's name, under which the kubelet keeps it.
    Device(String),
    /// It is staged, and nothing names it any more. Its handle is the name of its folder.
    Nameless,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lun {
    pub interface: String,
    /// The first one, with its port.
    pub portal: String,
    pub target: String,
    pub number: u16,
    pub is_device: bool,
}

impl CsiId {
    /// Its entry in a Node's `volumesInUse`.
    pub fn unique_name(&self) -> String {
        format!("kubernetes.io/csi/{}^{}", self.driver, self.handle)
    }

    /// The name of the folder in which it is staged.
    pub fn folder(&self) -> String {
        if self.form == Form::Nameless { self.handle.clone() } else { sha256_hex(self.handle.as_bytes()) }
    }

    /// The name of its VolumeAttachment for a node.
    pub fn attachment_name(&self, node: &str) -> String {
        format!("csi-{}", sha256_hex(format!("{}{}{node}", self.handle, self.driver).as_bytes()))
    }
}

impl Lun {
    /// The controller names a LUN by its portal as the user wrote it.
    pub fn unique_name(&self, portal: &str) -> String {
        format!("kubernetes.io/iscsi/{portal}:{}:{}", self.target, self.number)
    }

    /// The kubelet's two folders for it, one inside the other.
    pub fn folders(&self) -> [String; 2] {
        [format!("iface-{}", self.interface), format!("{}-{}-lun-{}", self.portal, self.target, self.number)]
    }

    pub fn of_folders([outer, inner]: [&str; 2], is_device: bool) -> Option<Self> {
        let (rest, number) = inner.rsplit_once("-lun-")?;
        // A host's name may hold a dash, but the port after it may not.
        let is_end = |at: &usize| rest[..*at].rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        let end = rest.match_indices('-').map(|(at, _)| at).find(is_end)?;
        let interface = outer.strip_prefix("iface-")?.into();
        let portal = rest[..end].into();
        let target = rest[end + 1..].into();
        Some(Self { interface, portal, target, number: number.parse().ok()?, is_device })
    }
}

impl VolumeId {
    /// Each pod mounts a share for itself, and two may mean different ones by one name.
    pub fn nfs(pod: &PodUid, name: &str) -> Self {
        Self::Nfs(format!("{pod}/{name}"))
    }

    /// The entries of `volumesInUse` that may stand for it.
    pub fn unique_names(&self) -> Vec<String> {
        match self {
            Self::Csi(id) => vec![id.unique_name()],
            Self::Iscsi(lun) => {
                let short = lun.portal.strip_suffix(ISCSI_PORT).and_then(|it| it.strip_suffix(':'));
                short.into_iter().chain([lun.portal.as_str()]).map(|portal| lun.unique_name(portal)).collect()
            }
            Self::Flex { driver, name } => vec![format!("{driver}/{name}")],
            Self::Local(_) | Self::Nfs(_) => Vec::new(),
        }
    }

    /// What only one operation at a time may touch. The LUNs of a target share its sessions, and a CSI volume
    /// shares its folder with the nameless one that it may turn out to be.
    pub fn turn(&self) -> Self {
        match self {
            Self::Iscsi(lun) => Self::Iscsi(Lun { target: lun.target.clone(), ..Lun::default() }),
            Self::Csi(id) if id.form == Form::Files => {
                Self::Csi(CsiId { driver: id.driver.clone(), handle: id.folder(), form: Form::Nameless })
            }
            _ => self.clone(),
        }
    }
}

impl fmt::Display for VolumeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Csi(CsiId { driver, handle: name, .. }) | Self::Flex { driver, name } => {
                write!(f, "volume {name:?} of driver {driver}")
            }
            Self::Local(name) | Self::Nfs(name) => write!(f, "volume {name:?}"),
            Self::Iscsi(lun) => write!(f, "LUN {} of {}", lun.number, lun.target),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lun_is_found_again_from_its_folders_and_in_either_spelling() {
        for portal in ["san-1.shop-a.example:3260", "[fd00::1]:860", "10.0.0.1:3260"] {
            let interface = "default".into();
            let target = "iqn.2001-04.com.example:1-lun-x".into();
            let lun = Lun { interface, portal: portal.into(), target, number: 7, is_device: true };
            let [outer, inner] = lun.folders();
            assert_eq!(Lun::of_folders([&outer, &inner], true), Some(lun));
        }
        assert_eq!(Lun::of_folders(["iface-a", "stray"], false), None);
        let lun = Lun { portal: "san:3260".into(), target: "eui.1".into(), ..Lun::default() };
        let names = VolumeId::Iscsi(lun).unique_names();
        assert_eq!(names, ["kubernetes.io/iscsi/san:eui.1:0", "kubernetes.io/iscsi/san:3260:eui.1:0"]);
    }
}
