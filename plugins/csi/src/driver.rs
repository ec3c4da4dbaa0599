//! What every call shares. The operations block, and are in `volumes`, `snapshots` and `node`.

use std::sync::Arc;

use holdfast_proto::csi::Topology;
use tonic::Code;

use crate::error::{Result, fail};
use crate::pool::Pool;
use crate::terms::Format;

pub struct Driver {
    pub name: String,
    pub node: String,
    pub pool: Pool,
    pub default_format: Format,
    /// The largest inline volume. Whoever may make a pod may make one.
    pub inline_limit: u64,
}

pub fn topology_key(driver: &str) -> String {
    format!("{driver}/node")
}

pub fn topology(driver: &str, node: &str) -> Topology {
    Topology { segments: [(topology_key(driver), node.into())].into() }
}

impl Driver {
    pub fn topology(&self) -> Topology {
        topology(&self.name, &self.node)
    }

    /// Whether a place is on this node. Other drivers' keys say nothing of that.
    pub fn is_at(&self, place: &Topology) -> bool {
        self.topology().segments.iter().all(|(key, own)| place.segments.get(key).is_none_or(|it| it == own))
    }

    /// Runs an operation on a thread. It goes on to its end even if the caller gives up.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let driver = self.clone();
        let done = tokio::task::spawn_blocking(move || work(&driver)).await;
        done.unwrap_or_else(|error| fail(Code::Internal, error.to_string()))
    }
}
