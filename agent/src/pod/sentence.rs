//! What the node has decided against a pod's containers. It is on the disk before they are told to stop: one that then
//! exits with 0 has not finished its work, and only this tells the next agent so.

use std::collections::BTreeMap;

use holdfast_core::model::ContainerId;
use holdfast_core::pod::observed::Observed;
use holdfast_core::pod::probe::Failure;
use holdfast_core::pod::status::Verdict;
use serde::{Deserialize, Serialize};

use super::worker::Worker;
use crate::store::disk::Shelf;
use crate::task::blocking;

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Sentence {
    runs: BTreeMap<ContainerId, Failure>,
    /// The reason and message with which the pod is to fail.
    failure: Option<(String, String)>,
}

impl Worker {
    /// Takes up what an earlier agent decided.
    pub(super) async fn recall_sentence(&mut self) {
        let (disk, uid) = (self.agent.store.disk.clone(), self.uid.clone());
        self.sentence =
            blocking(move || disk.load_one(Shelf::Sentences, uid.as_str()).ok_or("none")).await.unwrap_or_default();
        self.sentence.runs.iter().for_each(|(id, failure)| self.probes.condemn(id.clone(), *failure));
        self.verdict = self.sentence.failure.clone().map(|(reason, message)| Verdict::Failed { reason, message });
    }

    pub(super) async fn record_sentence(&mut self, observed: &Observed) {
        let runs = observed.runs.iter().filter_map(|run| Some((run.id.clone(), self.probes.health(&run.id).failed?)));
        // A static pod that the node ended runs again under the next agent.
        let failure = match (&self.verdict, &self.pod) {
            (Some(Verdict::Failed { reason, message }), Some(pod)) if !pod.is_static() && !observed.runs.is_empty() => {
                Some((reason.clone(), message.clone()))
            }
            _ => None,
        };
        let sentence = Sentence { runs: runs.collect(), failure };
        if sentence != self.sentence {
            let disk = &self.agent.store.disk;
            disk.set(Shelf::Sentences, self.uid.as_str(), Some(&sentence).filter(|it| **it != Sentence::default()));
            // A disk that takes no more must not keep a pod from stopping.
            let _ = disk.flush().await;
            self.sentence = sentence;
        }
    }

    pub(super) fn drop_sentence(&self) {
        self.agent.store.disk.remove(Shelf::Sentences, self.uid.as_str());
    }
}
