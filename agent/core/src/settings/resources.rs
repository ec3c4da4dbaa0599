//! The settings of cgroups and of a graceful shutdown, which depend on one another.

use std::time::Duration;

use holdfast_formats::duration;
use serde::Deserialize;

use super::Error;
use super::layers::Values;
use crate::model::CRITICAL_PRIORITY;
use crate::shutdown::Stage;

const ENFORCE: &str = "enforceNodeAllocatable";
const THROTTLING: &str = "memoryThrottlingFactor";
const BY_PRIORITY: &str = "shutdownGracePeriodByPodPriority";
/// Each word of [`ENFORCE`] that stands for a reservation, and the setting that names its cgroup.
const RESERVATIONS: [(&str, &str); 2] =
    [("system-reserved", "systemReservedCgroup"), ("kube-reserved", "kubeReservedCgroup")];

#[derive(Clone, Debug, PartialEq)]
pub struct Cgroups {
    /// Whether the reservations come off the limits of `kubepods`.
    pub enforce_pods: bool,
    pub system: Option<Enforce>,
    pub kube: Option<Enforce>,
    pub pod_pids_limit: Option<i64>,
    pub limited_swap: bool,
    pub single_process_oom_kill: bool,
    /// Whether requests of memory are kept from reclaim.
    pub tiered_memory: bool,
    /// How far from its request toward its limit a container gets before it is throttled.
    pub memory_throttling_factor: Option<f64>,
}

/// An existing cgroup to hold to its reservation.
#[derive(Clone, Debug, PartialEq)]
pub struct Enforce {
    pub cgroup: String,
    pub cpu_only: bool,
}

fn enforced(values: &Values) -> Vec<&str> {
    let words = values.get(ENFORCE).as_array().into_iter().flatten();
    words.filter_map(|it| it.as_str()).filter(|it| !it.is_empty()).collect()
}

