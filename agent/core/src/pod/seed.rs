//! Which status a worker goes on from: the one that it has stored, or the API server's.

use crate::model::{Pod, PodStatus};

pub struct Facts<'a> {
    pub pod: &'a Pod,
    /// The API object that the status is written to: the pod itself or its mirror. `None` until the cluster is heard.
    pub target: Option<&'a Pod>,
    pub own: &'a PodStatus,
    /// Whether `own` has been compared with a target's before.
    pub is_seeded: bool,
    /// Whether the runtime has any container of the pod.
    pub has_runs: bool,
}

/// A static pod that the node ended, as at a shutdown, runs again under the next agent.
pub fn runs_again(pod: &Pod, status: &PodStatus) -> bool {
    pod.is_static() && status.phase.is_terminal() && status.reason.is_some()
}

/// The status to take in place of the worker's own, if any.
pub fn adopted<'a>(&Facts { pod, target, own, is_seeded, has_runs }: &Facts<'a>) -> Option<&'a PodStatus> {
    let known = &target.unwrap_or(pod).status;
    // A mirror may be left from an earlier life of the same manifest, whose end is not this pod's.
    let is_this_pods = (!pod.is_static() || has_runs) && !runs_again(pod, known);
    let is_news = !is_seeded && (target.is_some() || own.start_time.is_none());
    let seed = (is_news && is_this_pods && known.start_time.is_some() && !own.is_ahead_of(known)).then_some(known);
    // Others may end a pod too, and the API server lets nobody undo that.
    let was_ended = !pod.is_static() && pod.status.phase.is_terminal() && !seed.unwrap_or(own).phase.is_terminal();
    if was_ended { Some(&pod.status) } else { seed }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use serde_json::json;

    use super::*;
    use crate::model::Origin::{Api, File};
    use crate::model::Phase;
    use crate::pod::fixture::pod;

    #[test]
    fn the_clusters_status_is_taken_once_unless_the_node_knows_more_and_its_end_always() {
        let new = &PodStatus::default();
        let running = &PodStatus { phase: Phase::Running, start_time: Some(Timestamp::UNIX_EPOCH), ..new.clone() };
        let ended = &PodStatus { phase: Phase::Failed, ..running.clone() };
        let shut_down = &PodStatus { reason: Some("Terminated".into()), ..ended.clone() };
        for (origin, theirs, has_target, own, is_seeded, has_runs, is_taken) in [
            (Api, running, true, new, false, false, true),
            (Api, running, true, running, true, true, false),
            (Api, new, true, new, false, false, false),
            // The node has seen it end, and the cluster has not heard.
            (Api, running, true, ended, false, true, false),
            // Offline, the stored pod's copy serves only where the worker has nothing.
            (Api, running, false, new, false, false, true),
            (Api, running, false, running, false, true, false),
            (Api, ended, true, running, true, true, true),
            (File, running, true, new, false, true, true),
            (File, ended, true, new, false, false, false),
            (File, shut_down, true, new, false, true, false),
            (File, ended, true, running, true, true, false),
        ] {
            let pod = &Pod { origin, status: theirs.clone(), ..pod(json!({})) };
            let facts = Facts { pod, target: has_target.then_some(pod), own, is_seeded, has_runs };
            assert_eq!(adopted(&facts), is_taken.then_some(theirs), "{origin:?} {:?} {:?}", theirs.phase, own.phase);
        }
    }
}
