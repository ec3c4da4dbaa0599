//! What one cgroup uses, from the files of v1 or v2. A file that is missing gives no figure, never a zero.

use std::collections::BTreeMap;

use super::keyed;

/// v1 has no word for "no limit", only a number near 2^63.
const UNLIMITED: u64 = 1 << 62;
/// `cpuacct.stat` counts hundredths of a second.
const TICK_NANOS: u64 = 10_000_000;

/// One cgroup's files, by name.
pub struct Files<'a> {
    pub unified: bool,
    pub read: &'a dyn Fn(&str) -> Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Memory {
    pub usage: u64,
    /// All but the page cache that has gone cold.
    pub working_set: u64,
    /// All but the page cache that no process maps, which the kernel takes back before it runs short.
    pub held: u64,
    pub rss: Option<u64>,
    pub cache: Option<u64>,
    pub mapped: Option<u64>,
    pub faults: Option<u64>,
    pub major_faults: Option<u64>,
    pub limit: Option<u64>,
    pub swap: Option<u64>,
    pub swap_limit: Option<u64>,
}

/// The figures that only the fuller reports show. Times are in nanoseconds, but for the quota's microseconds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Detail {
    pub user: Option<u64>,
    pub system: Option<u64>,
    pub quota: Option<u64>,
    pub period: Option<u64>,
    pub shares: Option<u64>,
    pub periods: Option<u64>,
    pub throttled_periods: Option<u64>,
    pub throttled: Option<u64>,
    pub reservation: Option<u64>,
    pub peak_memory: Option<u64>,
    pub limit_hits: Option<u64>,
    pub memory_throttles: Option<u64>,
    pub oom_kills: Option<u64>,
    pub threads: Option<u64>,
    pub thread_limit: Option<u64>,
    /// By `major:minor`.
    pub disks: BTreeMap<String, Transfers>,
    /// For CPU, memory and I/O.
    pub stalls: [Option<Stalls>; 3],
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Transfers {
    pub reads: u64,
    pub read_bytes: u64,
    pub writes: u64,
    pub written_bytes: u64,
}

/// How long some of the tasks, and all of them, have waited for a resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Stalls {
    pub some: Stall,
    pub full: Stall,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Stall {
    /// In microseconds.
    pub total: u64,
    pub avg10: f64,
    pub avg60: f64,
    pub avg300: f64,
}

fn assigned<T: std::str::FromStr>(line: &str, key: &str) -> Option<T> {
    line.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
}

