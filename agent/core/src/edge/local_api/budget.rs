//! How much the cache may write, since flash wears out. Times are by the monotonic clock, from any origin.
//!
//! In any day, with the default bounds, that is at most 48 MiB: the rate, the burst, the reserve, and one largest answer.

use std::collections::BTreeMap;
use std::time::Duration;

const MIB: usize = 1 << 20;
const DAY: Duration = Duration::from_secs(86_400);
/// What ext4 writes besides a file's content, for its two syncs and for its removal.
const OVERHEAD: usize = 60 << 10;

struct Allowance {
    per_day: usize,
    burst: usize,
    /// Only for when the link is lost or the agent stops, which is when the cache counts.
    reserve: usize,
}

const IN_ALL: Allowance = Allowance { per_day: 28 * MIB, burst: 8 * MIB, reserve: 4 * MIB };
const EACH: Allowance = Allowance { per_day: 12 * MIB, burst: 4 * MIB, reserve: 2 * MIB };

impl Allowance {
    fn time_for(&self, bytes: usize) -> Duration {
        DAY.mul_f64(bytes as f64 / self.per_day as f64)
    }

    /// When an account that is paid up at that time may next write.
    fn opens(&self, paid: Duration, is_urgent: bool) -> Duration {
        paid.saturating_sub(self.time_for(self.burst + if is_urgent { self.reserve } else { 0 }))
    }
}

/// Each account holds the time at which its writes so far will have been paid for.
pub struct Budget {
    /// For the first copies of lists that an owner watches. These count against nothing else.
    first_copies: Allowance,
    in_all: Duration,
    owners: BTreeMap<String, Owner>,
}

#[derive(Clone, Copy, Default)]
struct Owner {
    paid: Duration,
    first_copies: Duration,
}

#[derive(Clone, Debug)]
pub struct Write {
    pub owner: String,
    pub bytes: usize,
    pub is_first_copy: bool,
}

impl Budget {
    /// An owner may write first copies of this many bytes in a day.
    pub fn new(first_copies: usize) -> Self {
        let first_copies = Allowance { per_day: first_copies.max(MIB), burst: first_copies.max(MIB), reserve: 0 };
        Self { first_copies, in_all: Duration::ZERO, owners: BTreeMap::new() }
    }

    fn owner(&self, name: &str) -> Owner {
        self.owners.get(name).copied().unwrap_or_default()
    }

    /// From when such a write may be made.
    pub fn opens(&self, owner: &str, is_first_copy: bool, is_urgent: bool) -> Duration {
        let owner = self.owner(owner);
        let ordinary = IN_ALL.opens(self.in_all, is_urgent).max(EACH.opens(owner.paid, is_urgent));
        if is_first_copy { ordinary.min(self.first_copies.opens(owner.first_copies, false)) } else { ordinary }
    }

    /// The owner with the least goes first, so that greedy ones cannot keep the others from the common allowance.
    pub fn debt(&self, owner: &str) -> Duration {
        self.owner(owner).paid
    }

    pub fn charge(&mut self, write: Write, now: Duration) {
        let mut owner = self.owner(&write.owner);
        let bytes = write.bytes + OVERHEAD;
        if write.is_first_copy && self.first_copies.opens(owner.first_copies, false) <= now {
            owner.first_copies = owner.first_copies.max(now) + self.first_copies.time_for(bytes);
        } else {
            owner.paid = owner.paid.max(now) + EACH.time_for(bytes);
            self.in_all = self.in_all.max(now) + IN_ALL.time_for(bytes);
        }
        self.owners.retain(|_, it| it.paid.max(it.first_copies) > now);
        self.owners.insert(write.owner, owner);
    }
}
