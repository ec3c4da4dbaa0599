//! Says when a folder may have changed. What changed is for the caller to find out by reading it.
//!
//! All watches share one inotify instance and its thread. After each change the folders are
//! surveyed and watched afresh, so a new, replaced or nested folder needs no case of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use notify::event::{AccessKind, AccessMode};
use notify::{ErrorKind, Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{Instant, timeout_at};

/// Saving a file is several events, which should be one change.
const SETTLE: Duration = Duration::from_millis(10);
/// How often a change is assumed while inotify cannot be used.
const BLIND_PERIOD: Duration = Duration::from_secs(10);

static KERNEL: Mutex<Kernel> = Mutex::new(Kernel { watcher: None, users: BTreeMap::new() });
/// Apart from `KERNEL`, whose holder waits for the very thread that reads this.
static LISTENERS: Mutex<Vec<Weak<Listener>>> = Mutex::new(Vec::new());

/// Watches folders, whether or not they exist. A path may also be a single file.
pub struct FolderWatch {
    subscription: Arc<Subscription>,
    /// When to assume a change; set only while inotify cannot be used.
    blind_until: Option<Instant>,
    /// A change that was seen and not yet reported. It is kept here to survive a cancelled call.
    renewal: Option<JoinHandle<bool>>,
}

impl FolderWatch {
    /// Starts watching before it returns, so read the folders afterwards.
    pub fn new(folders: &[PathBuf], recursive: bool) -> Self {
        let listener = Arc::<Listener>::default();
        let mut listeners = lock(&LISTENERS);
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(Arc::downgrade(&listener));
        drop(listeners);
        let folders = folders.iter().map(|folder| std::path::absolute(folder).unwrap_or(folder.clone())).collect();
        let subscription = Arc::new(Subscription { folders, recursive, listener, warned: AtomicBool::new(false) });
        let blind_until = (!subscription.renew()).then(|| Instant::now() + BLIND_PERIOD);
        Self { subscription, blind_until, renewal: None }
    }

    /// Returns once anything may have changed since the last return, or since `new`. Cancel-safe.
    pub async fn changed(&mut self) {
        let renewal = match &mut self.renewal {
            Some(renewal) => renewal,
            none => {
                let event = self.subscription.listener.woken.notified();
                match self.blind_until {
                    Some(deadline) => timeout_at(deadline, event).await.unwrap_or_default(),
                    None => event.await,
                }
                let subscription = self.subscription.clone();
                none.insert(spawn_blocking(move || {
                    std::thread::sleep(SETTLE);
                    subscription.listener.woken.notified().now_or_never();
                    subscription.renew()
                }))
            }
        };
        let watching = renewal.await.unwrap_or(false);
        self.renewal = None;
        self.blind_until = (!watching).then(|| Instant::now() + BLIND_PERIOD);
    }

    /// The files that were deleted since the last call, though they may be back. The first call begins the noting.
    pub fn take_deleted(&self) -> BTreeSet<PathBuf> {
        lock(&self.subscription.listener.deleted).replace(BTreeSet::new()).unwrap_or_default()
    }
}

/// The part of a watch that the inotify thread sees.
#[derive(Default)]
struct Listener {
    interest: Mutex<Interest>,
    woken: Notify,
    deleted: Mutex<Option<BTreeSet<PathBuf>>>,
}

struct Subscription {
    folders: Vec<PathBuf>,
    recursive: bool,
    listener: Arc<Listener>,
    warned: AtomicBool,
}

impl Subscription {
    /// Watches what is there now. False if some of it cannot be watched.
    fn renew(&self) -> bool {
        let interest = Interest::survey(&self.folders, self.recursive);
        let before = std::mem::replace(&mut *lock(&self.listener.interest), interest.clone());
        let outcome = lock(&KERNEL).exchange(&before.watched(), &interest.watched());
        // A folder made between the survey and its parent's watch raised no event.
        if Interest::survey(&self.folders, self.recursive) != interest {
            self.listener.woken.notify_one();
        }
        if let Err(error) = &outcome
            && !self.warned.swap(true, Ordering::Relaxed)
        {
            tracing::warn!("cannot watch {:?}, so looking every {BLIND_PERIOD:?} instead: {error}", self.folders);
        }
        outcome.is_ok()
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let before = std::mem::take(&mut *lock(&self.listener.interest));
        let _ = lock(&KERNEL).exchange(&before.watched(), &BTreeSet::new());
    }
}

/// The paths whose events matter. Their folders hold no links, as inotify knows a folder by one name only.
#[derive(Clone, Default, PartialEq)]
struct Interest {
    /// Folders in which every name matters.
    folders: BTreeSet<PathBuf>,
    /// Single names, which need not exist.
    names: BTreeSet<PathBuf>,
}

impl Interest {
    fn survey(roots: &[PathBuf], recursive: bool) -> Self {
        let mut interest = Self::default();
        roots.iter().for_each(|root| interest.add_name(root));
        let mut unread: Vec<_> = roots.iter().filter_map(|root| root.canonicalize().ok()).collect();
        while let Some(folder) = unread.pop() {
            if !folder.is_dir() || !interest.folders.insert(folder.clone()) {
                continue;
            }
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                match entry.file_type() {
                    Ok(kind) if kind.is_symlink() => interest.add_name(&entry.path()),
                    Ok(kind) if kind.is_dir() && recursive => unread.push(entry.path()),
                    _ => {}
                }
            }
        }
        interest
    }

    /// Adds `path`, or the first missing step towards it, and the same for where its links lead.
    /// A folder is watched from its parent too, as its own watch hears of its removal only once
    /// the last socket that was bound in it is closed.
    fn add_name(&mut self, path: &Path) {
        let nearest = |path: &Path| {
            path.ancestors().find_map(|step| {
                let parent = step.parent()?.canonicalize().ok().filter(|parent| parent.is_dir())?;
                Some(parent.join(step.file_name()?))
            })
        };
        let mut next = nearest(path);
        while let Some(name) = next.filter(|name| !self.names.contains(name)) {
            next = fs::read_link(&name).ok().and_then(|target| nearest(&name.parent()?.join(target)));
            self.names.insert(name);
        }
    }

    fn watched(&self) -> BTreeSet<&Path> {
        self.folders.iter().map(PathBuf::as_path).chain(self.names.iter().filter_map(|name| name.parent())).collect()
    }

    fn covers(&self, path: &Path) -> bool {
        path.parent().is_some_and(|parent| self.folders.contains(parent))
            || self.names.iter().chain(&self.folders).any(|ours| ours.starts_with(path))
    }
}

