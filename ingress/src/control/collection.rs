//! How the ingress follows the cluster's objects.

use std::sync::Arc;

use holdfast_controller::collection::{self, Tolerance, Watcher};
use holdfast_kube::{Object, Selection, kind};
use k8s_openapi::api::core::v1::Secret;

pub type Collection<T> = collection::Collection<Arc<T>>;

pub fn follow<K: Object, T: PartialEq + Send + Sync + 'static>(
    watcher: &Watcher,
    selection: Selection,
    read: fn(K) -> T,
) -> Collection<T> {
    // The shipped role is meant to be refused Secrets, and what that costs is told with each route.
    let tolerance = Tolerance { absent: true, forbidden: kind::<K>() == kind::<Secret>() };
    watcher.follow(selection, tolerance, move |it| Arc::new(read(it)))
}
