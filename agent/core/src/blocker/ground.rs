//! Why the node turns a pod away, or stops it.

use std::borrow::Cow;

/// Tools match on the kubelet's wording of these two.
const NODE_IS_LOW: &str = "The node was low on resource: ";
const NODE_HAD_CONDITION: &str = "The node had condition: [";

/// What a node can run short of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Memory,
    Disk,
    Inodes,
    Pids,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ground {
    PortTaken,
    /// With the name of the resource that its requests do not fit in.
    OutOf(String),
    NodeAffinity,
    Taint,
    WrongOs,
    /// It came while the node was short.
    UnderPressure(Resource),
    /// It ran, and was stopped as the node ran short.
    NodeIsLow(Resource),
    /// It uses more of the disk than its own limit.
    PastOwnLimit,
    Deadline,
    Preemption,
    /// It came while the node was shutting down.
    ShuttingDown,
    /// It ran, and was stopped for a shutdown.
    Shutdown,
    /// It is stopped in order to start again.
    Restart,
    /// With the kubelet's reason, as for a sysctl or a CPU policy.
    Other(Cow<'static, str>),
}

/// A ground, and the message that goes with it into the pod's status.
#[derive(Clone, Debug, PartialEq)]
pub struct Ruling {
    pub ground: Ground,
    pub message: String,
}

impl Resource {
    const ALL: [Self; 4] = [Self::Memory, Self::Disk, Self::Inodes, Self::Pids];

    /// As requests and messages name it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Disk => "ephemeral-storage",
            Self::Inodes => "inodes",
            Self::Pids => "pids",
        }
    }

    /// How the message of an eviction begins.
    pub fn low_message(self) -> String {
        format!("{NODE_IS_LOW}{}.", self.name())
    }

    /// The message of a pod that is turned away.
    pub fn pressure_message(self) -> String {
        let condition = match self {
            Self::Memory => "MemoryPressure",
            Self::Disk | Self::Inodes => "DiskPressure",
            Self::Pids => "PIDPressure",
        };
        format!("{NODE_HAD_CONDITION}{condition}].")
    }
}

impl Ground {
    /// Those that their reason alone tells.
    const PLAIN: [Self; 9] = [
        Self::PortTaken,
        Self::NodeAffinity,
        Self::Taint,
        Self::WrongOs,
        Self::Deadline,
        Self::Preemption,
        Self::ShuttingDown,
        Self::Shutdown,
        Self::Restart,
    ];

    pub fn with(self, message: impl Into<String>) -> Ruling {
        Ruling { ground: self, message: message.into() }
    }

    /// The kubelet's word, on which controllers and people match.
    pub fn reason(&self) -> Cow<'static, str> {
        Cow::Borrowed(match self {
            Self::PortTaken => "NodePorts",
            Self::OutOf(resource) => return format!("OutOf{resource}").into(),
            Self::NodeAffinity => "NodeAffinity",
            Self::Taint => "TaintToleration",
            Self::WrongOs => "PodOSNotSupported",
            Self::UnderPressure(_) | Self::NodeIsLow(_) | Self::PastOwnLimit => "Evicted",
            Self::Deadline => "DeadlineExceeded",
            Self::Preemption => "Preempting",
            Self::ShuttingDown => "NodeShutdown",
            Self::Shutdown => "Terminated",
            Self::Restart => "Restarting",
            Self::Other(reason) => return reason.clone(),
        })
    }

    /// Decodes the status of a pod that has failed. That may have been written by a kubelet, and is all that the cluster
    /// keeps. Its one reason for three kinds of eviction is told apart by the kubelet's fixed wording.
    pub fn of_status(reason: &str, message: &str) -> Self {
        if reason == Self::PastOwnLimit.reason() {
            let low = Resource::ALL.into_iter().find(|it| message.starts_with(&it.low_message()));
            let pressure = Resource::ALL.into_iter().find(|it| message.contains(&it.pressure_message()));
            return low.map(Self::NodeIsLow).or(pressure.map(Self::UnderPressure)).unwrap_or(Self::PastOwnLimit);
        }
        let plain = Self::PLAIN.into_iter().find(|it| it.reason() == reason);
        let out_of = reason.strip_prefix("OutOf").map(|resource| Self::OutOf(resource.into()));
        plain.or(out_of).unwrap_or_else(|| Self::Other(reason.to_owned().into()))
    }

    /// Whether the pod ends through no fault of its own, which its `DisruptionTarget` condition tells a Job.
    pub fn is_disruption(&self) -> bool {
        matches!(self, Self::Preemption | Self::Shutdown | Self::NodeIsLow(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_ground_is_read_back_from_the_status_that_it_is_written_to() {
        let worded = [
            Ground::OutOf("vendor.example/sensor".into()).with(""),
            Ground::Other("SysctlForbidden".into()).with(""),
            Ground::PastOwnLimit.with("Container memory exceeded its local ephemeral storage limit \"1Mi\"."),
        ];
        let low = Resource::ALL.map(|it| Ground::NodeIsLow(it).with(it.low_message() + " Threshold quantity: 1"));
        let pressure = [Resource::Memory, Resource::Disk, Resource::Pids]
            .map(|it| Ground::UnderPressure(it).with(format!("Pod was rejected: {}", it.pressure_message())));
        let plain = Ground::PLAIN.map(|it| it.with("The node was low on resource: memory."));
        for Ruling { ground, message } in worded.into_iter().chain(low).chain(pressure).chain(plain) {
            assert_eq!(Ground::of_status(&ground.reason(), &message), ground);
        }
    }
}
