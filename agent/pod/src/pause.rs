//! A pod that the node stops: it fails as under the kubelet, or waits until it may run again.

use holdfast_core::model::Pod;
use holdfast_core::pod::observed::Observed;
use holdfast_core::pod::pause::{Cause, Fate, LEAST_PAUSE};
use holdfast_core::pod::plan::Goal;
use holdfast_core::volume::plan::Demand;
use holdfast_host::task::Task;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::worker::Worker;

#[derive(Default)]
pub struct Pause {
    /// Tells whether the API server answered just after the eviction.
    asking: Option<(oneshot::Receiver<()>, Task)>,
    /// From when nothing of the pod ran.
    stopped: Option<(Cause, Instant)>,
}

impl Pause {
    pub fn stopped(&self) -> Option<Cause> {
        self.stopped.map(|(cause, _)| cause)
    }
}

impl Worker {
    /// The goal of a pod that has been told to stop, with what to show while it is paused.
    pub(super) fn goal_if_evicted(&mut self, pod: &Pod, observed: &Observed) -> Option<(Goal, Option<String>)> {
        let eviction = self.handles.pods.eviction(&self.uid)?;
        let (cause, fate) = (eviction.cause, eviction.cause.fate(pod));
        if fate == Fate::Fail || (fate == Fate::FailIfOnline && self.is_online()) {
            self.pause = Pause::default();
            self.fail(pod, cause.reason(), eviction.message);
            return Some((Goal::Stop, None));
        }
        let message = format!("{} It starts again when the node can take it.", eviction.message.trim_end());
        if observed.is_still() {
            let since = self.pause.stopped.map_or_else(Instant::now, |(_, since)| since);
            self.pause.stopped = Some((cause, since));
            self.tell(pod, cause.reason(), Some(message.clone()));
            let pressure = self.handles.node.facts.borrow().pressure;
            if cause.is_over(since.elapsed(), pressure, *self.handles.node.shutting_down.borrow()) {
                self.handles.pods.lift(&self.uid);
                self.stops.call_off();
                self.pause = Pause::default();
                return None;
            }
            if since.elapsed() < LEAST_PAUSE {
                self.ring_at(since + LEAST_PAUSE);
            }
        }
        Some((Goal::Pause, Some(message)))
    }

    /// A link that has dropped in silence still counts as up, so only a fresh answer will do.
    fn is_online(&mut self) -> bool {
        let (api, wake) = (self.handles.api.clone().filter(|api| !api.is_down()), self.wake.clone());
        let (answered, _) = self.pause.asking.get_or_insert_with(|| {
            let (sender, answered) = oneshot::channel();
            let ask = async move {
                if let Some(api) = api
                    && api.get("/version").await.is_ok()
                {
                    let _ = sender.send(());
                    wake.notify_one();
                }
            };
            (answered, Task::spawn(ask))
        });
        answered.try_recv().is_ok()
    }

    /// For a paused pod of which nothing runs.
    pub(super) async fn set_down(&mut self) {
        let Some(cause) = self.pause.stopped() else { return };
        if self.unmount_sub_paths().await {
            let _ = self.handles.volumes.demand(&self.uid, Demand::Paused(cause.gives_up()), &self.wake);
        }
    }
}
