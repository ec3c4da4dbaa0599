//! What the agent counts as it works: probes, lookups and evictions.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use holdfast_core::model::PodUid;
use holdfast_core::pod::probe::Kind;
use holdfast_formats::exposition::{Histogram, Page};
use holdfast_host::task::lock;
use holdfast_state::pods::PodRegistry;

use super::Stats;
use super::process;

/// The kubelet's bounds, so that the buckets of a mixed fleet add up.
const PROBE_BOUNDS: &[f64] = &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

static COUNTS: Mutex<Counts> = Mutex::new(Counts {
    probes: BTreeMap::new(),
    evictions: BTreeMap::new(),
    lookups: [0; 3],
    pods_calls: BTreeMap::new(),
});

struct Counts {
    /// By pod, container and kind of probe.
    probes: BTreeMap<(PodUid, String, &'static str), Probed>,
    evictions: BTreeMap<&'static str, u64>,
    /// In the order of [`Lookup`].
    lookups: [u64; 3],
    /// By call and gRPC code.
    pods_calls: BTreeMap<(&'static str, String), u64>,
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

/// Notes a probe. `succeeded` is `None` for one that could not be made.
pub fn probe(
    pods: &PodRegistry,
    (pod, container): (&PodUid, &str),
    kind: Kind,
    succeeded: Option<bool>,
    took: Duration,
) {
    let kind = match kind {
        Kind::Startup => "Startup",
        Kind::Liveness => "Liveness",
        Kind::Readiness => "Readiness",
    };
    let probes = &mut lock(&COUNTS).probes;
    let key = (pod.clone(), container.to_owned(), kind);
    if !probes.contains_key(&key) {
        let views = pods.all();
        probes.retain(|(uid, ..), _| views.iter().any(|it| it.pod.uid() == uid));
    }
    let fresh = || Probed { results: BTreeMap::new(), durations: Histogram::new(PROBE_BOUNDS) };
    let probed = probes.entry(key).or_insert_with(fresh);
    *probed.results.entry(succeeded.map_or("unknown", |it| if it { "successful" } else { "failed" })).or_default() += 1;
    probed.durations.add(took.as_secs_f64());
}

pub fn lookup(call: Lookup) {
    lock(&COUNTS).lookups[call as usize] += 1;
}

/// A `list`, `get` or `watch` on the pods socket.
pub fn pods_call(call: &'static str, code: String) {
    let calls = &mut lock(&COUNTS).pods_calls;
    for key in [("all", code.clone()), (call, code)] {
        *calls.entry(key).or_default() += 1;
    }
}

pub fn eviction(signal: &'static str) {
    *lock(&COUNTS).evictions.entry(signal).or_default() += 1;
}

/// `/metrics/probes`.
pub(super) fn probes_page(stats: &Stats) -> Page {
    let views = stats.pods.all();
    let counts = lock(&COUNTS);
    let mut page = Page::default();
    let rows = counts.probes.iter().filter_map(|((uid, container, kind), probed)| {
        let meta = &views.iter().find(|it| it.pod.uid() == uid)?.pod.metadata;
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
    holdfast_host::grpc::counts::add_to(page);
    let counts = lock(&COUNTS);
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
    for (call, name) in [
        ("all", "kubelet_pod_requests_total"),
        ("list", "kubelet_pod_requests_list_total"),
        ("get", "kubelet_pod_requests_get_total"),
        ("watch", "kubelet_pod_requests_watch_total"),
    ] {
        page.family(name, "counter", "Calls on the pods socket.");
        for ((_, code), count) in counts.pods_calls.iter().filter(|((it, _), _)| *it == call) {
            page.sample(&[("server_api_version", "v1alpha1"), ("status_code", code)], Some(count));
        }
    }
    page.family("kubelet_evictions", "counter", "Pods evicted.");
    counts.evictions.iter().for_each(|(signal, count)| page.sample(&[("eviction_signal", signal)], Some(count)));
}
