//! Turns processor time into cores in use, by comparing each reading with the one before.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use holdfast_host::task::lock;

/// The least time between two readings that says anything.
pub const SHORTEST: Duration = Duration::from_millis(500);
/// A rate stands for this long. A short look, taken for a newcomer's sake, shows zero for whatever works in bursts.
const STEADY: Duration = Duration::from_secs(5);
/// An average over more than this is not the present.
const LONGEST: Duration = Duration::from_secs(120);

/// By any name for what was read.
#[derive(Default)]
pub struct Rates(Mutex<BTreeMap<String, Reading>>);

struct Reading {
    at: Instant,
    used: u64,
    nano_cores: Option<u64>,
}

impl Rates {
    /// Takes in readings, in nanoseconds, and forgets all others. Returns whether each now has a rate.
    pub fn note<'a>(&self, readings: impl Iterator<Item = (&'a str, u64)>, at: Instant) -> bool {
        let mut known = lock(&self.0);
        let mut earlier = std::mem::take(&mut *known);
        for (name, used) in readings.collect::<BTreeMap<_, _>>() {
            let reading = match earlier.remove(name).map(|it| (at.saturating_duration_since(it.at), it)) {
                Some((since, last)) if since < SHORTEST => last,
                Some((since, last)) if since < STEADY && last.nano_cores.is_some() && used >= last.used => last,
                Some((since, last)) if since <= LONGEST && used >= last.used => {
                    Reading { at, used, nano_cores: Some(((used - last.used) as f64 / since.as_secs_f64()) as u64) }
                }
                _ => Reading { at, used, nano_cores: None },
            };
            known.insert(name.into(), reading);
        }
        known.values().all(|it| it.nano_cores.is_some())
    }

    pub fn nano_cores(&self, name: &str) -> Option<u64> {
        lock(&self.0).get(name)?.nano_cores
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_needs_two_readings_that_are_neither_too_close_nor_too_far_apart() {
        let rates = Rates::default();
        let start = Instant::now();
        let table =
            [(0, 0, None), (2000, 1000, Some(500)), (2001, 9000, Some(500)), (3000, 5, None), (999_000, 9, None)];
        for (millis, used, expected) in table {
            let complete = rates.note([("a", used)].into_iter(), start + Duration::from_millis(millis));
            assert_eq!((rates.nano_cores("a"), complete), (expected, expected.is_some()), "at {millis}");
        }
    }

    #[test]
    fn a_second_look_for_a_newcomer_leaves_the_others_their_rates() {
        let rates = Rates::default();
        let start = Instant::now();
        rates.note([("old", 0)].into_iter(), start);
        let later = start + Duration::from_secs(10);
        assert!(!rates.note([("old", 1000), ("new", 0)].into_iter(), later));
        assert!(rates.note([("old", 1000), ("new", 5)].into_iter(), later + SHORTEST));
        assert_eq!(["old", "new"].map(|name| rates.nano_cores(name)), [Some(100), Some(10)]);
    }
}
