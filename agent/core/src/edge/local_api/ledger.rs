//! The cache's books: what is kept, what of it is in memory, and what is to be written when.
//! Times are by the monotonic clock, from any origin.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::budget::{Budget, Write};
use super::encoding::Event;
use super::entry::Entry;
use super::identity::{Key, STRANGERS};
use super::list::Applied;

/// What a file costs at least.
const BLOCK: usize = 4096;
/// Above a record's head, its list's frame and its seal.
const HEADROOM: usize = 1024;
/// Changes that come together are written once.
const GATHER: Duration = Duration::from_secs(1);
/// Flash wears out, so an answer that keeps changing is written this often, once it has used up its burst.
const PACE: Duration = Duration::from_secs(60);
const BURST: u32 = 10;

pub struct Ledger {
    memory: usize,
    disk: usize,
    slots: BTreeMap<Key, Slot>,
    /// Files that are to be removed.
    gone: BTreeSet<Key>,
    /// The owners that had no pod here at the last sweep.
    absent: BTreeSet<String>,
    clock: u64,
    budget: Budget,
    /// The write that is under way, and when it began. Only one that succeeds is charged for.
    writing: Option<(Write, Duration)>,
}

#[derive(Default)]
struct Slot {
    /// `None` while it is on disk alone.
    entry: Option<Arc<Entry>>,
    size: usize,
    /// A list's version, which may be ahead of its file's: a bookmark is no reason to write.
    version: u64,
    used: u64,
    changed: u64,
    file: File,
    /// Whether a write has ever begun. Only then is there a file to remove.
    has_file: bool,
    is_watched: bool,
    /// When its earlier writes will have been paid for, at one in each `PACE`.
    paid: Duration,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum File {
    #[default]
    Current,
    Due(Duration),
    Writing,
}

#[derive(Debug, PartialEq)]
pub enum Lookup {
    Absent,
    Held(Arc<Entry>),
    /// Read its file, and hand that to [`Ledger::loaded`] with this stamp.
    OnDisk(u64),
}

impl Slot {
    fn is_first_copy(&self, key: &Key) -> bool {
        self.is_watched && !self.has_file && key.owner() != STRANGERS
    }
}

fn rounded(bytes: usize) -> usize {
    (bytes + HEADROOM).next_multiple_of(BLOCK)
}

impl Ledger {
    /// `files` are the sizes of those that exist, the oldest first.
    pub fn new(memory: usize, disk: usize, files: impl IntoIterator<Item = (Key, usize)>) -> Self {
        let slot = |((key, size), used): ((Key, usize), u64)| {
            (key, Slot { size: size.max(1).next_multiple_of(BLOCK), used, has_file: true, ..Slot::default() })
        };
        let slots: BTreeMap<_, _> = files.into_iter().zip(0..).map(slot).collect();
        let clock = slots.len() as u64;
        let gone = BTreeSet::new();
        let absent = BTreeSet::new();
        let budget = Budget::new(memory);
        let mut ledger = Self { memory, disk, slots, gone, absent, clock, budget, writing: None };
        ledger.settle(None);
        ledger
    }

    /// The largest answer that is kept.
    pub fn limit(&self) -> usize {
        self.memory.min(self.disk) / 2
    }

    fn total(&self, counts: impl Fn(&Slot) -> bool) -> usize {
        self.slots.values().filter(|it| counts(it)).map(|it| it.size).sum()
    }

    /// Has what is unwritten come due at once, if one more answer might else have no room. Returns whether it has.
    pub fn hurry_if_crowded(&mut self) -> bool {
        let is_crowded = self.total(|it| it.file != File::Current) + rounded(self.limit()) > self.memory;
        for slot in self.slots.values_mut().filter(|it| is_crowded && matches!(it.file, File::Due(_))) {
            slot.file = File::Due(Duration::ZERO);
        }
        is_crowded
    }

