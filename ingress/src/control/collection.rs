//! The objects of one kind, which a watch keeps current for as long as this is held.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use holdfast_controller::api::{Api, Kind};
use holdfast_controller::monitor::Unready;
use holdfast_controller::part::{Complaints, lock};
use holdfast_controller::watch::{self, Change, Failure, Selection};
use serde_json::Value;
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use crate::objects::All;
use crate::objects::crds::SECRET;

pub struct Collection<T> {
    /// `Err` says why no whole list has come yet.
    all: Arc<Mutex<Result<All<T>, Unready>>>,
    is_forbidden: Arc<AtomicBool>,
    task: Option<AbortHandle>,
}

#[derive(Clone)]
pub struct Watcher {
    pub api: Api,
    pub wake: Arc<Notify>,
}

impl Watcher {
    /// A kind whose definition is not installed has no objects.
    pub fn follow<T>(
        &self,
        kind: Kind,
        selection: Selection,
        read: impl Fn(Value) -> T + Send + Sync + 'static,
    ) -> Collection<T>
    where
        T: PartialEq + Send + Sync + 'static,
    {
        let all = Arc::new(Mutex::new(Err::<All<T>, _>(Unready::of(format!("waiting for the {}", kind.plural)))));
        let own = all.clone();
        let wake = self.wake.clone();
        let is_forbidden = Arc::<AtomicBool>::default();
        let mut complaints = Complaints::default();
        let was_forbidden = is_forbidden.clone();
        let on = move |change| {
            let refusal = match &change {
                Change::Failed { why, failure: Failure::Forbidden } => Some(why.clone()),
                _ => None,
            };
            if was_forbidden.swap(refusal.is_some(), Relaxed) != refusal.is_some() {
                wake.notify_one();
            }
            // The shipped role is meant to be refused Secrets, and what that costs is told with each route.
            complaints.set(refusal.filter(|_| kind != SECRET));
            let mut all = lock(&own);
            match (change, &mut *all) {
                (Change::Listed(listed), _) => *all = Ok(Arc::new(listed.into_iter().collect())),
                (Change::Put(title, one), Ok(all)) => {
                    if Arc::make_mut(all).insert(title, Arc::clone(&one)).is_some_and(|old| old == one) {
                        return;
                    }
                }
                (Change::Deleted(title), Ok(all)) => drop(Arc::make_mut(all).remove(&title)),
                (Change::Failed { failure: Failure::Absent, .. }, Err(_)) => {
                    tracing::info!("the cluster has no {} of {}", kind.plural, kind.api_version);
                    *all = Ok(All::default());
                }
                (Change::Failed { why, .. }, Err(cause)) => return *cause = Unready::of(why),
                _ => return,
            }
            wake.notify_one();
        };
        let task = tokio::spawn(watch::follow(self.api.clone(), kind, selection, move |it| Arc::new(read(it)), on));
        Collection { all, is_forbidden, task: Some(task.abort_handle()) }
    }
}

impl<T> Collection<T> {
    pub fn all(&self) -> Result<All<T>, Unready> {
        lock(&self.all).clone()
    }

    /// Whether that was the API server's last word.
    pub fn is_forbidden(&self) -> bool {
        self.is_forbidden.load(Relaxed)
    }
}

/// One that is not followed, and empty.
impl<T> Default for Collection<T> {
    fn default() -> Self {
        Self { all: Arc::new(Mutex::new(Ok(All::default()))), is_forbidden: Arc::default(), task: None }
    }
}

impl<T> Drop for Collection<T> {
    fn drop(&mut self) {
        self.task.iter().for_each(AbortHandle::abort);
    }
}
