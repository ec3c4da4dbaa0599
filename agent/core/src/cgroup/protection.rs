//! Memory QoS: what cgroup v2 keeps from reclaim, and where it begins to throttle. The figures are the kubelet's.

use crate::model::{Container, Pod, Qos};
use crate::settings::Cgroups;

/// A multiple of it is what the kernel keeps, with the usual size of a page.
const PAGE: i64 = 4096;

/// In bytes, of which zero is none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Protection {
    /// Never reclaimed.
    pub min: i64,
    /// Reclaimed last.
    pub low: i64,
    pub high: i64,
}

impl Protection {
    fn new(settings: &Cgroups, qos: Qos, request: i64, ceiling: i64) -> Self {
        let reserved = if settings.tiered_memory { request } else { 0 };
        let (min, low) = if qos == Qos::Guaranteed { (reserved, 0) } else { (0, reserved) };
        let above = |factor: f64| (ceiling.saturating_sub(request) as f64 * factor) as i64;
        let high = settings.memory_throttling_factor.map(|it| request.saturating_add(above(it)) / PAGE * PAGE);
        Self { min, low, high: high.filter(|it| *it > request).unwrap_or(0) }
    }

    /// One without a limit is throttled with its pod, or else toward what the node has for all pods.
    pub fn of_container(settings: &Cgroups, pod: &Pod, container: &Container, allocatable: i64) -> Self {
        let ceiling = match container.resources.limit("memory").value() {
            0 if pod.own_limit("memory").is_none() => allocatable,
            limit => limit,
        };
        Self::new(settings, pod.qos(), container.resources.request("memory").value(), ceiling)
    }

    /// Only a pod with resources of its own is throttled as a whole.
    pub fn of_pod(settings: &Cgroups, pod: &Pod) -> Self {
        let overhead = pod.spec.overhead.get("memory").map_or(0, |it| it.value());
        let limit = pod.limit("memory").filter(|_| pod.has_own_resources());
        let ceiling = limit.map_or(0, |it| it.value().saturating_add(overhead));
        Self::new(settings, pod.qos(), pod.request("memory").value().saturating_add(overhead), ceiling)
    }

    /// For `kubepods` and its Burstable class: the kernel protects no more of a cgroup than of its ancestors.
    pub fn of_classes(settings: &Cgroups, pods: &[&Pod]) -> [Self; 2] {
        let (min, low) = pods
            .iter()
            .map(|pod| Self::of_pod(settings, pod))
            .fold((0_i64, 0_i64), |(min, low), it| (min.saturating_add(it.min), low.saturating_add(it.low)));
        [Self { min: min.saturating_add(low), low, high: 0 }, Self { min: 0, low, high: 0 }]
    }

    pub fn files(self) -> [(&'static str, String); 3] {
        let high = if self.high > 0 { self.high.to_string() } else { "max".into() };
        [("memory.min", self.min.to_string()), ("memory.low", self.low.to_string()), ("memory.high", high)]
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::fixture::pod_with;
    use crate::settings::Settings;

    const MI: i64 = 1 << 20;

    #[test]
    fn requests_are_protected_by_class_and_throttling_begins_short_of_the_limit() {
        let usual = Settings::default().cgroups;
        let chosen = Cgroups { tiered_memory: true, memory_throttling_factor: Some(0.5), ..usual.clone() };
        for (resources, (min, low, high)) in [
            (json!({"limits": {"cpu": 1, "memory": "64Mi"}}), (64, 0, 0)),
            (json!({"requests": {"memory": "32Mi"}, "limits": {"memory": "64Mi"}}), (0, 32, 48)),
            (json!({"requests": {"memory": "100Mi"}}), (0, 100, 550)),
            (json!({}), (0, 0, 500)),
        ] {
            let pod = pod_with(json!({"resources": resources}));
            let found = |settings| Protection::of_container(settings, &pod, &pod.spec.containers[0], 1000 * MI);
            assert_eq!(found(&chosen), Protection { min: min * MI, low: low * MI, high: high * MI }, "{resources}");
            assert_eq!(found(&usual), Protection::default());
            assert_eq!(Protection::of_classes(&chosen, &[&pod, &pod]).map(|it| it.min), [2 * (min + low) * MI, 0]);
        }
    }
}