    pub fn look(&mut self, key: &Key) -> Lookup {
        let Some(slot) = self.slots.get_mut(key) else { return Lookup::Absent };
        self.clock += 1;
        slot.used = self.clock;
        slot.entry.clone().map_or(Lookup::OnDisk(slot.changed), Lookup::Held)
    }

    /// Takes in a file's content, unless the answer has changed since the stamp was given.
    pub fn loaded(&mut self, key: &Key, stamp: u64, mut entry: Entry) -> Option<Arc<Entry>> {
        let slot = self.slots.get_mut(key)?;
        if slot.entry.is_none() && slot.changed == stamp {
            if let Entry::List(list) = &mut entry {
                list.version = list.version.max(slot.version);
            }
            (slot.size, slot.entry) = (rounded(entry.size()), Some(Arc::new(entry)));
        }
        let entry = slot.entry.clone();
        self.settle(Some(key));
        entry
    }

    /// Keeps an answer. To be written only if it differs, the one before it must be in memory.
    pub fn put(&mut self, key: &Key, entry: Entry, now: Duration) {
        let slot = self.slots.entry(key.clone()).or_default();
        match (slot.entry.as_mut().map(Arc::make_mut), &entry) {
            (Some(Entry::List(old)), Entry::List(new)) if old.has_same_items(new) && old.changed <= new.version => {
                old.version = old.version.max(new.version);
            }
            (Some(old), new) if old == new => {}
            _ => {
                slot.entry = Some(Arc::new(entry));
                slot.has_file |= self.gone.remove(key);
                self.change(key, now);
            }
        }
    }

    /// Notes that its caller follows this list.
    pub fn note_watched(&mut self, key: &Key) {
        self.slots.get_mut(key).into_iter().for_each(|slot| slot.is_watched = true);
    }

    /// Gives an event to a list in memory. `None` where there is no such list.
    pub fn apply(&mut self, key: &Key, position: u64, event: Event, now: Duration) -> Option<Applied> {
        let Entry::List(list) = Arc::make_mut(self.slots.get_mut(key)?.entry.as_mut()?) else { return None };
        let applied = list.apply(position, event);
        if applied == Applied::Changed {
            self.change(key, now);
        }
        Some(applied)
    }

    fn change(&mut self, key: &Key, now: Duration) {
        let limit = self.limit();
        let Some(slot) = self.slots.get_mut(key) else { return };
        let size = slot.entry.as_ref().map_or(0, |it| it.size());
        self.clock += 1;
        (slot.size, slot.used, slot.changed) = (rounded(size), self.clock, self.clock);
        if !matches!(slot.file, File::Due(_)) {
            slot.file = File::Due((now + GATHER).max(slot.paid.saturating_sub(PACE * BURST)));
        }
        if size > limit {
            self.remove(key);
        }
        self.settle(None);
    }

    pub fn remove(&mut self, key: &Key) {
        self.gone.extend(self.slots.remove(key).filter(|it| it.has_file).map(|_| key.clone()));
    }

    pub fn remove_all(&mut self, goes: impl Fn(&Key) -> bool) {
        self.gone
            .extend(self.slots.extract_if(.., |key, _| goes(key)).filter(|(_, it)| it.has_file).map(|(key, _)| key));
    }

    /// Drops the answers of accounts that had no pod here at this sweep and the last. One sweep may fall between a
    /// pod and its successor.
    pub fn sweep(&mut self, present: &BTreeSet<String>) {
        let owners = self.slots.keys().map(Key::owner).filter(|it| *it != STRANGERS && !present.contains(*it));
        let absent: BTreeSet<String> = owners.map(String::from).collect();
        let before = std::mem::replace(&mut self.absent, absent.clone());
        self.remove_all(|key| before.contains(key.owner()) && absent.contains(key.owner()));
    }

    fn least_used(&self, counts: impl Fn(&Key, &Slot) -> bool) -> Option<Key> {
        self.slots.iter().filter(|(key, slot)| counts(key, slot)).min_by_key(|(_, it)| it.used).map(|it| it.0.clone())
    }

