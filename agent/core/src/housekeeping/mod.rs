//! What keeps a node from running out of memory, disk and process ids.

pub mod images;
pub mod limits;
pub mod logs;
pub mod pressure;
pub mod ranking;

/// Whether a pod that ends with this reason and message ends through no fault of its own, which its
/// `DisruptionTarget` condition tells a Job. One that is evicted for passing its own limit does not.
pub fn is_disruption(reason: &str, message: &str) -> bool {
    matches!(reason, "Preempting" | "Terminated") || (reason == "Evicted" && message.starts_with(pressure::NODE_IS_LOW))
}
