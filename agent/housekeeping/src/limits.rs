//! Evicts a pod that keeps more on the disk than its own limits allow. It sleeps while no pod has such a limit.

use std::collections::BTreeMap;
use std::sync::Arc;

use holdfast_core::housekeeping::limits::{self, Used};
use holdfast_core::pod::pause::{Cause, Eviction};
use holdfast_host::task::changed;
use holdfast_state::pods::PodView;
use holdfast_stats::storage::{self, Holdings, Space};
use tokio::time::{Instant, sleep};

use super::AT_ONCE;
use super::Handles;

/// Large trees are measured less often, so that this takes at most one part in so many of the time.
const DUTY: u32 = 20;

pub async fn run(handles: Arc<Handles>) {
    let mut changes = handles.pods.changes.subscribe();
    let mut pause = super::period(&handles);
    let limited = || super::unevicted(&handles).filter(|it| limits::apply_to(&it.pod));
    loop {
        while limited().next().is_none() {
            changed(&mut changes).await;
        }
        sleep(pause).await;
        let began = Instant::now();
        Box::pin(check(&handles, limited().collect())).await;
        pause = super::period(&handles).max(began.elapsed() * DUTY);
    }
}

async fn check(handles: &Handles, views: Vec<PodView>) {
    let layers = match views.iter().any(|it| limits::of_pod(&it.pod).is_some()) {
        true => storage::layers(&handles.stats, Space::default()).await,
        false => BTreeMap::new(),
    };
    for PodView { pod, status, .. } in &views {
        let holdings = if limits::of_pod(pod).is_some() {
            storage::holdings(&handles.stats, pod, status, &layers).await
        } else {
            let volumes = storage::local_volumes(&handles.stats, pod, |it| limits::of_volume(it).is_some()).await;
            Holdings { volumes, ..Holdings::default() }
        };
        let mut used = Used::default();
        for (name, space) in holdings.logs.into_iter().chain(holdings.layers) {
            *used.containers.entry(name).or_default() += space.used.unwrap_or(0);
        }
        used.volumes.extend(
            holdings.volumes.into_iter().filter(|it| it.ephemeral).filter_map(|it| Some((it.name, it.space.used?))),
        );
        if let Some(excess) = limits::excess(pod, &used) {
            let eviction = Eviction {
                cause: Cause::Shortage(None),
                message: excess.message,
                grace_seconds: Some(AT_ONCE),
                annotations: Default::default(),
            };
            super::evict(handles, pod, excess.signal, eviction);
        }
    }
}
