//! Changing a running pod's CPU and memory.
//!
//! The spec says what is asked for; the status says what the node has granted (`allocatedResources`)
//! and what the pod and each container run with (`resources`). So the status is the only record needed.

use holdfast_formats::quantity::Quantity;

use super::admission;
use super::observed::{Observed, Run, RunState};
use crate::blocker::Ruling;
use crate::model::{Amounts, Container, Pod, PodStatus, Qos, Resources};
use crate::settings::Policies;

pub(super) const RESIZABLE: [&str; 2] = ["cpu", "memory"];

/// Why a resize has not been granted.
#[derive(Clone, Debug, PartialEq)]
pub struct Pending {
    /// `Infeasible` where the node is too small or its settings forbid it, and `Deferred` where it is too full.
    pub reason: &'static str,
    pub message: String,
}

/// The pod with the resources that were granted before, where its requests have changed since.
pub fn as_granted(pod: &Pod, status: &PodStatus) -> Option<Pod> {
    let earlier = |it: &Container| {
        let status = status.container(&it.name)?;
        Some(Resources {
            requests: status.allocated_resources.clone(),
            limits: status.resources.as_ref()?.limits.clone(),
        })
    };
    let moved = |it: &Container| {
        earlier(it).is_some_and(|old| RESIZABLE.iter().any(|name| old.request(name) != it.resources.request(name)))
    };
    let own = own_as_granted(pod, status);
    let requests = |own: Option<&Resources>| RESIZABLE.map(|name| own.and_then(|it| it.requests.get(name).copied()));
    let own_moved = requests(own.as_ref()) != requests(pod.spec.resources.as_deref());
    if pod.is_static() || !(own_moved || pod.spec.init_containers.iter().chain(&pod.spec.containers).any(moved)) {
        return None;
    }
    let mut granted = pod.clone();
    granted.spec.resources = own.map(Box::new);
    for it in granted.spec.init_containers.iter_mut().chain(&mut granted.spec.containers) {
        it.resources = earlier(it).unwrap_or_else(|| it.resources.clone());
    }
    Some(granted)
}

/// The pod's own resources as the status has them. A kubelet's status also sums up the containers', which are left out.
fn own_as_granted(pod: &Pod, status: &PodStatus) -> Option<Resources> {
    let mut own = pod.spec.resources.as_deref()?.clone();
    // An earlier release's status has neither, and that of a pod which had no resources of its own only the first.
    let Some(allocated) = &status.allocated_resources else { return Some(own) };
    let actual = status.resources.as_ref()?;
    for name in RESIZABLE {
        let overhead = pod.spec.overhead.get(name).map_or(0, |it| it.milli());
        let request = allocated.get(name).map(|it| Quantity::from_milli(it.milli().saturating_sub(overhead)));
        for (list, earlier) in [(&mut own.requests, request), (&mut own.limits, actual.limits.get(name).copied())] {
            if list.remove(name).is_some() {
                list.extend(earlier.map(|it| (name.into(), it)));
            }
        }
    }
    Some(own)
}

/// A status's `allocatedResources`.
pub fn allocated(pod: &Pod) -> Option<Amounts> {
    let containers = pod.spec.init_containers.iter().chain(&pod.spec.containers);
    let names = pod.spec.resources.as_deref().into_iter().chain(containers.map(|it| &it.resources));
    let names = names.flat_map(|it| it.requests.keys());
    let amount = |name: &String| {
        let overhead = pod.spec.overhead.get(name).map_or(0, |it| it.milli());
        (name.clone(), Quantity::from_milli(pod.request(name).milli().saturating_add(overhead)))
    };
    Some(Amounts::from_iter(names.chain(pod.spec.overhead.keys()).map(amount))).filter(|it| !it.is_empty())
}

/// Whether the pod's own resources are other than `actual`.
pub fn differs(pod: &Pod, actual: &Resources) -> bool {
    let Some(own) = &pod.spec.resources else { return false };
    RESIZABLE.into_iter().any(|name| {
        own.requests.get(name).is_some_and(|it| *it != actual.request(name))
            || own.limits.get(name).is_some_and(|it| !is_same_limit(name, actual.limit(name), *it))
    })
}

/// A kubelet reports a pod's memory limit as the kernel keeps it, in whole pages.
fn is_same_limit(resource: &str, reported: Quantity, wanted: Quantity) -> bool {
    let is_rounded_to = |page: i64| reported.value() > 0 && reported.value() == wanted.value() / page * page;
    reported == wanted || (resource == "memory" && [4 << 10, 64 << 10].into_iter().any(is_rounded_to))
}

