//! Counts the calls to the runtime, for `/metrics`.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use holdfast_formats::exposition::{Histogram, Page};

use crate::task::lock;

/// The kubelet's bounds, so that the buckets of a mixed fleet add up.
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

/// By operation, with the number that failed.
static CALLS: Mutex<BTreeMap<&str, (Histogram, u64)>> = Mutex::new(BTreeMap::new());

/// Notes a gRPC call. Those that are not the runtime's are passed over.
pub(super) fn note(method: &str, took: Duration, succeeded: bool) {
    let Some((_, operation)) = OPERATIONS.iter().find(|(name, _)| *name == method) else { return };
    let mut calls = lock(&CALLS);
    let (durations, failed) = calls.entry(operation).or_insert_with(|| (Histogram::new(CALL_BOUNDS), 0));
    durations.add(took.as_secs_f64());
    *failed += u64::from(!succeeded);
}

pub fn add_to(page: &mut Page) {
    let all = lock(&CALLS);
    let calls = || all.iter().map(|(operation, counted)| ([("operation_type", *operation)], counted));
    page.family("kubelet_runtime_operations_total", "counter", "Calls to the runtime.");
    calls().for_each(|(labels, (durations, _))| page.sample(&labels, Some(durations.count())));
    page.family("kubelet_runtime_operations_errors_total", "counter", "Calls to the runtime that failed.");
    calls().for_each(|(labels, (_, failed))| page.sample(&labels, Some(failed)));
    page.family("kubelet_runtime_operations_duration_seconds", "histogram", "How long calls to the runtime took.");
    calls().for_each(|(labels, (durations, _))| page.histogram(&labels, durations));
}
