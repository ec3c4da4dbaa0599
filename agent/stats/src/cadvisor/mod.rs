//! `/metrics/cadvisor`: cAdvisor's names and labels, for the node, the pods' cgroup, each pod and each container.

mod series;

use std::collections::BTreeMap;
use std::sync::Arc;

use holdfast_core::stats::network::Interface;
use holdfast_cri::Error;
use holdfast_formats::exposition::{Labels, Page};
use holdfast_host::machine;
use holdfast_host::task::blocking;
use jiff::Timestamp;

use self::series::{DETAIL, DISK, FILESYSTEM, MEMORY, NETWORK, TASKS, TRANSFERS, kind};
use super::Stats;
use super::cgroup::{Group, Usage};
use super::process::Tasks;
use super::storage;
use super::{pod_usage, process, seconds};

struct Row<'a> {
    labels: [(&'a str, &'a str); 6],
    usage: &'a Usage,
    started: Option<Timestamp>,
    processes: Option<u64>,
    tasks: Option<&'a Tasks>,
    network: &'a [Interface],
}

impl<'a> Row<'a> {
    /// Dashboards tell a container from a cgroup above it by an `image` or `container` that is not empty.
    fn new(usage: &'a Usage, [namespace, pod]: [&'a str; 2], [container, name, image]: [&'a str; 3]) -> Self {
        let labels = [
            ("container", container),
            ("id", usage.path.as_str()),
            ("image", image),
            ("name", name),
            ("namespace", namespace),
            ("pod", pod),
        ];
        Self { labels, usage, started: usage.created, processes: None, tasks: None, network: &[] }
    }

    fn add(&self, page: &mut Page, more: &Labels, value: Option<impl std::fmt::Display>) {
        page.sample_at(&[&self.labels[..], more].concat(), value, self.usage.time.as_millisecond());
    }
}

pub async fn page(stats: &Arc<Stats>) -> Result<Page, Error> {
    let pods = pod_usage::pods(stats, true).await?;
    let all_pods = pod_usage::all_pods_cgroup(stats);
    let (root, all_pods, network, disks, info) = blocking(move || {
        let root = Group("/").usage(true);
        let all_pods = Group(&all_pods).usage(true);
        (root, all_pods, pod_usage::network("self"), disk_names(), machine::system_info())
    })
    .await;
    let containers = pods.iter().flat_map(|it| &it.containers).filter(|it| it.processes.is_some());
    let paths: Vec<String> = containers.filter_map(|it| Some(it.usage.as_ref()?.path.clone())).collect();
    let count = |path: String| (path.clone(), process::tasks_of(&Group(&path).processes(1)));
    let tasks: BTreeMap<String, Tasks> = blocking(move || paths.into_iter().map(count).collect()).await;
    let mut rows = Vec::new();
    rows.extend(root.iter().map(|it| Row { network: &network, ..Row::new(it, [""; 2], [""; 3]) }));
    rows.extend(all_pods.iter().map(|it| Row::new(it, [""; 2], [""; 3])));
    for pod in &pods {
        let title = [pod.pod.metadata.namespace.as_str(), &pod.pod.metadata.name];
        rows.extend(pod.usage.iter().map(|it| Row { network: &pod.network, ..Row::new(it, title, [""; 3]) }));
        for it in &pod.containers {
            let row = |usage| Row::new(usage, title, [&it.name, &it.id, &it.image]);
            rows.extend(it.usage.iter().map(|usage| Row {
                started: it.started,
                processes: it.processes,
                tasks: tasks.get(&usage.path),
                ..row(usage)
            }));
        }
    }
    let mut page = Page::default();
    add_cgroups(&mut page, &rows, &disks);
    if let Some(row) = rows.first().filter(|_| root.is_some()) {
        add_disk(stats, &mut page, row, &disks).await;
    }
    let capacity = stats.node.facts.borrow().capacity.clone();
    let labels =
        [("boot_id", info.boot_id.as_str()), ("machine_id", &info.machine_id), ("system_uuid", &info.system_uuid)];
    for (name, help, resource) in
        [("machine_cpu_cores", "Logical cores.", "cpu"), ("machine_memory_bytes", "Memory.", "memory")]
    {
        page.family(name, "gauge", help).sample(&labels, capacity.get(resource).map(|it| it.value()));
    }
    let failed = Some(u8::from(root.is_none()));
    page.family("container_scrape_error", "gauge", "1 where the node's cgroup could not be read.").sample(&[], failed);
    Ok(page)
}