impl Files<'_> {
    fn either<T>(&self, v1: T, v2: T) -> T {
        if self.unified { v2 } else { v1 }
    }

    fn text(&self, file: &str) -> String {
        (self.read)(file).unwrap_or_default()
    }

    fn number(&self, file: &str) -> Option<u64> {
        self.text(file).trim().parse().ok().filter(|number| *number < UNLIMITED)
    }

    /// The processor time used so far, in nanoseconds.
    pub fn cpu(&self) -> Option<u64> {
        match self.unified {
            true => keyed(&self.text("cpu.stat"), "usage_usec")?.checked_mul(1000),
            false => self.number("cpuacct.usage"),
        }
    }

    pub fn memory(&self) -> Option<Memory> {
        let text = (self.read)("memory.stat")?;
        let stat = |v1, v2| keyed(&text, self.either(v1, v2));
        let rss = stat("total_rss", "anon");
        let cache = stat("total_cache", "file");
        // The root of v2 has no counter of its own.
        let usage = (self.number(self.either("memory.usage_in_bytes", "memory.current")))
            .or_else(|| rss?.checked_add(cache?))?;
        let cold = stat("total_inactive_file", "inactive_file")?;
        let warm = stat("total_active_file", "active_file")?;
        let mapped = stat("total_mapped_file", "file_mapped");
        let limit = self.number(self.either("memory.limit_in_bytes", "memory.max"));
        let (swap, swap_limit) = match self.unified {
            true => (self.number("memory.swap.current"), self.number("memory.swap.max")),
            false => {
                let both = self.number("memory.memsw.limit_in_bytes");
                (keyed(&text, "total_swap"), both.zip(limit).map(|(both, limit)| both.saturating_sub(limit)))
            }
        };
        Some(Memory {
            usage,
            working_set: usage.saturating_sub(cold),
            held: usage.saturating_sub(cold.saturating_add(warm).saturating_sub(mapped.unwrap_or(0))),
            rss,
            cache,
            mapped,
            // As with cAdvisor, on v1 these leave out the cgroups below.
            faults: keyed(&text, "pgfault"),
            major_faults: keyed(&text, "pgmajfault"),
            limit,
            swap,
            swap_limit,
        })
    }

    pub fn detail(&self) -> Detail {
        let stat = self.text("cpu.stat");
        let shared = Detail {
            periods: keyed(&stat, "nr_periods"),
            throttled_periods: keyed(&stat, "nr_throttled"),
            reservation: self.number(self.either("memory.soft_limit_in_bytes", "memory.min")),
            stalls: ["cpu.pressure", "memory.pressure", "io.pressure"].map(|file| stalls(&self.text(file))),
            threads: self.number("pids.current"),
            thread_limit: self.number("pids.max"),
            ..Detail::default()
        };
        if self.unified { self.detail_v2(&stat, shared) } else { self.detail_v1(&stat, shared) }
    }

    fn detail_v1(&self, stat: &str, shared: Detail) -> Detail {
        let modes = self.text("cpuacct.stat");
        let mut disks = BTreeMap::<String, Transfers>::new();
        for (file, in_bytes) in [("io_serviced", false), ("io_service_bytes", true)] {
            for line in self.text(&format!("blkio.throttle.{file}_recursive")).lines() {
                let [disk, way @ ("Read" | "Write"), count] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
                let disk = disks.entry(disk.into()).or_default();
                let count = count.parse().unwrap_or(0);
                match (way, in_bytes) {
                    ("Read", false) => disk.reads = count,
                    ("Read", true) => disk.read_bytes = count,
                    (_, false) => disk.writes = count,
                    (_, true) => disk.written_bytes = count,
                }
            }
        }
        Detail {
            user: keyed(&modes, "user").map(|ticks| ticks.saturating_mul(TICK_NANOS)),
            system: keyed(&modes, "system").map(|ticks| ticks.saturating_mul(TICK_NANOS)),
            quota: self.number("cpu.cfs_quota_us"),
            period: self.number("cpu.cfs_period_us"),
            shares: self.number("cpu.shares"),
            throttled: keyed(stat, "throttled_time"),
            peak_memory: self.number("memory.max_usage_in_bytes"),
            limit_hits: self.number("memory.failcnt"),
            oom_kills: keyed(&self.text("memory.oom_control"), "oom_kill"),
            disks,
            ..shared
        }
    }

    fn detail_v2(&self, stat: &str, shared: Detail) -> Detail {
        let nanos = |key| keyed(stat, key).map(|micros| micros.saturating_mul(1000));
        let bandwidth = self.text("cpu.max");
        let events = self.text("memory.events");
        let word = |index| bandwidth.split_whitespace().nth(index)?.parse().ok();
        let disk = |line: &str| {
            let transfers = Transfers {
                reads: assigned(line, "rios")?,
                read_bytes: assigned(line, "rbytes")?,
                writes: assigned(line, "wios")?,
                written_bytes: assigned(line, "wbytes")?,
            };
            Some((line.split(' ').next()?.to_owned(), transfers))
        };
        Detail {
            user: nanos("user_usec"),
            system: nanos("system_usec"),
            quota: word(0),
            period: word(1),
            // Weights of 1 to 10,000 stand for shares of 2 to 262,144.
            shares: self.number("cpu.weight").map(|it| 2 + it.saturating_sub(1).saturating_mul(262_142) / 9999),
            throttled: nanos("throttled_usec"),
            peak_memory: self.number("memory.peak"),
            limit_hits: keyed(&events, "max"),
            memory_throttles: keyed(&events, "high"),
            oom_kills: keyed(&events, "oom_kill"),
            disks: self.text("io.stat").lines().filter_map(disk).collect(),
            ..shared
        }
    }
}

