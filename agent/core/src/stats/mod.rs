//! The kernel's figures as it writes them, and Prometheus' as it reads them.

pub mod cgroup;
pub mod network;

/// The number that follows `key` on its line, as in `memory.stat` or `/proc/meminfo`.
pub fn keyed(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|word| *word == key).and(words.next())?.parse().ok()
    })
}
