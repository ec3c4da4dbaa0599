//! What each cgroup above the containers may use. The figures are the kubelet's.

use std::collections::BTreeMap;

use super::{Name, Protection};
use crate::model::{Amounts, Pod, Qos};
use crate::pod::cgroup::{Limits, cpu_shares};
use crate::pod::huge;
use crate::settings::{CgroupDriver, Enforce, Settings};

/// The hugetlb controller has no word for "no limit" that both versions take.
const ALL_HUGE_PAGES: i64 = 1 << 62;

/// `None` leaves a figure as it is, and zero lifts its limit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bounds {
    pub cpu_shares: Option<i64>,
    /// The quota and its period, in microseconds.
    pub cpu_quota: Option<(i64, i64)>,
    pub memory: Option<i64>,
    pub protection: Option<Protection>,
    pub pids: Option<i64>,
    /// Bytes by page size. Here zero allows none.
    pub huge_pages: BTreeMap<i64, i64>,
}

/// What the node has in all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    pub capacity: Amounts,
    pub pids: i64,
}

impl Bounds {
    /// A pod has a CPU or memory limit only where it or each of its containers has one. With `exclusive` CPUs it has
    /// no quota, which could only throttle a container on CPUs that nobody else may use.
    pub fn of_pod(pod: &Pod, settings: &Settings, page_sizes: &[i64], exclusive: bool) -> Self {
        let overhead = |resource| pod.spec.overhead.get(resource).copied().unwrap_or_default();
        let cpu = overhead("cpu").milli();
        let memory = overhead("memory").value();
        let limits = Limits::new(
            pod.request("cpu").milli().saturating_add(cpu),
            pod.limit("cpu").filter(|_| !exclusive).map_or(0, |it| it.milli().saturating_add(cpu)),
            pod.limit("memory").map_or(0, |it| it.value().saturating_add(memory)),
            settings.cpu_cfs_quota.then_some(settings.cpu_cfs_quota_period),
        );
        let pages = |size: &i64| {
            let name = huge::resource(*size);
            let extra = pod.spec.overhead.get(&name).map_or(0, |it| it.value());
            (*size, pod.request(&name).value().saturating_add(extra))
        };
        Self {
            cpu_shares: Some(if pod.qos() == Qos::BestEffort { cpu_shares(0) } else { limits.cpu_shares }),
            cpu_quota: Some((limits.cpu_quota, limits.cpu_period)),
            memory: Some(limits.memory),
            protection: Some(Protection::of_pod(&settings.cgroups, pod)),
            pids: settings.cgroups.pod_pids_limit,
            huge_pages: page_sizes.iter().map(pages).collect(),
        }
    }

    /// Only the limits that are no lower than these, of which zero is none.
    pub fn rises_from(&self, cpu_quota: i64, memory: i64) -> Self {
        let rises = |new: i64, old: i64| new == 0 || (old > 0 && new >= old);
        Self {
            cpu_quota: self.cpu_quota.filter(|(quota, _)| rises(*quota, cpu_quota)),
            memory: self.memory.filter(|bytes| rises(*bytes, memory)),
            ..Self::default()
        }
    }
}

/// `kubepods` and the two classes within it, parents first. `pods` are those that hold resources.
pub fn node_tree<'a>(
    settings: &Settings,
    machine: &Machine,
    pods: impl Iterator<Item = &'a Pod>,
) -> [(Name, Bounds); 3] {
    let reservations = [&settings.kube_reserved, &settings.system_reserved];
    let reserved = |name: &'static str| {
        reservations.into_iter().filter(|_| settings.cgroups.enforce_pods).filter_map(move |it| it.get(name))
    };
    let capacity = |name: &str| machine.capacity.get(name).copied().unwrap_or_default();
    let left = |total: i64, name| reserved(name).fold(total, |left, it| left.saturating_sub(it.value()));
    let cpu = reserved("cpu").fold(capacity("cpu").milli(), |left, it| left.saturating_sub(it.milli()));
    let huge_pages: BTreeMap<i64, i64> =
        machine.capacity.iter().filter_map(|(name, it)| Some((huge::page_size(name)?, it.value()))).collect();
    let class = |cpu| Bounds {
        cpu_shares: Some(cpu_shares(cpu)),
        huge_pages: huge_pages.keys().map(|size| (*size, ALL_HUGE_PAGES)).collect(),
        ..Bounds::default()
    };
    let pods = Vec::from_iter(pods);
    let [of_all, of_burstable] = Protection::of_classes(&settings.cgroups, &pods);
    let asked = pods.iter().filter(|pod| pod.qos() == Qos::Burstable).fold(0_i64, |sum, pod| {
        let overhead = pod.spec.overhead.get("cpu").map_or(0, |it| it.milli());
        sum.saturating_add(pod.request("cpu").milli()).saturating_add(overhead)
    });
    let burstable = Bounds { protection: Some(of_burstable), ..class(asked) };
    let best_effort = class(0);
    // Where nothing is left, a limit would kill every pod; the node offers the scheduler nothing instead.
    let all = Bounds {
        cpu_shares: Some(cpu_shares(cpu)),
        cpu_quota: None,
        memory: Some(left(capacity("memory").value(), "memory").max(0)),
        protection: Some(of_all),
        pids: Some(left(machine.pids, "pid").max(0)),
        huge_pages,
    };
    [(Qos::Guaranteed, all), (Qos::Burstable, burstable), (Qos::BestEffort, best_effort)]
        .map(|(qos, bounds)| (Name::of_class(&settings.cgroup_root, qos), bounds))
}

