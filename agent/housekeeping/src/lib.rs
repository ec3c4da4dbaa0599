//! Keeps the node from running out of memory, disk and process ids. While it has enough of each, this reads a few
//! numbers from the kernel at each period, calls nobody and writes nothing.

mod containers;
mod error;
mod eviction;
mod images;
mod limits;
mod logs;
mod signals;
mod usage;

use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::events::Events;
use holdfast_core::model::Pod;
use holdfast_core::pod::pause::Eviction;
use holdfast_core::settings::Settings;
use holdfast_cri::Runtime;
use holdfast_host::layout::Layout;
use holdfast_image::Images;
use holdfast_state::node::Facts;
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use holdfast_state::pods::PodView;
use holdfast_stats::Stats;
use holdfast_stats::counters;
use holdfast_store::Store;
use tokio::sync::watch;

pub use self::error::Error;
use self::eviction::Evictor;

const LONGEST_PERIOD: Duration = Duration::from_secs(10);
/// The grace period of a pod that must go at once.
const AT_ONCE: i64 = 1;

/// The other parts that this one uses.
pub struct Handles {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    pub layout: Layout,
    pub events: Events,
    pub store: Arc<Store>,
    pub runtime: Arc<Runtime>,
    pub pods: Arc<PodRegistry>,
    pub images: Arc<Images>,
    pub stats: Arc<Stats>,
}

/// Returns once `facts` has the first reading, so that a restart never shows as a moment without pressure.
pub async fn start(handles: &Arc<Handles>, facts: watch::Sender<Facts>) {
    let mut evictor = Evictor::new(handles.clone(), facts, images::start(handles));
    Box::pin(evictor.look()).await;
    tokio::spawn(evictor.run());
    tokio::spawn(containers::run(handles.clone()));
    if handles.settings.housekeeping.storage_limits {
        tokio::spawn(limits::run(handles.clone()));
    }
    if let Some(size) = handles.settings.housekeeping.log_size {
        tokio::spawn(logs::run(handles.clone(), size));
    }
}

fn period(handles: &Handles) -> Duration {
    handles.settings.node_status_update_frequency.min(LONGEST_PERIOD)
}

/// The pods that run and have not been told to stop.
fn unevicted(handles: &Handles) -> impl Iterator<Item = PodView> {
    handles.pods.all().into_iter().filter(|it| it.active && handles.pods.eviction(it.pod.uid()).is_none())
}

fn evict(handles: &Handles, pod: &Pod, signal: &'static str, eviction: Eviction) {
    tracing::warn!("evicting pod {}: {}", pod.title(), eviction.message);
    counters::eviction(signal);
    handles.pods.evict(pod.uid(), eviction);
}