/// The filesystem that holds the root folder, and its disk where it has one.
async fn add_disk(stats: &Stats, page: &mut Page, root: &Row<'_>, disks: &BTreeMap<String, String>) {
    let folder = stats.layout.root.clone();
    let Some(space) = storage::filesystem(stats, &folder).await else { return };
    let read = move || device_of(&folder).map(|it| (process::text(&format!("/sys/dev/block/{it}/stat")), it));
    let Ok((stat, number)) = blocking(read).await else { return };
    let device = [("device", disks.get(&number).unwrap_or(&number).as_str())];
    for (name, help, value) in FILESYSTEM {
        root.add(page.family(name, "gauge", help), &device, value(&space));
    }
    for (name, help, column) in DISK {
        let value = stat.split_whitespace().nth(column).and_then(|it| it.parse::<f64>().ok());
        let value = value.map(|it| if name.contains("_seconds") { it / 1e3 } else { it });
        root.add(page.family(name, kind(name), help), &device, value);
    }
}

fn add_cgroups(page: &mut Page, rows: &[Row], disks: &BTreeMap<String, String>) {
    let mut family = |name: &'static str, help, add: &dyn Fn(&mut Page, &Row)| {
        page.family(name, kind(name), help);
        rows.iter().for_each(|row| add(page, row));
    };
    family("container_cpu_usage_seconds_total", "Processor time used.", &|page, row| {
        row.add(page, &[("cpu", "total")], row.usage.cpu.map(seconds));
    });
    family("container_start_time_seconds", "When it started, in seconds since 1970.", &|page, row| {
        row.add(page, &[], row.started.map(Timestamp::as_second));
    });
    family("container_last_seen", "When it was read, in seconds since 1970.", &|page, row| {
        row.add(page, &[], Some(row.usage.time.as_second()));
    });
    family("container_processes", "Processes.", &|page, row| row.add(page, &[], row.processes));
    family("container_memory_failures_total", "Page faults.", &|page, row| {
        let Some(it) = row.usage.memory else { return };
        for (kind, count) in [("pgfault", it.faults), ("pgmajfault", it.major_faults)] {
            row.add(page, &[("failure_type", kind), ("scope", "container")], count);
        }
    });
    family("container_tasks_state", "Threads that are stuck.", &|page, row| {
        row.add(page, &[("state", "stopped")], row.tasks.map(|it| it.stopped));
        row.add(page, &[("state", "uninterruptible")], row.tasks.map(|it| it.uninterruptible));
    });
    family("container_ulimits_soft", "The soft limits of the first process.", &|page, row| {
        row.add(page, &[("ulimit", "max_open_files")], row.tasks.and_then(|it| it.most_files));
    });
    family("container_blkio_device_usage_total", "Bytes to and from a disk.", &|page, row| {
        for (number, it) in row.usage.detail.iter().flat_map(|it| &it.disks) {
            let (major, minor) = number.split_once(':').unwrap_or_default();
            let disk = [("device", disks.get(number).unwrap_or(number).as_str()), ("major", major), ("minor", minor)];
            for (operation, bytes) in [("Read", it.read_bytes), ("Write", it.written_bytes)] {
                row.add(page, &[&disk[..], &[("operation", operation)]].concat(), Some(bytes));
            }
        }
    });
    for (name, help, value) in TASKS {
        family(name, help, &|page, row| row.add(page, &[], row.tasks.and_then(value)));
    }
    for (name, help, value) in MEMORY {
        family(name, help, &|page, row| row.add(page, &[], row.usage.memory.as_ref().and_then(value)));
    }
    for (name, help, value) in DETAIL {
        family(name, help, &|page, row| match row.usage.detail.as_deref().and_then(value) {
            value if name.contains("_seconds") => row.add(page, &[], value.map(seconds)),
            value => row.add(page, &[], value),
        });
    }
    for (name, help, value) in TRANSFERS {
        family(name, help, &|page, row| {
            for (number, it) in row.usage.detail.iter().flat_map(|it| &it.disks) {
                row.add(page, &[("device", disks.get(number).unwrap_or(number))], value(it));
            }
        });
    }
    for (name, help, value) in NETWORK {
        family(name, help, &|page, row| {
            row.network.iter().for_each(|it| row.add(page, &[("interface", &it.name)], value(it)));
        });
    }
}

/// Blocks. Each disk's path by its `major:minor`.
fn disk_names() -> BTreeMap<String, String> {
    let disk = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [major, minor, _, name] => Some((format!("{major}:{minor}"), format!("/dev/{name}"))),
        _ => None,
    };
    process::text("/proc/partitions").lines().filter_map(disk).collect()
}

/// Blocks. The `major:minor` of the disk that holds a path.
fn device_of(path: &std::path::Path) -> nix::Result<String> {
    use nix::sys::stat::{major, minor, stat};
    stat(path).map(|it| format!("{}:{}", major(it.st_dev), minor(it.st_dev)))
}
