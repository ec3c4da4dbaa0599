//! Limits in CRI's terms. The runtime makes the cgroups of sandboxes and containers.

use holdfast_core::cgroup::{Protection, Version};
use holdfast_core::model::{Container, Pod};
use holdfast_core::pod::cgroup::{Limits, limited_swap, oom_score_adj};
use holdfast_core::pod::huge;
use holdfast_host::machine;
use holdfast_proto::cri;

use super::Cgroups;
use super::{driver, name_of, tree};
use crate::policy::NO_QUOTA;

fn plain(cgroups: &Cgroups, limits: Limits) -> cri::LinuxContainerResources {
    let as_one = tree::version() == Version::V2 && !cgroups.settings.cgroups.single_process_oom_kill;
    cri::LinuxContainerResources {
        cpu_shares: limits.cpu_shares,
        cpu_period: limits.cpu_period,
        cpu_quota: limits.cpu_quota,
        memory_limit_in_bytes: limits.memory,
        unified: as_one.then(|| ("memory.oom.group".into(), "1".into())).into_iter().collect(),
        ..Default::default()
    }
}

/// The sandbox's cgroup, resources and overhead.
pub fn sandbox(cgroups: &Cgroups, pod: &Pod) -> cri::LinuxPodSandboxConfig {
    let (mut sum, overhead) = Limits::of_sandbox(pod, &cgroups.settings);
    if !cgroups.policies.holding(pod.uid()).cpus.is_empty() {
        sum.cpu_quota = NO_QUOTA;
    }
    cri::LinuxPodSandboxConfig {
        cgroup_parent: name_of(cgroups, pod).path(driver(cgroups)),
        resources: Some(plain(cgroups, sum)),
        overhead: Some(overhead.map(|it| plain(cgroups, it)).unwrap_or_default()),
        ..Default::default()
    }
}

/// For creating a container and for updating it. The pod's cgroup must exist: its files show what the kernel can
/// limit, and a runtime fails on anything else.
pub fn container(cgroups: &Cgroups, pod: &Pod, container: &Container) -> cri::LinuxContainerResources {
    let mut it = plain(cgroups, Limits::of(pod, container, &cgroups.settings));
    if cgroups.policies.pins(pod.uid(), &container.name).exclusive {
        it.cpu_quota = NO_QUOTA;
    }
    let node_memory = cgroups.node.facts.borrow().capacity.get("memory").map_or(0, |it| it.value());
    it.oom_score_adj = oom_score_adj(pod, container, node_memory);
    let path = name_of(cgroups, pod).path(driver(cgroups));
    let has = |controller, file: &str| tree::folder(controller, &path).join(file).exists();
    match tree::version() {
        // This counts memory and swap together, so the same figure means no swap.
        Version::V1 if has("memory", "memory.memsw.limit_in_bytes") => {
            it.memory_swap_limit_in_bytes = it.memory_limit_in_bytes;
        }
        Version::V2 if has("memory", "memory.swap.max") => {
            let on_offer = if cgroups.settings.cgroups.limited_swap { machine::swap() } else { 0 };
            let bytes = limited_swap(pod, container, node_memory, on_offer);
            it.unified.insert("memory.swap.max".into(), bytes.to_string());
        }
        _ => {}
    }
    let settings = &cgroups.settings.cgroups;
    if (settings.tiered_memory || settings.memory_throttling_factor.is_some()) && has("memory", "memory.high") {
        let allocatable = cgroups.node.facts.borrow().allocatable.get("memory").map_or(0, |it| it.value());
        let files = Protection::of_container(settings, pod, container, allocatable).files();
        it.unified.extend(files.map(|(file, value)| (file.into(), value)));
    }
    for size in machine::huge_pages().into_keys() {
        let page_size = huge::kernel_name(size);
        let bytes = pod.limit_of(container, &huge::resource(size)).value();
        if ["max", "limit_in_bytes"].iter().any(|ending| has("hugetlb", &format!("hugetlb.{page_size}.{ending}"))) {
            it.hugepage_limits.push(cri::HugepageLimit { page_size, limit: bytes.unsigned_abs() });
        }
    }
    it
}