struct Kernel {
    watcher: Option<RecommendedWatcher>,
    /// How many subscriptions need each folder.
    users: BTreeMap<PathBuf, usize>,
}

impl Kernel {
    fn exchange(&mut self, before: &BTreeSet<&Path>, after: &BTreeSet<&Path>) -> notify::Result<()> {
        for &folder in after.difference(before) {
            *self.users.entry(folder.to_owned()).or_default() += 1;
        }
        for &folder in before.difference(after) {
            if let Some(users) = self.users.get_mut(folder).filter(|users| **users > 1) {
                *users -= 1;
            } else if let (Some(_), Some(watcher)) = (self.users.remove(folder), &mut self.watcher) {
                // A removed folder has lost its watch already.
                let _ = watcher.unwatch(folder);
            }
        }
        let watcher = match &mut self.watcher {
            Some(watcher) => watcher,
            none => none.insert(notify::recommended_watcher(deliver)?),
        };
        let mut outcome = Ok(());
        // Old names too: another folder may have taken the name.
        for folder in after {
            match watcher.watch(folder, RecursiveMode::NonRecursive) {
                Err(error) if !matches!(error.kind, ErrorKind::PathNotFound) && folder.exists() => outcome = Err(error),
                _ => {}
            }
        }
        outcome
    }
}