fn stalls(text: &str) -> Option<Stalls> {
    let stall = |kind: &str| {
        let line = text.lines().find(|line| line.starts_with(kind))?;
        let average = |key| assigned(line, key);
        let avg10 = average("avg10")?;
        let avg60 = average("avg60")?;
        let avg300 = average("avg300")?;
        Some(Stall { total: assigned(line, "total")?, avg10, avg60, avg300 })
    };
    // Before Linux 5.13 the processor has no second line.
    Some(Stalls { some: stall("some")?, full: stall("full").unwrap_or_default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(unified: bool, files: &[(&str, &str)]) -> (Option<u64>, Option<Memory>, Detail) {
        let read = |name: &str| files.iter().find(|(file, _)| *file == name).map(|(_, text)| format!("{text}\n"));
        let files = Files { unified, read: &read };
        (files.cpu(), files.memory(), files.detail())
    }

    const STAT_V2: &str = "anon 300\nfile 600\nfile_mapped 50\ninactive_file 200\nactive_file 350\npgfault 7";

    #[test]
    fn both_versions_give_the_same_figures() {
        let v1 = [
            ("cpuacct.usage", "30000000"),
            ("cpuacct.stat", "user 2\nsystem 1"),
            ("cpu.stat", "nr_periods 9\nnr_throttled 4\nthrottled_time 5000"),
            ("cpu.cfs_quota_us", "-1"),
            ("cpu.cfs_period_us", "100000"),
            ("cpu.shares", "2"),
            ("memory.usage_in_bytes", "1000"),
            ("memory.limit_in_bytes", "9223372036854771712"),
            (
                "memory.stat",
                "rss 1\ntotal_rss 300\ntotal_cache 600\ntotal_mapped_file 50\ntotal_inactive_file 200\n\
                 total_active_file 350\npgfault 7\ntotal_pgfault 9\ntotal_swap 8",
            ),
            ("memory.oom_control", "oom_kill_disable 0\noom_kill 3"),
            ("blkio.throttle.io_serviced_recursive", "8:0 Read 1\n8:0 Write 2\n8:0 Total 3\nTotal 3"),
            ("blkio.throttle.io_service_bytes_recursive", "8:0 Read 512\n8:0 Write 1024"),
        ];
        let v2 = [
            (
                "cpu.stat",
                "usage_usec 30000\nuser_usec 20000\nsystem_usec 10000\nnr_periods 9\nnr_throttled 4\nthrottled_usec 5",
            ),
            ("cpu.max", "max 100000"),
            ("cpu.weight", "1"),
            ("memory.current", "1000"),
            ("memory.max", "max"),
            ("memory.stat", STAT_V2),
            ("memory.swap.current", "8"),
            ("memory.events", "oom_kill 3"),
            ("io.stat", "8:0 rbytes=512 wbytes=1024 rios=1 wios=2 dbytes=0 dios=0"),
        ];
        let (cpu, memory, detail) = read(false, &v1);
        assert_eq!(read(true, &v2), (cpu, memory, detail.clone()));
        assert_eq!((cpu, detail.quota, detail.disks["8:0"].written_bytes), (Some(30_000_000), None, 1024));
        assert_eq!(memory.map(|it| (it.working_set, it.held, it.limit)), Some((800, 500, None)));
    }

    #[test]
    fn the_root_of_v2_is_summed_from_its_parts() {
        let pressure = "some avg10=1.50 avg60=0.00 avg300=0.00 total=12";
        let (_, memory, detail) = read(true, &[("memory.stat", STAT_V2), ("cpu.pressure", pressure)]);
        assert_eq!(memory.map(|it| it.working_set), Some(700));
        assert_eq!(detail.stalls[0].map(|it| (it.some.avg10, it.some.total)), Some((1.5, 12)));
    }

    #[test]
    fn a_cgroup_that_has_gone_gives_no_figure() {
        for unified in [false, true] {
            assert_eq!(read(unified, &[]), (None, None, Detail::default()));
        }
    }
}