    /// The owner with the most pays, so that one greedy pod cannot push kube-proxy's answers out.
    fn evict(&mut self, counts: impl Fn(&Slot) -> bool) {
        let mut shares = BTreeMap::<&str, usize>::new();
        for (key, slot) in self.slots.iter().filter(|(_, slot)| counts(slot)) {
            *shares.entry(key.owner()).or_default() += slot.size;
        }
        let richest = shares.into_iter().max_by_key(|(_, share)| *share).map(|(owner, _)| owner);
        if let Some(key) = self.least_used(|key, slot| Some(key.owner()) == richest && counts(slot)) {
            self.remove(&key);
        }
    }

    /// `needed` has just been read, and must stay in memory for its caller.
    fn settle(&mut self, needed: Option<&Key>) {
        while self.total(|_| true) > self.disk {
            self.evict(|_| true);
        }
        let is_unwritten = |it: &Slot| it.entry.is_some() && it.file != File::Current;
        while self.total(|it| it.entry.is_some()) > self.memory {
            let spared = needed.filter(|_| self.slots.values().any(is_unwritten));
            let written = self.least_used(|key, it| it.entry.is_some() && !is_unwritten(it) && Some(key) != spared);
            match written.and_then(|key| self.slots.get_mut(&key)) {
                Some(slot) => slot.version = slot.entry.take().and_then(|it| Some(it.list()?.version)).unwrap_or(0),
                // The disk takes nothing, or the budget is spent.
                None => self.evict(is_unwritten),
            }
        }
    }

    /// The answers that wait to be written, each with the time from which it may be.
    fn waiting(&self, is_urgent: bool) -> impl Iterator<Item = (&Key, Duration)> {
        self.slots.iter().filter_map(move |(key, slot)| {
            let File::Due(due) = slot.file else { return None };
            let opens = self.budget.opens(key.owner(), slot.is_first_copy(key), is_urgent);
            Some((key, if is_urgent { opens } else { opens.max(due) }))
        })
    }

    /// When there is next something to write or remove.
    pub fn next_due(&self) -> Option<Duration> {
        self.gone.first().map(|_| Duration::ZERO).or(self.waiting(false).map(|(_, due)| due).min())
    }

    /// A file to remove, or else one to write. What `is_urgent` waits for nothing but the budget. Tell [`Self::written`] how
    /// it went.
    pub fn next_write(&mut self, is_urgent: bool, now: Duration) -> Option<(Key, Option<Arc<Entry>>)> {
        if let Some(key) = self.gone.pop_first() {
            return Some((key, None));
        }
        let due = self.waiting(is_urgent).filter(|(_, due)| *due <= now).map(|(key, _)| key);
        let is_unwatched = |key: &Key| self.slots.get(key).is_none_or(|it| !it.is_watched);
        let key = due.min_by_key(|key| (self.budget.debt(key.owner()), is_unwatched(key)))?.clone();
        let slot = self.slots.get_mut(&key)?;
        let write = Write { owner: key.owner().into(), bytes: slot.size, is_first_copy: slot.is_first_copy(&key) };
        (slot.file, slot.paid) = (File::Writing, (slot.paid.max(now) + PACE).min(now + PACE * (BURST + 1)));
        (slot.has_file, self.writing) = (true, Some((write, now)));
        Some((key, slot.entry.clone()))
    }

    pub fn written(&mut self, key: &Key, succeeded: bool) {
        if let Some((write, began)) = self.writing.take().filter(|_| succeeded) {
            self.budget.charge(write, began);
        }
        match self.slots.get_mut(key) {
            Some(slot) if slot.file == File::Writing => {
                slot.file = if succeeded { File::Current } else { File::Due(Duration::ZERO) };
            }
            None if !succeeded => drop(self.gone.insert(key.clone())),
            _ => {}
        }
    }
}
