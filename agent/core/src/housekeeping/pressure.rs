//! Which thresholds are crossed, for how long, and what the node says of it.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_formats::quantity::Quantity;
use holdfast_formats::{Invalid, invalid};

use crate::blocker::Resource;
use crate::node::{Pressure, Supply};

/// In the order in which they are dealt with: memory cannot wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    Memory,
    /// What the reservations leave for all pods together.
    PodMemory,
    Pids,
    NodeBytes,
    NodeInodes,
    ImageBytes,
    ImageInodes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Exact(i64),
    /// Of single precision, as the kubelet's, so that both work out the same allocatable.
    Share(f32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Threshold {
    pub signal: Signal,
    pub least: Amount,
    /// How long it must stay crossed. `None` for a hard one.
    pub grace: Option<Duration>,
    /// How far above `least` the supply must come, once pods are being evicted.
    pub reclaim: Option<Amount>,
}

/// A threshold that calls for action now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Breach {
    pub signal: Signal,
    pub is_soft: bool,
    pub least: i64,
    pub available: i64,
    /// How much must be freed to end it.
    pub shortfall: i64,
}

/// What is remembered from one reading to the next. Times are by the monotonic clock, from any origin.
#[derive(Debug, Default)]
pub struct Watch {
    /// By the threshold's place in the list: since when it is crossed, and whether its grace has run out.
    crossed: BTreeMap<usize, (Duration, bool)>,
    last_crossed: BTreeMap<Signal, Duration>,
}

impl Signal {
    pub const ALL: [Self; 7] = [
        Self::Memory,
        Self::PodMemory,
        Self::Pids,
        Self::NodeBytes,
        Self::NodeInodes,
        Self::ImageBytes,
        Self::ImageInodes,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory.available",
            Self::PodMemory => "allocatableMemory.available",
            Self::Pids => "pid.available",
            Self::NodeBytes => "nodefs.available",
            Self::NodeInodes => "nodefs.inodesFree",
            Self::ImageBytes => "imagefs.available",
            Self::ImageInodes => "imagefs.inodesFree",
        }
    }

    /// What is short.
    pub fn resource(self) -> Resource {
        match self {
            Self::Memory | Self::PodMemory => Resource::Memory,
            Self::Pids => Resource::Pids,
            Self::NodeBytes | Self::ImageBytes => Resource::Disk,
            Self::NodeInodes | Self::ImageInodes => Resource::Inodes,
        }
    }

    pub fn is_disk(self) -> bool {
        self >= Self::NodeBytes
    }

    pub fn is_of_images(self) -> bool {
        self >= Self::ImageBytes
    }

    pub fn counts_inodes(self) -> bool {
        matches!(self, Self::NodeInodes | Self::ImageInodes)
    }
}

impl Amount {
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        if let Some(percent) = text.strip_suffix('%') {
            let percent = percent.parse::<f32>().ok().filter(|it| (0.0..=100.0).contains(it));
            return percent.map(|it| Self::Share(it / 100.0)).ok_or(invalid!("{text:?} is not from 0% to 100%"));
        }
        match text.parse::<Quantity>().map_err(Invalid::of)?.value() {
            ..0 => Err(invalid!("{text} is negative")),
            value => Ok(Self::Exact(value)),
        }
    }

    pub fn of(self, total: i64) -> i64 {
        match self {
            Self::Exact(amount) => amount,
            Self::Share(share) => (total as f64 * f64::from(share)) as i64,
        }
    }
}

impl Breach {
    /// Tools match on the kubelet's wording.
    pub fn message(&self) -> String {
        let [least, available] = [self.least, self.available].map(Quantity::from_value);
        format!("{} Threshold quantity: {least}, available: {available}.", self.signal.resource().low_message())
    }
}

