//! A pod's own limits on what it keeps on the node's disk.

use std::collections::BTreeMap;

use holdfast_formats::quantity::Quantity;

use crate::model::{Medium, Pod, Volume};

const STORAGE: &str = "ephemeral-storage";

/// In bytes.
#[derive(Debug, Default)]
pub struct Used {
    /// By name, the volumes that count as ephemeral storage.
    pub volumes: BTreeMap<String, u64>,
    /// By name, each container's logs and writable layer.
    pub containers: BTreeMap<String, u64>,
}

#[derive(Debug, PartialEq)]
pub struct Excess {
    /// The kubelet's name for this kind of limit.
    pub signal: &'static str,
    pub message: String,
}

/// A volume in memory needs no watching, as its filesystem is no larger than its limit.
pub fn of_volume(volume: &Volume) -> Option<i64> {
    let dir = volume.empty_dir.as_ref().filter(|it| it.medium == Medium::Disk)?;
    Some(dir.size_limit?.value()).filter(|bytes| *bytes > 0)
}

/// The sum of the containers' limits, where any has one.
pub fn of_pod(pod: &Pod) -> Option<i64> {
    let sum = pod.peak(|it| Some(it.resources.limit(STORAGE).value())).filter(|bytes| *bytes > 0)?;
    Some(sum.saturating_add(pod.spec.overhead.get(STORAGE).map_or(0, |it| it.value())))
}

/// Whether the pod has a limit that it can be evicted for.
pub fn apply_to(pod: &Pod) -> bool {
    !pod.is_critical() && (of_pod(pod).is_some() || pod.spec.volumes.iter().any(|it| of_volume(it).is_some()))
}

/// The first limit that is exceeded. Tools match on the kubelet's wording.
pub fn excess(pod: &Pod, used: &Used) -> Option<Excess> {
    let over = |limit: Option<i64>, used: Option<&u64>| {
        limit.filter(|limit| *limit > 0 && used > Some(&limit.unsigned_abs())).map(Quantity::from_value)
    };
    let volume = pod.spec.volumes.iter().find_map(|it| {
        let limit = over(of_volume(it), used.volumes.get(&it.name))?;
        Some(("emptydirfs.limit", format!("Usage of EmptyDir volume {:?} exceeds the limit \"{limit}\".", it.name)))
    });
    let total = used.volumes.values().chain(used.containers.values()).fold(0_u64, |sum, it| sum.saturating_add(*it));
    let whole = over(of_pod(pod), Some(&total)).map(|limit| {
        (
            "ephemeralpodfs.limit",
            format!("Pod ephemeral local storage usage exceeds the total limit of containers {limit}."),
        )
    });
    let container = pod.all_containers().find_map(|it| {
        let limit = over(Some(it.resources.limit(STORAGE).value()), used.containers.get(&it.name))?;
        let message = format!("Container {} exceeded its local ephemeral storage limit \"{limit}\".", it.name);
        Some(("ephemeralcontainerfs.limit", message))
    });
    volume.or(whole).or(container).map(|(signal, message)| Excess { signal, message })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::fixture::pod;

    #[test]
    fn each_limit_may_be_reached_but_not_passed() {
        let container = |name| json!({"name": name, "image": "a:1", "resources": {"limits": {STORAGE: 100}}});
        let volumes = json!([{"name": "v", "emptyDir": {"sizeLimit": 50}}]);
        let limited = pod(json!({"containers": [container("a"), container("b")], "volumes": volumes}));
        for (volume, a, b, expected) in [
            (50, 100, 50, None),
            (51, 0, 0, Some("emptydirfs.limit")),
            (50, 100, 51, Some("ephemeralpodfs.limit")),
            (0, 0, 101, Some("ephemeralcontainerfs.limit")),
        ] {
            let used =
                Used { volumes: [("v".into(), volume)].into(), containers: [("a".into(), a), ("b".into(), b)].into() };
            assert_eq!(excess(&limited, &used).map(|it| it.signal), expected);
        }
        let in_memory = pod(json!({"volumes": [{"name": "v", "emptyDir": {"medium": "Memory", "sizeLimit": 5}}]}));
        assert!(apply_to(&limited) && !apply_to(&in_memory));
    }
}
