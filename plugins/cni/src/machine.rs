//! What the kernel says of this boot, its processes and its namespaces.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use holdfast_sys::file::At;
use nix::sys::statfs::{NSFS_MAGIC, statfs};
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// A time that setting the clock does not move.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Moment {
    pub boot_id: String,
    pub uptime_seconds: i64,
}

pub fn now() -> Result<Moment, Error> {
    let path = Path::new("/proc/sys/kernel/random/boot_id");
    let boot_id = fs::read_to_string(path).at(path)?.trim().to_owned();
    let uptime = clock_gettime(ClockId::CLOCK_BOOTTIME).map_err(std::io::Error::from)?;
    Ok(Moment { boot_id, uptime_seconds: uptime.tv_sec() as _ })
}

/// Words that begin with `pid` and fit no other process, in this boot or another.
pub fn process_identity(pid: u32) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // The start time is field 22, and the name before the bracket is field 2.
    let started = stat.rsplit_once(')')?.1.split_whitespace().nth(19)?;
    Some(format!("{pid} {started} {}", now().ok()?.boot_id))
}

/// Whether a process is in this network namespace. True also where that cannot be told.
pub fn is_inhabited(path: &str) -> bool {
    let identity = |path: &Path| fs::metadata(path).map(|it| (it.dev(), it.ino()));
    let (Ok(own), Ok(processes)) = (identity(path.as_ref()), fs::read_dir("/proc")) else { return true };
    processes.flatten().any(|it| identity(&it.path().join("ns/net")).is_ok_and(|it| it == own))
}

/// False also for the plain file that an unmounted namespace leaves.
pub fn is_namespace(path: &str) -> bool {
    statfs(path).is_ok_and(|filesystem| filesystem.filesystem_type() == NSFS_MAGIC)
}
