//! The objects of one kind, which a watch keeps current for as long as this is held.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use holdfast_kube::{Api, Object, Selection};
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use crate::monitor::Unready;
use crate::part::{Complaints, lock};
use crate::watch::{self, Change, Failure};

/// By [`title`](holdfast_kube::title). A reader keeps one moment's objects for as long as it likes.
pub type Snapshot<T> = Arc<BTreeMap<String, T>>;

/// What a collection holds of one object.
pub trait Item: Clone + Send + Sync + 'static {
    /// What to hold in place of `old`, and whether a reader must hear of that. `None` leaves things as they are.
    fn after(self, old: Option<&Self>, by: Arrival) -> Option<(Self, bool)>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Arrival {
    List,
    Watch,
    /// As the answer to our own write, which may come before the watch tells of it, or long after.
    Write,
}

/// What the API server may refuse with no complaint.
#[derive(Clone, Copy, Default)]
pub struct Tolerance {
    /// A kind whose definition is not installed has no objects.
    pub absent: bool,
    pub forbidden: bool,
}

/// Starts collections that all wake one reader.
#[derive(Clone)]
pub struct Watcher {
    pub api: Api,
    pub wake: Arc<Notify>,
}

pub struct Collection<T> {
    shared: Arc<Shared<T>>,
    task: Option<AbortHandle>,
}

struct Shared<T> {
    /// `Err` says why no whole list has come yet.
    all: Mutex<Result<Snapshot<T>, Unready>>,
    is_forbidden: AtomicBool,
    wake: Arc<Notify>,
}

impl<T: PartialEq + Send + Sync + 'static> Item for Arc<T> {
    fn after(self, old: Option<&Self>, _: Arrival) -> Option<(Self, bool)> {
        let is_news = old != Some(&self);
        Some((self, is_news))
    }
}

impl Watcher {
    pub fn follow<K: Object, T: Item>(
        &self,
        selection: Selection,
        tolerance: Tolerance,
        read: impl Fn(K) -> T + Send + Sync + 'static,
    ) -> Collection<T> {
        let all = Mutex::new(Err(Unready::of(format!("waiting for the {}", K::plural(&())))));
        let shared = Arc::new(Shared { all, is_forbidden: AtomicBool::new(false), wake: self.wake.clone() });
        let own = shared.clone();
        let mut complaints = Complaints::default();
        let on = move |change| {
            let is_forbidden = matches!(change, Change::Failed { failure: Failure::Forbidden, .. });
            if own.is_forbidden.swap(is_forbidden, Relaxed) != is_forbidden {
                own.wake.notify_one();
            }
            let mut complaint = None;
            match change {
                Change::Listed(listed) => own.relist(listed),
                Change::Put(title, one) => own.put(title, one, Arrival::Watch),
                Change::Deleted(title) => own.change(|all| all.remove(&title).is_some()),
                Change::Failed { why, failure } => complaint = own.fail::<K>(tolerance, failure, why),
            }
            complaints.set(complaint);
        };
        let task = tokio::spawn(watch::follow(self.api.clone(), selection, read, on));
        Collection { shared, task: Some(task.abort_handle()) }
    }
}

impl<T: Item> Shared<T> {
    fn relist(&self, listed: Vec<(String, T)>) {
        let mut all = lock(&self.all);
        let old = all.clone().unwrap_or_default();
        let held = |(title, one): (String, T)| Some((title.clone(), one.after(old.get(&title), Arrival::List)?.0));
        *all = Ok(Arc::new(listed.into_iter().filter_map(held).collect()));
        self.wake.notify_one();
    }

    fn put(&self, title: String, one: T, by: Arrival) {
        self.change(|all| {
            let Some((one, is_news)) = one.after(all.get(&title), by) else { return false };
            all.insert(title, one);
            is_news
        });
    }

    /// `change` says whether it has made news.
    fn change(&self, change: impl FnOnce(&mut BTreeMap<String, T>) -> bool) {
        if lock(&self.all).as_mut().is_ok_and(|all| change(Arc::make_mut(all))) {
            self.wake.notify_one();
        }
    }

    /// Returns what an operator must hear. The objects of an earlier list stay.
    fn fail<K: Object>(&self, tolerance: Tolerance, failure: Failure, why: String) -> Option<String> {
        let is_unlisted = lock(&self.all).is_err();
        if is_unlisted && failure == Failure::Absent && tolerance.absent {
            tracing::info!("the cluster has no {} of {}", K::plural(&()), K::api_version(&()));
            self.relist(Vec::new());
        } else if is_unlisted {
            *lock(&self.all) = Err(Unready::of(&why));
        }
        match failure {
            Failure::Absent if !tolerance.absent => {
                Some(format!("the cluster lacks the definition of {}; the command crds prints it", K::kind(&())))
            }
            Failure::Forbidden if !tolerance.forbidden => Some(why),
            _ => None,
        }
    }
}

impl<T: Item> Collection<T> {
    pub fn all(&self) -> Result<Snapshot<T>, Unready> {
        lock(&self.shared.all).clone()
    }

    /// Whether that was the API server's last word.
    pub fn is_forbidden(&self) -> bool {
        self.shared.is_forbidden.load(Relaxed)
    }

    /// Takes in the answer to a write, ahead of the watch.
    pub fn note(&self, title: String, one: T) {
        self.shared.put(title, one, Arrival::Write);
    }
}

/// One that is not followed, and empty.
impl<T> Default for Collection<T> {
    fn default() -> Self {
        let all = Mutex::new(Ok(Snapshot::default()));
        Self {
            shared: Arc::new(Shared { all, is_forbidden: AtomicBool::new(false), wake: Arc::default() }),
            task: None,
        }
    }
}

impl<T> Drop for Collection<T> {
    fn drop(&mut self) {
        self.task.iter().for_each(AbortHandle::abort);
    }
}
