//! How the ingress follows the cluster's objects.

use std::sync::Arc;

use holdfast_controller::api::Kind;
use holdfast_controller::collection::{self, Tolerance, Watcher};
use holdfast_controller::watch::Selection;
use serde_json::Value;

use crate::objects::crds::SECRET;

pub type Collection<T> = collection::Collection<Arc<T>>;

pub fn follow<T: PartialEq + Send + Sync + 'static>(
    watcher: &Watcher,
    kind: Kind,
    selection: Selection,
    read: impl Fn(Value) -> T + Send + Sync + 'static,
) -> Collection<T> {
    // The shipped role is meant to be refused Secrets, and what that costs is told with each route.
    let tolerance = Tolerance { absent: true, forbidden: kind == SECRET };
    watcher.follow(kind, selection, tolerance, move |it| Arc::new(read(it)))
}
