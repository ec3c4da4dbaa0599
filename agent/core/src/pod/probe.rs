//! From probe results to a container's health.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::Probe;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Startup,
    Liveness,
    Readiness,
}

/// What probes and hooks have shown about one run. `None` is "no verdict yet".
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Health {
    pub started: Option<bool>,
    pub ready: Option<bool>,
    pub failed: Option<Failure>,
}

/// Why a run must be stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Failure {
    StartupProbe,
    LivenessProbe,
    PostStartHook,
    /// Its image has changed.
    Outdated,
    /// Its resize policy asks for a restart.
    Resize,
    /// The node cut it short, so even a clean exit does not mean that its work is done.
    Interrupted,
    /// `holdfast restart` asked for it, so its successor has no back-off.
    Requested,
}

/// Counts equal results in a row.
#[derive(Debug, Default)]
pub struct Tally {
    last: bool,
    count: u32,
}

impl Tally {
    /// Adds a result, and gives the verdict once its threshold is reached.
    pub fn add(&mut self, probe: &Probe, success: bool) -> Option<bool> {
        self.count = if success == self.last { self.count.saturating_add(1) } else { 1 };
        self.last = success;
        let threshold = if success { or(probe.success_threshold, 1) } else { or(probe.failure_threshold, 3) };
        (self.count >= threshold).then_some(success)
    }
}

impl Health {
    /// Takes a verdict in. Returns whether this probe has more to say about the run.
    pub fn record(&mut self, kind: Kind, success: bool) -> bool {
        match (kind, success) {
            (Kind::Readiness, _) => self.ready = Some(success),
            (Kind::Startup, true) => self.started = Some(true),
            (Kind::Startup, false) => self.failed = Some(Failure::StartupProbe),
            (Kind::Liveness, true) => {}
            (Kind::Liveness, false) => self.failed = Some(Failure::LivenessProbe),
        }
        kind == Kind::Readiness || (kind == Kind::Liveness && success)
    }
}

fn or(value: u32, default: u32) -> u32 {
    if value == 0 { default } else { value }
}

pub fn period(probe: &Probe) -> Duration {
    Duration::from_secs(or(probe.period_seconds, 10).into())
}

pub fn timeout(probe: &Probe) -> Duration {
    Duration::from_secs(or(probe.timeout_seconds, 1).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_needs_its_threshold_of_results_in_a_row() {
        let probe = Probe { success_threshold: 2, ..Probe::default() };
        let mut tally = Tally::default();
        let verdicts = [false, false, true, false, false, false, true, true].map(|result| tally.add(&probe, result));
        assert_eq!(verdicts, [None, None, None, None, None, Some(false), None, Some(true)]);
    }
}
