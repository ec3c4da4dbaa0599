//! Filesystems, and what each pod keeps on them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use futures_util::future::join_all;
use holdfast_core::model::{Medium, Pod, PodStatus, Volume};
use holdfast_core::volume::id::{CsiId, VolumeId};
use holdfast_core::volume::slot::{Kind, Slot};
use holdfast_core::volume::want::claim_name;
use holdfast_proto::cri;
use holdfast_proto::csi::volume_usage::Unit;
use jiff::Timestamp;
use serde::Serialize;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Stats;
use super::pod_usage::{RUNTIME_PATIENCE, container_id, runtime_stats};
use super::walk;

/// A filesystem's size, and what it or one thing on it uses. It serializes as the summary has it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Space {
    #[serde(skip)]
    pub time: Timestamp,
    #[serde(skip)]
    pub filesystem: u64,
    #[serde(rename = "availableBytes")]
    pub available: Option<u64>,
    #[serde(rename = "capacityBytes")]
    pub capacity: Option<u64>,
    #[serde(rename = "usedBytes")]
    pub used: Option<u64>,
    pub inodes_free: Option<u64>,
    pub inodes: Option<u64>,
    pub inodes_used: Option<u64>,
}

pub struct VolumeSpace {
    pub name: String,
    pub claim: Option<String>,
    /// Whether it counts towards the pod's ephemeral storage.
    pub ephemeral: bool,
    pub space: Space,
}

/// What one pod keeps on disks. Containers go by their names.
#[derive(Default)]
pub struct Holdings {
    pub volumes: Vec<VolumeSpace>,
    pub logs: BTreeMap<String, Space>,
    pub layers: BTreeMap<String, Space>,
}

impl Space {
    /// Some kinds of filesystem have no id.
    pub fn is_on_one_filesystem_with(&self, other: &Self) -> bool {
        self.filesystem == other.filesystem && (self.filesystem != 0 || self.capacity == other.capacity)
    }

    fn holding(self, usage: &cri::FilesystemUsage) -> Self {
        let value = |it: &Option<cri::UInt64Value>| it.as_ref().map(|it| it.value);
        Self { used: value(&usage.used_bytes), inodes_used: value(&usage.inodes_used), ..self }
    }
}

impl Holdings {
    /// The parts of its ephemeral storage that are under the root folder or among the logs.
    pub fn on_node(&self) -> impl Iterator<Item = &Space> {
        self.volumes.iter().filter(|it| it.ephemeral).map(|it| &it.space).chain(self.logs.values())
    }
}

/// The bytes and the inodes that some things use together.
pub fn total<'a>(parts: impl Iterator<Item = &'a Space>) -> (u64, u64) {
    parts.fold((0, 0), |(bytes, inodes), it| {
        (bytes.saturating_add(it.used.unwrap_or(0)), inodes.saturating_add(it.inodes_used.unwrap_or(0)))
    })
}

/// Blocks.
pub fn statvfs(path: &Path) -> Option<Space> {
    let it = nix::sys::statvfs::statvfs(path).ok()?;
    let count = |number: u128| u64::try_from(number).ok();
    let bytes = |blocks| count(u128::from(blocks) * u128::from(it.fragment_size()));
    Some(Space {
        time: Timestamp::now(),
        filesystem: count(it.filesystem_id().into())?,
        available: bytes(it.blocks_available()),
        capacity: bytes(it.blocks()),
        used: bytes(it.blocks().saturating_sub(it.blocks_free())),
        inodes_free: count(it.files_free().into()),
        inodes: count(it.files().into()),
        inodes_used: count(it.files().saturating_sub(it.files_free()).into()),
    })
}

/// The whole filesystem that holds a path.
pub async fn filesystem(stats: &Stats, path: &Path) -> Option<Space> {
    let name = format!("filesystem {}", path.display());
    let path = path.to_owned();
    stats.meter.read(name, async { spawn_blocking(move || statvfs(&path)).await.ok()? }).await
}

/// The same for a filesystem whose server may be dead. However many mounts it has, they keep only a few threads.
async fn remote(stats: &Stats, path: PathBuf) -> Option<Space> {
    static THREADS: Semaphore = Semaphore::const_new(8);
    let name = format!("filesystem {}", path.display());
    let measure = async {
        let thread = timeout(RUNTIME_PATIENCE, THREADS.acquire()).await.ok()?;
        spawn_blocking(move || (statvfs(&path), thread).0).await.ok()?
    };
    stats.meter.read(name, measure).await
}

