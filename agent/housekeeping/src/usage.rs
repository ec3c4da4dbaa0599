//! How much each pod uses of what is short. It is measured only when one of them must go.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::housekeeping::pressure::Signal;
use holdfast_core::model::PodUid;
use holdfast_state::pods::PodView;
use holdfast_stats::cgroup::Usage;
use holdfast_stats::pod_usage::{self, PodUsage};
use holdfast_stats::storage::{self, Space};

use super::Handles;

const SLOW_WALK: Duration = Duration::from_secs(30);

/// A pod that could not be measured is left out.
pub async fn of(
    handles: &Arc<Handles>,
    views: &[PodView],
    signal: Signal,
    images_apart: bool,
) -> BTreeMap<PodUid, u64> {
    if signal.is_disk() {
        // The tree that takes long to measure is likely the very one that filled the disk.
        let first = on_disk(handles, views, signal, images_apart).await;
        let was_late = handles.stats.meter.finish(SLOW_WALK).await;
        return if was_late { on_disk(handles, views, signal, images_apart).await } else { first };
    }
    let figure = |usage: &Usage| match signal {
        Signal::Pids => usage.detail.as_ref()?.threads,
        _ => Some(usage.memory?.held),
    };
    let of_pod = |it: &PodUsage| {
        let parts = || it.containers.iter().filter_map(|it| figure(it.usage.as_ref()?)).reduce(u64::saturating_add);
        let whole = it.usage.as_ref().and_then(figure).or_else(parts);
        Some((it.pod.uid().clone(), whole.or(it.processes)?))
    };
    pod_usage::pods(&handles.stats, signal == Signal::Pids)
        .await
        .unwrap_or_default()
        .iter()
        .filter_map(of_pod)
        .collect()
}

/// Each container's share, by its name. Only memory is told apart so.
pub async fn of_containers(handles: &Handles, uid: &PodUid, signal: Signal) -> Vec<(String, u64)> {
    if signal.is_disk() || signal == Signal::Pids {
        return Vec::new();
    }
    let pods = pod_usage::pods(&handles.stats, false).await.unwrap_or_default();
    let containers = pods.iter().filter(|it| it.pod.uid() == uid).flat_map(|it| &it.containers);
    containers.filter_map(|it| Some((it.name.clone(), it.usage.as_ref()?.memory?.held))).collect()
}

async fn on_disk(handles: &Handles, views: &[PodView], signal: Signal, images_apart: bool) -> BTreeMap<PodUid, u64> {
    let layers = storage::layers(&handles.stats, Space::default()).await;
    let mut all = BTreeMap::new();
    for view in views {
        let holdings = storage::holdings(&handles.stats, &view.pod, &view.status, &layers).await;
        let on_node = holdings.on_node().filter(|_| !images_apart || !signal.is_of_images());
        let with_images = holdings.layers.values().filter(|_| !images_apart || signal.is_of_images());
        let (bytes, inodes) = storage::total(on_node.chain(with_images));
        all.insert(view.pod.uid().clone(), if signal.counts_inodes() { inodes } else { bytes });
    }
    all
}
