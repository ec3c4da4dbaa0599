//! What a node has lately seen of its peers. Times are since any fixed moment, by the monotonic clock.

use std::collections::BTreeMap;
use std::time::Duration;

/// A node with no uplink answers from its probes of the round before, so they must outlast one.
const FRESH: Duration = super::ROUND.saturating_mul(5).checked_div(2).unwrap();

#[derive(Default)]
pub struct Sight(BTreeMap<String, Seen>);

struct Seen {
    at: Duration,
    passed: bool,
    /// One lost packet must not take a node's pods out of service, so it takes two failures in a row.
    passed_before: bool,
}

impl Sight {
    pub fn note(&mut self, peer: &str, passed: bool, now: Duration) {
        self.0.retain(|_, it| now.saturating_sub(it.at) <= FRESH);
        let passed_before = self.0.get(peer).is_some_and(|it| it.passed);
        self.0.insert(peer.into(), Seen { at: now, passed, passed_before });
    }

    pub fn is_alive(&self, peer: &str, now: Duration) -> Option<bool> {
        self.0.get(peer).filter(|it| now.saturating_sub(it.at) <= FRESH).map(|it| it.passed || it.passed_before)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_live_peer_is_dead_after_two_failures_and_unknown_once_its_probes_are_old() {
        let mut sight = Sight::default();
        let at = Duration::from_secs;
        for (second, passed, expected) in [
            (0, false, false),
            (10, true, true),
            (20, false, true),
            (30, false, false),
            (40, true, true),
            (70, false, false),
        ] {
            sight.note("a", passed, at(second));
            assert_eq!(sight.is_alive("a", at(second + 25)), Some(expected), "{second}");
        }
        assert_eq!((sight.is_alive("a", at(96)), sight.is_alive("b", at(70))), (None, None));
    }
}
