//! Whether a pod that the node stops is to run again. With no uplink, no controller would replace it.

use std::time::Duration;

use crate::model::{Pod, RestartPolicy};
use crate::node::Pressure;
use crate::volume::slot::Share;

/// A pod that was evicted for going past its own limits would else start again at once.
pub const LEAST_PAUSE: Duration = Duration::from_secs(10);

/// Why the node stops a pod. A later one overrules an earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// A static pod's manifest was deleted and put back unchanged.
    Reissue,
    /// Memory, disk or process ids are short, or the pod is past its own limit of disk.
    Shortage,
    Shutdown,
    Preemption,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Fail,
    Pause,
    FailIfOnline,
}

impl Cause {
    /// The kubelet's word, on which controllers and people match.
    pub const fn reason(self) -> &'static str {
        match self {
            Self::Reissue => "Restarting",
            Self::Shortage => "Evicted",
            Self::Shutdown => crate::shutdown::TERMINATED.0,
            Self::Preemption => "Preempting",
        }
    }

    pub fn fate(self, pod: &Pod) -> Fate {
        match self {
            // Its containers are stopped, and its restart policy decides the rest.
            Self::Reissue => Fate::Pause,
            _ if pod.spec.restart_policy == RestartPolicy::Never => Fate::Fail,
            Self::Shortage => Fate::FailIfOnline,
            // Nobody knows whether there will be an uplink at the next boot.
            Self::Shutdown => Fate::Pause,
            Self::Preemption => Fate::Fail,
        }
    }

    /// The volumes that a paused pod gives up: what takes room, or what a driver must see unmounted.
    pub fn gives_up(self) -> Share {
        if self == Self::Shortage { Share::Scratch } else { Share::Driven }
    }

    /// Whether a pod that has been stopped for this long may start.
    pub fn is_over(self, stopped_for: Duration, pressure: Pressure, shutting_down: bool) -> bool {
        !shutting_down && (self != Self::Shortage || (pressure == Pressure::default() && stopped_for >= LEAST_PAUSE))
    }
}
