//! Where a pod sits among the cgroups, and what its containers may use.

use std::time::Duration;

use crate::cgroup::Name;
use crate::model::{Container, Pod, PodUid, Qos};
use crate::settings::{CgroupDriver, Settings};

/// A million cores. A higher limit could never bind, and the kernel refuses a quota past 2^44 microseconds.
const MOST_CPU: i64 = 1_000_000_000;

/// The pod's cgroup, as a path from the root of each hierarchy. The names are the kubelet's.
pub fn path(driver: CgroupDriver, root: &str, uid: &PodUid, qos: Qos) -> String {
    Name::of_pod(root, uid, qos).path(driver)
}

/// From thousandths of a core. The bounds are the kernel's.
pub fn cpu_shares(request: i64) -> i64 {
    (request.saturating_mul(1024) / 1000).clamp(2, 262_144)
}

/// Zero means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub cpu_shares: i64,
    pub cpu_period: i64,
    pub cpu_quota: i64,
    pub memory: i64,
}

impl Limits {
    /// From CPU amounts in thousandths of a core and memory in bytes. The bounds are the kernel's.
    pub fn new(cpu_request: i64, cpu_limit: i64, memory: i64, quota_period: Option<Duration>) -> Self {
        let cpu_period = quota_period.map_or(0, |period| i64::try_from(period.as_micros()).unwrap_or(i64::MAX));
        let limited = (1..=MOST_CPU).contains(&cpu_limit) && cpu_period > 0;
        Self {
            cpu_shares: cpu_shares(cpu_request),
            cpu_period,
            cpu_quota: if limited { (cpu_limit.saturating_mul(cpu_period) / 1000).max(1000) } else { 0 },
            memory,
        }
    }

    /// The pod's own limit stands in for one that the container lacks, and so for a request that it lacks too.
    pub fn of(pod: &Pod, container: &Container, settings: &Settings) -> Self {
        let cpu = pod.limit_of(container, "cpu");
        let memory = pod.limit_of(container, "memory");
        let request = container.resources.requests.get("cpu").unwrap_or(&cpu);
        let period = settings.cpu_cfs_quota.then_some(settings.cpu_cfs_quota_period);
        Self::new(request.milli(), cpu.milli(), memory.value(), period)
    }

    /// What a runtime that sizes a virtual machine is told: the containers' sum, and the overhead if there is one.
    pub fn of_sandbox(pod: &Pod, settings: &Settings) -> (Self, Option<Self>) {
        let period = settings.cpu_cfs_quota.then_some(settings.cpu_cfs_quota_period);
        let declared =
            |resource| pod.own_limit(resource).unwrap_or_else(|| pod.total(|it| it.resources.limit(resource)));
        let sum = Self::new(pod.request("cpu").milli(), declared("cpu").milli(), declared("memory").value(), period);
        let extra = |resource| pod.spec.overhead.get(resource).copied().unwrap_or_default();
        let overhead = Self::new(extra("cpu").milli(), extra("cpu").milli(), extra("memory").value(), period);
        (sum, (!pod.spec.overhead.is_empty()).then_some(overhead))
    }
}

/// Bytes of swap under `LimitedSwap`: the share that the container's request is of the node's memory. Only one that
/// may outgrow its request gets any, and none of a critical pod.
pub fn limited_swap(pod: &Pod, container: &Container, node_memory: i64, node_swap: i64) -> i64 {
    let request = container.resources.request("memory").value();
    let limit = container.resources.limit("memory").value();
    if pod.is_critical() || request == limit || request > node_memory {
        return 0;
    }
    (request as f64 / node_memory.max(1) as f64 * node_swap as f64) as i64
}

/// The more memory a container has asked for, the later the kernel kills it.
pub fn oom_score_adj(pod: &Pod, container: &Container, node_memory: i64) -> i64 {
    // What the pod asks for beyond its containers is divided among them.
    let spare = pod.request("memory").value().saturating_sub(pod.total(|it| it.resources.request("memory")).value());
    let part = i128::from(spare) / (pod.spec.init_containers.len() + pod.spec.containers.len()).max(1) as i128;
    let request = |it: &Container| i128::from(it.resources.request("memory").value()) + part;
    match pod.qos() {
        _ if pod.spec.priority_class_name == "system-node-critical" => -997,
        Qos::Guaranteed => -997,
        Qos::BestEffort => 1000,
        Qos::Burstable => {
            // A sidecar must not die before the containers that it serves.
            let least_app = pod.spec.containers.iter().map(request).min().filter(|_| container.is_sidecar());
            let share = 1000 * request(container).max(least_app.unwrap_or(0)) / i128::from(node_memory.max(1));
            (1000 - share).clamp(3, 999) as i64
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::fixture::pod_with;

    #[test]
    fn paths_follow_the_driver_and_the_class() {
        assert_eq!(path(CgroupDriver::Cgroupfs, "", &"a-b".into(), Qos::Guaranteed), "/kubepods/poda-b");
        assert_eq!(
            path(CgroupDriver::Systemd, "/", &"a-b".into(), Qos::Burstable),
            "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-poda_b.slice"
        );
    }

    #[test]
    fn amounts_become_the_kernels_numbers() {
        let pod = pod_with(json!({"resources": {"requests": {"cpu": "1m", "memory": "1Gi"}, "limits": {"cpu": 0.5}}}));
        let container = &pod.spec.containers[0];
        let expected = Limits { cpu_shares: 2, cpu_period: 100_000, cpu_quota: 50_000, memory: 0 };
        assert_eq!(Limits::of(&pod, container, &Settings::default()), expected);
        assert_eq!(oom_score_adj(&pod, container, 4 << 30), 750);
    }

    #[test]
    fn a_limit_that_the_kernel_cannot_hold_is_none() {
        let quota = |cpu| {
            let pod = pod_with(json!({"resources": {"limits": {"cpu": cpu}}}));
            Limits::of(&pod, &pod.spec.containers[0], &Settings::default()).cpu_quota
        };
        assert_eq!(["1e6", "2e8", "1e18"].map(quota), [100_000_000_000, 0, 0]);
    }

    #[test]
    fn only_a_container_that_may_outgrow_its_request_gets_swap() {
        for (resources, priority, expected) in [
            (json!({"requests": {"memory": "1Gi"}}), 0, 512 << 20),
            (json!({"requests": {"memory": "1Gi"}, "limits": {"memory": "2Gi"}}), 0, 512 << 20),
            (json!({"requests": {"memory": "1Gi"}}), crate::model::CRITICAL_PRIORITY, 0),
            (json!({"requests": {"memory": "5Gi"}}), 0, 0),
            (json!({"limits": {"memory": "1Gi"}}), 0, 0),
            (json!({}), 0, 0),
        ] {
            let mut pod = pod_with(json!({"resources": resources}));
            pod.spec.priority = Some(priority);
            assert_eq!(limited_swap(&pod, &pod.spec.containers[0], 4 << 30, 2 << 30), expected, "{resources}");
        }
    }
}
