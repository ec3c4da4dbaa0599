//! Flow control. Nothing queues.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use holdfast_controller::part::lock;
use holdfast_formats::Invalid;
use serde::Deserialize;

use super::config::require;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Schema {
    pub name: String,
    exempt: Option<Exempt>,
    max_requests_inflight: Option<InFlight>,
    token_bucket: Option<Bucket>,
    strategy: Strategy,
    global_max_requests_inflight: Option<InFlight>,
    global_token_bucket: Option<Bucket>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Exempt {}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct InFlight {
    max: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Bucket {
    pub qps: f64,
    pub burst: f64,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Strategy {
    #[default]
    #[serde(alias = "")]
    Local,
    GlobalAllocate,
    GlobalCount,
}

#[derive(Debug, PartialEq)]
pub enum Limit {
    None,
    InFlight(u32),
    Rate(Bucket),
}

/// What has been used. It outlasts a change of the limit.
#[derive(Default)]
pub struct Meter {
    pub in_flight: AtomicU32,
    /// The tokens that were left at the last request.
    tokens: Mutex<Option<(f64, Instant)>>,
}

/// A request's place, until its answer ends.
pub struct Permit(Arc<Meter>);

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.in_flight.fetch_sub(1, Relaxed);
    }
}

impl Schema {
    pub fn check(&self, field: &str) -> Result<(), Invalid> {
        let count = self.max_requests_inflight;
        let bucket = self.token_bucket;
        let at = |name| format!("{field}.{name}");
        require(!self.name.is_empty(), &at("name"), "it is required")?;
        let kinds = [self.exempt.is_some(), count.is_some(), bucket.is_some()].into_iter().filter(|it| *it).count();
        require(kinds == 1, field, "expected exactly one of exempt: {}, maxRequestsInflight and tokenBucket")?;
        for (name, bucket) in [("tokenBucket", bucket), ("globalTokenBucket", self.global_token_bucket)] {
            require(
                bucket.is_none_or(|it| it.qps > 0.0 && it.burst >= it.qps.max(1.0)),
                &at(name),
                "qps must be above 0, and burst at least that and 1",
            )?;
        }
        let is_wider = self.global_max_requests_inflight.is_none_or(|all| count.is_some_and(|own| all.max >= own.max));
        require(is_wider, &at("globalMaxRequestsInflight"), "it needs a maxRequestsInflight that is no larger")?;
        let is_wider = self
            .global_token_bucket
            .is_none_or(|all| bucket.is_some_and(|own| all.qps >= own.qps && all.burst >= own.burst));
        require(is_wider, &at("globalTokenBucket"), "it needs a tokenBucket that is no larger")
    }

    /// This replica's limit. `replicas` is 0 where they cannot be counted.
    pub fn limit(&self, replicas: u32) -> Limit {
        let is_shared = replicas > 0 && self.strategy != Strategy::Local;
        let share = |all: Bucket| Bucket {
            qps: all.qps / f64::from(replicas),
            burst: (all.burst / f64::from(replicas)).max(1.0),
        };
        let count =
            self.global_max_requests_inflight.filter(|_| is_shared).map(|all| (all.max / replicas).max(all.max.min(1)));
        let bucket = self.global_token_bucket.filter(|_| is_shared).map(share).or(self.token_bucket);
        count
            .or(self.max_requests_inflight.map(|it| it.max))
            .map(Limit::InFlight)
            .or(bucket.map(Limit::Rate))
            .unwrap_or(Limit::None)
    }
}

impl Meter {
    pub fn admit(self: &Arc<Self>, limit: &Limit, now: Instant) -> Option<Permit> {
        if let Limit::Rate(Bucket { qps, burst }) = *limit {
            let mut tokens = lock(&self.tokens);
            let left = tokens
                .map_or(burst, |(left, at)| left + qps * now.saturating_duration_since(at).as_secs_f64())
                .min(burst);
            (left >= 1.0).then(|| *tokens = Some((left - 1.0, now)))?;
        }
        let most = if let Limit::InFlight(most) = limit { *most } else { u32::MAX };
        // A permit that is dropped at once gives its place back.
        let before = self.in_flight.fetch_add(1, Relaxed);
        let permit = Permit(self.clone());
        (before < most).then_some(permit)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;

    #[test]
    fn a_bucket_gives_its_burst_and_then_its_rate() {
        let meter = Arc::<Meter>::default();
        let limit = Limit::Rate(Bucket { qps: 5.0, burst: 10.0 });
        let began = Instant::now();
        let taken = |millis| (0..99).filter_map(|_| meter.admit(&limit, began + Duration::from_millis(millis))).count();
        assert_eq!([0, 100, 210, 1210, 60_000].map(taken), [10, 0, 1, 5, 10]);
    }

    #[test]
    fn a_global_limit_is_divided_and_the_local_one_stands_in() {
        let schema = |strategy| {
            let fields = json!({"strategy": strategy, "maxRequestsInflight": {"max": 2}, "globalMaxRequestsInflight": {"max": 10}});
            Schema::deserialize(fields).unwrap()
        };
        assert_eq!([0, 1, 3, 20].map(|it| schema("globalCount").limit(it)), [2, 10, 3, 1].map(Limit::InFlight));
        assert_eq!(schema("local").limit(1), Limit::InFlight(2));
    }
}
