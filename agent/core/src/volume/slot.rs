//! The place of one volume in one pod's folder.

use std::borrow::Cow;

use crate::model::PodUid;

/// The kinds of volume that have a folder under the pod's own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    EmptyDir,
    ConfigMap,
    Secret,
    Downward,
    Projected,
    Csi,
    Local,
    Nfs,
    Iscsi,
    /// With the driver's name.
    Flex(String),
}

const FOLDERS: [(Kind, &str); 9] = [
    (Kind::EmptyDir, "kubernetes.io~empty-dir"),
    (Kind::ConfigMap, "kubernetes.io~configmap"),
    (Kind::Secret, "kubernetes.io~secret"),
    (Kind::Downward, "kubernetes.io~downward-api"),
    (Kind::Projected, "kubernetes.io~projected"),
    (Kind::Csi, "kubernetes.io~csi"),
    (Kind::Local, "kubernetes.io~local-volume"),
    (Kind::Nfs, "kubernetes.io~nfs"),
    (Kind::Iscsi, "kubernetes.io~iscsi"),
];

/// The kubelet's folders for kinds that we do not serve. Any other name is a FlexVolume driver's.
const FOREIGN: [&str; 3] = ["kubernetes.io~fc", "kubernetes.io~git-repo", "kubernetes.io~portworx-volume"];

impl Kind {
    /// The kubelet's name for the folder that holds a pod's volumes of this kind.
    pub fn folder(&self) -> Cow<'static, str> {
        match self {
            Self::Flex(driver) => driver.replace('/', "~").into(),
            _ => FOLDERS.iter().find(|(kind, _)| kind == self).map_or("", |(_, folder)| folder).into(),
        }
    }

    pub fn of_folder(folder: &str) -> Option<Self> {
        let own = FOLDERS.iter().find(|(_, it)| *it == folder).map(|(kind, _)| kind.clone());
        let is_driver = !FOREIGN.contains(&folder) && !folder.is_empty() && !folder.starts_with('.');
        own.or_else(|| is_driver.then(|| Self::Flex(folder.replace('~', "/"))))
    }

    /// Whether its content is somebody else's, and so is never deleted.
    pub fn is_driven(&self) -> bool {
        *self >= Self::Csi
    }

    /// Whether the node writes its files.
    pub fn is_projected(&self) -> bool {
        *self != Self::EmptyDir && !self.is_driven()
    }
}

/// `pods/<pod>/volumes/<kind>/<name>`, or the same under `volumeDevices`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    pub pod: PodUid,
    pub kind: Kind,
    /// The volume's name in the pod; for a claim, the PersistentVolume's name.
    pub name: String,
    /// A raw device, whose slot is a link.
    pub is_device: bool,
}

impl Slot {
    pub fn folder(pod: &PodUid, kind: Kind, name: &str) -> Self {
        Self { pod: pod.clone(), kind, name: name.into(), is_device: false }
    }
}

/// The volumes that a paused pod gives up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Share {
    Scratch,
    Driven,
}

impl Share {
    pub fn covers(self, kind: &Kind) -> bool {
        if self == Self::Scratch { *kind == Kind::EmptyDir } else { kind.is_driven() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folders_name_gives_its_kind_and_only_the_nodes_own_may_be_emptied() {
        let flex = Kind::Flex("kubernetes.io/lvm".into());
        let kinds: Vec<Kind> = FOLDERS.into_iter().map(|(kind, _)| kind).chain([flex.clone()]).collect();
        assert!(kinds.iter().all(|kind| Kind::of_folder(&kind.folder()).as_ref() == Some(kind)));
        let driven: Vec<Kind> = kinds.into_iter().filter(Kind::is_driven).collect();
        assert_eq!(driven, [Kind::Csi, Kind::Local, Kind::Nfs, Kind::Iscsi, flex]);
        assert_eq!([Kind::of_folder("kubernetes.io~fc"), Kind::of_folder(".draft")], [None, None]);
    }
}
