//! Stops the node's pods, one stage after another.

use std::time::Duration;

use holdfast_core::model::PodUid;
use holdfast_core::pod::pause::{Cause, Eviction};
use holdfast_core::pod::roster::Order;
use holdfast_core::pod::status;
use holdfast_core::shutdown::{TERMINATED, stage_of, whole_period};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Handles;

/// Nothing announces an unmount or a status that has arrived, and this loop runs once in a boot.
const LOOK_PERIOD: Duration = Duration::from_millis(100);
/// An uplink that is slow must not use up a stage's time.
const LONGEST_REPORT: Duration = Duration::from_secs(3);

pub async fn drain(handles: &Handles) {
    let stages = &handles.settings.shutdown;
    let end = Instant::now() + whole_period(stages);
    for (index, stage) in stages.iter().enumerate() {
        let views = handles.pods.all().into_iter().filter(|it| it.active && stage_of(stages, &it.pod) == index);
        let pods: Vec<PodUid> = views.map(|it| it.pod.uid().clone()).collect();
        if pods.is_empty() {
            continue;
        }
        tracing::info!(
            "shutdown: {} pods from priority {} get {} s to stop",
            pods.len(),
            stage.priority,
            stage.seconds
        );
        let message = TERMINATED;
        let grace_seconds = Some(stage.seconds.into());
        for uid in &pods {
            handles.pods.evict(
                uid,
                Eviction {
                    cause: Cause::Shutdown,
                    message: message.into(),
                    grace_seconds,
                    annotations: Default::default(),
                },
            );
        }
        let finish = async {
            while is_running(handles, &pods) || has_mounts(handles, &pods) {
                sleep(LOOK_PERIOD).await;
            }
            // The way to the API server may lead through a pod of the next stage.
            let told = async {
                while handles.api.as_ref().is_some_and(|api| !api.is_down()) && !is_reported(handles, &pods) {
                    sleep(LOOK_PERIOD).await;
                }
            };
            let _ = timeout(LONGEST_REPORT, told).await;
        };
        if timeout_at(end.min(Instant::now() + stage.period()), finish).await.is_err() {
            tracing::warn!("shutdown: the time for pods from priority {} is up", stage.priority);
        }
    }
    handles.store.disk.flush_briefly().await;
    tracing::info!("shutdown: letting the host go on");
}

fn is_running(handles: &Handles, pods: &[PodUid]) -> bool {
    handles.pods.all().iter().any(|it| it.runs() && pods.contains(it.pod.uid()))
}

/// A volume's driver may be a pod of the next stage.
fn has_mounts(handles: &Handles, pods: &[PodUid]) -> bool {
    pods.iter().any(|uid| handles.volumes.has_driven(uid))
}

fn is_reported(handles: &Handles, pods: &[PodUid]) -> bool {
    let orders = handles.store.roster.borrow().orders();
    pods.iter().all(|uid| match orders.get(uid) {
        Some(Order::Run { pod, target: Some(target) }) if !pod.is_static() => {
            handles.pods.all().iter().all(|it| it.pod.uid() != uid || status::is_reported(&it.status, &target.status))
        }
        _ => true,
    })
}
