//! The settings of eviction, image collection and log rotation.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_formats::quantity::Quantity;
use holdfast_formats::{Invalid, duration, invalid};
use serde::Deserialize;

use super::Error;
use super::layers::Values;
use crate::housekeeping::images::ImagePolicy;
use crate::housekeeping::pressure::{Amount, Signal, Threshold};

/// The kubelet takes these and then goes by the filesystem that holds the containers.
const FOLLOWERS: [&str; 2] = ["containerfs.available", "containerfs.inodesFree"];
const LEAST_LOG_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Housekeeping {
    pub thresholds: Vec<Threshold>,
    /// How long a condition outlasts its cause.
    pub transition: Duration,
    /// The most that a pod gets to stop under a soft threshold. `None` leaves it its own.
    pub soft_grace_seconds: Option<i64>,
    /// Whether the hard thresholds come off the allocatable.
    pub margins: bool,
    /// Whether ephemeral storage is offered, and its limits held.
    pub storage_limits: bool,
    pub images: ImagePolicy,
    /// `None` rotates nothing.
    pub log_size: Option<u64>,
    pub log_files: usize,
    pub log_interval: Duration,
}

impl Housekeeping {
    /// How much of `total` the hard threshold on this signal keeps from pods.
    pub fn margin(&self, signal: Signal, total: i64) -> i64 {
        let hard = self.thresholds.iter().find(|it| self.margins && it.signal == signal && it.grace.is_none());
        hard.map_or(0, |it| it.least.of(total))
    }
}

pub(super) fn read(values: &Values) -> Result<Housekeeping, Error> {
    let period = |key| duration::parse(values.text(key)).unwrap_or_default();
    let number = |key| values.get(key).as_i64().unwrap_or_default();
    let need = |holds: bool, key, cause: &str| if holds { Ok(()) } else { Err(Error::new(values.place(key), cause)) };
    let images = ImagePolicy {
        high_percent: number("imageGCHighThresholdPercent"),
        low_percent: number("imageGCLowThresholdPercent"),
        least_age: period("imageMinimumGCAge"),
        most_idle: Some(period("imageMaximumGCAge")).filter(|age| !age.is_zero()),
    };
    let cause = format!("must be below imageGCHighThresholdPercent, which is {}", images.high_percent);
    need(images.low_percent < images.high_percent, "imageGCLowThresholdPercent", &cause)?;
    let ordered = images.most_idle.is_none_or(|most| most > images.least_age);
    need(ordered, "imageMaximumGCAge", "must be longer than imageMinimumGCAge")?;
    let log_interval = period("containerLogMonitorInterval");
    need(log_interval >= LEAST_LOG_INTERVAL, "containerLogMonitorInterval", "must be at least 3s")?;
    let log_size = Quantity::deserialize(values.get("containerLogMaxSize")).ok();
    Ok(Housekeeping {
        thresholds: thresholds(values)?,
        transition: period("evictionPressureTransitionPeriod"),
        soft_grace_seconds: Some(number("evictionMaxPodGracePeriod")).filter(|seconds| *seconds >= 0),
        margins: values.get("--experimental-allocatable-ignore-eviction") != true,
        storage_limits: values.get("localStorageCapacityIsolation") != false,
        images,
        log_size: log_size.and_then(|it| it.value().try_into().ok()),
        log_files: number("containerLogMaxFiles").try_into().unwrap_or(usize::MAX),
        log_interval,
    })
}

