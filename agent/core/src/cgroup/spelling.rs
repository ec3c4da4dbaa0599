//! Bounds as the kernel's files and as systemd's properties.

use super::{Bounds, Protection};
use crate::pod::huge;

/// The kernel refuses a higher `pids.max`, and could never reach one.
const MOST_PIDS: i64 = 1 << 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V1,
    V2,
}

/// One value for one file of a cgroup.
#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub file: String,
    pub value: String,
    /// Whether a kernel without this file fails to give what was asked for.
    pub needed: bool,
}

impl Write {
    pub fn controller(&self) -> &str {
        self.file.split('.').next().unwrap_or_default()
    }
}

/// Maps the range of v1's shares onto that of v2's weights.
fn weight(shares: i64) -> i64 {
    1 + (shares.clamp(2, 262_144) - 2) * 9999 / 262_142
}

pub fn writes(bounds: &Bounds, version: Version) -> Vec<Write> {
    let mut all = Vec::new();
    let mut put = |file: &str, value: String, needed| all.push(Write { file: file.into(), value, needed });
    let or = |limit: i64, none: &str| if limit > 0 { limit.to_string() } else { none.into() };
    match (bounds.cpu_shares, version) {
        (Some(shares), Version::V1) => put("cpu.shares", shares.to_string(), false),
        (Some(shares), Version::V2) => put("cpu.weight", weight(shares).to_string(), false),
        (None, _) => {}
    }
    match (bounds.cpu_quota, version) {
        (Some((..=0, _)), Version::V1) => put("cpu.cfs_quota_us", "-1".into(), false),
        (Some((..=0, _)), Version::V2) => put("cpu.max", "max".into(), false),
        (Some((quota, period)), Version::V1) => {
            put("cpu.cfs_period_us", period.to_string(), true);
            put("cpu.cfs_quota_us", quota.to_string(), true);
        }
        (Some((quota, period)), Version::V2) => put("cpu.max", format!("{quota} {period}"), true),
        (None, _) => {}
    }
    match (bounds.memory, version) {
        (Some(bytes), Version::V1) => put("memory.limit_in_bytes", or(bytes, "-1"), bytes > 0),
        (Some(bytes), Version::V2) => put("memory.max", or(bytes, "max"), bytes > 0),
        (None, _) => {}
    }
    for (file, value) in bounds.protection.filter(|_| version == Version::V2).into_iter().flat_map(Protection::files) {
        put(file, value, false);
    }
    if let Some(pids) = bounds.pids {
        put("pids.max", or(pids.min(MOST_PIDS), "max"), pids > 0);
    }
    let ending = if version == Version::V1 { "limit_in_bytes" } else { "max" };
    for (size, bytes) in &bounds.huge_pages {
        // With a limit on reservations too, a program is refused at mmap and not killed at first touch.
        for kind in ["", "rsvd."] {
            put(&format!("hugetlb.{}.{kind}{ending}", huge::kernel_name(*size)), bytes.to_string(), false);
        }
    }
    all
}

/// systemd writes a slice's files again whenever it reloads, so it must hold the same figures.
pub fn properties(bounds: &Bounds, version: Version) -> Vec<(&'static str, u64)> {
    let or_infinity = |limit: i64| if limit > 0 { limit.unsigned_abs() } else { u64::MAX };
    let (shares, memory) = match version {
        Version::V1 => (bounds.cpu_shares.map(|it| ("CPUShares", it)), "MemoryLimit"),
        Version::V2 => (bounds.cpu_shares.map(|it| ("CPUWeight", weight(it))), "MemoryMax"),
    };
    let mut all: Vec<_> = shares.map(|(name, it)| (name, it.unsigned_abs())).into_iter().collect();
    match bounds.cpu_quota {
        Some((quota @ 1.., period @ 1..)) => {
            // systemd saves a quota in whole percent, and would round it down.
            let percent = quota.unsigned_abs().saturating_mul(100).div_ceil(period.unsigned_abs());
            all.push(("CPUQuotaPerSecUSec", percent.saturating_mul(10_000)));
            // Versions before 242 know only their default period.
            all.extend((period != 100_000).then_some(("CPUQuotaPeriodUSec", period.unsigned_abs())));
        }
        Some(_) => all.push(("CPUQuotaPerSecUSec", u64::MAX)),
        None => {}
    }
    all.extend(bounds.memory.map(|bytes| (memory, or_infinity(bytes))));
    if let Some(Protection { min, low, high }) = bounds.protection.filter(|_| version == Version::V2) {
        all.extend([
            ("MemoryMin", min.unsigned_abs()),
            ("MemoryLow", low.unsigned_abs()),
            ("MemoryHigh", or_infinity(high)),
        ]);
    }
    all.extend(bounds.pids.map(|pids| ("TasksMax", or_infinity(pids.min(MOST_PIDS)))));
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bounds(quota: i64, memory: i64) -> Bounds {
        let cpu_quota = Some((quota, 100_000));
        let memory = Some(memory);
        Bounds { cpu_shares: Some(1024), cpu_quota, memory, pids: Some(i64::MAX), ..Bounds::default() }
    }

    fn spelt(bounds: &Bounds, version: Version) -> String {
        writes(bounds, version).iter().map(|it| format!("{}={};", it.file, it.value)).collect()
    }

    #[test]
    fn each_version_gets_its_own_files() {
        assert_eq!(
            spelt(&bounds(1500, 4096), Version::V1),
            "cpu.shares=1024;cpu.cfs_period_us=100000;cpu.cfs_quota_us=1500;memory.limit_in_bytes=4096;pids.max=4194304;"
        );
        assert_eq!(spelt(&bounds(0, 0), Version::V2), "cpu.weight=39;cpu.max=max;memory.max=max;pids.max=4194304;");
        let huge = Bounds { huge_pages: [(1 << 30, 0)].into(), ..Bounds::default() };
        assert_eq!(spelt(&huge, Version::V2), "hugetlb.1GB.max=0;hugetlb.1GB.rsvd.max=0;");
    }

    #[test]
    fn systemd_never_gets_a_smaller_quota_than_the_kernel() {
        let expected =
            [("CPUWeight", 39), ("CPUQuotaPerSecUSec", 20_000), ("MemoryMax", u64::MAX), ("TasksMax", 1 << 22)];
        assert_eq!(properties(&bounds(1500, 0), Version::V2), expected);
    }
}