impl Watch {
    /// Takes in one reading, and returns the most urgent breach. A supply that is not known crosses nothing.
    pub fn observe(
        &mut self,
        thresholds: &[Threshold],
        supplies: &BTreeMap<Signal, Supply>,
        now: Duration,
    ) -> Option<Breach> {
        let earlier = std::mem::take(&mut self.crossed);
        let mut breaches = Vec::new();
        for (index, it) in thresholds.iter().enumerate() {
            // A filesystem that makes inodes as it needs them reports none at all.
            let Some(&Supply { total, available }) = supplies.get(&it.signal).filter(|it| it.total > 0) else {
                continue;
            };
            let (since, was_due) = earlier.get(&index).copied().unwrap_or((now, false));
            let least = it.least.of(total);
            let goal = least.saturating_add(it.reclaim.map_or(0, |more| more.of(total)));
            if available >= if was_due { goal } else { least } {
                continue;
            }
            let is_due = now.saturating_sub(since) >= it.grace.unwrap_or_default();
            self.crossed.insert(index, (since, is_due));
            self.last_crossed.insert(it.signal, now);
            let is_soft = it.grace.is_some();
            let shortfall = goal.saturating_sub(available);
            breaches.extend(is_due.then_some(Breach { signal: it.signal, is_soft, least, available, shortfall }));
        }
        breaches.into_iter().min_by_key(|it| (it.is_soft, it.signal))
    }

    /// The node's conditions, which hold from the first crossing until `transition` after the last.
    pub fn pressure(&self, transition: Duration, now: Duration) -> Pressure {
        let recent = |at: Duration| at == now || now.saturating_sub(at) < transition;
        let any = |fits: fn(Signal) -> bool| self.last_crossed.iter().any(|(signal, at)| fits(*signal) && recent(*at));
        Pressure {
            memory: any(|it| it.resource() == Resource::Memory),
            disk: any(Signal::is_disk),
            pids: any(|it| it == Signal::Pids),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hard(signal: Signal) -> Threshold {
        Threshold { signal, least: Amount::Exact(100), grace: None, reclaim: None }
    }

    /// Each row is a second, what is available then, and whether there is pressure and a breach.
    fn follow(threshold: Threshold, transition: u64, rows: &[(u64, i64, bool, bool)]) {
        let mut watch = Watch::default();
        for &(second, available, pressed, breached) in rows {
            let now = Duration::from_secs(second);
            let supplies = [(threshold.signal, Supply { total: 1000, available })];
            let breach = watch.observe(&[threshold], &supplies.into(), now);
            let pressure = watch.pressure(Duration::from_secs(transition), now);
            assert_eq!((pressure.memory, breach.is_some()), (pressed, breached), "at {second}");
        }
    }

    #[test]
    fn a_condition_outlasts_its_cause_by_the_transition_period() {
        let rows = [(0, 100, false, false), (10, 99, true, true), (20, 500, true, false), (40, 500, false, false)];
        follow(hard(Signal::Memory), 30, &rows);
    }

    #[test]
    fn a_soft_threshold_must_stay_crossed_for_its_whole_grace() {
        let soft = Threshold { grace: Some(Duration::from_secs(20)), ..hard(Signal::Memory) };
        let rows = [(0, 9, true, false), (10, 200, false, false), (20, 9, true, false), (40, 9, true, true)];
        follow(soft, 0, &rows);
    }

    #[test]
    fn the_minimum_reclaim_counts_only_once_a_threshold_was_breached() {
        let threshold = Threshold { reclaim: Some(Amount::Share(0.25)), ..hard(Signal::PodMemory) };
        let rows = [(0, 200, false, false), (1, 99, true, true), (2, 349, true, true), (3, 350, false, false)];
        follow(threshold, 0, &rows);
    }

    #[test]
    fn memory_comes_first_and_an_unknown_supply_crosses_nothing() {
        let thresholds = [Signal::NodeBytes, Signal::NodeInodes, Signal::Memory, Signal::Pids].map(hard);
        let short = Supply { total: 1000, available: 0 };
        let mut watch = Watch::default();
        assert_eq!(watch.observe(&thresholds, &[(Signal::NodeInodes, Supply::default())].into(), Duration::ZERO), None);
        let breach =
            watch.observe(&thresholds, &[(Signal::NodeBytes, short), (Signal::Memory, short)].into(), Duration::ZERO);
        assert_eq!(breach.map(|it| (it.signal, it.shortfall)), Some((Signal::Memory, 100)));
        assert_eq!(watch.pressure(Duration::ZERO, Duration::ZERO), Pressure { memory: true, disk: true, pids: false });
    }
}
