//! What the machine has besides cores and memory.

use std::collections::BTreeMap;
use std::path::Path;

use holdfast_sys::file::children;

use crate::layout::file_name;

fn number(file: impl AsRef<Path>) -> Option<i64> {
    std::fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// Bytes by page size, for every size that the kernel offers.
pub fn huge_pages() -> BTreeMap<i64, i64> {
    pools(Path::new("/sys/kernel/mm/hugepages"))
}

/// The same from one of sysfs's `hugepages` folders, of which each NUMA node has its own.
pub fn pools(parent: &Path) -> BTreeMap<i64, i64> {
    let pool = |folder: &Path| {
        let size = file_name(folder).strip_prefix("hugepages-")?.strip_suffix("kB")?.parse::<i64>().ok()? << 10;
        Some((size, size.saturating_mul(number(folder.join("nr_hugepages"))?)))
    };
    children(parent).unwrap_or_default().iter().filter_map(|it| pool(it)).collect()
}

/// In bytes.
pub fn swap() -> i64 {
    let all = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kibibytes = all.lines().find_map(|it| it.strip_prefix("SwapTotal:")?.split_whitespace().next()?.parse().ok());
    kibibytes.unwrap_or(0_i64).saturating_mul(1024)
}

/// How many tasks there can be; zero if the kernel does not say.
pub fn pids() -> i64 {
    ["/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max"].into_iter().filter_map(number).min().unwrap_or(0)
}