pub(super) fn cgroups(values: &Values) -> Cgroups {
    let words = enforced(values);
    let [system, kube] = RESERVATIONS.map(|(word, key)| {
        let found = words.iter().find(|it| it.starts_with(word))?;
        Some(Enforce { cgroup: values.text(key).into(), cpu_only: *found != word })
    });
    let has_memory_qos = values.get("featureGates")["MemoryQoS"] != false;
    Cgroups {
        enforce_pods: words.contains(&"pods"),
        system,
        kube,
        pod_pids_limit: values.get("podPidsLimit").as_i64().filter(|limit| *limit > 0),
        limited_swap: values.text("memorySwap.swapBehavior") == "LimitedSwap",
        single_process_oom_kill: values.get("singleProcessOOMKill") == true,
        tiered_memory: has_memory_qos && values.text("memoryReservationPolicy") == "TieredReservation",
        memory_throttling_factor: values.get(THROTTLING).as_f64().filter(|_| has_memory_qos),
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Row {
    priority: i32,
    shutdown_grace_period_seconds: u32,
}

/// Lowest priority first, and empty where the node does not delay a shutdown.
pub(super) fn shutdown(values: &Values) -> Result<Vec<Stage>, Error> {
    let refuse = |key, cause: &str| Error::new(values.place(key), cause);
    let period = |key| match duration::parse(values.text(key)).map_err(|cause| Error::new(values.place(key), cause))? {
        period if period.is_zero() || period >= Duration::from_secs(1) => Ok(period),
        _ => Err(refuse(key, "must be zero, or at least 1s")),
    };
    let whole = period("shutdownGracePeriod")?;
    let critical = period("shutdownGracePeriodCriticalPods")?;
    let rows = Option::<Vec<Row>>::deserialize(values.get(BY_PRIORITY));
    let rows = rows.map_err(|error| refuse(BY_PRIORITY, &error.to_string()))?.unwrap_or_default();
    let ordinary = whole
        .checked_sub(critical)
        .ok_or_else(|| refuse("shutdownGracePeriodCriticalPods", "is part of shutdownGracePeriod, and exceeds it"))?;
    let stage =
        |priority, period: Duration| Stage { priority, seconds: period.as_secs().try_into().unwrap_or(u32::MAX) };
    let mut stages: Vec<Stage> = match (whole.is_zero(), rows.is_empty()) {
        (true, _) => {
            rows.iter().map(|it| Stage { priority: it.priority, seconds: it.shutdown_grace_period_seconds }).collect()
        }
        (false, true) => vec![stage(0, ordinary), stage(CRITICAL_PRIORITY, critical)],
        (false, false) => return Err(refuse(BY_PRIORITY, "cannot be set together with shutdownGracePeriod")),
    };
    stages.sort_by_key(|it| it.priority);
    Ok(stages)
}

pub(super) fn check(values: &Values) -> Result<(), Error> {
    let refuse = |key, cause: String| Err(Error::new(values.place(key), cause));
    let words = enforced(values);
    let reservation = |word: &str| RESERVATIONS.iter().any(|(it, _)| *it == word.trim_end_matches("-compressible"));
    if let Some(word) = words.iter().find(|it| !["pods", "none"].contains(it) && !reservation(it)) {
        let known = "pods, system-reserved, kube-reserved, either with -compressible, or none";
        return refuse(ENFORCE, format!("{word:?} is not {known}"));
    }
    if words.contains(&"none") && words.len() > 1 {
        return refuse(ENFORCE, "none must stand alone".into());
    }
    for (word, key) in RESERVATIONS {
        match words.iter().filter(|it| it.starts_with(word)).count() {
            1 if values.text(key).trim_matches('/').is_empty() => {
                return refuse(ENFORCE, format!("{word} needs {key}"));
            }
            2.. => return refuse(ENFORCE, format!("{word} is there twice")),
            _ => {}
        }
    }
    for key in ["cgroupRoot", "systemReservedCgroup", "kubeReservedCgroup"] {
        if values.text(key).split('/').any(|part| part == ".." || part.contains(char::is_control)) {
            return refuse(key, "must be a cgroup's path, with no '..' or control character".into());
        }
    }
    if values.get(THROTTLING).as_f64().is_some_and(|it| it <= 0.0 || it > 1.0) {
        return refuse(THROTTLING, "must be above 0, and at most 1".into());
    }
    shutdown(values).map(drop)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn values(mut fields: Value) -> Values {
        fields["kind"] = json!("KubeletConfiguration");
        fields["apiVersion"] = json!("kubelet.config.k8s.io/v1beta1");
        Values::from_file(&fields, None).unwrap()
    }

    #[test]
    fn settings_that_contradict_each_other_are_refused_by_name() {
        for (fields, expected) in [
            (json!({ENFORCE: ["pod"]}), "enforceNodeAllocatable: \"pod\" is not"),
            (json!({ENFORCE: ["none", "pods"]}), "enforceNodeAllocatable: none must"),
            (json!({ENFORCE: ["kube-reserved"]}), "enforceNodeAllocatable: kube-reserved needs kubeReservedCgroup"),
            (
                json!({ENFORCE: ["kube-reserved", "kube-reserved-compressible"]}),
                "enforceNodeAllocatable: kube-reserved is",
            ),
            (json!({"cgroupRoot": "/a/../.."}), "cgroupRoot: must be"),
            (json!({"shutdownGracePeriod": "10ms"}), "shutdownGracePeriod: must be zero"),
            (json!({"shutdownGracePeriodCriticalPods": "5s"}), "shutdownGracePeriodCriticalPods: is part of"),
            (json!({"shutdownGracePeriod": "5s", BY_PRIORITY: [{}]}), "shutdownGracePeriodByPodPriority: cannot"),
            (json!({BY_PRIORITY: [{"seconds": 1}]}), "shutdownGracePeriodByPodPriority: unknown field `seconds`"),
        ] {
            let error = check(&values(fields)).unwrap_err().to_string();
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn either_form_of_the_grace_period_becomes_stages() {
        let stages = |fields| -> Vec<_> {
            shutdown(&values(fields)).unwrap().iter().map(|it| (it.priority, it.seconds)).collect()
        };
        assert_eq!(stages(json!({"shutdownGracePeriod": "0s"})), []);
        let simple = json!({"shutdownGracePeriod": "30s", "shutdownGracePeriodCriticalPods": "10s"});
        assert_eq!(stages(simple), [(0, 20), (CRITICAL_PRIORITY, 10)]);
        let row = |priority: i32, seconds: u32| json!({"priority": priority, "shutdownGracePeriodSeconds": seconds});
        assert_eq!(stages(json!({BY_PRIORITY: [row(100, 5), row(-1, 7)]})), [(-1, 7), (100, 5)]);
    }

    #[test]
    fn a_compressible_reservation_is_of_the_cpu_only() {
        let read = cgroups(&values(json!({ENFORCE: ["kube-reserved-compressible"], "kubeReservedCgroup": "/k"})));
        let kube = Some(Enforce { cgroup: "/k".into(), cpu_only: true });
        assert_eq!((read.enforce_pods, read.system, read.kube), (false, None, kube));
    }
}