/// Refuses the changes from `earlier` that the kubelet refuses whatever the room. `swaps` is whether pods get swap.
pub fn permit(pod: &Pod, earlier: &Pod, policies: &Policies, swaps: bool) -> Result<(), Pending> {
    let moved = |name: &'static str| {
        let pairs = pod.serving_containers().zip(earlier.serving_containers());
        pairs.filter(move |(new, old)| new.resources.request(name) != old.resources.request(name))
    };
    let pinned = |name, is_on: bool| is_on && pod.qos() == Qos::Guaranteed && moved(name).next().is_some();
    let has_swap = |it: &Container| {
        let request = it.resources.request("memory");
        swaps && !pod.is_critical() && request.value() > 0 && request != it.resources.limit("memory")
    };
    let message = if pinned("cpu", policies.cpu.is_some()) {
        "Resize is infeasible for Guaranteed Pods alongside CPU Manager policy \"static\""
    } else if pinned("memory", policies.memory.is_some()) {
        "Resize is infeasible for Guaranteed Pods alongside Memory Manager policy \"Static\""
    } else if moved("memory").any(|(new, old)| !restarts_for(new, "memory") && (has_swap(new) || has_swap(old))) {
        "In-place resize of containers with swap is not supported."
    } else {
        return Ok(());
    };
    Err(Pending { reason: "Infeasible", message: message.into() })
}

fn restarts_for(container: &Container, resource: &str) -> bool {
    container.resize_policy.iter().any(|it| it.restart_policy == "RestartContainer" && it.resource_name == resource)
}

/// Judges a pod's new requests beside the other pods'.
pub fn judge<'a>(pod: &Pod, allocatable: &Amounts, others: impl Iterator<Item = &'a Pod>) -> Result<(), Pending> {
    let own = allocatable
        .iter()
        .filter(|(name, _)| RESIZABLE.contains(&name.as_str()))
        .map(|(name, it)| (name.clone(), *it))
        .collect();
    let pending = |reason| move |it: Ruling| Pending { reason, message: it.message };
    let infeasible = admission::shortage(pod, &own, [].into_iter()).map(pending("Infeasible"));
    infeasible.or_else(|| admission::shortage(pod, &own, others).map(pending("Deferred"))).map_or(Ok(()), Err)
}

/// A running container whose resources are not the granted ones.
pub struct Change<'a> {
    pub container: &'a Container,
    pub run: &'a Run,
    pub needs_restart: bool,
}

