//! The cache's files, one sealed answer in each, and the room for answers that are on their way.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use holdfast_core::edge::local_api::encoding::Event;
use holdfast_core::edge::local_api::entry::Entry;
use holdfast_core::edge::local_api::identity::{Key, STRANGERS};
use holdfast_core::edge::local_api::ledger::{Ledger, Lookup};
use holdfast_core::edge::local_api::list::{Applied, List};
use holdfast_core::settings::LocalApi;
use holdfast_host::layout::file_name;
use holdfast_host::task::{Complaint, Retry, blocking, lock, until};
use holdfast_store::Store;
use holdfast_sys::file::{cause, children, make_folder_durably, read_bounded, remove_durably, write_durably};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};

use crate::Error;

/// Only the last damaged file is kept, so that damage cannot fill the disk.
const DAMAGED: &str = "last.damaged";
/// A disk that hangs must not hold up the requests that pass through.
const DISK_PATIENCE: Duration = Duration::from_secs(10);
/// How many lists may be waiting for their next page, and for how long. The API server's tokens last five minutes.
const MAX_UNFINISHED: usize = 32;
const PAGE_LIFE: Duration = Duration::from_secs(300);
/// A list that could not be kept for a watch is not fetched again for this long, as it may be large.
const REFILL_PAUSE: Duration = Duration::from_secs(1800);
const MAX_REFILLS: usize = 1024;

pub struct Cache {
    folder: PathBuf,
    store: Arc<Store>,
    ledger: Mutex<Ledger>,
    began: Instant,
    dirty: Notify,
    /// Each turn goes with its blocking work, which a caller that gives up does not stop.
    writing: Arc<tokio::sync::Mutex<()>>,
    reading: Arc<tokio::sync::Mutex<()>>,
    /// A permit for each byte that may be on its way.
    room: Arc<Semaphore>,
    /// The same for each owner, so that one who stops reading cannot hold all of it.
    shares: Mutex<BTreeMap<String, Weak<Semaphore>>>,
    unfinished: Mutex<VecDeque<Unfinished>>,
    refills: Mutex<BTreeMap<Key, Instant>>,
    complaint: Mutex<Complaint>,
}

/// The bytes that one answer holds while it arrives.
#[derive(Default)]
pub struct Room(Option<(OwnedSemaphorePermit, OwnedSemaphorePermit)>);

impl Room {
    fn size(&self) -> usize {
        self.0.as_ref().map_or(0, |(held, _)| held.num_permits())
    }
}

struct Unfinished {
    key: Key,
    next: String,
    list: List,
    room: Room,
    since: Instant,
}

impl Cache {
    /// Reads only the files' names and sizes.
    pub fn open(folder: PathBuf, settings: &LocalApi, store: Arc<Store>) -> Self {
        let mut files = Vec::new();
        for path in children(&folder).unwrap_or_default() {
            match (Key::of_file(file_name(&path)), path.metadata()) {
                (Some(key), Ok(it)) => files.push((it.modified().ok(), key, it.len() as usize)),
                // A draft that a power cut left.
                _ if file_name(&path) != DAMAGED => drop(std::fs::remove_file(path)),
                _ => {}
            }
        }
        files.sort();
        let ledger = Ledger::new(settings.cache_memory, settings.cache_disk, files.into_iter().map(|it| (it.1, it.2)));
        Self {
            folder,
            store,
            ledger: Mutex::new(ledger),
            began: Instant::now(),
            dirty: Notify::new(),
            writing: Default::default(),
            reading: Default::default(),
            shares: Mutex::default(),
            room: Arc::new(Semaphore::new(settings.cache_memory)),
            unfinished: Mutex::default(),
            refills: Mutex::default(),
            complaint: Mutex::default(),
        }
    }

    pub fn limit(&self) -> usize {
        lock(&self.ledger).limit()
    }

