//! What time it is, on a box whose own clock may say 1970 or next year.

use std::time::Duration;

use jiff::Timestamp;

/// The host's clock stands while it is this close to the cluster's.
const TOLERANCE: Duration = Duration::from_secs(5);

/// The host's two clocks, read together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    pub wall: Timestamp,
    /// Since the boot, with suspends.
    pub uptime: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Clock {
    /// A time that had surely come at that uptime. Once the API server is heard, it is the time itself.
    mark: Reading,
    is_heard: bool,
    /// The last time that the API server gave in an answer to a request that it accepted.
    pub confirmed: Option<Timestamp>,
}

fn plus(time: Timestamp, span: Duration) -> Timestamp {
    time.saturating_add(span).unwrap_or(time)
}

impl Clock {
    /// `confirmed` is from an earlier process.
    pub fn new(host: Reading, confirmed: Option<Timestamp>) -> Self {
        Self { mark: Reading { wall: confirmed.unwrap_or(host.wall), ..host }, is_heard: false, confirmed }
    }

    /// The best guess, for what the node writes.
    pub fn now(&self, host: Reading) -> Timestamp {
        let surely = self.surely(host);
        match (self.is_heard, self.confirmed) {
            (true, _) if host.wall.duration_since(surely).unsigned_abs() > TOLERANCE => surely,
            (false, Some(_)) => host.wall.max(surely),
            _ => host.wall,
        }
    }

    /// A time that has surely come, for what must not be ended early. No step of the host's clock moves it.
    pub fn surely(&self, host: Reading) -> Timestamp {
        plus(self.mark.wall, host.uptime.saturating_sub(self.mark.uptime))
    }

    /// Takes in the `Date` of an answer, which has whole seconds and was made at some point of the `round_trip`.
    /// Returns whether it was news.
    pub fn hear(&mut self, host: Reading, date: Timestamp, round_trip: Duration, accepted: bool) -> bool {
        self.confirmed = if accepted { Some(date) } else { self.confirmed };
        let before = self.surely(host);
        let latest = plus(date, round_trip + Duration::from_secs(1));
        let fits = |time: Timestamp| plus(time, TOLERANCE) >= date && time <= plus(latest, TOLERANCE);
        let is_news = !self.is_heard || !fits(before);
        let guess = if is_news || fits(host.wall) { host.wall } else { before };
        let wall = if fits(guess) { guess.clamp(date, latest) } else { date };
        (self.mark, self.is_heard) = (Reading { wall, ..host }, true);
        is_news
    }

    /// The times at which to try the API server's certificate. None is before the last that it confirmed.
    pub fn certificate_times(&self, host: Reading) -> impl Iterator<Item = Timestamp> + use<> {
        let first = self.now(host).max(self.confirmed.unwrap_or(Timestamp::MIN));
        // A clock that is ahead makes a good certificate look expired, and only an answer could show that it is ahead.
        [first].into_iter().chain(self.confirmed.filter(|_| !self.is_heard))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRUE: i64 = 1_800_000_000;
    const YEAR: i64 = 365 * 86_400;

    fn at(seconds: i64) -> Timestamp {
        Timestamp::from_second(seconds).unwrap()
    }

    fn host(wall: i64, uptime: u64) -> Reading {
        Reading { wall: at(wall), uptime: Duration::from_secs(uptime) }
    }

    #[test]
    fn once_the_cluster_is_heard_no_step_of_the_hosts_clock_shows() {
        for boot in [0, TRUE - YEAR, TRUE, TRUE + YEAR] {
            let mut clock = Clock::new(host(boot, 10), None);
            assert!(clock.hear(host(boot, 10), at(TRUE), Duration::ZERO, true));
            for step in [0, TRUE - YEAR, TRUE + 60, TRUE + YEAR] {
                assert_eq!([clock.now(host(step, 70)), clock.surely(host(step, 70))], [at(TRUE + 60); 2]);
            }
            assert!(!clock.hear(host(boot + 60, 70), at(TRUE + 60), Duration::ZERO, true));
            assert!(clock.hear(host(boot + 60, 70), at(TRUE + 600), Duration::ZERO, true));
        }
    }

    #[test]
    fn an_answer_that_was_long_on_its_way_sets_no_clock_back() {
        for wall in [TRUE, 0] {
            let mut clock = Clock::new(host(wall, 0), None);
            clock.hear(host(wall, 0), at(TRUE), Duration::ZERO, true);
            assert!(!clock.hear(host(wall + 50, 50), at(TRUE + 1), Duration::from_secs(50), true));
            assert_eq!(clock.now(host(wall + 50, 50)), at(TRUE + 50));
        }
    }

    #[test]
    fn unheard_the_last_confirmed_time_is_a_floor_and_all_that_is_sure() {
        let clock = Clock::new(host(0, 5), Some(at(TRUE)));
        assert_eq!([clock.now(host(10, 15)), clock.surely(host(10, 15))], [at(TRUE + 10); 2]);
        let ahead = host(TRUE + YEAR, 15);
        assert_eq!([clock.now(ahead), clock.surely(ahead)], [at(TRUE + YEAR), at(TRUE + 10)]);
        assert_eq!(Vec::from_iter(clock.certificate_times(ahead)), [at(TRUE + YEAR), at(TRUE)]);
    }

    #[test]
    fn a_refusal_tells_the_time_and_confirms_none() {
        let mut clock = Clock::new(host(0, 0), Some(at(TRUE)));
        clock.hear(host(0, 0), at(TRUE - YEAR), Duration::ZERO, false);
        assert_eq!((clock.now(host(0, 0)), clock.confirmed), (at(TRUE - YEAR), Some(at(TRUE))));
        assert_eq!(Vec::from_iter(clock.certificate_times(host(0, 0))), [at(TRUE)]);
    }
}
