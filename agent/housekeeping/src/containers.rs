//! Removes the containers and logs of pods that have ended but are still listed. Each pod's worker sees to the rest.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::blocker::Ground;
use holdfast_core::model::{ContainerId, Pod, PodUid};
use holdfast_core::pod::pause::Cause;
use holdfast_cri::label;
use holdfast_host::layout::Layout;
use holdfast_host::task::{Complaint, Retry, blocking, changed, until};
use holdfast_proto::cri;
use holdfast_state::pods::PodView;
use holdfast_store::disk::Shelf;
use holdfast_sys::file::{At, if_present};
use holdfast_sys::mount;
use tokio::time::Instant;

use super::Handles;
use crate::Error;

fn is_evicted(view: &PodView) -> bool {
    let has_failed =
        view.status.phase.is_terminal() && view.status.reason.as_deref() == Some(&Ground::PastOwnLimit.reason());
    has_failed || view.paused.is_some_and(Cause::is_shortage)
}

/// An evicted pod gives back its disk at once, as that may be what it was evicted for.
pub async fn run(handles: Arc<Handles>) {
    let mut changes = handles.pods.changes.subscribe();
    let mut done = BTreeSet::<PodUid>::new();
    let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(60));
    let mut complaint = Complaint::default();
    loop {
        let pods: Vec<Arc<Pod>> = handles.pods.all().into_iter().filter(is_evicted).map(|it| it.pod).collect();
        done.retain(|uid| pods.iter().any(|it| it.uid() == uid));
        for pod in pods.iter().filter(|it| !done.contains(it.uid())).collect::<Vec<_>>() {
            match Box::pin(remove(&handles, pod)).await {
                Ok(()) => drop(done.insert(pod.uid().clone())),
                Err(why) => complaint.raise(format!("pod {}: cannot remove its containers: {why}", pod.title())),
            }
        }
        let again = (done.len() < pods.len()).then(|| Instant::now() + retry.next_pause());
        if again.is_none() {
            retry.reset();
        }
        drop(pods);
        tokio::select! {
            () = changed(&mut changes) => {}
            () = until(again) => {}
        }
    }
}

/// For a disk that is short. Until the store or the API server holds a pod's end, its containers
/// are the only record of it, and without them it would run again after a restart.
pub async fn remove_all_ended(handles: &Handles) {
    let disk = &handles.store.disk;
    let is_stored = disk.flush_only(&[disk.shelf(Shelf::Statuses)]).await.is_ok();
    let recorded = |it: &PodView| it.status.phase.is_terminal() && (is_stored || it.pod.status.phase.is_terminal());
    for view in handles.pods.all().into_iter().filter(recorded) {
        if let Err(why) = remove(handles, &view.pod).await {
            tracing::debug!("{why}");
        }
    }
}

pub async fn of_pod(handles: &Handles, uid: &PodUid) -> Result<Vec<cri::Container>, Error> {
    Ok(handles.runtime.containers([(label::POD_UID.to_owned(), uid.to_string())].into()).await?)
}

/// The files go first, since nothing would lead to them afterwards.
async fn remove(handles: &Handles, pod: &Pod) -> Result<(), Error> {
    let mut all = of_pod(handles, pod.uid()).await?;
    all.retain(|it| matches!(it.state(), cri::ContainerState::ContainerExited | cri::ContainerState::ContainerCreated));
    for it in &all {
        let id = ContainerId::from(it.id.as_str());
        if let Some(container) = it.metadata.as_ref().and_then(|it| pod.container(&it.name)) {
            let link = Layout::log_link(&pod.metadata, &container.name, &id);
            let logs = handles.layout.pod_logs(&pod.metadata).join(&container.name);
            blocking(move || if_present(std::fs::remove_file(&link)).at(&link).and_then(|_| mount::remove_tree(&logs)))
                .await?;
        }
        handles.runtime.remove_container(&id).await?;
    }
    Ok(())
}
