//! Where things live on the node. Drivers, log shippers and the kubelet rely on most of these names.

use std::path::{Path, PathBuf};

use holdfast_core::model::{ContainerId, Metadata, PodUid, sha256_hex};
use holdfast_core::volume::claim::VolumeId;
use holdfast_core::volume::want::Slot;

/// Holds a link to each container's log.
pub const CONTAINER_LOGS: &str = "/var/log/containers";
/// Holds what is true only until the next boot.
pub const RUN: &str = "/run/holdfast";
const MAX_FILE_NAME: usize = 255;

#[derive(Clone, Debug)]
pub struct Layout {
    pub root: PathBuf,
    pub logs: PathBuf,
}

impl Layout {
    /// The folder that is the agent's alone.
    pub fn own(&self) -> PathBuf {
        self.root.join("holdfast")
    }

    pub fn pods(&self) -> PathBuf {
        self.root.join("pods")
    }

    pub fn pod(&self, uid: &PodUid) -> PathBuf {
        self.pods().join(uid.as_str())
    }

    pub fn slot(&self, slot: &Slot) -> PathBuf {
        self.pod(&slot.pod).join("volumes").join(slot.kind.folder()).join(&slot.name)
    }

    /// What a container mounts for a slot. A CSI volume's record lies beside it.
    pub fn content(&self, slot: &Slot) -> PathBuf {
        let is_csi = slot.kind == holdfast_core::volume::want::Kind::Csi;
        if is_csi { self.slot(slot).join("mount") } else { self.slot(slot) }
    }

    pub fn sub_paths(&self, uid: &PodUid) -> PathBuf {
        self.pod(uid).join("volume-subpaths")
    }

    pub fn stages(&self) -> PathBuf {
        self.root.join("plugins/kubernetes.io/csi")
    }

    pub fn stage(&self, id: &VolumeId) -> PathBuf {
        self.stages().join(&id.driver).join(sha256_hex(id.handle.as_bytes()))
    }

    pub fn registry(&self) -> PathBuf {
        self.root.join("plugins_registry")
    }

    pub fn pod_logs(&self, pod: &Metadata) -> PathBuf {
        self.logs.join(format!("{}_{}_{}", pod.namespace, pod.name, pod.uid))
    }

    pub fn log_link(pod: &Metadata, container: &str, id: &ContainerId) -> PathBuf {
        let name = format!("{}_{}_{container}-{id}", pod.name, pod.namespace);
        let name: String = name.chars().take(MAX_FILE_NAME - ".log".len()).collect();
        Path::new(CONTAINER_LOGS).join(name + ".log")
    }
}

/// The last part of a path, where it is text.
pub fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}
