//! What one pod wants of the volume reconciler.

use std::sync::Arc;

use super::claim::{self, Csi};
use super::files::{self, Files};
use crate::model::{ChangePolicy, Lack, Medium, Objects, Pod, PodUid, Volume};
use crate::pod::field::Place;

/// The kinds of volume that have a folder under the pod's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    EmptyDir,
    ConfigMap,
    Secret,
    Downward,
    Projected,
    Csi,
}

impl Kind {
    pub const ALL: [Self; 6] =
        [Self::EmptyDir, Self::ConfigMap, Self::Secret, Self::Downward, Self::Projected, Self::Csi];

    /// The kubelet's name for the folder that holds a pod's volumes of this kind.
    pub fn folder(self) -> &'static str {
        match self {
            Self::EmptyDir => "kubernetes.io~empty-dir",
            Self::ConfigMap => "kubernetes.io~configmap",
            Self::Secret => "kubernetes.io~secret",
            Self::Downward => "kubernetes.io~downward-api",
            Self::Projected => "kubernetes.io~projected",
            Self::Csi => "kubernetes.io~csi",
        }
    }
}

/// One volume's folder in one pod: `pods/<pod>/volumes/<kind>/<name>`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    pub pod: PodUid,
    pub kind: Kind,
    /// The volume's name in the pod; for a claim, the PersistentVolume's name.
    pub name: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Want {
    /// The volume's name in the pod.
    pub volume: String,
    /// `None` while a claim has not led to its volume.
    pub slot: Option<Slot>,
    pub source: Result<Source, Lack>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Local(Arc<Local>),
    Csi(Arc<Csi>),
}

/// A volume that the node makes by itself.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Local {
    /// The size of its memory filesystem, zero being the kernel's default. `None` is on disk.
    pub memory: Option<i64>,
    /// The page size, where it is made of huge pages.
    pub huge_pages: Option<i64>,
    /// `None` for an `emptyDir`.
    pub files: Option<Files>,
    pub group: Option<u32>,
}

/// The group that must own a volume's content.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ownership {
    pub group: u32,
    pub policy: ChangePolicy,
}

/// The volumes that some container of the pod mounts, host paths aside.
pub fn wants(pod: &Pod, place: &Place, objects: &Objects) -> Vec<Want> {
    let mounted =
        |it: &&Volume| pod.all_containers().flat_map(|it| &it.volume_mounts).any(|mount| mount.name == it.name);
    let volumes = pod.spec.volumes.iter().filter(mounted).filter(|it| it.host_path.is_none());
    volumes.map(|volume| want(pod, volume, place, objects)).collect()
}

fn want(pod: &Pod, volume: &Volume, place: &Place, objects: &Objects) -> Want {
    let slot = |kind, name: &str| Slot { pod: pod.uid().clone(), kind, name: name.into() };
    if let Some(reference) = &volume.persistent_volume_claim {
        return Want {
            volume: volume.name.clone(),
            slot: claim::volume_name(pod, reference, objects).ok().map(|name| slot(Kind::Csi, name)),
            source: claim::resolve(pod, reference, objects).map(|csi| Source::Csi(Arc::new(csi))),
        };
    }
    let kind = match volume {
        Volume { config_map: Some(_), .. } => Kind::ConfigMap,
        Volume { secret: Some(_), .. } => Kind::Secret,
        Volume { downward_api: Some(_), .. } => Kind::Downward,
        Volume { projected: Some(_), .. } => Kind::Projected,
        _ => Kind::EmptyDir,
    };
    let memory = match (kind, &volume.empty_dir) {
        (Kind::EmptyDir, Some(dir)) if dir.medium == Medium::Memory => {
            let bounds = [
                dir.size_limit.map(|it| it.value()),
                pod.limit("memory").map(|it| it.value()),
                place.allocatable.get("memory").map(|it| it.value()),
            ];
            Some(bounds.into_iter().flatten().filter(|bytes| *bytes > 0).min().unwrap_or(0))
        }
        (Kind::EmptyDir | Kind::ConfigMap, _) => None,
        _ => Some(0),
    };
    let huge_pages = match volume.empty_dir.as_ref().map(|it| it.medium) {
        Some(Medium::HugePages(size)) => crate::pod::huge::volume_page_size(pod, size).ok(),
        _ => None,
    };
    let files = (kind != Kind::EmptyDir).then(|| files::of(pod, volume, place, objects)).transpose();
    let local =
        |files| Source::Local(Arc::new(Local { memory, huge_pages, files, group: pod.spec.security_context.fs_group }));
    Want { volume: volume.name.clone(), slot: Some(slot(kind, &volume.name)), source: files.map(local) }
}
