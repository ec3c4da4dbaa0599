//! Keeps the node from running out of memory, disk and process ids. While it has enough of each, this reads a few
//! numbers from the kernel at each period, calls nobody and writes nothing.

mod containers;
mod eviction;
mod images;
mod limits;
mod logs;
mod supplies;
mod usage;

use std::sync::Arc;
use std::time::Duration;

use holdfast_core::model::Pod;
use tokio::sync::watch;

use self::eviction::Evictor;
use crate::agent::Agent;
use crate::figures::counters;
use crate::node::Facts;
use crate::pod::board::{Eviction, Post};

const LONGEST_PERIOD: Duration = Duration::from_secs(10);
/// The grace period of a pod that must go at once.
const AT_ONCE: i64 = 1;

/// Returns once `facts` has the first reading, so that a restart never shows as a moment without pressure.
pub async fn start(agent: &Arc<Agent>, facts: watch::Sender<Facts>) {
    let mut evictor = Evictor::new(agent.clone(), facts, images::start(agent));
    Box::pin(evictor.look()).await;
    tokio::spawn(evictor.run());
    tokio::spawn(containers::run(agent.clone()));
    if agent.settings.housekeeping.storage_limits {
        tokio::spawn(limits::run(agent.clone()));
    }
    if let Some(size) = agent.settings.housekeeping.log_size {
        tokio::spawn(logs::run(agent.clone(), size));
    }
}

fn period(agent: &Agent) -> Duration {
    agent.settings.node_status_update_frequency.min(LONGEST_PERIOD)
}

/// The pods that run and have not been told to stop.
fn unevicted(agent: &Agent) -> impl Iterator<Item = Post> {
    agent.board.all().into_iter().filter(|it| it.active && agent.board.eviction(it.pod.uid()).is_none())
}

fn evict(agent: &Agent, pod: &Pod, signal: &'static str, eviction: Eviction) {
    tracing::warn!("evicting pod {}: {}", pod.title(), eviction.message);
    counters::eviction(signal);
    agent.board.evict(pod.uid(), eviction);
}