/// Those that give memory up come first, so that the pod as a whole never holds more than before or after.
pub fn changes<'a>(pod: &'a Pod, observed: &'a Observed) -> Vec<Change<'a>> {
    let change = |container: &'a Container| {
        let run = observed.latest(&container.name).filter(|run| run.state == RunState::Running)?;
        let old = run.resources.as_ref()?;
        let new = &container.resources;
        let pod_moved = |name: &str| {
            let was = run.pod_limits.as_ref().map(|it| it.get(name).copied().unwrap_or_default());
            let inherited = pod.own_limit(name).filter(|_| new.limit(name) == Quantity::default());
            was.zip(inherited).is_some_and(|(was, now)| !is_same_limit(name, was, now))
        };
        let moved = |name: &str| {
            (old.request(name), old.limit(name)) != (new.request(name), new.limit(name)) || pod_moved(name)
        };
        let needs_restart = RESIZABLE.into_iter().any(|name| moved(name) && restarts_for(container, name));
        RESIZABLE
            .into_iter()
            .any(moved)
            .then_some((new.limit("memory") > old.limit("memory"), Change { container, run, needs_restart }))
    };
    let mut all: Vec<_> = pod.spec.init_containers.iter().chain(&pod.spec.containers).filter_map(change).collect();
    all.sort_by_key(|(grows, _)| *grows);
    all.into_iter().map(|(_, change)| change).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::fixture::{pod_with, run};

    fn asking(cpu: &str) -> Pod {
        let policy = json!([{"resourceName": "memory", "restartPolicy": "RestartContainer"}]);
        pod_with(json!({"resources": {"requests": {"cpu": cpu}}, "resizePolicy": policy}))
    }

    #[test]
    fn a_pod_keeps_what_it_was_granted_until_its_new_requests_fit() {
        let main = json!({"name": "main", "allocatedResources": {"cpu": "1"}, "resources": {}});
        let status = serde_json::from_value(json!({"containerStatuses": [main]})).unwrap();
        assert_eq!(as_granted(&asking("1000m"), &status), None);
        assert_eq!(as_granted(&asking("2"), &status), Some(asking("1")));
        let node = [("cpu".into(), Quantity::from_value(3))].into();
        let other = asking("1");
        let reason = |cpu| judge(&asking(cpu), &node, [&other].into_iter()).err().map(|it| it.reason);
        assert_eq!([reason("2"), reason("3"), reason("4")], [None, Some("Deferred"), Some("Infeasible")]);
    }

    fn sized(cpu: &str, memory: &str) -> Pod {
        let policy = json!([{"resourceName": "memory", "restartPolicy": "RestartContainer"}]);
        let mut pod = pod_with(json!({"resizePolicy": policy}));
        let own = json!({"requests": {"cpu": cpu}, "limits": {"cpu": cpu, "memory": memory}});
        pod.spec.resources = serde_json::from_value(own).unwrap();
        pod.spec.overhead = [("cpu".into(), Quantity::from_milli(100))].into();
        pod
    }

    fn reported(pod: &Pod) -> PodStatus {
        PodStatus { allocated_resources: allocated(pod), resources: pod.spec.resources.clone(), ..Default::default() }
    }

    #[test]
    fn a_pod_keeps_its_own_resources_until_the_new_ones_fit() {
        let old = sized("1", "1Gi");
        assert_eq!(allocated(&old), Some([("cpu".into(), Quantity::from_milli(1100))].into()));
        assert_eq!(as_granted(&old, &reported(&old)), None);
        assert_eq!(as_granted(&sized("1", "2Gi"), &reported(&old)), None);
        assert_eq!(as_granted(&sized("2", "2Gi"), &reported(&old)), Some(old.clone()));

        assert_eq!(as_granted(&old, &PodStatus::default()), None);
        assert_eq!(as_granted(&old, &reported(&asking("1"))).unwrap().spec.resources, None);
    }

    #[test]
    fn a_container_without_a_limit_follows_the_pods() {
        let pod = sized("1", "100M");
        let restarts = |old: Pod| {
            let running = Run {
                resources: Some(Resources::default()),
                pod_limits: old.spec.resources.map(|it| it.limits),
                ..run(&pod, "main", 0, RunState::Running)
            };
            let observed = Observed::new(Vec::new(), vec![running], &PodStatus::default());
            changes(&pod, &observed).first().map(|it| it.needs_restart)
        };
        let earlier = [sized("1", "100M"), sized("1", "99999744"), sized("2", "100M"), sized("1", "90M")];
        assert_eq!(earlier.map(restarts), [None, None, Some(false), Some(true)]);
    }

    #[test]
    fn what_is_pinned_or_may_swap_is_not_resized() {
        let sized =
            |list: &str, cpu: u32, memory: u32| pod_with(json!({"resources": {list: {"cpu": cpu, "memory": memory}}}));
        let cpu = Policies { cpu: Some(Default::default()), ..Policies::default() };
        let memory = Policies { memory: Some(Default::default()), ..Policies::default() };
        for (list, policies, swaps, expected) in [
            ("limits", &cpu, true, [false, true]),
            ("limits", &memory, true, [true, false]),
            ("requests", &cpu, false, [true, true]),
            ("requests", &memory, false, [true, true]),
            ("requests", &cpu, true, [true, false]),
        ] {
            let permitted = |new: Pod| permit(&new, &sized(list, 1, 1), policies, swaps).is_ok();
            assert_eq!([sized(list, 2, 1), sized(list, 1, 2)].map(permitted), expected, "{list} {policies:?}");
        }
    }

    #[test]
    fn only_a_resource_whose_policy_says_so_costs_a_restart() {
        let pod = asking("2");
        let restarts = |old| {
            let running =
                Run { resources: serde_json::from_value(old).unwrap(), ..run(&pod, "main", 0, RunState::Running) };
            let observed = Observed::new(Vec::new(), vec![running], &PodStatus::default());
            changes(&pod, &observed).iter().map(|it| it.needs_restart).collect::<Vec<_>>()
        };
        assert_eq!(restarts(json!({"requests": {"cpu": 2}})), [false; 0]);
        assert_eq!(restarts(json!({"requests": {"cpu": 1}})), [false]);
        assert_eq!(restarts(json!({"requests": {"cpu": 2, "memory": 1}})), [true]);
    }
}
