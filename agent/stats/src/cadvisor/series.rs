//! cAdvisor's name for each figure.

use holdfast_core::stats::cgroup::{Detail, Memory, Transfers};
use holdfast_core::stats::network::Interface;

use crate::process::Tasks;
use crate::storage::Space;

/// A metric's name and help, and how to get its value. One whose name ends in `_total` is a counter.
pub type Metric<T> = (&'static str, &'static str, fn(&T) -> Option<u64>);

pub const MEMORY: [Metric<Memory>; 8] = [
    ("container_spec_memory_swap_limit_bytes", "The swap limit; 0 is none.", |it| it.swap_limit.or(Some(0))),
    ("container_memory_usage_bytes", "Memory in use, with all page cache.", |it| Some(it.usage)),
    ("container_memory_working_set_bytes", "Memory in use, less cold page cache.", |it| Some(it.working_set)),
    ("container_memory_rss", "Anonymous memory, in bytes.", |it| it.rss),
    ("container_memory_cache", "Page cache, in bytes.", |it| it.cache),
    ("container_memory_mapped_file", "Mapped files, in bytes.", |it| it.mapped),
    ("container_memory_swap", "Swap in use, in bytes.", |it| it.swap),
    ("container_spec_memory_limit_bytes", "The memory limit; 0 is none.", |it| it.limit.or(Some(0))),
];

/// Those with `_seconds` in their names give nanoseconds.
pub const DETAIL: [Metric<Detail>; 22] = [
    ("container_spec_memory_reservation_limit_bytes", "Memory kept from reclaim.", |it| it.reservation.or(Some(0))),
    ("container_cpu_user_seconds_total", "Processor time in user mode.", |it| it.user),
    ("container_cpu_system_seconds_total", "Processor time in the kernel.", |it| it.system),
    ("container_cpu_cfs_periods_total", "Periods of the quota that have passed.", |it| it.quota.and(it.periods)),
    ("container_cpu_cfs_throttled_periods_total", "Periods in which it ran out.", |it| {
        it.quota.and(it.throttled_periods)
    }),
    ("container_cpu_cfs_throttled_seconds_total", "Time held back by the quota.", |it| it.quota.and(it.throttled)),
    ("container_spec_cpu_quota", "The processor quota, in microseconds.", |it| it.quota),
    ("container_spec_cpu_period", "The quota's period, in microseconds.", |it| it.period),
    ("container_spec_cpu_shares", "The share of the processor.", |it| it.shares),
    ("container_memory_max_usage_bytes", "The most memory ever in use.", |it| it.peak_memory),
    ("container_memory_failcnt", "Times that memory reached its limit.", |it| it.limit_hits),
    ("container_memory_events_max_total", "The same, as a counter.", |it| it.limit_hits),
    ("container_memory_events_high_total", "Times that memory was throttled.", |it| it.memory_throttles.or(Some(0))),
    ("container_oom_events_total", "Processes killed for lack of memory.", |it| it.oom_kills),
    ("container_threads", "Threads.", |it| it.threads),
    ("container_threads_max", "The most threads allowed; 0 is no limit.", |it| {
        it.threads.and(it.thread_limit.or(Some(0)))
    }),
    ("container_pressure_cpu_waiting_seconds_total", "Time that some tasks waited to run.", |it| stall(it, 0, false)),
    ("container_pressure_cpu_stalled_seconds_total", "Time that all tasks waited to run.", |it| stall(it, 0, true)),
    ("container_pressure_memory_waiting_seconds_total", "Time that some waited for memory.", |it| stall(it, 1, false)),
    ("container_pressure_memory_stalled_seconds_total", "Time that all waited for memory.", |it| stall(it, 1, true)),
    ("container_pressure_io_waiting_seconds_total", "Time that some tasks waited for I/O.", |it| stall(it, 2, false)),
    ("container_pressure_io_stalled_seconds_total", "Time that all tasks waited for I/O.", |it| stall(it, 2, true)),
];

pub const TRANSFERS: [Metric<Transfers>; 4] = [
    ("container_fs_reads_total", "Reads from a disk.", |it| Some(it.reads)),
    ("container_fs_reads_bytes_total", "Bytes read from a disk.", |it| Some(it.read_bytes)),
    ("container_fs_writes_total", "Writes to a disk.", |it| Some(it.writes)),
    ("container_fs_writes_bytes_total", "Bytes written to a disk.", |it| Some(it.written_bytes)),
];

pub const NETWORK: [Metric<Interface>; 8] = [
    ("container_network_receive_bytes_total", "Bytes received.", |it| Some(it.received.bytes)),
    ("container_network_receive_packets_total", "Packets received.", |it| Some(it.received.packets)),
    ("container_network_receive_errors_total", "Errors in receiving.", |it| Some(it.received.errors)),
    ("container_network_receive_packets_dropped_total", "Packets dropped on arrival.", |it| Some(it.received.dropped)),
    ("container_network_transmit_bytes_total", "Bytes sent.", |it| Some(it.sent.bytes)),
    ("container_network_transmit_packets_total", "Packets sent.", |it| Some(it.sent.packets)),
    ("container_network_transmit_errors_total", "Errors in sending.", |it| Some(it.sent.errors)),
    ("container_network_transmit_packets_dropped_total", "Packets dropped unsent.", |it| Some(it.sent.dropped)),
];

pub const FILESYSTEM: [Metric<Space>; 4] = [
    ("container_fs_usage_bytes", "Bytes in use on the node's filesystem.", |it| it.used),
    ("container_fs_limit_bytes", "The size of the node's filesystem.", |it| it.capacity),
    ("container_fs_inodes_free", "Its free inodes.", |it| it.inodes_free),
    ("container_fs_inodes_total", "All its inodes.", |it| it.inodes),
];

fn stall(detail: &Detail, resource: usize, full: bool) -> Option<u64> {
    let stalls = detail.stalls.get(resource)?.as_ref()?;
    if full { stalls.full } else { stalls.some }.total.checked_mul(1000)
}

pub const TASKS: [Metric<Tasks>; 3] = [
    ("container_file_descriptors", "Open files.", |it| Some(it.files)),
    ("container_sockets", "Open sockets.", |it| Some(it.sockets)),
    ("container_cpu_load_average_10s", "Threads that are running or waiting to, at this moment.", |it| {
        Some(it.runnable)
    }),
];

/// The node's disk, by the number of the column in its `stat` file. Times there are milliseconds.
pub const DISK: [(&str, &str, usize); 9] = [
    ("container_fs_reads_merged_total", "Reads that were merged.", 1),
    ("container_fs_sector_reads_total", "Sectors read.", 2),
    ("container_fs_read_seconds_total", "Time spent reading.", 3),
    ("container_fs_writes_merged_total", "Writes that were merged.", 5),
    ("container_fs_sector_writes_total", "Sectors written.", 6),
    ("container_fs_write_seconds_total", "Time spent writing.", 7),
    ("container_fs_io_current", "Requests under way.", 8),
    ("container_fs_io_time_seconds_total", "Time with any request under way.", 9),
    ("container_fs_io_time_weighted_seconds_total", "The time of all requests together.", 10),
];

pub fn kind(name: &str) -> &'static str {
    if name.ends_with("_total") { "counter" } else { "gauge" }
}
