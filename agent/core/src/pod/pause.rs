//! Whether a pod that the node stops is to run again. With no uplink, no controller would replace it.

use std::time::Duration;

use crate::blocker::{Ground, Resource};
use crate::model::Pod;
use crate::node::Pressure;
use crate::volume::slot::Share;

/// A pod that was evicted for going past its own limits would else start again at once.
pub const LEAST_PAUSE: Duration = Duration::from_secs(10);

/// An order to stop a pod.
#[derive(Clone, Debug)]
pub struct Eviction {
    pub cause: Cause,
    pub message: String,
    /// Shortens the pod's own grace period.
    pub grace_seconds: Option<i64>,
    /// For its event.
    pub annotations: crate::model::Strings,
}

/// Why the node stops a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A static pod's manifest was deleted and put back unchanged.
    Reissue,
    /// With what the node is short of. With nothing, the pod is past its own limit of disk.
    Shortage(Option<Resource>),
    Shutdown,
    Preemption,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Fail,
    Pause,
    FailIfOnline,
}

impl Eviction {
    /// What stands when this order meets an earlier one: the weightier cause, and the shorter grace period.
    pub fn after(self, earlier: Option<Self>) -> Self {
        let grace_seconds = earlier.iter().chain([&self]).filter_map(|it| it.grace_seconds).min();
        let weightier = earlier.filter(|it| it.cause.weight() >= self.cause.weight()).unwrap_or(self);
        Self { grace_seconds, ..weightier }
    }
}

impl Cause {
    fn weight(self) -> u8 {
        match self {
            Self::Reissue => 0,
            Self::Shortage(_) => 1,
            Self::Shutdown => 2,
            Self::Preemption => 3,
        }
    }

    pub fn is_shortage(self) -> bool {
        matches!(self, Self::Shortage(_))
    }

    pub fn ground(self) -> Ground {
        match self {
            Self::Reissue => Ground::Restart,
            Self::Shortage(resource) => resource.map_or(Ground::PastOwnLimit, Ground::NodeIsLow),
            Self::Shutdown => Ground::Shutdown,
            Self::Preemption => Ground::Preemption,
        }
    }

    pub fn fate(self, pod: &Pod) -> Fate {
        match self {
            // Its containers are stopped, and its restart policy decides the rest.
            Self::Reissue => Fate::Pause,
            _ if !pod.survives_interruption() => Fate::Fail,
            Self::Shortage(_) => Fate::FailIfOnline,
            // Nobody knows whether there will be an uplink at the next boot.
            Self::Shutdown => Fate::Pause,
            Self::Preemption => Fate::Fail,
        }
    }

    /// The volumes that a paused pod gives up: what takes room, or what a driver must see unmounted.
    pub fn gives_up(self) -> Share {
        if self.is_shortage() { Share::Scratch } else { Share::Driven }
    }

    /// Whether a pod that has been stopped for this long may start.
    pub fn is_over(self, stopped_for: Duration, pressure: Pressure, shutting_down: bool) -> bool {
        !shutting_down && (!self.is_shortage() || (pressure == Pressure::default() && stopped_for >= LEAST_PAUSE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_weightier_cause_and_the_shorter_grace_period_stand() {
        let order = |(cause, grace_seconds)| Eviction {
            cause,
            message: String::new(),
            grace_seconds,
            annotations: Default::default(),
        };
        let memory = Cause::Shortage(Some(Resource::Memory));
        for (earlier, later, expected) in [
            ((Cause::Reissue, None), (memory, Some(9)), (memory, Some(9))),
            ((Cause::Shutdown, Some(30)), (memory, Some(1)), (Cause::Shutdown, Some(1))),
            ((Cause::Shortage(None), Some(1)), (memory, None), (Cause::Shortage(None), Some(1))),
        ] {
            let found = order(later).after(Some(order(earlier)));
            assert_eq!((found.cause, found.grace_seconds), expected);
        }
    }
}
