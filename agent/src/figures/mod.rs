//! What the node, its pods and the agent use. Every figure is read when it is asked for.

mod cadvisor;
pub mod census;
pub mod cgroup;
pub mod counters;
mod meter;
mod metrics;
pub mod pod_resources;
pub mod process;
mod rates;
mod resource;
pub mod storage;
mod summary;
mod walk;

use std::sync::Arc;

use self::meter::Meter;
use self::rates::Rates;
use crate::agent::Agent;

const JSON: &str = "application/json";
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

/// What one request leaves for the next.
#[derive(Default)]
pub struct Figures {
    pub meter: Meter,
    rates: Rates,
}

/// The content type and body for a path, or `None` where the path is not one of the figures'.
pub async fn answer(agent: &Arc<Agent>, path: &str, query: &str) -> Option<Result<(&'static str, Vec<u8>), String>> {
    // Boxed, so that a connection does not hold room for these while it does something else.
    let page = match path.strip_suffix('/').unwrap_or(path) {
        "/stats/summary" => return Some(Box::pin(summary::answer(agent, query)).await.map(|body| (JSON, body))),
        "/metrics" => Box::pin(metrics::page(agent)).await,
        "/metrics/resource" => Box::pin(resource::page(agent)).await,
        "/metrics/cadvisor" => Box::pin(cadvisor::page(agent)).await,
        "/metrics/probes" => Ok(counters::probes_page(agent)),
        _ => return None,
    };
    Some(page.map(|page| (PROMETHEUS, page.into_bytes())))
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}
