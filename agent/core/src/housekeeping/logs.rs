//! One rotation of a container's log, with the kubelet's names: `0.log`, `0.log.20250101-120000`, and that with `.gz`.

use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

const STAMP: &str = "%Y%m%d-%H%M%S";
pub const COMPRESSED: &str = ".gz";
pub const UNFINISHED: &str = ".tmp";

/// File names in the log's folder.
#[derive(Debug, PartialEq)]
pub struct Rotation {
    pub remove: Vec<String>,
    /// The log's new name. That file stays plain, since a log shipper may still be reading it.
    pub rename_to: String,
    pub compress: Vec<String>,
}

/// `most` counts the live log too. Files that are not rotations of `log` are left alone.
pub fn rotation(log: &str, folder: &[String], most: usize, now: Timestamp) -> Rotation {
    let stamp = |name: &str| {
        let stamp = name.strip_prefix(log)?.strip_prefix('.')?;
        DateTime::strptime(STAMP, stamp.trim_end_matches(COMPRESSED).trim_end_matches(UNFINISHED)).ok()
    };
    let is_litter = |name: &String| name.ends_with(UNFINISHED) || folder.contains(&format!("{name}{COMPRESSED}"));
    let (mut remove, mut kept): (Vec<String>, Vec<String>) =
        folder.iter().filter(|name| stamp(name).is_some()).cloned().partition(is_litter);
    kept.sort();
    // Names give the order, so each must follow the last whatever the clock has done.
    let next = kept.last().and_then(|name| stamp(name)?.checked_add(SignedDuration::from_secs(1)).ok());
    let now = Offset::UTC.to_datetime(now);
    remove.extend(kept.drain(..kept.len().saturating_sub(most.saturating_sub(2))));
    kept.retain(|name| !name.ends_with(COMPRESSED));
    let rename_to = format!("{log}.{}", next.map_or(now, |next| next.max(now)).strftime(STAMP));
    Rotation { remove, rename_to, compress: kept }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(all: &[&str]) -> Vec<String> {
        all.iter().map(|it| (*it).to_owned()).collect()
    }

    #[test]
    fn the_oldest_and_the_leavings_of_a_crash_go_and_other_files_stay() {
        let folder = names(&[
            "1.log.20250103-000000",
            "1.log.20250103-000000.tmp",
            "1.log.20250102-000000",
            "1.log.20250102-000000.gz",
            "1.log.20250101-000000.gz",
            "1.log",
            "1.log.pos",
            "0.log.20240101-000000",
        ]);
        let expected = Rotation {
            remove: names(&["1.log.20250103-000000.tmp", "1.log.20250102-000000", "1.log.20250101-000000.gz"]),
            rename_to: "1.log.20250607-080910".into(),
            compress: names(&["1.log.20250103-000000"]),
        };
        assert_eq!(rotation("1.log", &folder, 4, "2025-06-07T08:09:10Z".parse().unwrap()), expected);
    }

    #[test]
    fn a_clock_that_has_stepped_back_neither_overwrites_nor_reorders() {
        let rotation = rotation("0.log", &names(&["0.log.20251231-235959"]), 5, Timestamp::UNIX_EPOCH);
        assert_eq!(rotation.rename_to, "0.log.20260101-000000");
    }
}
