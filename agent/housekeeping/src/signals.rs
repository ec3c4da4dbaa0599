//! How much is left of each thing that has a threshold.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use holdfast_core::housekeeping::pressure::Signal;
use holdfast_core::node::Supply;
use holdfast_host::task::blocking;
use holdfast_stats::cgroup::Group;
use holdfast_stats::storage::{self, Space};
use holdfast_stats::{pod_usage, process};

use super::Handles;

#[derive(Default)]
pub struct Supplies {
    pub by_signal: BTreeMap<Signal, Supply>,
    /// Whether images and writable layers have a filesystem of their own.
    pub images_apart: bool,
}

/// Where the runtime keeps images. It is asked once for each connection.
#[derive(Default)]
pub struct ImageFolder(Option<(u64, PathBuf)>);

impl ImageFolder {
    pub async fn get(&mut self, handles: &Handles) -> Option<&Path> {
        let connection = handles.runtime.state.borrow().connection;
        if self.0.as_ref().is_none_or(|(asked, _)| *asked != connection)
            && let Some([(folder, _), _]) = handles.runtime.folders().await
        {
            self.0 = Some((connection, folder));
        }
        self.0.as_ref().map(|(_, folder)| folder.as_path())
    }
}

fn supply(total: Option<u64>, available: Option<u64>) -> Option<Supply> {
    Some(Supply { total: total?.try_into().ok()?, available: available?.try_into().ok()? })
}

pub fn of_disk(disk: Option<Space>, signal: Signal) -> Option<Supply> {
    let it = disk?;
    if signal.counts_inodes() { supply(it.inodes, it.inodes_free) } else { supply(it.capacity, it.available) }
}

pub async fn read(handles: &Handles, images: Option<&Path>) -> Supplies {
    let reserved = [&handles.settings.kube_reserved, &handles.settings.system_reserved];
    let reserved = reserved.iter().filter_map(|it| it.get("memory")).map(|it| it.value().unsigned_abs());
    let reserved = reserved.fold(0, u64::saturating_add);
    let all_pods = pod_usage::all_pods_cgroup(&handles.stats);
    let kernel = blocking(move || {
        // Page cache counts as available in both, since the kernel takes it back before it runs short.
        let memory = process::text("/proc/meminfo");
        let total = process::bytes(&memory, "MemTotal:");
        let for_pods = total.map(|total| total.saturating_sub(reserved));
        let left = for_pods.zip(Group(&all_pods).memory()).map(|(total, used)| total.saturating_sub(used.held));
        let pids = process::tasks().and_then(|(most, count)| supply(Some(most), Some(most.saturating_sub(count))));
        [
            (Signal::Memory, supply(total, process::bytes(&memory, "MemAvailable:"))),
            (Signal::PodMemory, supply(for_pods, left)),
            (Signal::Pids, pids),
        ]
    });
    let kernel = kernel.await.into_iter();
    let node = storage::filesystem(&handles.stats, &handles.layout.root).await;
    let images = match images {
        Some(folder) => storage::filesystem(&handles.stats, folder).await,
        None => None,
    };
    let disks = Signal::ALL.into_iter().filter(|it| it.is_disk());
    let disks = disks.map(|signal| (signal, of_disk(if signal.is_of_images() { images } else { node }, signal)));
    Supplies {
        by_signal: kernel.chain(disks).filter_map(|(signal, supply)| Some((signal, supply?))).collect(),
        images_apart: node.zip(images).is_some_and(|(node, images)| !node.is_on_one_filesystem_with(&images)),
    }
}
