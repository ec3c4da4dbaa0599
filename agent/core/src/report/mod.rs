//! What the node tells the person beside it. These types are also the JSON of the `holdfast` command.

mod causes;
pub mod connection;
pub mod events;
mod exits;
pub mod outage;
pub mod plugins;
mod remedies;
pub mod status;
pub mod why;
pub mod words;
pub mod worklog;

#[cfg(test)]
mod tests;

use jiff::Timestamp;

use crate::blocker::Blocker;

/// Declares reports. Absent fields get defaults, so that the command can read an agent of another version.
macro_rules! report {
    ($($(#[$meta:meta])* pub struct $name:ident { $($body:tt)* })*) => {
        crate::model::api_struct! { $($(#[$meta])* #[derive(serde::Serialize)] pub struct $name { $($body)* })* }
    };
}
use report;

report! {
    pub struct PodRow {
        pub namespace: String,
        pub name: String,
        pub uid: String,
        pub source: String,
        /// `Running`, `Ended`, `Paused` or `Removed`.
        pub wanted: String,
        /// The phase.
        pub actual: String,
        pub ready: usize,
        pub containers: usize,
        pub restarts: u32,
        pub address: Option<String>,
        pub started: Option<Timestamp>,
        /// The `cause` of its first finding.
        pub cause: Option<String>,
    }

    pub struct VolumeRow {
        /// `namespace/name`; the UID where no more is known, and empty where no pod has the volume.
        pub pod: String,
        pub name: String,
        pub kind: String,
        pub driver: Option<String>,
        /// `Mounted`, `Released`, or `Unknown` for a pod that has not been heard of.
        pub wanted: String,
        /// `Mounted`, `Staged`, `Pending`, `Absent`, or `Direct` for what the runtime mounts by itself.
        pub actual: String,
        pub problem: Option<Blocker>,
        /// Whether a boot with no uplink would leave it unmounted, as it may have moved to another node.
        pub waits_offline: bool,
    }

    pub struct Plugin {
        /// `cni`, `csi`, `device` or `dra`; `socket` for one that has not been registered as any.
        pub kind: String,
        pub name: String,
        /// The number of pods that need it.
        pub wanted_by: usize,
        /// `Ready`, `Degraded`, `Failing` or `Missing`.
        pub actual: String,
        pub detail: String,
    }

    pub struct Uplink {
        /// `Up`, `Down`, `Untried`, `Standalone`, or `Unknown` with the agent down.
        pub state: String,
        pub since: Option<Timestamp>,
        pub problem: Option<String>,
        /// When the API server last accepted a request.
        pub last_sync: Option<Timestamp>,
        /// That time is from the disk, which gets it only along with other records, so the truth may be later.
        pub last_sync_is_stored: bool,
    }

    pub struct Disk {
        pub path: String,
        pub capacity_bytes: u64,
        pub available_bytes: u64,
        pub inodes: u64,
        pub inodes_free: u64,
    }
}

/// A list with the node's time, which ages are counted from: the caller's clock may be wrong.
#[derive(Debug, serde::Deserialize, serde::Serialize)]
pub struct List<T> {
    pub time: Timestamp,
    pub items: Vec<T>,
}

impl PodRow {
    pub fn title(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

impl Uplink {
    /// A sentence on the outage, if there is one.
    pub fn outage(&self, now: Timestamp) -> Option<String> {
        let lasted = self.since.map(|since| format!(" for {}", words::age(since, now))).unwrap_or_default();
        let why = self.problem.as_ref().filter(|_| self.state == "Down")?;
        Some(format!("the uplink has been down{lasted}: {why}"))
    }
}

impl Disk {
    /// Root can write a little past this, and pods cannot.
    pub fn is_full(&self) -> bool {
        self.available_bytes < 1 << 20 || self.has_no_inodes()
    }

    fn has_no_inodes(&self) -> bool {
        self.inodes > 0 && self.inodes_free == 0
    }

    pub fn describe(&self) -> String {
        let free = words::bytes(self.available_bytes);
        let all = words::bytes(self.capacity_bytes);
        format!("{} has {free} free of {all}{}", self.path, if self.has_no_inodes() { ", and no inodes" } else { "" })
    }
}
