//! Tasks, retries and blocking work.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use holdfast_sys::sync::lock;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::Instant;

/// A task that ends when its owner drops it.
pub struct Task<T = ()>(JoinHandle<T>);

impl<T: Send + 'static> Task<T> {
    pub fn spawn(work: impl Future<Output = T> + Send + 'static) -> Self {
        Self(tokio::spawn(work))
    }

    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// The pool's threads. Idle ones end.
pub const THREADS: usize = 96;
/// Each volume or write that hangs holds one of these. The other threads stay free for name lookups and [`urgent`] work.
static DISK_THREADS: Semaphore = Semaphore::const_new(64);

/// Runs work that may block on the bounded pool. Dropping the future does not stop the work.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, outcome) = oneshot::channel();
    queue(Box::new(move || drop(sender.send(work()))));
    finished(outcome.await).await
}

/// Work is lost only to a panic or to the end of the event loop, and both end the process.
async fn finished<T, E>(outcome: Result<T, E>) -> T {
    match outcome.ok() {
        Some(value) => value,
        None => std::future::pending().await,
    }
}

fn queue(work: Box<dyn FnOnce() + Send>) {
    let run = |turn| drop(spawn_blocking(move || (work(), drop(turn))));
    match DISK_THREADS.try_acquire() {
        Ok(turn) => run(Some(turn)),
        Err(_) => drop(tokio::spawn(async { run(DISK_THREADS.acquire().await.ok()) })),
    }
}

/// The same for the little that the uplink needs, which must not queue behind a stalled disk. The caller sees to it that
/// such work does not pile up.
pub async fn urgent<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    finished(spawn_blocking(work).await).await
}

/// Whether work on the disk has to wait for a thread.
pub fn is_disk_backed_up() -> bool {
    DISK_THREADS.available_permits() == 0
}

/// One holder at a time for each name.
#[derive(Default)]
pub struct Turns(Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<()>>>>);

impl Turns {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub async fn take(&self, name: &str) -> tokio::sync::OwnedMutexGuard<()> {
        let turn = {
            let mut turns = lock(&self.0);
            turns.retain(|_, it| Arc::strong_count(it) > 1);
            turns.entry(name.into()).or_default().clone()
        };
        turn.lock_owned().await
    }
}

/// Stores a value, and wakes the receivers only if it differs.
pub fn publish<T: PartialEq>(sender: &watch::Sender<T>, value: T) -> bool {
    sender.send_if_modified(|old| (*old != value).then(|| *old = value).is_some())
}

/// Waits for a change. With the sender gone there will be none, so it waits for ever.
pub async fn changed<T>(receiver: &mut watch::Receiver<T>) {
    if receiver.changed().await.is_err() {
        std::future::pending().await
    }
}

/// Waits until a moment, or for ever.
pub async fn until(moment: Option<Instant>) {
    match moment {
        Some(moment) => tokio::time::sleep_until(moment).await,
        None => std::future::pending().await,
    }
}

/// Pauses that double, with jitter so that many nodes do not retry in step.
#[derive(Clone, Debug)]
pub struct Retry {
    first: Duration,
    most: Duration,
    failures: u32,
}

impl Retry {
    pub const fn new(first: Duration, most: Duration) -> Self {
        Self { first, most, failures: 0 }
    }

    /// For calls to the API server.
    pub const fn uplink() -> Self {
        Self::new(Duration::from_millis(50), Duration::from_secs(10))
    }

    pub fn next_pause(&mut self) -> Duration {
        let pause = holdfast_formats::doubled(self.first, self.failures, self.most);
        self.failures = self.failures.saturating_add(1);
        pause.mul_f32(1.0 + fastrand::f32() / 5.0)
    }

    pub async fn pause(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

/// A problem that lasts is logged when it appears or changes, not at every retry.
#[derive(Debug, Default)]
pub struct Complaint(Option<String>);

impl Complaint {
    pub fn raise(&mut self, message: String) {
        if self.0.as_ref() != Some(&message) {
            tracing::warn!("{message}");
            self.0 = Some(message);
        }
    }

    pub fn standing(&self) -> Option<String> {
        self.0.clone()
    }

    /// Returns whether there was one.
    pub fn clear(&mut self) -> bool {
        self.0.take().is_some()
    }
}