/// Runs on the inotify thread. After an error or an overflow, anything may have changed.
fn deliver(event: notify::Result<Event>) {
    let event = event.ok().filter(|event| !event.need_rescan());
    if let Some(Event { kind: EventKind::Access(access), .. }) = event
        && access != AccessKind::Close(AccessMode::Write)
    {
        return;
    }
    for listener in lock(&LISTENERS).iter().filter_map(Weak::upgrade) {
        if event.as_ref().is_none_or(|event| event.paths.iter().any(|path| lock(&listener.interest).covers(path))) {
            if let Some(Event { kind: EventKind::Remove(_), paths, .. }) = &event
                && let Some(deleted) = &mut *lock(&listener.deleted)
            {
                deleted.extend(paths.iter().cloned());
            }
            listener.woken.notify_one();
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use tokio::time::timeout;

    use super::*;

    /// An overflow wakes every watch, so it must not meet a test that expects silence.
    static ALONE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

    async fn quiet(watch: &mut FolderWatch) -> bool {
        timeout(Duration::from_millis(100), watch.changed()).await.is_err() && watch.renewal.is_none()
    }

    /// Expects a change from inotify, and takes its echoes so that they cannot pass for the next.
    async fn sees(watch: &mut FolderWatch) {
        assert_eq!(watch.blind_until, None);
        timeout(Duration::from_secs(30), watch.changed()).await.expect("a change");
        while !quiet(watch).await {}
    }

    #[tokio::test]
    async fn a_folder_is_followed_before_it_exists_and_after_it_is_replaced() {
        let top = tempfile::tempdir().unwrap();
        let folder = top.path().join("a/b");
        let mut watch = FolderWatch::new(std::slice::from_ref(&folder), true);
        for _ in 0..2 {
            fs::create_dir_all(folder.join("nested")).unwrap();
            sees(&mut watch).await;
            fs::write(folder.join("nested/file"), "").unwrap();
            sees(&mut watch).await;
            fs::remove_dir_all(top.path().join("a")).unwrap();
        }
    }

    #[tokio::test]
    async fn reads_neighbours_and_subfolders_are_no_change_but_an_overflow_is() {
        let _alone = ALONE.lock().await;
        let top = tempfile::tempdir().unwrap();
        let folder = top.path().join("folder");
        fs::create_dir_all(folder.join("nested")).unwrap();
        fs::write(folder.join("file"), "text").unwrap();
        let mut watch = FolderWatch::new(std::slice::from_ref(&folder), false);
        fs::read(folder.join("file")).unwrap();
        fs::write(top.path().join("neighbour"), "").unwrap();
        fs::write(folder.join("nested/file"), "").unwrap();
        assert!(quiet(&mut watch).await);
        deliver(Ok(Event::new(EventKind::Other).set_flag(notify::event::Flag::Rescan)));
        sees(&mut watch).await;
    }

    #[tokio::test]
    async fn a_change_survives_cancelled_calls_and_the_end_of_another_watch() {
        let _alone = ALONE.lock().await;
        let top = tempfile::tempdir().unwrap();
        let folders = [top.path().join(".")];
        let mut watch = FolderWatch::new(&folders, false);
        drop(FolderWatch::new(&folders, false));
        fs::write(top.path().join("file"), "").unwrap();
        let impatient = async { while timeout(Duration::from_millis(1), watch.changed()).await.is_err() {} };
        timeout(Duration::from_secs(30), impatient).await.expect("a change");
    }

    #[tokio::test]
    async fn a_link_is_followed_to_its_target() {
        let _alone = ALONE.lock().await;
        let top = tempfile::tempdir().unwrap();
        let at = |name| top.path().join(name);
        fs::create_dir(at("real")).unwrap();
        symlink("real", at("folder")).unwrap();
        symlink("../target", at("real/link")).unwrap();
        symlink("loop", at("real/loop")).unwrap();
        let mut watch = FolderWatch::new(&[at("folder")], false);
        for file in ["target", "target", "real/file"] {
            fs::write(at(file), "text").unwrap();
            sees(&mut watch).await;
        }
    }

    #[tokio::test]
    async fn a_blind_watch_reports_a_change_at_its_deadline_and_tries_inotify_again() {
        let top = tempfile::tempdir().unwrap();
        let mut watch = FolderWatch::new(&[top.path().to_owned()], false);
        watch.blind_until = Some(Instant::now());
        timeout(Duration::from_secs(30), watch.changed()).await.expect("a change");
        assert_eq!(watch.blind_until, None);
    }
}
