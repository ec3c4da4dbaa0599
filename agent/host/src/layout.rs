//! Where things live on the node. Drivers, log shippers and the kubelet rely on most of these names.

use std::path::{Path, PathBuf};
use std::{fs, io};

use holdfast_core::model::{ContainerId, Metadata, PodUid};
use holdfast_core::volume::slot::{Kind, Slot};
use holdfast_sys::file::{At, children, if_present};

/// Holds a link to each container's log.
pub const CONTAINER_LOGS: &str = "/var/log/containers";
/// Holds what is true only until the next boot.
pub const RUN: &str = "/run/holdfast";
/// Holds what the agent hands to the ingress.
pub const FOR_INGRESS: &str = "/run/holdfast/ingress";
const MAX_FILE_NAME: usize = 255;

#[derive(Clone, Debug)]
pub struct Layout {
    pub root: PathBuf,
    pub logs: PathBuf,
}

impl Layout {
    /// The folder that is the agent's alone.
    pub fn own(&self) -> PathBuf {
        own(&self.root)
    }

    pub fn pods(&self) -> PathBuf {
        self.root.join("pods")
    }

    pub fn pod(&self, uid: &PodUid) -> PathBuf {
        self.pods().join(uid.as_str())
    }

    /// Holds a folder for each kind of a pod's volumes, or of its raw devices.
    pub fn slots(&self, uid: &PodUid, devices: bool) -> PathBuf {
        self.pod(uid).join(if devices { "volumeDevices" } else { "volumes" })
    }

    pub fn slot(&self, slot: &Slot) -> PathBuf {
        self.slots(&slot.pod, slot.is_device).join(&*slot.kind.folder()).join(&slot.name)
    }

    /// What a container gets for a slot. A CSI volume's record lies beside it.
    pub fn content(&self, slot: &Slot) -> PathBuf {
        if slot.kind == Kind::Csi && !slot.is_device { self.slot(slot).join("mount") } else { self.slot(slot) }
    }

    pub fn sub_paths(&self, uid: &PodUid) -> PathBuf {
        self.pod(uid).join("volume-subpaths")
    }

    /// Where the kubelet's plugin of this name keeps what it does once for all pods.
    pub fn plugin(&self, name: &str) -> PathBuf {
        self.root.join("plugins/kubernetes.io").join(name)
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

/// Removes each [`Layout::log_link`] that leads into a folder.
pub fn unlink_logs(folder: &Path) -> io::Result<()> {
    for link in children(Path::new(CONTAINER_LOGS))? {
        if fs::read_link(&link).is_ok_and(|target| target.starts_with(folder)) {
            if_present(fs::remove_file(&link)).at(&link)?;
        }
    }
    Ok(())
}

/// [`Layout::own`], for a caller that knows only the root.
pub fn own(root: &Path) -> PathBuf {
    root.join("holdfast")
}

/// The last part of a path, where it is text.
pub fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}
