//! The gateway's readiness and metrics.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use holdfast_controller::monitor::{Subject, Unready};
use holdfast_controller::part::lock;
use holdfast_formats::exposition::{Histogram, Page};
use http::StatusCode;

use super::Gateway;

const VERBS: [&str; 8] = ["get", "list", "watch", "create", "update", "patch", "delete", "deletecollection"];
const BOUNDS: [f64; 8] = [0.001, 0.005, 0.025, 0.1, 0.5, 1.0, 5.0, 30.0];

/// Of one cluster.
pub struct Metrics {
    answers: BTreeMap<(&'static str, StatusCode), u64>,
    waits: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        Self { answers: BTreeMap::new(), waits: Histogram::new(&BOUNDS) }
    }
}

impl Metrics {
    pub fn add(&mut self, verb: &str, status: StatusCode, took: Duration) {
        *self.answers.entry((VERBS.into_iter().find(|it| *it == verb).unwrap_or("other"), status)).or_default() += 1;
        self.waits.add(took.as_secs_f64());
    }
}

impl Subject for Gateway {
    fn ready(&self) -> Result<(), Unready> {
        if self.stop.is_asked() { Err("stopping".into()) } else { lock(&self.clusters).clone().map(drop) }
    }

    fn metrics(&self, page: &mut Page) {
        for (name, help, value) in [
            ("holdfast_gateway_connections", "Callers' connections.", self.front.connections() as u32),
            (
                "holdfast_gateway_replicas",
                "The replicas that share global limits; 0 while local ones apply.",
                self.replicas.load(Relaxed),
            ),
            ("holdfast_gateway_refused_configurations", "Changes that are not in force.", self.refused.load(Relaxed)),
        ] {
            page.family(name, "gauge", help).sample(&[], Some(value));
        }
        let all = &self.clusters().all;
        page.family("holdfast_gateway_requests_total", "counter", "Requests, by their answer.");
        for (name, cluster) in all {
            for ((verb, status), count) in &lock(&cluster.metrics).answers {
                page.sample(&[("cluster", name), ("code", status.as_str()), ("verb", verb)], Some(count));
            }
        }
        page.family("holdfast_gateway_answer_seconds", "histogram", "The time until an answer begins.");
        all.iter().for_each(|(name, it)| page.histogram(&[("cluster", name)], &lock(&it.metrics).waits));
        page.family("holdfast_gateway_in_flight", "gauge", "Requests whose answer has not ended.");
        for (name, cluster) in all {
            for (schema, meter) in cluster.config.spec.flow_control.flow_control_schemas.iter().zip(&cluster.meters) {
                page.sample(&[("cluster", name), ("schema", &schema.name)], Some(meter.in_flight.load(Relaxed)));
            }
        }
        let servers = Vec::from_iter(
            all.iter().flat_map(|(name, it)| it.servers.iter().map(move |it| (name, it.url.to_string(), it))),
        );
        page.family("holdfast_gateway_server_healthy", "gauge", "Whether a server passed its last check.");
        servers.iter().for_each(|(name, url, it)| {
            page.sample(&[("cluster", name), ("server", url)], Some(u8::from(it.is_healthy())))
        });
        page.family("holdfast_gateway_server_connections", "gauge", "HTTP/2 connections to a server.");
        servers.iter().for_each(|(name, url, it)| {
            page.sample(&[("cluster", name), ("server", url)], Some(it.pool.shared_connections()))
        });
    }
}
