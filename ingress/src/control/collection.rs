//! The objects of one kind, which a watch keeps current for as long as this is held.

use std::sync::{Arc, Mutex};

use holdfast_controller::api::{Api, Kind};
use holdfast_controller::part::lock;
use holdfast_controller::watch::{self, Change, Selection};
use serde_json::Value;
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use crate::objects::All;

pub struct Collection<T> {
    /// `Err` says why no whole list has come yet.
    all: Arc<Mutex<Result<All<T>, String>>>,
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
        let all = Arc::new(Mutex::new(Err::<All<T>, _>(format!("waiting for the {}", kind.plural))));
        let (own, wake) = (all.clone(), self.wake.clone());
        let on = move |change| {
            let mut all = lock(&own);
            match (change, &mut *all) {
                (Change::Listed(listed), _) => *all = Ok(Arc::new(listed.into_iter().collect())),
                (Change::Put(title, one), Ok(all)) => {
                    if Arc::make_mut(all).insert(title, Arc::clone(&one)).is_some_and(|old| old == one) {
                        return;
                    }
                }
                (Change::Deleted(title), Ok(all)) => drop(Arc::make_mut(all).remove(&title)),
                (Change::Failed { is_absent: true, .. }, Err(_)) => {
                    tracing::info!("the cluster has no {} of {}", kind.plural, kind.api_version);
                    *all = Ok(All::default());
                }
                (Change::Failed { why, .. }, Err(cause)) => return *cause = why,
                _ => return,
            }
            wake.notify_one();
        };
        let task = tokio::spawn(watch::follow(self.api.clone(), kind, selection, move |it| Arc::new(read(it)), on));
        Collection { all, task: Some(task.abort_handle()) }
    }
}

impl<T> Collection<T> {
    pub fn all(&self) -> Result<All<T>, String> {
        lock(&self.all).clone()
    }
}

/// One that is not followed, and empty.
impl<T> Default for Collection<T> {
    fn default() -> Self {
        Self { all: Arc::new(Mutex::new(Ok(All::default()))), task: None }
    }
}

impl<T> Drop for Collection<T> {
    fn drop(&mut self) {
        self.task.iter().for_each(AbortHandle::abort);
    }
}
