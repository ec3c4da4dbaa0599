//! Which of a pod's containers the node is stopping, and why. It is on the disk before they are told to stop: one that then
//! exits with 0 has not finished its work, and only this tells the next agent so.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_core::model::ContainerId;
use holdfast_core::pod::observed::Observed;
use holdfast_core::pod::probe::Failure;
use holdfast_core::pod::status::Verdict;
use holdfast_host::task::blocking;
use holdfast_store::disk::Shelf;
use serde::{Deserialize, Serialize};

use super::worker::Worker;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StopRecord {
    runs: BTreeMap<ContainerId, Failure>,
    /// The reason and message with which the pod is to fail.
    failure: Option<(String, String)>,
    /// The runs whose `postStart` hook has not been seen to end. Each is here before it starts.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub hooks: BTreeSet<ContainerId>,
}

impl Worker {
    /// Takes up what an earlier agent decided.
    pub(super) async fn recall_stop_record(&mut self) {
        let disk = self.handles.store.disk.clone();
        let uid = self.uid.clone();
        self.stop_record = blocking(move || disk.load_one(Shelf::StopRecords, uid.as_str())).await.unwrap_or_default();
        self.stop_record.runs.iter().for_each(|(id, failure)| self.probes.condemn(id.clone(), *failure));
        self.standing.verdict =
            self.stop_record.failure.clone().map(|(reason, message)| Verdict::Failed { reason, message });
    }

    pub(super) async fn update_stop_record(&mut self, observed: &Observed) {
        let runs = observed.runs.iter().filter_map(|run| Some((run.id.clone(), self.probes.health(&run.id).failed?)));
        // A static pod that the node ended runs again under the next agent.
        let failure = match (&self.standing.verdict, &self.pod) {
            (Some(Verdict::Failed { reason, message }), Some(pod)) if !pod.is_static() && !observed.runs.is_empty() => {
                Some((reason.clone(), message.clone()))
            }
            _ => None,
        };
        let mut hooks = self.stop_record.hooks.clone();
        hooks.retain(|id| observed.runs.iter().any(|run| run.id == *id && run.exit().is_none()));
        self.store_stop_record(StopRecord { runs: runs.collect(), failure, hooks }).await;
    }

    /// Notes that a run's `postStart` hook is due, or has ended. A failure is stored in the same write as the end.
    pub(super) async fn record_hook(&mut self, id: &ContainerId, is_due: bool) {
        let mut stop_record = self.stop_record.clone();
        stop_record.hooks.retain(|it| it != id);
        stop_record.hooks.extend(is_due.then(|| id.clone()));
        stop_record.runs.extend(self.probes.health(id).failed.map(|it| (id.clone(), it)));
        self.store_stop_record(stop_record).await;
    }

    async fn store_stop_record(&mut self, stop_record: StopRecord) {
        if stop_record != self.stop_record {
            let disk = &self.handles.store.disk;
            disk.set(
                Shelf::StopRecords,
                self.uid.as_str(),
                Some(&stop_record).filter(|it| **it != StopRecord::default()),
            );
            // A disk that takes no more must not keep a pod from stopping.
            disk.flush_briefly().await;
            self.stop_record = stop_record;
        }
    }

    pub(super) fn drop_stop_record(&self) {
        self.handles.store.disk.remove(Shelf::StopRecords, self.uid.as_str());
    }
}
