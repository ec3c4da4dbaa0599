//! What `/proc` says of the machine and of a process. Everything here blocks.

use holdfast_core::stats::keyed;
use jiff::{SignedDuration, Timestamp};

/// `/proc` counts time in hundredths of a second on every architecture that Kubernetes runs on.
const TICK_MILLIS: u64 = 10;

pub fn text(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// An amount that a file such as `/proc/meminfo` gives in kibibytes.
pub fn bytes(text: &str, key: &str) -> Option<u64> {
    keyed(text, key)?.checked_mul(1024)
}

/// The machine's swap: what is used, and what is free.
pub fn swap() -> Option<(u64, u64)> {
    let memory = text("/proc/meminfo");
    let total = bytes(&memory, "SwapTotal:")?;
    let free = bytes(&memory, "SwapFree:")?;
    Some((total.saturating_sub(free), free))
}

pub fn boot_time() -> Option<Timestamp> {
    Timestamp::from_second(keyed(&text("/proc/stat"), "btime")?.try_into().ok()?).ok()
}

/// How many tasks there may be, and how many there are.
pub fn tasks() -> Option<(u64, u64)> {
    let limits = ["/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max"];
    let most = limits.into_iter().filter_map(|path| text(path).trim().parse().ok()).min()?;
    Some((most, text("/proc/loadavg").split(['/', ' ']).nth(4)?.parse().ok()?))
}

/// A field of `stat` in milliseconds, by its number in proc(5). The name before them may hold anything.
fn millis(stat: &str, field: usize) -> Option<u64> {
    stat.rsplit_once(')')?.1.split_whitespace().nth(field - 3)?.parse::<u64>().ok()?.checked_mul(TICK_MILLIS)
}

pub fn start_time(pid: &str) -> Option<Timestamp> {
    let since_boot = millis(&text(&format!("/proc/{pid}/stat")), 22)?;
    boot_time()?.checked_add(SignedDuration::from_millis(since_boot.try_into().ok()?)).ok()
}

pub fn own_cpu_seconds() -> Option<f64> {
    let stat = text("/proc/self/stat");
    Some((millis(&stat, 14)? + millis(&stat, 15)?) as f64 / 1e3)
}

/// The soft limit on a process's open files.
pub fn most_files(pid: &str) -> Option<u64> {
    let limits = text(&format!("/proc/{pid}/limits"));
    limits.lines().find_map(|line| line.strip_prefix("Max open files")?.split_whitespace().next()?.parse().ok())
}

/// What some processes have open, and what their threads are doing.
#[derive(Default)]
pub struct Tasks {
    pub files: u64,
    pub sockets: u64,
    /// Of the first process.
    pub most_files: Option<u64>,
    pub runnable: u64,
    pub stopped: u64,
    pub uninterruptible: u64,
}

pub fn tasks_of(pids: &[u32]) -> Tasks {
    let mut all =
        Tasks { most_files: pids.iter().min().and_then(|pid| most_files(&pid.to_string())), ..Tasks::default() };
    let entries = |folder| {
        let listings = pids.iter().filter_map(move |pid| std::fs::read_dir(format!("/proc/{pid}/{folder}")).ok());
        listings.flat_map(|listing| listing.map_while(Result::ok)).map(|it| it.path())
    };
    for target in entries("fd").filter_map(|link| link.read_link().ok()) {
        all.files += 1;
        all.sockets += u64::from(target.as_os_str().as_encoded_bytes().starts_with(b"socket:"));
    }
    for stat in entries("task").filter_map(|thread| std::fs::read(thread.join("stat")).ok()) {
        match stat.rsplit(|byte| *byte == b')').next().and_then(|rest| rest.get(1)) {
            Some(b'R') => all.runnable += 1,
            Some(b'T' | b't') => all.stopped += 1,
            Some(b'D') => all.uninterruptible += 1,
            _ => {}
        }
    }
    all
}
