//! The part of a pod's status that the node owns. An absent value is written as `null`, which a patch
//! needs in order to clear it.

use jiff::Timestamp;
use serde::Serialize;

use super::{Amounts, Qos, RecursiveReadOnly, Resources, api_enum, api_struct};

api_struct! {
    #[derive(Serialize)]
    pub struct PodStatus {
        pub observed_generation: i64,
        pub phase: Phase,
        pub reason: Option<String>,
        pub message: Option<String>,
        pub conditions: Vec<Condition>,
        #[serde(rename = "hostIPs")]
        pub host_ips: Vec<Address>,
        #[serde(rename = "podIPs")]
        pub pod_ips: Vec<Address>,
        pub start_time: Option<Timestamp>,
        pub qos_class: Option<Qos>,
        /// The requests that the node has granted, with the overhead.
        pub allocated_resources: Option<Amounts>,
        /// The pod's own resources, as it runs with them.
        pub resources: Option<Box<Resources>>,
        pub init_container_statuses: Vec<ContainerStatus>,
        pub container_statuses: Vec<ContainerStatus>,
        pub ephemeral_container_statuses: Vec<ContainerStatus>,
    }

    #[derive(Serialize)]
    pub struct Address { pub ip: String }

    #[derive(Serialize)]
    pub struct Condition {
        #[serde(rename = "type")]
        pub kind: String,
        pub status: String,
        pub reason: Option<String>,
        pub message: Option<String>,
        pub last_transition_time: Option<Timestamp>,
        pub observed_generation: i64,
    }

    #[derive(Serialize)]
    pub struct ContainerStatus {
        pub name: String,
        pub state: ContainerState,
        pub last_state: ContainerState,
        pub ready: bool,
        pub started: bool,
        pub restart_count: u32,
        pub image: String,
        #[serde(rename = "imageID")]
        pub image_id: String,
        #[serde(rename = "containerID")]
        pub container_id: String,
        /// The requests that the node has granted.
        pub allocated_resources: Amounts,
        /// What it runs with. The API server allows a resize only where this is set.
        pub resources: Option<Resources>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub allocated_resources_status: Vec<ResourceStatus>,
        pub volume_mounts: Vec<MountStatus>,
        pub user: Option<User>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub stop_signal: Option<String>,
    }

    /// The devices that a container has of one resource, or of one claim.
    #[derive(Serialize)]
    pub struct ResourceStatus { pub name: String, pub resources: Vec<ResourceHealth> }

    #[derive(Serialize)]
    pub struct ResourceHealth {
        #[serde(rename = "resourceID")]
        pub resource_id: String,
        pub health: String,
        pub message: Option<String>,
    }

    #[derive(Serialize)]
    pub struct MountStatus {
        pub name: String,
        pub mount_path: String,
        pub read_only: bool,
        pub recursive_read_only: Option<RecursiveReadOnly>,
    }

    #[derive(Serialize)]
    pub struct User { pub linux: LinuxUser }

    #[derive(Serialize)]
    pub struct LinuxUser { pub uid: i64, pub gid: i64, pub supplemental_groups: Vec<i64> }

    #[derive(Serialize)]
    pub struct ContainerState {
        pub waiting: Option<Waiting>,
        pub running: Option<Running>,
        pub terminated: Option<Box<Terminated>>,
    }

    #[derive(Serialize)]
    pub struct Waiting { pub reason: String, pub message: String }

    #[derive(Serialize)]
    pub struct Running { pub started_at: Option<Timestamp> }

    #[derive(Serialize)]
    pub struct Terminated {
        pub exit_code: i32,
        pub reason: String,
        pub message: String,
        pub started_at: Option<Timestamp>,
        pub finished_at: Option<Timestamp>,
        #[serde(rename = "containerID")]
        pub container_id: String,
    }
}

api_enum! {
    pub enum Phase { Pending, Running, Succeeded, Failed, Unknown }
}

impl Phase {
    /// A pod never leaves such a phase.
    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

impl Waiting {
    pub fn new(reason: &str, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into() }
    }
}

impl ContainerStatus {
    /// Whether the run that `container_id` names has ended.
    pub fn has_ended(&self) -> bool {
        let last = self.last_state.terminated.as_ref();
        self.state.terminated.is_some() || last.is_some_and(|it| it.container_id == self.container_id)
    }
}

impl PodStatus {
    /// Whether it tells of an end or a restart that `other` does not. Those cannot be undone.
    pub fn is_ahead_of(&self, other: &Self) -> bool {
        let progress = |it: &ContainerStatus| (it.restart_count, it.has_ended());
        let ahead = |it: &ContainerStatus| progress(it) > other.container(&it.name).map(progress).unwrap_or_default();
        (self.phase.is_terminal() && !other.phase.is_terminal()) || self.all_containers().any(ahead)
    }

    pub fn all_containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.init_container_statuses.iter().chain(&self.container_statuses).chain(&self.ephemeral_container_statuses)
    }

    pub fn container(&self, name: &str) -> Option<&ContainerStatus> {
        self.all_containers().find(|status| status.name == name)
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == kind)
    }
}

/// The API keeps whole seconds; keeping the same lets a status be compared with its echo.
pub fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
