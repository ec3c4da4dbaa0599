//! What the agent counts as it works: probes, calls to the runtime, and evictions.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use holdfast_core::figures::exposition::{Histogram, Page};
use holdfast_core::model::PodUid;
use holdfast_core::pod::probe::Kind;

use super::process;
use crate::agent::Agent;
use crate::task::lock;

/// The kubelet's bounds, so that the buckets of a mixed fleet add up.
const PROBE_BOUNDS: &[f64] = &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];
const CALL_BOUNDS: &[f64] = &[
    0.005,
    0.0125,
    0.03125,
    0.078125,
    0.1953125,
    0.48828125,
    1.220703125,
    3.0517578125,
    7.62939453125,
    19.073486328125,
    47.6837158203125,
    119.20928955078125,
    298.0232238769531,
    745.0580596923828,
];

/// The kubelet's `operation_type` for each call.
const OPERATIONS: [(&str, &str); 21] = [
    ("Version", "version"),
    ("Status", "status"),
    ("UpdateRuntimeConfig", "update_runtime_config"),
    ("RunPodSandbox", "run_podsandbox"),
    ("ListPodSandbox", "list_podsandbox"),
    ("PodSandboxStatus", "podsandbox_status"),
    ("StopPodSandbox", "stop_podsandbox"),
    ("RemovePodSandbox", "remove_podsandbox"),
    ("CreateContainer", "create_container"),
    ("StartContainer", "start_container"),
    ("ListContainers", "list_containers"),
    ("ContainerStatus", "container_status"),
    ("UpdateContainerResources", "update_container"),
    ("ReopenContainerLog", "reopen_container_log"),
    ("StopContainer", "stop_container"),
    ("RemoveContainer", "remove_container"),
    ("ListContainerStats", "list_container_stats"),
    ("ImageStatus", "image_status"),
    ("ListImages", "list_images"),
    ("RemoveImage", "remove_image"),
    ("ImageFsInfo", "image_fs_info"),
];

/// One for the process, since calls are made far from any `Agent`.
static COUNTS: Mutex<Counts> =
    Mutex::new(Counts { calls: BTreeMap::new(), probes: BTreeMap::new(), evictions: BTreeMap::new(), lookups: [0; 3] });

struct Counts {
    /// With the number that failed.
    calls: BTreeMap<&'static str, (Histogram, u64)>,
    /// By pod, container and kind of probe.
    probes: BTreeMap<(PodUid, String, &'static str), Probed>,
    evictions: BTreeMap<&'static str, u64>,
    /// In the order of [`Lookup`].
    lookups: [u64; 3],
}

/// A call on the pod-resources socket.
pub enum Lookup {
    List,
    Get,
    Allocatable,
}

struct Probed {
    results: BTreeMap<&'static str, u64>,
    durations: Histogram,
}

/// Notes a gRPC call. Those that are not the runtime's are passed over.
pub fn call(method: &str, took: Duration, succeeded: bool) {
    let Some((_, operation)) = OPERATIONS.iter().find(|(name, _)| *name == method) else { return };
    let mut counts = lock(&COUNTS);
    let (durations, failed) = counts.calls.entry(operation).or_insert_with(|| (Histogram::new(CALL_BOUNDS), 0));
    durations.add(took.as_secs_f64());
    *failed += u64::from(!succeeded);
}

/// Notes a probe. `succeeded` is `None` for one that could not be made.
pub fn probe(agent: &Agent, (pod, container): (&PodUid, &str), kind: Kind, succeeded: Option<bool>, took: Duration) {
    let kind = match kind {
        Kind::Startup => "Startup",
        Kind::Liveness => "Liveness",
        Kind::Readiness => "Readiness",
    };
    let (probes, key) = (&mut lock(&COUNTS).probes, (pod.clone(), container.to_owned(), kind));
    if !probes.contains_key(&key) {
        let posts = agent.board.all();
        probes.retain(|(uid, ..), _| posts.iter().any(|it| it.pod.uid() == uid));
    }
    let fresh = || Probed { results: BTreeMap::new(), durations: Histogram::new(PROBE_BOUNDS) };
    let probed = probes.entry(key).or_insert_with(fresh);
    *probed.results.entry(succeeded.map_or("unknown", |it| if it { "successful" } else { "failed" })).or_default() += 1;
    probed.durations.add(took.as_secs_f64());
}

pub fn lookup(call: Lookup) {
    lock(&COUNTS).lookups[call as usize] += 1;
}

pub fn eviction(signal: &'static str) {
    *lock(&COUNTS).evictions.entry(signal).or_default() += 1;
}

/// `/metrics/probes`.
pub(super) fn probes_page(agent: &Agent) -> Page {
    let (posts, counts, mut page) = (agent.board.all(), lock(&COUNTS), Page::default());
    let rows = counts.probes.iter().filter_map(|((uid, container, kind), probed)| {
        let meta = &posts.iter().find(|it| it.pod.uid() == uid)?.pod.metadata;
        let labels = [
            ("container", container.as_str()),
            ("namespace", &meta.namespace),
            ("pod", &meta.name),
            ("probe_type", kind),
        ];
        Some((labels, uid, probed))
    });
    page.family("prober_probe_total", "counter", "Probes, by their result.");
    for (labels, uid, probed) in rows.clone() {
        for (result, count) in &probed.results {
            page.sample(&[&labels[..], &[("pod_uid", uid.as_str()), ("result", result)]].concat(), Some(count));
        }
    }
    page.family("prober_probe_duration_seconds", "histogram", "How long probes took.");
    rows.for_each(|(labels, _, probed)| page.histogram(&labels, &probed.durations));
    add_start_time(&mut page);
    page
}

pub(super) fn add_start_time(page: &mut Page) {
    page.family("process_start_time_seconds", "gauge", "When the agent started, in seconds since 1970.");
    page.sample(&[], process::start_time("self").map(|it| it.as_millisecond() as f64 / 1e3));
}

/// The part of `/metrics` that is counted.
pub(super) fn add_to(page: &mut Page) {
    let counts = lock(&COUNTS);
    let calls = || counts.calls.iter().map(|(operation, counted)| ([("operation_type", *operation)], counted));
    page.family("kubelet_runtime_operations_total", "counter", "Calls to the runtime.");
    calls().for_each(|(labels, (durations, _))| page.sample(&labels, Some(durations.count())));
    page.family("kubelet_runtime_operations_errors_total", "counter", "Calls to the runtime that failed.");
    calls().for_each(|(labels, (_, failed))| page.sample(&labels, Some(failed)));
    page.family("kubelet_runtime_operations_duration_seconds", "histogram", "How long calls to the runtime took.");
    calls().for_each(|(labels, (durations, _))| page.histogram(&labels, durations));
    let [list, get, allocatable] = counts.lookups;
    for (name, count) in [
        ("kubelet_pod_resources_endpoint_requests_total", list + get + allocatable),
        ("kubelet_pod_resources_endpoint_requests_list", list),
        ("kubelet_pod_resources_endpoint_requests_get", get),
        ("kubelet_pod_resources_endpoint_requests_get_allocatable", allocatable),
    ] {
        page.family(name, "counter", "Calls on the pod-resources socket.");
        page.sample(&[("server_api_version", "v1")], Some(count).filter(|count| *count > 0));
    }
    page.family("kubelet_evictions", "counter", "Pods evicted.");
    counts.evictions.iter().for_each(|(signal, count)| page.sample(&[("eviction_signal", signal)], Some(count)));
}