fn thresholds(values: &Values) -> Result<Vec<Threshold>, Error> {
    let least = |text: &str| match Amount::parse(text)? {
        _ if ["0%", "100%"].contains(&text) => Ok(None),
        Amount::Exact(0) => Err("must be above zero; 0% turns it off".into()),
        amount => Ok(Some(amount)),
    };
    let graces = by_signal(values, "evictionSoftGracePeriod", duration::parse)?;
    let reclaims = by_signal(values, "evictionMinimumReclaim", Amount::parse)?;
    let mut all = Vec::new();
    for (key, is_soft) in [("evictionHard", false), ("evictionSoft", true)] {
        for (signal, least) in by_signal(values, key, least)? {
            let (Some(least), grace) = (least, graces.get(&signal).copied().filter(|_| is_soft)) else { continue };
            if is_soft && grace.is_none() {
                let cause = format!("{:?}: needs an entry in evictionSoftGracePeriod", signal.name());
                return Err(Error::new(values.place(key), cause));
            }
            // To the kubelet, a soft threshold with no grace is a hard one.
            let grace = grace.filter(|it| !it.is_zero());
            let reclaim = reclaims.get(&signal).copied();
            all.push(Threshold { signal, least, grace, reclaim });
        }
    }
    if values.get("enforceNodeAllocatable").as_array().is_some_and(|all| all.iter().any(|it| it == "pods")) {
        let memory = all.iter().find(|it| it.signal == Signal::Memory && it.grace.is_none()).copied();
        all.extend(memory.map(|it| Threshold { signal: Signal::PodMemory, ..it }));
    }
    Ok(all)
}

fn by_signal<T>(
    values: &Values,
    key: &str,
    parse: impl Fn(&str) -> Result<T, Invalid>,
) -> Result<BTreeMap<Signal, T>, Error> {
    let entries = values.get(key).as_object().into_iter().flatten();
    let entry = |(name, value): (&String, &serde_json::Value)| {
        let signal = Signal::ALL.into_iter().find(|it| it.name() == name);
        let signal = signal.ok_or_else(|| invalid!("not one of {}", Signal::ALL.map(Signal::name).join(", ")));
        let both = signal.and_then(|signal| Ok((signal, parse(value.as_str().unwrap_or_default())?)));
        both.map_err(|cause| Error::new(values.place(key), format!("{name:?}: {cause}")))
    };
    entries.filter(|(name, _)| !FOLLOWERS.contains(&name.as_str())).map(entry).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn with(mut fields: Value) -> Result<Housekeeping, Error> {
        (fields["kind"], fields["apiVersion"]) =
            (json!("KubeletConfiguration"), json!("kubelet.config.k8s.io/v1beta1"));
        read(&Values::from_file(&fields, None)?)
    }

    #[test]
    fn the_margins_are_the_kubelets_to_the_byte() {
        let defaults = with(json!({})).unwrap();
        assert_eq!(defaults.margin(Signal::Memory, 1 << 40), 100 << 20);
        assert_eq!(defaults.margin(Signal::NodeBytes, 100 << 30), 10_737_418_400);
        assert_eq!(defaults.margin(Signal::PodMemory, 1 << 40), 100 << 20);
        let off = with(json!({"evictionHard": {"nodefs.available": "0%", "imagefs.available": "100%"}}));
        assert_eq!(off.unwrap().thresholds, []);
    }

    #[test]
    fn a_bad_value_is_refused_with_its_place_and_cause() {
        for (fields, expected) in [
            (json!({"evictionHard": {"memory.free": "1Gi"}}), "evictionHard: \"memory.free\": not one of memory.av"),
            (json!({"evictionHard": {"pid.available": "101%"}}), "is not from 0% to 100%"),
            (json!({"evictionHard": {"pid.available": "NaN%"}}), "is not from 0% to 100%"),
            (json!({"evictionHard": {"pid.available": "0"}}), "must be above zero"),
            (json!({"evictionMinimumReclaim": {"pid.available": "-1"}}), "is negative"),
            (json!({"evictionSoft": {"pid.available": "5"}}), "needs an entry in evictionSoftGracePeriod"),
            (json!({"evictionSoftGracePeriod": {"pid.available": "5"}}), "is not a duration"),
            (json!({"imageGCHighThresholdPercent": 80}), "must be below imageGCHighThresholdPercent, which is 80"),
            (json!({"imageMaximumGCAge": "1m"}), "must be longer than imageMinimumGCAge"),
            (json!({"containerLogMonitorInterval": "1s"}), "must be at least 3s"),
        ] {
            let error = with(fields).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
