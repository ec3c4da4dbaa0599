//! What the node, its pods and the agent use. Every figure is read when it is asked for.

mod cadvisor;
pub mod cgroup;
pub mod counters;
mod meter;
mod metrics;
mod pod_counts;
pub mod pod_resources;
pub mod pod_usage;
pub mod process;
mod rates;
mod resource;
pub mod storage;
mod summary;
mod walk;

use std::sync::Arc;

use holdfast_apiserver::faults::Faults;
use holdfast_core::settings::Settings;
use holdfast_cri::{Error, Runtime};
use holdfast_device::Devices;
use holdfast_device::dra::Claims;
use holdfast_host::layout::Layout;
use holdfast_resources::policy::Policies;
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use holdfast_store::Store;
use holdfast_volume::Volumes;

use self::meter::Meter;
use self::rates::Rates;

const JSON: &str = "application/json";
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

/// What the figures are read from.
pub struct Stats {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    pub store: Arc<Store>,
    pub layout: Layout,
    pub faults: Arc<Faults>,
    pub runtime: Arc<Runtime>,
    pub pods: Arc<PodRegistry>,
    pub volumes: Arc<Volumes>,
    pub devices: Devices,
    pub claims: Arc<Claims>,
    pub policies: Arc<Policies>,
    pub meter: Meter,
    pub rates: Rates,
}

/// The content type and body for a path, or `None` where the path is not one of the figures'.
pub async fn answer(stats: &Arc<Stats>, path: &str, query: &str) -> Option<Result<(&'static str, Vec<u8>), Error>> {
    // Boxed, so that a connection does not hold room for these while it does something else.
    let page = match path.strip_suffix('/').unwrap_or(path) {
        "/stats/summary" => return Some(Box::pin(summary::answer(stats, query)).await.map(|body| (JSON, body))),
        "/metrics" => Box::pin(metrics::page(stats)).await,
        "/metrics/resource" => Box::pin(resource::page(stats)).await,
        "/metrics/cadvisor" => Box::pin(cadvisor::page(stats)).await,
        "/metrics/probes" => Ok(counters::probes_page(stats)),
        _ => return None,
    };
    Some(page.map(|page| (PROMETHEUS, page.into_bytes())))
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}
