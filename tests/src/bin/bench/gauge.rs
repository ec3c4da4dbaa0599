//! What a node's agent costs, as the kernel counts it.

use std::collections::BTreeMap;
use std::fs;
use std::time::Instant;

use holdfast_tests::prelude::*;
use nix::unistd::Pid;

pub const MIB: f64 = (1 << 20) as f64;
const HELD: [&str; 4] = ["RssAnon", "RssShmem", "VmPTE", "VmSwap"];

/// Running totals.
pub struct Reading {
    at: Instant,
    agent: f64,
    runtime: f64,
    uplink: f64,
    written: f64,
}

/// CPU in percent of a core, and bytes in MiB a day.
pub struct Rates {
    pub agent: f64,
    pub with_runtime: f64,
    pub uplink: f64,
    pub written: f64,
}

/// The seconds of a process, and of the children that it has waited for.
pub fn cpu(pid: Pid) -> f64 {
    let own = std::time::Duration::from(nix::time::clock_getcpuclockid(pid).unwrap().now().unwrap());
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks: f64 =
        stat.rsplit(')').next().unwrap().split_whitespace().skip(13).take(2).flat_map(str::parse::<f64>).sum();
    own.as_secs_f64() + ticks / 100.0
}

fn agent(node: &Node) -> Pid {
    node.assert_no_crash();
    node.with_agent(|it| it.pid())
}

impl Reading {
    pub fn of(node: &Node) -> Self {
        let link: Value = serde_json::from_str(&sh(&format!("ip -json -stats link show {}", node.name))).unwrap();
        let uplink = ["rx", "tx"].iter().map(|way| link[0]["stats64"][way]["bytes"].as_f64().unwrap()).sum();
        let disk = node.sh("sync -f /var; cat /sys/dev/block/$(mountpoint --fs-devno /var)/stat");
        let sectors: f64 = disk.split_whitespace().nth(6).unwrap().parse().unwrap();
        Self {
            at: Instant::now(),
            agent: cpu(agent(node)),
            runtime: cpu(node.runtime_pid()),
            uplink,
            written: sectors * 512.0,
        }
    }

    /// From this reading until now.
    pub fn rates(&self, node: &Node) -> Rates {
        let now = Self::of(node);
        let seconds = (now.at - self.at).as_secs_f64();
        let agent = (now.agent - self.agent) * 100.0 / seconds;
        let daily = 86_400.0 / seconds / MIB;
        Rates {
            agent,
            with_runtime: agent + (now.runtime - self.runtime) * 100.0 / seconds,
            uplink: (now.uplink - self.uplink) * daily,
            written: (now.written - self.written) * daily,
        }
    }
}

/// The MiB that the kernel cannot take back: anonymous and shared pages, and page tables.
pub fn memory(node: &Node) -> f64 {
    node.assert_no_crash();
    node.agent_memory(&HELD) as f64 / MIB
}

/// The same for one process.
pub fn memory_of(pid: Pid) -> f64 {
    HELD.iter().map(|it| field(pid, it)).sum()
}

/// The same by program, with kernel stacks, for every process of the node but the pods' own and the machine's first.
pub fn memory_by_program(node: &Node) -> BTreeMap<String, f64> {
    let mut all = BTreeMap::new();
    for process in fs::read_dir(node.path("/proc")).unwrap().flatten().filter(|it| it.file_name() != "self") {
        let read = |name| fs::read_to_string(process.path().join(name)).unwrap_or_default();
        let (status, line) = (read("status"), read("cmdline"));
        let word = |name: &str| {
            status.lines().find_map(|it| it.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next())
        };
        let name = match word("Name") {
            _ if line.ends_with("3650d\0") => "pause",
            None | Some("tini" | "sleep") => continue,
            _ if read("cgroup").contains("/pod") => continue,
            Some(name) => name,
        };
        let number = |name| word(name).map_or(0.0, |it| it.parse::<f64>().unwrap());
        *all.entry(name.into()).or_default() +=
            (HELD.map(number).iter().sum::<f64>() + 16.0 * number("Threads")) / 1024.0;
    }
    all
}

/// The most MiB that have been resident, with the mapped pages of programs.
pub fn peak(node: &Node) -> f64 {
    node.agent_memory(&["VmHWM"]) as f64 / MIB
}

/// One of the sizes in a process's status, in MiB.
pub fn field(pid: Pid, name: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let field = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
    field.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

/// How many entries the agent has under `fd` or `task`.
pub fn count(node: &Node, folder: &str) -> usize {
    fs::read_dir(format!("/proc/{}/{folder}", agent(node))).unwrap().count()
}
