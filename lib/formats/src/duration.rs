//! Durations as Go writes them, such as `1m30s`.

use std::time::Duration;

use crate::{Invalid, invalid};

const SECOND: u128 = 1_000_000_000;

pub fn parse(text: &str) -> Result<Duration, Invalid> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    match nanos(unsigned).and_then(|nanos| i64::try_from(nanos).ok()) {
        Some(1..) if text.starts_with('-') => Err(invalid!("{text} is negative")),
        Some(nanos) => Ok(Duration::from_nanos(nanos.unsigned_abs())),
        None => Err(invalid!("{text:?} is not a duration; write one such as 500ms, 30s or 1h30m")),
    }
}

fn nanos(mut rest: &str) -> Option<u128> {
    if rest == "0" {
        return Some(0);
    }
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut total = 0u128;
    loop {
        let (number, after) = rest.split_at(rest.find(|c| !is_numeric(c))?);
        let (unit, after) = after.split_at(after.find(is_numeric).unwrap_or(after.len()));
        let unit = match unit {
            "ns" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1000,
            "ms" => 1_000_000,
            "s" => SECOND,
            "m" => 60 * SECOND,
            "h" => 3600 * SECOND,
            _ => return None,
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let fraction = fraction.get(..15).filter(|_| !fraction.contains('.')).unwrap_or(fraction);
        let scaled: u128 = format!("{whole}{fraction}").parse().ok()?;
        total = total.checked_add(scaled.checked_mul(unit)? / 10u128.pow(fraction.len() as u32))?;
        if after.is_empty() {
            return Some(total);
        }
        rest = after;
    }
}

/// The one spelling that Go gives a duration, so that equal durations compare equal as text.
pub fn spell(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let rest = Duration::new(seconds % 60, duration.subsec_nanos());
    // Rust's spelling is Go's, as long as it stays below a minute and is not zero.
    let rest = match (rest.is_zero(), seconds >= 60) {
        (true, _) => "0s".into(),
        (false, true) => format!("{}s", rest.as_nanos() as f64 / SECOND as f64),
        (false, false) => format!("{rest:?}"),
    };
    match (seconds / 3600, seconds / 60 % 60) {
        (0, 0) => rest,
        (0, minutes) => format!("{minutes}m{rest}"),
        (hours, minutes) => format!("{hours}h{minutes}m{rest}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_is_read_and_spelt_as_go_does() {
        for (text, micros, spelt) in [
            ("0", 0, "0s"),
            ("-0s", 0, "0s"),
            ("250us", 250, "250µs"),
            (".1s", 100_000, "100ms"),
            ("+1500ms", 1_500_000, "1.5s"),
            ("1m5ms", 60_005_000, "1m0.005s"),
            ("1.5h", 5_400_000_000, "1h30m0s"),
            ("1.0000000000000000000000000000000000000000001s", 1_000_000, "1s"),
        ] {
            let duration = parse(text).unwrap();
            assert_eq!((duration.as_micros(), &*spell(duration)), (micros, spelt), "{text}");
            assert_eq!(parse(spelt), Ok(duration));
        }
    }

    #[test]
    fn other_text_is_not_a_duration() {
        for text in ["", "10", "s", ".s", "1d", "1m30", "1 s", "1.2.3s", "-1s", "9999999h"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
