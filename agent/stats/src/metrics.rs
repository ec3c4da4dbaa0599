//! `/metrics`: the agent's own figures, under the kubelet's names.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::future::join_all;
use holdfast_core::node::architecture;
use holdfast_core::release::Release;
use holdfast_cri::{Error, label};
use holdfast_formats::exposition::Page;
use holdfast_host::task::blocking;
use holdfast_proto::cri::{ContainerState, PodSandboxState};
use holdfast_state::pods::PodView;
use tokio::time::timeout;

use super::Stats;
use super::pod_usage::RUNTIME_PATIENCE;
use super::storage::{self, Space};
use super::{cgroup, counters, pod_counts, process};

type Figure = fn(&Space) -> Option<u64>;

const CLAIMS: [(&str, &str, Figure); 6] = [
    ("kubelet_volume_stats_capacity_bytes", "The size of a claim's volume.", |it| it.capacity),
    ("kubelet_volume_stats_available_bytes", "Its free bytes.", |it| it.available),
    ("kubelet_volume_stats_used_bytes", "Its bytes in use.", |it| it.used),
    ("kubelet_volume_stats_inodes", "All its inodes.", |it| it.inodes),
    ("kubelet_volume_stats_inodes_free", "Its free inodes.", |it| it.inodes_free),
    ("kubelet_volume_stats_inodes_used", "Its inodes in use.", |it| it.inodes_used),
];

pub async fn page(stats: &Arc<Stats>) -> Result<Page, Error> {
    let mut page = blocking(own_process).await;
    page.family("kubelet_node_name", "gauge", "The node's name.").sample(&[("node", &stats.node.name)], Some(1));
    let release = Release::reported_to(*stats.node.control_plane.borrow());
    let platform = format!("linux/{}", architecture(std::env::consts::ARCH));
    let version = release.kubelet_version();
    let minor = release.0.to_string();
    let build = [("git_version", version.as_str()), ("major", "1"), ("minor", &minor), ("platform", &platform)];
    page.family("kubernetes_build_info", "gauge", "The agent's version.").sample(&build, Some(1));
    let version = if cgroup::is_unified() { 2 } else { 1 };
    page.family("kubelet_cgroup_version", "gauge", "The version of the node's cgroups.").sample(&[], Some(version));

    let views = stats.pods.all();
    let claims = join_all(views.iter().map(|it| storage::driver_volumes(stats, &it.pod)));
    let (claims, running) = tokio::join!(claims, add_running(stats, &mut page));
    pod_counts::add_to(&mut page, &views, &stats.store.roster.borrow(), &running);
    // Two pods may share a claim, and a series may appear only once.
    let claims: BTreeMap<(&str, String), Space> = (views.iter().zip(claims))
        .flat_map(|(view, all)| {
            all.into_iter().filter_map(|it| Some(((view.pod.metadata.namespace.as_str(), it.claim?), it.space)))
        })
        .collect();
    for (name, help, figure) in CLAIMS {
        page.family(name, "gauge", help);
        for ((namespace, claim), space) in &claims {
            page.sample(&[("namespace", namespace), ("persistentvolumeclaim", claim)], figure(space));
        }
    }
    add_logs(stats, &views, &mut page).await;
    add_resource_claims(stats, &mut page);
    counters::add_to(&mut page);
    stats.faults.add_to(&mut page);
    Ok(page)
}

/// Blocks.
fn own_process() -> Page {
    let mut page = Page::default();
    let status = process::text("/proc/self/status");
    page.family("process_cpu_seconds_total", "counter", "The agent's processor time.");
    page.sample(&[], process::own_cpu_seconds());
    let gauges = [
        ("process_resident_memory_bytes", "Its resident memory.", process::bytes(&status, "VmRSS:")),
        ("process_virtual_memory_bytes", "Its address space.", process::bytes(&status, "VmSize:")),
        ("process_open_fds", "Its open files.", std::fs::read_dir("/proc/self/fd").ok().map(|all| all.count() as u64)),
        ("process_max_fds", "The most that it may open.", process::most_files("self")),
    ];
    gauges.into_iter().for_each(|(name, help, value)| page.family(name, "gauge", help).sample(&[], value));
    counters::add_start_time(&mut page);
    page
}

fn add_resource_claims(stats: &Stats, page: &mut Page) {
    let claims = stats.claims.in_use();
    let mut counts = BTreeMap::from([("<any>", claims.len())]);
    claims.iter().flatten().for_each(|driver| *counts.entry(driver).or_default() += 1);
    page.family("dra_resource_claims_in_use", "gauge", "Resource claims that are prepared, by driver.");
    counts.iter().for_each(|(driver, count)| page.sample(&[("driver_name", driver)], Some(count)));
}

/// Returns the UIDs of the pods with a ready sandbox.
async fn add_running(stats: &Stats, page: &mut Page) -> BTreeSet<String> {
    let lists =
        async { tokio::try_join!(stats.runtime.sandboxes(BTreeMap::new()), stats.runtime.containers(BTreeMap::new())) };
    let Ok(Ok((sandboxes, containers))) = timeout(RUNTIME_PATIENCE, lists).await else { return BTreeSet::new() };
    let ready = sandboxes.iter().filter(|it| it.state() == PodSandboxState::SandboxReady);
    let pods: BTreeSet<String> = ready.filter_map(|it| it.labels.get(label::POD_UID).cloned()).collect();
    page.family("kubelet_running_pods", "gauge", "Pods with a running sandbox.").sample(&[], Some(pods.len()));
    page.family("kubelet_running_containers", "gauge", "Containers, by their state.");
    for (name, state) in [
        ("created", ContainerState::ContainerCreated),
        ("running", ContainerState::ContainerRunning),
        ("exited", ContainerState::ContainerExited),
        ("unknown", ContainerState::ContainerUnknown),
    ] {
        page.sample(&[("container_state", name)], Some(containers.iter().filter(|it| it.state() == state).count()));
    }
    pods
}

async fn add_logs(stats: &Stats, views: &[PodView], page: &mut Page) {
    page.family("kubelet_container_log_filesystem_used_bytes", "gauge", "The size of a container's logs.");
    for PodView { pod, .. } in views {
        let meta = &pod.metadata;
        for (container, space) in storage::logs(stats, pod).await {
            let labels = [
                ("container", container.as_str()),
                ("namespace", &meta.namespace),
                ("pod", &meta.name),
                ("uid", meta.uid.as_str()),
            ];
            page.sample(&labels, space.used);
        }
    }
}
