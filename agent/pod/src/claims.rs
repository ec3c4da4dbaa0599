//! One pod's resource claims. Drivers are called beside the worker, so a slow one holds up neither status nor stops.

use holdfast_core::blocker::{Blocker, Stage};
use holdfast_core::dra::Claim;
use tokio::sync::oneshot;

use super::retries::Job;
use super::worker::Worker;

/// Calls that are under way. They are never cut short, so that the record always says what a driver was asked.
pub type Calls = Option<oneshot::Receiver<Result<(), Blocker>>>;

impl Worker {
    /// Takes in the outcome of calls that have ended. Returns whether new ones may begin.
    fn may_call(&mut self) -> bool {
        if let Some(calls) = &mut self.claiming {
            let Ok(outcome) = calls.try_recv() else { return false };
            let _ = self.settle(Job::Claims, outcome);
            self.claiming = None;
        }
        self.retries.is_due(&Job::Claims)
    }

    fn call(&mut self, work: impl Future<Output = Result<(), Blocker>> + Send + 'static) {
        let (sender, outcome) = oneshot::channel();
        let wake = self.wake.clone();
        tokio::spawn(async move {
            let _ = sender.send(work.await);
            wake.notify_one();
        });
        self.claiming = Some(outcome);
    }

    pub(super) fn prepare_claims(&mut self, needs: Vec<Claim>) -> Result<(), Blocker> {
        let handles = self.handles.clone();
        let may_call = self.may_call();
        if handles.claims.are_ready(&self.uid, &needs) {
            return Ok(());
        }
        if may_call {
            self.call(async move {
                for need in &needs {
                    handles.claims.prepare(need).await?;
                }
                Ok(())
            });
        }
        Err(self.retries.failure(&Job::Claims).cloned().unwrap_or(Blocker::ClaimsUnprepared))
    }

    /// Returns whether the pod has none left.
    pub(super) fn release_claims(&mut self) -> bool {
        let handles = self.handles.clone();
        let uid = self.uid.clone();
        let may_call = self.may_call();
        if self.claiming.is_none() && handles.claims.of_pod(&uid).is_empty() {
            return true;
        }
        match (self.retries.failure(&Job::Claims).cloned(), self.pod.clone()) {
            (Some(why), Some(pod)) => drop(self.tell(&pod, Stage::Unprepare, why)),
            (Some(why), None) => self.complaint.raise(format!("pod {uid}: {why}")),
            (None, _) => {}
        }
        if may_call {
            self.call(async move { handles.claims.release(&uid).await });
        }
        false
    }
}
