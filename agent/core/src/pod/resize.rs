//! Changing a running pod's CPU and memory.
//!
//! The spec says what is asked for; the status says what the node has granted (`allocatedResources`)
//! and what each container runs with (`resources`). So the status is the only record needed.

use super::admission;
use super::observed::{Observed, Run, RunState};
use crate::blocker::Ruling;
use crate::model::{Amounts, Container, Pod, PodStatus, Qos, Resources};
use crate::settings::Policies;

const RESIZABLE: [&str; 2] = ["cpu", "memory"];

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
    if pod.is_static() || !pod.spec.init_containers.iter().chain(&pod.spec.containers).any(moved) {
        return None;
    }
    let mut granted = pod.clone();
    for it in granted.spec.init_containers.iter_mut().chain(&mut granted.spec.containers) {
        it.resources = earlier(it).unwrap_or_else(|| it.resources.clone());
    }
    Some(granted)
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
        let moved = |name: &str| (old.request(name), old.limit(name)) != (new.request(name), new.limit(name));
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
    use holdfast_formats::quantity::Quantity;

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
