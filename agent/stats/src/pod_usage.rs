//! One reading of every running pod. The kernel is asked directly, which needs no call to the runtime.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::model::{ContainerStatus, Pod, PodStatus, Qos};
use holdfast_core::pod::cgroup::path;
use holdfast_core::stats::cgroup::Memory;
use holdfast_core::stats::network::{Interface, interfaces};
use holdfast_cri::Error;
use holdfast_host::grpc::ask;
use holdfast_host::task::blocking;
use holdfast_proto::cri;
use holdfast_state::pods::PodView;
use jiff::Timestamp;

use super::Stats;
use super::cgroup::{Group, Usage};

/// A scrape gives up after ten seconds, and the rest of its figures must not go down with the runtime's.
pub const RUNTIME_PATIENCE: Duration = Duration::from_secs(4);

pub struct PodUsage {
    pub pod: Arc<Pod>,
    pub status: Arc<PodStatus>,
    pub usage: Option<Usage>,
    /// The running ones.
    pub containers: Vec<ContainerUsage>,
    /// These two are read only for a detailed census.
    pub network: Vec<Interface>,
    pub processes: Option<u64>,
}

pub struct ContainerUsage {
    pub name: String,
    pub id: String,
    pub image: String,
    pub started: Option<Timestamp>,
    pub usage: Option<Usage>,
    pub processes: Option<u64>,
}

/// The runtime's own id, without the scheme that a status puts before it.
pub fn container_id(status: &ContainerStatus) -> &str {
    status.container_id.rsplit('/').next().unwrap_or_default()
}

fn pod_cgroup(stats: &Stats, pod: &Pod, qos: Qos) -> String {
    path(stats.runtime.state.borrow().cgroup_driver, &stats.settings.cgroup_root, pod.uid(), qos)
}

/// The cgroup that holds every pod.
pub fn all_pods_cgroup(stats: &Stats) -> String {
    let guaranteed = pod_cgroup(stats, &Pod::default(), Qos::Guaranteed);
    guaranteed.rsplit_once('/').unwrap_or_default().0.to_owned()
}

/// Reads the pods that have not ended.
pub async fn pods(stats: &Arc<Stats>, detailed: bool) -> Result<Vec<PodUsage>, Error> {
    let runs = |view: &PodView| view.active || view.status.all_containers().any(|it| it.state.running.is_some());
    let places: Vec<(String, PodView)> =
        stats.pods.all().into_iter().filter(runs).map(|it| (pod_cgroup(stats, &it.pod, it.pod.qos()), it)).collect();
    let read = move || places.iter().map(|(path, view)| read(Group(path), view, detailed)).collect();
    let mut pods: Vec<PodUsage> = blocking(read).await;
    let end = tokio::time::Instant::now() + RUNTIME_PATIENCE;
    let unseen: Vec<_> = pods.iter_mut().flat_map(|it| &mut it.containers).filter(|it| it.usage.is_none()).collect();
    if !unseen.is_empty() {
        let stats = runtime_stats(stats).await;
        unseen.into_iter().for_each(|it| it.usage = stats.get(&it.id).and_then(from_runtime));
    }
    // With no pause container, a pod has no process while its containers wait to start again.
    for pod in pods.iter_mut().filter(|it| detailed && it.processes.is_none() && it.usage.is_some()) {
        let Ok(pid) = tokio::time::timeout_at(end, stats.runtime.sandbox_pid(pod.pod.uid())).await else { break };
        pod.network = pid.map(|it| network(&it.to_string())).unwrap_or_default();
    }
    Ok(pods)
}

fn read(group: Group, view: &PodView, detailed: bool) -> PodUsage {
    // CRI-O's monitor has a cgroup named after the container, and lives in the host's network.
    let children: Vec<String> = group.children().into_iter().filter(|it| !it.contains("crio-conmon-")).collect();
    let container = |status: &ContainerStatus| {
        let id = container_id(status);
        let started = status.state.running.as_ref()?.started_at;
        let own = children.iter().find(|child| !id.is_empty() && child.contains(id));
        // The processes of a virtual machine or of gVisor are not in it, and then only the runtime knows.
        let own = own.map(|path| (Group(path), Group(path).processes(1).len() as u64)).filter(|(_, count)| *count > 0);
        Some(ContainerUsage {
            name: status.name.clone(),
            id: id.into(),
            image: status.image.clone(),
            started,
            usage: own.and_then(|(group, _)| group.usage(detailed)),
            processes: own.map(|(_, count)| count),
        })
    };
    let inside: Vec<u32> = children.iter().filter(|_| detailed).flat_map(|it| Group(it).processes(1)).collect();
    PodUsage {
        pod: view.pod.clone(),
        status: view.status.clone(),
        containers: view.status.all_containers().filter_map(container).collect(),
        usage: group.usage(detailed),
        // The oldest is the sandbox's own, or else a container's first.
        network: inside.iter().min().map(|pid| network(&pid.to_string())).unwrap_or_default(),
        processes: Some(inside.len() as u64).filter(|count| *count > 0),
    }
}

/// Blocks. The interfaces that a process sees.
pub fn network(pid: &str) -> Vec<Interface> {
    interfaces(&std::fs::read_to_string(format!("/proc/{pid}/net/dev")).unwrap_or_default())
}

/// The runtime's figures by container id; none where it does not answer.
pub async fn runtime_stats(stats: &Stats) -> BTreeMap<String, cri::ContainerStats> {
    let mut client = stats.runtime.client();
    let request = cri::ListContainerStatsRequest::default();
    let answer = ask("ListContainerStats", RUNTIME_PATIENCE, client.list_container_stats(request)).await;
    let all = answer.inspect_err(|why| tracing::debug!("{why}")).unwrap_or_default().stats;
    all.into_iter().filter_map(|mut it| Some((it.attributes.take()?.id, it))).collect()
}

fn from_runtime(stats: &cri::ContainerStats) -> Option<Usage> {
    let cpu = stats.cpu.as_ref()?;
    let memory = stats.memory.as_ref()?;
    let value = |it: &Option<cri::UInt64Value>| it.as_ref().map(|it| it.value);
    let working_set = value(&memory.working_set_bytes)?;
    let memory = Memory {
        usage: value(&memory.usage_bytes).unwrap_or(working_set),
        working_set,
        held: working_set,
        rss: value(&memory.rss_bytes),
        faults: value(&memory.page_faults),
        major_faults: value(&memory.major_page_faults),
        limit: value(&memory.available_bytes).filter(|it| *it > 0).map(|it| it.saturating_add(working_set)),
        swap: stats.swap.as_ref().and_then(|it| value(&it.swap_usage_bytes)),
        ..Memory::default()
    };
    let time = Timestamp::from_nanosecond(cpu.timestamp.into()).ok()?;
    Some(Usage { time, cpu: value(&cpu.usage_core_nano_seconds), memory: Some(memory), ..Usage::default() })
}
