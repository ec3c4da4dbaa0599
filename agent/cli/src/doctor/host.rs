//! The kernel, the cgroups and the disks.

use std::path::Path;

use holdfast_core::cgroup::Version;
use holdfast_core::host::findings::{self, Finding, Verdict, failure, warning};
use holdfast_core::housekeeping::pressure::{Signal, Threshold};
use holdfast_core::node::Supply;
use holdfast_core::settings::{CgroupDriver, Settings};
use holdfast_resources::cgroup::tree;
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::sys::statvfs::{FsFlags, statvfs};

use super::in_time;
use super::runtime::RuntimeInfo;
use crate::service;

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().into()
}

pub fn kernel(settings: &Settings) -> Vec<Finding> {
    let release = read("/proc/sys/kernel/osrelease");
    let mut found = vec![findings::kernel(&release)];
    found.extend(holdfast_node::host::objections(settings).iter().map(|(why, fix)| failure(why, fix)));
    let modules = read(format!("/lib/modules/{release}/modules.dep"));
    if !read("/proc/filesystems").contains("\toverlay") && !modules.contains("/overlay.ko") {
        found.push(warning(
            "it has no overlayfs, on which runtimes keep images",
            "install the kernel's modules, and reboot",
        ));
    }
    // The built-in network turns forwarding on by itself, and a standalone node has no Services.
    if settings.kubeconfig.is_some() {
        let wanted = [
            ("net.ipv4.ip_forward", "pods cannot reach other hosts", ""),
            (
                "net.bridge.bridge-nf-call-iptables",
                "pods on a bridge miss Services on the same node",
                "load br_netfilter, ",
            ),
        ];
        for (name, harm, first) in
            wanted.into_iter().filter(|it| read(format!("/proc/sys/{}", it.0.replace('.', "/"))) != "1")
        {
            let fix = format!("{first}put `{name} = 1` in a file under /etc/sysctl.d, and run `sysctl --system`");
            found.push(warning(&format!("{name} is off, so {harm}"), &fix));
        }
    }
    found
}

pub fn cgroups(settings: &Settings, runtime_info: Option<&RuntimeInfo>) -> Vec<Finding> {
    let offered = read("/sys/fs/cgroup/cgroup.controllers");
    let mut found = vec![findings::controllers(tree::version(), |name| match tree::version() {
        Version::V1 => tree::folder(name, "/cgroup.procs").exists(),
        Version::V2 => offered.split(' ').any(|it| it == name),
    })];
    let name = |it| if it == CgroupDriver::Systemd { "systemd" } else { "cgroupfs" };
    let named = runtime_info.and_then(|it| it.named_driver);
    let driver = named.unwrap_or(settings.cgroup_driver);
    found.push(match runtime_info.and_then(|it| it.configured_driver).filter(|it| named.is_none() && *it != driver) {
        Some(other) => failure(
            &format!("the agent's driver is {}, and containerd's is {}", name(driver), name(other)),
            &format!(
                "set SystemdCgroup = {} in runc's options in /etc/containerd/config.toml, as `holdfast setup` does, \
                 or cgroupDriver to {}",
                driver == CgroupDriver::Systemd,
                name(other)
            ),
        ),
        None if driver == CgroupDriver::Systemd && !service::is_managed() => failure(
            "the driver is systemd, which does not run this host",
            "choose cgroupfs, for the agent and the runtime",
        ),
        None => findings::ok(&format!("the driver is {}", name(driver))),
    });
    found
}

pub async fn disk(settings: &Settings, runtime_info: Option<&RuntimeInfo>) -> Vec<Finding> {
    let node = [Signal::NodeBytes, Signal::NodeInodes];
    let images = [Signal::ImageBytes, Signal::ImageInodes];
    let mut places = vec![(settings.root_dir.clone(), node), (settings.pod_logs_dir.clone(), node)];
    places.extend(runtime_info.and_then(|it| it.image_folder.as_ref().ok()?.clone()).map(|it| (it, images)));
    let mut found = Vec::new();
    for (index, (folder, signals)) in places.into_iter().enumerate() {
        let own = folder.clone();
        let thresholds = settings.housekeeping.thresholds.clone();
        let is_log = index == 1;
        let seen = in_time(move || filesystem(&own, signals, &thresholds, !is_log)).await.and_then(|seen| Ok(seen?));
        let seen = seen.unwrap_or_else(|why| {
            vec![failure(&format!("{}: {why}", folder.display()), "see `dmesg` for a failing disk")]
        });
        // Logs are seldom on a filesystem of their own.
        found.extend(seen.into_iter().filter(|it| !is_log || it.verdict != Verdict::Ok));
    }
    found
}

/// Blocks. A folder that is not made yet is judged by the one that it would be made in.
fn filesystem(
    folder: &Path,
    signals: [Signal; 2],
    thresholds: &[Threshold],
    must_last: bool,
) -> nix::Result<Vec<Finding>> {
    let real = folder.ancestors().find(|it| it.exists()).unwrap_or(folder);
    let place = folder.display().to_string();
    let disk = statvfs(real)?;
    let mut found = Vec::new();
    if disk.flags().contains(FsFlags::ST_RDONLY) {
        found.push(failure(
            &format!("{place} is read-only"),
            "see `dmesg`: a filesystem with errors needs fsck; then remount it",
        ));
    }
    if must_last && statfs(real)?.filesystem_type() == TMPFS_MAGIC {
        found.push(warning(
            &format!("{place} is in memory, so pods cannot come back after a boot with no uplink"),
            "put it on a disk",
        ));
    }
    let count = |number: u128| i64::try_from(number).unwrap_or(i64::MAX);
    let bytes = |blocks| count(u128::from(blocks) * u128::from(disk.fragment_size()));
    let space = Supply { total: bytes(disk.blocks()), available: bytes(disk.blocks_available()) };
    let inodes = Supply { total: count(disk.files().into()), available: count(disk.files_free().into()) };
    found.push(findings::room(&place, signals[0], space, thresholds));
    // Some filesystems have no fixed number of inodes.
    found.extend(
        Some(findings::room(&place, signals[1], inodes, thresholds))
            .filter(|it| inodes.total > 0 && it.verdict != Verdict::Ok),
    );
    Ok(found)
}
