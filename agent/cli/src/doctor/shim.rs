//! What the pods' shims hold, and what holdfast's would save.

use std::fs;
use std::path::Path;

use holdfast_core::host::findings::{self, Finding, failure};
use holdfast_formats::shim::INSTALLED;
use holdfast_host::{process, shim};

use super::runtime::RuntimeInfo;

/// The KiB that the kernel cannot take back, if it is a pod's stock shim.
fn held_by(process: &Path) -> Option<u64> {
    let line = fs::read_to_string(process.join("cmdline")).ok()?;
    line.contains("containerd-shim-runc-v2\0-namespace\0k8s.io\0").then_some(())?;
    let status = fs::read_to_string(process.join("status")).ok()?;
    let sizes = status.lines().filter_map(|it| it.split_once(':')).filter(|it| ["RssAnon", "VmPTE"].contains(&it.0));
    sizes.map(|it| it.1.trim_end_matches("kB").trim().parse::<u64>().ok()).sum()
}

pub fn judge(runtime_info: &RuntimeInfo) -> Vec<Finding> {
    // Only containerd shows its handlers.
    if runtime_info.configured_driver.is_none() {
        return Vec::new();
    }
    let missing = runtime_info.programs.iter().filter(|it| it.starts_with('/') && !Path::new(it).exists());
    let fix = "put it back, or run `holdfast setup`";
    let mut found = Vec::from_iter(missing.map(|it| failure(&format!("containerd names {it}, which is missing"), fix)));
    let stock = Vec::from_iter(process::all().filter_map(|it| held_by(&it.1)));
    found.push(findings::shims(runtime_info.programs.iter().any(|it| it == INSTALLED) && shim::is_on(), &stock));
    found
}
