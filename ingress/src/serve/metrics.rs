//! Requests by host.

use std::time::Duration;

use holdfast_controller::part::lock;
use holdfast_formats::exposition::{Histogram, Page};
use http::StatusCode;

use super::Routing;

const CLASSES: [&str; 5] = ["1xx", "2xx", "3xx", "4xx", "5xx"];
const BOUNDS: [f64; 6] = [0.005, 0.025, 0.1, 0.5, 2.5, 10.0];

/// Nothing, until the first request.
#[derive(Default)]
pub struct Metrics(Option<Box<([u64; 5], Histogram)>>);

impl Metrics {
    pub fn add(&mut self, status: StatusCode, took: Duration) {
        let (answers, waits) = &mut **self.0.get_or_insert_with(|| Box::new(([0; 5], Histogram::new(&BOUNDS))));
        answers[usize::from(status.as_u16() / 100).clamp(1, 5) - 1] += 1;
        waits.add(took.as_secs_f64());
    }
}

impl Routing {
    pub fn metrics(&self, page: &mut Page) {
        let all = Vec::from_iter(self.metrics.iter().filter_map(|(host, it)| Some((host, lock(it).0.clone()?))));
        page.family("holdfast_ingress_requests_total", "counter", "Requests for a known host, by their answer.");
        for (host, metrics) in &all {
            CLASSES.iter().zip(metrics.0).for_each(|(class, count)| {
                page.sample(&[("code", class), ("host", host)], (count > 0).then_some(count))
            });
        }
        page.family("holdfast_ingress_answer_seconds", "histogram", "The time until an answer begins.");
        all.iter().for_each(|(host, metrics)| page.histogram(&[("host", host)], &metrics.1));
    }
}