async fn tree(stats: &Stats, folder: PathBuf) -> Option<Space> {
    let name = format!("tree {}", folder.display());
    let measure = move || {
        let (bytes, inodes) = walk::usage(&folder)?;
        Some(Space { used: Some(bytes), inodes_used: Some(inodes), ..statvfs(&folder)? })
    };
    stats.meter.read(name, async { spawn_blocking(measure).await.ok()? }).await
}

/// The filesystems of images and of writable layers.
pub async fn runtime_filesystems(stats: &Stats) -> Option<[Space; 2]> {
    let [(images, by_images), (layers, by_layers)] = stats.runtime.folders().await?;
    Some([filesystem(stats, &images).await?.holding(&by_images), filesystem(stats, &layers).await?.holding(&by_layers)])
}

/// What each container has written over its image, by id. The runtime measures this at a pace of its own.
pub async fn layers(stats: &Stats, filesystem: Space) -> BTreeMap<String, Space> {
    let stats = runtime_stats(stats).await.into_iter();
    stats.filter_map(|(id, it)| Some((id, filesystem.holding(it.writable_layer.as_ref()?)))).collect()
}

/// The logs of each container, all its runs together.
pub async fn logs(stats: &Stats, pod: &Pod) -> BTreeMap<String, Space> {
    let mut all = BTreeMap::new();
    let folder = stats.layout.pod_logs(&pod.metadata);
    for container in pod.all_containers() {
        all.extend(tree(stats, folder.join(&container.name)).await.map(|space| (container.name.clone(), space)));
    }
    all
}

/// The volumes that the node itself makes, of those that `wanted` picks.
pub async fn local_volumes(stats: &Stats, pod: &Pod, wanted: impl Fn(&Volume) -> bool) -> Vec<VolumeSpace> {
    let mut all = Vec::new();
    for (name, slot, _) in stats.volumes.placed(pod.uid()).into_iter().filter(|(_, slot, _)| !slot.kind.is_driven()) {
        let Some(volume) = pod.spec.volumes.iter().find(|it| it.name == name && wanted(it)) else { continue };
        let in_memory = volume.empty_dir.as_ref().is_some_and(|it| it.medium != Medium::Disk);
        let ephemeral = matches!(slot.kind, Kind::EmptyDir | Kind::ConfigMap) && !in_memory;
        let space = tree(stats, stats.layout.content(&slot)).await;
        all.extend(space.map(|space| VolumeSpace { name, claim: None, ephemeral, space }));
    }
    all
}

/// The volumes whose content is not the node's. Of a CSI volume only the driver is asked: the mount may be dead.
pub async fn driver_volumes(stats: &Stats, pod: &Pod) -> Vec<VolumeSpace> {
    let measure = |(name, slot, id): (String, Slot, Option<VolumeId>)| async move {
        let claim = claim_name(pod, pod.spec.volumes.iter().find(|it| it.name == name)?);
        let space = match id? {
            VolumeId::Csi(id) => ask_driver(stats, slot, id).await,
            _ if slot.is_device => None,
            VolumeId::Local(_) => filesystem(stats, &stats.layout.content(&slot)).await,
            _ => remote(stats, stats.layout.content(&slot)).await,
        };
        Some(VolumeSpace { name, claim, ephemeral: false, space: space? })
    };
    join_all(stats.volumes.placed(pod.uid()).into_iter().map(measure)).await.into_iter().flatten().collect()
}

async fn ask_driver(stats: &Stats, slot: Slot, id: CsiId) -> Option<Space> {
    let volumes = stats.volumes.clone();
    let name = format!("volume {}", id.unique_name());
    let call = async move {
        let answer = volumes.csi(&id).ok()?.usage(&slot).await;
        let usage = answer.inspect_err(|why| tracing::debug!("driver {}: {why}", id.driver)).ok()?;
        let of = |unit| match usage.iter().find(|it| it.unit() == unit) {
            Some(it) => [it.available, it.total, it.used].map(|number| number.try_into().ok()),
            None => [None; 3],
        };
        let [available, capacity, used] = of(Unit::Bytes);
        let [inodes_free, inodes, inodes_used] = of(Unit::Inodes);
        let time = Timestamp::now();
        let space = Space { time, filesystem: 0, available, capacity, used, inodes_free, inodes, inodes_used };
        capacity.or(inodes).map(|_| space)
    };
    stats.meter.read(name, call).await
}

/// The logs, local volumes and writable layers of a pod, given the layers of all containers.
pub async fn holdings(stats: &Stats, pod: &Pod, status: &PodStatus, layers: &BTreeMap<String, Space>) -> Holdings {
    let layers =
        status.all_containers().filter_map(|it| Some((it.name.clone(), *layers.get(container_id(it))?))).collect();
    Holdings { volumes: local_volumes(stats, pod, |_| true).await, logs: logs(stats, pod).await, layers }
}
