//! Times and sizes for people.

use jiff::Timestamp;

/// In its largest units. A clock that has stepped back gives no negative age.
pub fn age(since: Timestamp, now: Timestamp) -> String {
    match now.duration_since(since).as_secs().max(0) {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        seconds @ ..86400 => format!("{}h{}m", seconds / 3600, seconds / 60 % 60),
        seconds @ 864_000.. => format!("{}d", seconds / 86400),
        seconds => format!("{}d{}h", seconds / 86400, seconds / 3600 % 24),
    }
}

/// A past moment, and its age.
pub fn when(moment: Timestamp, now: Timestamp) -> String {
    format!("{moment:.0} ({} ago)", age(moment, now))
}

pub fn bytes(count: u64) -> String {
    let unit = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)].into_iter().find(|(_, bits)| count >> bits > 0);
    unit.map_or(format!("{count} B"), |(name, bits)| {
        let tenths = (u128::from(count) * 10) >> bits;
        format!("{}.{} {name}", tenths / 10, tenths % 10)
    })
}

/// Outside text, cut to what is worth keeping.
pub fn clip(text: &str) -> String {
    text[..text.floor_char_boundary(1024)].trim_end().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ages_and_sizes_are_short() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let ages = [-5, 59, 61, 3660, 90000].map(|it| age(at(0), at(it)));
        assert_eq!(ages, ["0s", "59s", "1m1s", "1h1m", "1d1h"]);
        assert_eq!([0, 1536, 5 << 30, u64::MAX].map(bytes), ["0 B", "1.5 KiB", "5.0 GiB", "16777215.9 TiB"]);
    }
}
