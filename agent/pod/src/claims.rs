//! One pod's resource claims. Drivers are called beside the worker, so a slow one holds up neither status nor stops.

use holdfast_core::dra::Claim;
use holdfast_core::model::Lack;
use tokio::sync::oneshot;

use super::retries::Job;
use super::worker::Worker;

/// Calls that are under way. They are never cut short, so that the record always says what a driver was asked.
pub type Calls = Option<oneshot::Receiver<Result<(), String>>>;

impl Worker {
    /// Takes in the outcome of calls that have ended. Returns whether new ones may begin.
    fn may_call(&mut self) -> bool {
        if let Some(calls) = &mut self.claiming {
            let Ok(outcome) = calls.try_recv() else { return false };
            let _ = self.settle(Job::Claims, outcome);
            self.claiming = None;
        }
        self.is_due(&Job::Claims)
    }

    fn call(&mut self, work: impl Future<Output = Result<(), String>> + Send + 'static) {
        let ((sender, outcome), wake) = (oneshot::channel(), self.wake.clone());
        tokio::spawn(async move {
            let _ = sender.send(work.await);
            wake.notify_one();
        });
        self.claiming = Some(outcome);
    }

    pub(super) fn prepare_claims(&mut self, needs: Vec<Claim>) -> Result<(), Lack> {
        let (handles, may_call) = (self.handles.clone(), self.may_call());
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
        Err(self
            .setback(&Job::Claims)
            .map_or(Lack::Awaited("waiting for its resource claims to be prepared".into()), Lack::Fault))
    }

    /// Returns whether the pod has none left.
    pub(super) fn release_claims(&mut self) -> bool {
        let (handles, uid, may_call) = (self.handles.clone(), self.uid.clone(), self.may_call());
        if self.claiming.is_none() && handles.claims.of_pod(&uid).is_empty() {
            return true;
        }
        match (self.setback(&Job::Claims), self.pod.clone()) {
            (Some(why), Some(pod)) => self.tell(&pod, "FailedUnprepareDynamicResources", Some(why)),
            (Some(why), None) => self.complaint.raise(format!("pod {uid}: {why}")),
            (None, _) => {}
        }
        if may_call {
            self.call(async move { handles.claims.release(&uid).await });
        }
        false
    }
}
