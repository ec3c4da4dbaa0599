//! The runtime's own cache of results, which its CNI library writes with no sync.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use holdfast_sys::file::{At, children, if_present, read_bounded};
use serde::de::IgnoredAny;

use crate::error::Error;
use crate::front::MAX_BYTES;

/// Where libcni keeps it, for every runtime.
pub const RESULT_CACHE: &str = "/var/lib/cni/results";
/// A file that is being written is empty for a moment.
const SECOND_LOOK: Duration = Duration::from_millis(100);

/// Removes the results that a power cut left empty or torn, and returns their paths. containerd 1.6 calls no
/// plugin for DEL while a sandbox has one, so the sandbox could never stop.
pub fn drop_damaged_results(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let is_damaged = |path: &PathBuf| {
        path.is_file()
            && read_bounded(path, MAX_BYTES).is_ok_and(|it| serde_json::from_slice::<IgnoredAny>(&it).is_err())
    };
    let mut damaged = children(folder)?;
    damaged.retain(is_damaged);
    if !damaged.is_empty() {
        std::thread::sleep(SECOND_LOOK);
        damaged.retain(is_damaged);
    }
    Error::gather(damaged.iter().map(|path| Ok(if_present(fs::remove_file(path)).at(path).map(drop)?)))?;
    Ok(damaged)
}
