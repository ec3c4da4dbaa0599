//! The order in which pods end when the node shuts down.

use std::time::Duration;

use crate::model::Pod;

/// The kubelet's words, which tools match on: in the status of a pod that was ended, and of one that came too late.
pub const TERMINATED: &str = "Pod was terminated in response to imminent node shutdown.";
pub const REJECTED: &str = "Pod was rejected as the node is shutting down.";
pub const NOT_READY: &str = "node is shutting down";

/// The time given to pods of this priority and above, up to the next stage's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stage {
    pub priority: i32,
    pub seconds: u32,
}

impl Stage {
    pub fn period(self) -> Duration {
        Duration::from_secs(self.seconds.into())
    }
}

/// How long logind must be willing to wait.
pub fn whole_period(stages: &[Stage]) -> Duration {
    stages.iter().map(|it| it.period()).sum()
}

/// The index of a pod's stage, among stages in rising order. A pod below them all goes with the first.
pub fn stage_of(stages: &[Stage], pod: &Pod) -> usize {
    // The API server turns a class into a number, and never sees a static pod's manifest.
    let by_class = match pod.spec.priority_class_name.as_str() {
        "system-node-critical" => crate::model::CRITICAL_PRIORITY + 1000,
        "system-cluster-critical" => crate::model::CRITICAL_PRIORITY,
        _ => 0,
    };
    stages.iter().rposition(|it| it.priority <= pod.spec.priority.unwrap_or(by_class)).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::fixture::pod;

    #[test]
    fn a_pod_goes_with_the_highest_stage_that_it_reaches() {
        let stages = [0, 1000, 2_000_000_000].map(|priority| Stage { priority, seconds: 5 });
        for (spec, expected) in [
            (json!({"priority": -5}), 0),
            (json!({}), 0),
            (json!({"priority": 999}), 0),
            (json!({"priority": 1000}), 1),
            (json!({"priority": 2_000_001_000}), 2),
            (json!({"priorityClassName": "system-node-critical"}), 2),
        ] {
            assert_eq!(stage_of(&stages, &pod(spec.clone())), expected, "{spec}");
        }
        assert_eq!(whole_period(&stages), Duration::from_secs(15));
    }
}
