//! What the node has decided against a pod's containers. It is on the disk before they are told to stop: one that then
//! exits with 0 has not finished its work, and only this tells the next agent so.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_core::model::ContainerId;
use holdfast_core::pod::observed::Observed;
use holdfast_core::pod::probe::Failure;
use holdfast_core::pod::status::Verdict;
use serde::{Deserialize, Serialize};

use super::worker::Worker;
use crate::store::disk::Shelf;
use crate::task::blocking;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Sentence {
    runs: BTreeMap<ContainerId, Failure>,
    /// The reason and message with which the pod is to fail.
    failure: Option<(String, String)>,
    /// The runs whose `postStart` hook has not been seen to end. Each is here before it starts.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub hooks: BTreeSet<ContainerId>,
}

impl Worker {
    /// Takes up what an earlier agent decided.
    pub(super) async fn recall_sentence(&mut self) {
        let (disk, uid) = (self.handles.store.disk.clone(), self.uid.clone());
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
        let mut hooks = self.sentence.hooks.clone();
        hooks.retain(|id| observed.runs.iter().any(|run| run.id == *id && run.exit().is_none()));
        self.store_sentence(Sentence { runs: runs.collect(), failure, hooks }).await;
    }

    /// Notes that a run's `postStart` hook is due, or has ended. A failure is stored in the same write as the end.
    pub(super) async fn record_hook(&mut self, id: &ContainerId, is_due: bool) {
        let mut sentence = self.sentence.clone();
        sentence.hooks.retain(|it| it != id);
        sentence.hooks.extend(is_due.then(|| id.clone()));
        sentence.runs.extend(self.probes.health(id).failed.map(|it| (id.clone(), it)));
        self.store_sentence(sentence).await;
    }

    async fn store_sentence(&mut self, sentence: Sentence) {
        if sentence != self.sentence {
            let disk = &self.handles.store.disk;
            disk.set(Shelf::Sentences, self.uid.as_str(), Some(&sentence).filter(|it| **it != Sentence::default()));
            // A disk that takes no more must not keep a pod from stopping.
            disk.flush_briefly().await;
            self.sentence = sentence;
        }
    }

    pub(super) fn drop_sentence(&self) {
        self.handles.store.disk.remove(Shelf::Sentences, self.uid.as_str());
    }
}
