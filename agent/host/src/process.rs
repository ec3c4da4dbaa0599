//! Other programs that serve the host.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The name of a process that is root's, by its folder under `/proc`. Anyone else can call a process anything.
pub fn name(process: &Path) -> Option<String> {
    fs::metadata(process).ok().filter(|it| it.uid() == 0)?;
    Some(fs::read_to_string(process.join("comm")).ok()?.trim_end().into())
}

/// Whether it shares a kind of namespace with this one, such as `net`.
pub fn shares(process: &Path, kind: &str) -> bool {
    let own = |process: &Path| fs::read_link(process.join("ns").join(kind)).ok();
    own(process) == own("/proc/self".as_ref())
}

/// Each of root's, with its name and its folder. It blocks.
pub fn all() -> impl Iterator<Item = (String, PathBuf)> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|it| Some((name(&it.path())?, it.path())))
}