    /// Changes the books, and has the files follow.
    pub fn change<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        self.dirty.notify_one();
        change(&mut lock(&self.ledger))
    }

    pub async fn get(&self, key: &Key) -> Option<Arc<Entry>> {
        // Callers that want the same file at once share one read.
        let is_on_disk = matches!(lock(&self.ledger).look(key), Lookup::OnDisk(_));
        let turn = match is_on_disk {
            true => Some(Arc::new(timeout(DISK_PATIENCE, self.reading.clone().lock_owned()).await.ok()?)),
            false => None,
        };
        let stamp = match lock(&self.ledger).look(key) {
            Lookup::Absent => return None,
            Lookup::Held(entry) => return Some(entry),
            Lookup::OnDisk(stamp) => stamp,
        };
        let path = self.folder.join(key.as_str());
        let store = self.store.clone();
        let name = key.clone();
        // Settings may have shrunk since it was written.
        let limit = self.limit() * 2;
        let turn = turn.clone();
        let read = blocking(move || {
            let _turn = turn;
            let sealed = match read_bounded(&path, limit) {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::FileTooLarge) => Vec::new(),
                // The file may well be whole, so it stays for the next caller.
                outcome => outcome?,
            };
            let entry = store.vault.unseal(name.as_str(), &sealed).and_then(|it| Entry::decode(&it));
            if entry.is_none() {
                tracing::warn!(
                    "setting a cached answer aside: {}: it is damaged, or sealed under another key",
                    path.display()
                );
                let _ = std::fs::rename(&path, path.with_file_name(DAMAGED));
            }
            Ok::<_, std::io::Error>(entry)
        });
        match timeout(DISK_PATIENCE, read).await.ok()? {
            Ok(Some(entry)) => self.change(|ledger| ledger.loaded(key, stamp, entry)),
            Ok(None) => {
                self.change(|ledger| ledger.remove(key));
                None
            }
            Err(why) => {
                lock(&self.complaint).raise(format!("cannot read a cached answer: {why}"));
                None
            }
        }
    }

    pub async fn put(&self, key: &Key, entry: Entry) {
        if lock(&self.ledger).hurry_if_crowded() {
            let _ = timeout(DISK_PATIENCE, self.write(false)).await;
        }
        // Brings the answer before it into memory, for comparison.
        self.get(key).await;
        if entry.size() > self.limit() {
            return self.refuse(key);
        }
        lock(&self.refills).remove(key);
        self.change(|ledger| ledger.put(key, entry, self.began.elapsed()));
    }

    /// An answer is too large to keep. The one before it must not be served in its place.
    pub fn refuse(&self, key: &Key) {
        let limit = self.limit();
        lock(&self.complaint).raise(format!(
            "the node-local API does not keep an answer of more than {limit} bytes; see localApi.cacheMemory and cacheDisk"
        ));
        self.change(|ledger| ledger.remove(key));
    }

    pub async fn apply(&self, key: &Key, position: u64, event: Event) -> Option<Applied> {
        self.get(key).await?;
        self.change(|ledger| ledger.apply(key, position, event, self.began.elapsed()))
    }

    /// Takes room for more of an answer. Lists that wait for a next page, which may never be asked for, make way.
    pub fn grow(&self, key: &Key, room: &mut Room, bytes: usize) -> Option<()> {
        if room.size() + bytes > self.limit() {
            self.refuse(key);
            return None;
        }
        let share = self.share(key.owner());
        while share.available_permits() < bytes {
            let mut unfinished = lock(&self.unfinished);
            let at = unfinished.iter().position(|it| it.key.owner() == key.owner())?;
            unfinished.remove(at);
        }
        while self.room.available_permits() < bytes {
            lock(&self.unfinished).pop_front()?;
        }
        let take = |from: Arc<Semaphore>| from.try_acquire_many_owned(bytes.try_into().ok()?).ok();
        let more = (take(self.room.clone())?, take(share)?);
        match &mut room.0 {
            Some(held) => {
                held.0.merge(more.0);
                held.1.merge(more.1);
            }
            None => room.0 = Some(more),
        }
        Some(())
    }

    /// A pod can call both as its account and as a stranger, and the two shares together leave room for others.
    fn share(&self, owner: &str) -> Arc<Semaphore> {
        let mut shares = lock(&self.shares);
        let most = self.limit() / if owner == STRANGERS { 2 } else { 1 };
        shares.retain(|_, it| it.strong_count() > 0);
        let share = shares.get(owner).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(Semaphore::new(most)));
        shares.insert(owner.into(), Arc::downgrade(&share));
        share
    }

    /// The pages so far of the list that this token continues.
    pub fn resume(&self, key: &Key, token: &str) -> Option<(List, Room)> {
        let mut unfinished = lock(&self.unfinished);
        let at = unfinished.iter().position(|it| it.key == *key && it.next == token)?;
        unfinished.remove(at).map(|it| (it.list, it.room))
    }

    pub fn suspend(&self, key: Key, next: String, list: List, room: Room) {
        let mut unfinished = lock(&self.unfinished);
        if unfinished.len() == MAX_UNFINISHED {
            unfinished.pop_front();
        }
        unfinished.push_back(Unfinished { key, next, list, room, since: Instant::now() });
    }

    pub fn may_refill(&self, key: &Key) -> bool {
        !lock(&self.refills).contains_key(key)
    }

    /// The list was asked for, and refused or not kept.
    pub fn put_refill_off(&self, key: &Key) {
        let mut refills = lock(&self.refills);
        if refills.len() < MAX_REFILLS {
            refills.insert(key.clone(), Instant::now());
        }
    }

    /// `present` are the owners that have a pod here, where that is known.
    pub fn sweep(&self, present: Option<BTreeSet<String>>) {
        lock(&self.unfinished).retain(|it| it.since.elapsed() < PAGE_LIFE);
        lock(&self.refills).retain(|_, at| at.elapsed() < REFILL_PAUSE);
        present.inspect(|present| self.change(|ledger| ledger.sweep(present)));
    }

    pub async fn flush(&self) -> Result<(), Error> {
        self.write(true).await
    }

    async fn write(&self, is_urgent: bool) -> Result<(), Error> {
        let turn = Arc::new(self.writing.clone().lock_owned().await);
        loop {
            let Some((key, entry)) = lock(&self.ledger).next_write(is_urgent, self.began.elapsed()) else {
                return Ok(());
            };
            let folder = self.folder.clone();
            let store = self.store.clone();
            let name = key.clone();
            let mut booking = Booking { cache: self, key, succeeded: false };
            let turn = turn.clone();
            blocking(move || {
                let _turn = turn;
                let path = folder.join(name.as_str());
                let Some(entry) = entry else { return remove_durably(&path).map_err(|it| cause(&it)) };
                let sealed = store.vault.seal(name.as_str(), &entry.encode());
                make_folder_durably(&folder, 0o700)
                    .and_then(|()| write_durably(&path, &sealed, 0o600))
                    .map_err(|it| cause(&it))
            })
            .await?;
            booking.succeeded = true;
        }
    }

    pub async fn write_behind(&self) {
        let mut complaint = Complaint::default();
        let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(60));
        loop {
            let due = lock(&self.ledger).next_due().map(|due| self.began + due);
            tokio::select! {
                biased;
                () = until(due) => {}
                () = self.dirty.notified() => continue,
            }
            if let Err(why) = self.write(false).await {
                complaint.raise(format!("cannot write the node-local API's cache in {}: {why}", self.folder.display()));
                retry.pause().await;
            } else if complaint.clear() {
                retry.reset();
            }
        }
    }
}

/// Books a write's outcome, also where its caller stops waiting.
struct Booking<'a> {
    cache: &'a Cache,
    key: Key,
    succeeded: bool,
}

impl Drop for Booking<'_> {
    fn drop(&mut self) {
        self.cache.change(|ledger| ledger.written(&self.key, self.succeeded));
    }
}
