//! What the machine is, and what it has.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::OnceLock;

use holdfast_core::node::{Readings, Supply, architecture};
use holdfast_sys::file::{At, children};
use k8s_openapi::api::core::v1::{NodeSwapStatus, NodeSystemInfo};
use nix::unistd::{SysconfVar, sysconf};

use crate::layout::file_name;

fn read(path: &str) -> io::Result<String> {
    std::fs::read_to_string(path).map(|text| text.trim().to_owned()).at(Path::new(path))
}

fn first(paths: &[&str]) -> String {
    paths.iter().find_map(|path| read(path).ok().filter(|text| !text.is_empty())).unwrap_or_default()
}

pub fn boot_id() -> &'static str {
    static ID: OnceLock<String> = OnceLock::new();
    ID.get_or_init(|| first(&["/proc/sys/kernel/random/boot_id"]))
}

/// Everything but the runtime's version and the agent's.
pub fn system_info() -> NodeSystemInfo {
    let release = first(&["/etc/os-release", "/usr/lib/os-release"]);
    let os_image = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or("Linux");
    let uuid = first(&["/sys/class/dmi/id/product_uuid", "/proc/device-tree/system-id", "/etc/machine-id"]);
    NodeSystemInfo {
        architecture: architecture(std::env::consts::ARCH).into(),
        boot_id: boot_id().into(),
        kernel_version: first(&["/proc/sys/kernel/osrelease"]),
        machine_id: first(&["/etc/machine-id", "/var/lib/dbus/machine-id"]),
        operating_system: "linux".into(),
        os_image: os_image.trim_matches(['"', '\'']).into(),
        swap: Some(swap()).filter(|it| *it > 0).map(|it| NodeSwapStatus { capacity: Some(it) }),
        system_uuid: uuid.trim_end_matches('\0').into(),
        ..Default::default()
    }
}

/// The disk is the one that holds `root`.
pub fn readings(root: &Path) -> io::Result<Readings> {
    let memory = read("/proc/meminfo")?;
    let load = read("/proc/loadavg")?;
    let bytes = |name: &str| {
        let kibibytes =
            memory.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<i64>().ok());
        kibibytes.map(|it| it * 1024).ok_or_else(|| io::Error::other(format!("/proc/meminfo lacks {name}")))
    };
    let disk = nix::sys::statvfs::statvfs(root).at(root)?;
    let count = |number: u128| i64::try_from(number).unwrap_or(i64::MAX);
    let size = |blocks| count(u128::from(blocks) * u128::from(disk.fragment_size()));
    let limits = ["/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max"];
    let pids = limits.into_iter().filter_map(|path| read(path).ok()?.parse().ok()).min().unwrap_or(i64::MAX);
    let tasks: i64 = load.split(['/', ' ']).nth(4).and_then(|it| it.parse().ok()).unwrap_or(0);
    Ok(Readings {
        cores: sysconf(SysconfVar::_NPROCESSORS_ONLN)?.map_or(1, |cores| count(cores.unsigned_abs().into())),
        memory: Supply { total: bytes("MemTotal:")?, available: bytes("MemAvailable:")? },
        disk: Supply { total: size(disk.blocks()), available: size(disk.blocks_available()) },
        pids: Supply { total: pids, available: pids - tasks },
    })
}

fn number(file: impl AsRef<Path>) -> Option<i64> {
    std::fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// The first namespace maps every id to itself.
pub fn is_in_user_namespace() -> bool {
    static IS_IN: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        let map = std::fs::read_to_string("/proc/self/uid_map");
        map.is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
    });
    *IS_IN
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