/// The operator's own cgroups that are held to their reservations.
pub fn reserved(settings: &Settings, driver: CgroupDriver) -> Vec<(Name, Bounds)> {
    let both =
        [(&settings.cgroups.system, &settings.system_reserved), (&settings.cgroups.kube, &settings.kube_reserved)];
    let held = |(enforce, amounts): (&Option<Enforce>, &Amounts)| {
        let Enforce { cgroup, cpu_only } = enforce.as_ref()?;
        let hard = |name| amounts.get(name).map(|it| it.value()).filter(|it| *it > 0 && !cpu_only);
        let cpu_shares = amounts.get("cpu").map(|it| cpu_shares(it.milli()));
        let protection = hard("memory").map(|min| Protection { min, ..Protection::default() });
        let bounds = Bounds { cpu_shares, memory: hard("memory"), protection, pids: hard("pid"), ..Bounds::default() };
        Some((Name::of_setting(driver, cgroup), bounds))
    };
    both.into_iter().filter_map(held).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::fixture::{pod, pod_with};

    const MI: i64 = 1 << 20;

    fn container(name: &str, limits: Value) -> Value {
        json!({"name": name, "image": "i", "resources": {"limits": limits}})
    }

    fn amounts(value: Value) -> Amounts {
        serde_json::from_value(value).unwrap()
    }

    #[test]
    fn a_pod_gets_its_busiest_moment_and_its_overhead() {
        let mut sidecar = container("side", json!({"cpu": "100m", "memory": "10Mi"}));
        sidecar["restartPolicy"] = json!("Always");
        let pod = pod(json!({
            "overhead": {"cpu": "50m", "memory": "1Mi"},
            "initContainers": [sidecar, container("init", json!({"cpu": "100m", "memory": "90Mi"}))],
            "containers": [
                container("a", json!({"cpu": "250m", "memory": "20Mi", "hugepages-2Mi": "4Mi"})),
                container("b", json!({"cpu": "100m", "memory": "20Mi"})),
            ],
        }));
        let expected = Bounds {
            cpu_shares: Some(512),
            cpu_quota: Some((50_000, 100_000)),
            memory: Some(101 * MI),
            protection: Some(Protection::default()),
            pids: None,
            huge_pages: [(2 * MI, 4 * MI), (1024 * MI, 0)].into(),
        };
        assert_eq!(Bounds::of_pod(&pod, &Settings::default(), &[2 * MI, 1024 * MI], false), expected);
        let exclusive = Bounds { cpu_quota: Some((0, 100_000)), ..expected };
        assert_eq!(Bounds::of_pod(&pod, &Settings::default(), &[2 * MI, 1024 * MI], true), exclusive);
    }

    #[test]
    fn one_container_without_a_limit_lifts_the_pods() {
        let containers = [container("a", json!({"cpu": 1, "memory": "1Mi"})), container("b", json!({"cpu": 1}))];
        let bounds = Bounds::of_pod(&pod(json!({"containers": containers})), &Settings::default(), &[], false);
        assert_eq!((bounds.cpu_quota, bounds.memory), (Some((200_000, 100_000)), Some(0)));
        let idle =
            Bounds::of_pod(&pod(json!({"overhead": {"cpu": 1, "memory": "1Mi"}})), &Settings::default(), &[], false);
        assert_eq!((idle.cpu_shares, idle.cpu_quota, idle.memory), (Some(2), Some((0, 100_000)), Some(0)));
    }

    #[test]
    fn of_a_resize_in_both_directions_only_the_rise_comes_first() {
        let new = Bounds { cpu_quota: Some((200, 1000)), memory: Some(50), ..Bounds::default() };
        assert_eq!(new.rises_from(100, 60), Bounds { memory: None, ..new.clone() });
        assert_eq!(new.rises_from(0, 40), Bounds { cpu_quota: None, ..new.clone() });
    }

    #[test]
    fn reservations_come_off_the_pods_cgroup_only_when_enforced() {
        let mut settings = Settings {
            kube_reserved: amounts(json!({"cpu": "500m", "memory": "100Mi", "pid": "100"})),
            system_reserved: amounts(json!({"memory": "24Mi"})),
            ..Settings::default()
        };
        let machine = Machine { capacity: amounts(json!({"cpu": "2", "memory": "1Gi"})), pids: 1000 };
        let pods = [pod_with(json!({"resources": {"requests": {"cpu": "250m"}}})), pod(json!({}))];
        let figures = |settings: &Settings| {
            node_tree(settings, &machine, pods.iter()).map(|(_, it)| (it.cpu_shares.unwrap(), it.memory, it.pids))
        };
        assert_eq!(figures(&settings), [(1536, Some(900 * MI), Some(900)), (256, None, None), (2, None, None)]);
        settings.cgroups.enforce_pods = false;
        assert_eq!(figures(&settings)[0], (2048, Some(1024 * MI), Some(1000)));
    }

    #[test]
    fn a_compressible_reservation_limits_no_memory() {
        let mut settings =
            Settings { system_reserved: amounts(json!({"cpu": "1", "memory": "1Gi"})), ..Settings::default() };
        assert_eq!(reserved(&settings, CgroupDriver::Systemd), []);
        for (cpu_only, memory) in [(true, None), (false, Some(1024 * MI))] {
            settings.cgroups.system = Some(Enforce { cgroup: "/system.slice".into(), cpu_only });
            let (_, bounds) = reserved(&settings, CgroupDriver::Systemd).remove(0);
            assert_eq!((bounds.cpu_shares, bounds.memory), (Some(1024), memory));
        }
    }
}
