//! `/metrics/resource`, which metrics-server reads.

use std::sync::Arc;

use holdfast_cri::Error;
use holdfast_formats::exposition::Page;
use holdfast_host::task::blocking;

use super::Stats;
use super::cgroup::{Group, Usage};
use super::{pod_usage, process, seconds};

type Row<'a> = (Vec<(&'a str, &'a str)>, &'a Usage);

/// Processor time, working set and swap, for each level.
const NAMES: [[&str; 3]; 3] = [
    ["node_cpu_usage_seconds_total", "node_memory_working_set_bytes", "node_swap_usage_bytes"],
    ["pod_cpu_usage_seconds_total", "pod_memory_working_set_bytes", "pod_swap_usage_bytes"],
    ["container_cpu_usage_seconds_total", "container_memory_working_set_bytes", "container_swap_usage_bytes"],
];

pub async fn page(stats: &Arc<Stats>) -> Result<Page, Error> {
    let (mut node, swap) = blocking(|| (Group("/").usage(false), process::swap())).await;
    if let Some(memory) = node.as_mut().and_then(|it| it.memory.as_mut()) {
        memory.swap = swap.map(|(used, _)| used);
    }
    let pod_usage = pod_usage::pods(stats, false).await?;
    let mut pods = Vec::new();
    let mut containers = Vec::new();
    let mut starts = Vec::new();
    for it in &pod_usage {
        let labels = vec![("namespace", it.pod.metadata.namespace.as_str()), ("pod", &it.pod.metadata.name)];
        // metrics-server drops the whole pod where one container has a figure missing.
        let whole = |usage: &&Usage| usage.cpu.is_some() && usage.memory.is_some();
        for (container, usage) in it.containers.iter().filter_map(|it| Some((it, it.usage.as_ref().filter(whole)?))) {
            containers.push(([&labels[..], &[("container", &container.name)]].concat(), usage));
            starts.push(container.started);
        }
        pods.extend(it.usage.as_ref().map(|usage| (labels, usage)));
    }
    let mut page = Page::default();
    let whole: Vec<Row> = node.iter().map(|it| (Vec::new(), it)).collect();
    for ([cpu, memory, swap], rows) in NAMES.into_iter().zip([&whole, &pods, &containers]) {
        add(page.family(cpu, "counter", "Processor time used, in core-seconds."), rows, |it| it.cpu.map(seconds));
        add(page.family(memory, "gauge", "Memory in use, less cold page cache."), rows, |it| {
            Some(it.memory?.working_set)
        });
        add(page.family(swap, "gauge", "Swap in use."), rows, |it| it.memory?.swap);
    }
    add(page.family("container_swap_limit_bytes", "gauge", "The most swap allowed."), &containers, |it| {
        it.memory?.swap_limit
    });
    page.family("container_start_time_seconds", "gauge", "When the container started, in seconds since 1970.");
    for ((labels, _), started) in containers.iter().zip(starts) {
        page.sample(labels, started.map(|it| it.as_second()));
    }
    let failed = node.as_ref().is_none_or(|it| it.cpu.is_none() || it.memory.is_none());
    page.family("resource_scrape_error", "gauge", "1 where the node's cgroup could not be read.");
    page.sample(&[], Some(u8::from(failed)));
    Ok(page)
}

fn add<T: std::fmt::Display>(page: &mut Page, rows: &[Row], value: impl Fn(&Usage) -> Option<T>) {
    for (labels, usage) in rows {
        page.sample_at(labels, value(usage), usage.time.as_millisecond());
    }
}
