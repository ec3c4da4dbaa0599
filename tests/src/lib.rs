//! A real cluster in namespaces, for the suites, the demonstration and the benchmark. See `docs/internals/testing.md`.

// A panic is how a test fails, and all of this crate runs as part of one.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

pub mod addons;
pub mod api;
pub mod cgroup;
pub mod chaos;
pub mod cluster;
pub mod doubles;
pub mod fleet;
pub mod image;
pub mod kubeadm;
pub mod node;
pub mod objects;
pub mod parts;
pub mod plane;
pub mod runner;
pub mod scope;
pub mod shell;
pub mod world;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// What nearly every suite uses.
pub mod prelude {
    pub use serde_json::{Value, json};

    pub use crate::api::{items, path_of, text};
    pub use crate::image::{BUSYBOX, Image};
    pub use crate::node::{MANIFESTS, Node, NodeSpec};
    pub use crate::objects::*;
    pub use crate::parts::{Agent, Runtime, Shim};
    pub use crate::scope::Scope;
    pub use crate::shell::{find, find_within, quote, sh, throughout, until};
    pub use crate::suite;
}

/// One test's failure must not fail the others that share a node with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs one asynchronous call from blocking code.
pub fn block_on<T>(call: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(call)
}

/// Connects to a gRPC server on a unix socket.
pub async fn dial(socket: &std::path::Path) -> Result<tonic::transport::Channel, tonic::Status> {
    let endpoint = tonic::transport::Endpoint::new(format!("unix://{}", socket.display())).unwrap();
    endpoint.timeout(shell::PATIENCE).connect().await.map_err(|error| tonic::Status::unavailable(error.to_string()))
}
