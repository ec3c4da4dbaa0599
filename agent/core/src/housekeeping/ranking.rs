//! Which pod goes first when the node is short of something.

use std::cmp::Reverse;

use holdfast_formats::quantity::Quantity;

use super::pressure::{Breach, Signal};
use crate::model::{Pod, Strings};

/// A pod, and how much it uses of what is short, if that could be measured.
pub type Candidate<'a> = (&'a Pod, Option<u64>);

fn request(pod: &Pod, signal: Signal) -> i64 {
    let own = pod.request(signal.resource().name()).value();
    let overhead = pod.spec.overhead.get(signal.resource().name()).filter(|_| own > 0);
    own.saturating_add(overhead.map_or(0, |it| it.value()))
}

/// Those that use more than they asked for go first, then the lower priority, then the greater excess. Nobody asks
/// for process ids. A pod that could not be measured, as one that runs nothing yet, counts as using nothing.
pub fn victim<'a>(signal: Signal, all: impl Iterator<Item = Candidate<'a>>) -> Option<Candidate<'a>> {
    all.filter(|(pod, _)| !pod.is_critical()).min_by_key(|(pod, used)| {
        let excess = i128::from(used.unwrap_or(0)) - i128::from(request(pod, signal));
        (signal != Signal::Pids && excess <= 0, pod.spec.priority.unwrap_or(0), Reverse(excess))
    })
}

pub fn message(breach: &Breach, (pod, used): Candidate) -> String {
    let Some(used) = used.and_then(|it| it.try_into().ok()).map(Quantity::from_value) else { return breach.message() };
    let request = Quantity::from_value(request(pod, breach.signal));
    format!("{} The pod was using {used}, request is {request}.", breach.message())
}

/// Those that the kubelet puts on the event: what is short, and the containers that use more of it than they asked for.
pub fn annotations(signal: Signal, pod: &Pod, containers: &[(String, u64)]) -> Strings {
    let resource = signal.resource().name();
    let offender = |(name, used): &(String, u64)| {
        let request = pod.container(name)?.resources.requests.get(resource).map_or(0, |it| it.value());
        let used = i64::try_from(*used).ok().filter(|it| *it > request)?;
        Some((name.clone(), Quantity::from_value(used).to_string()))
    };
    let (names, amounts): (Vec<_>, Vec<_>) = containers.iter().filter_map(offender).unzip();
    let all = [
        ("starved_resource", resource.into()),
        ("offending_containers", names.join(",")),
        ("offending_containers_usage", amounts.join(",")),
    ];
    all.map(|(key, value)| (key.into(), value)).into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Origin;
    use crate::pod::fixture::pod_with;

    #[test]
    fn pods_go_by_excess_then_priority_then_size_and_critical_ones_never() {
        let make = |(name, priority, request, used): (&str, i32, u64, u64)| {
            let mut pod = pod_with(json!({"resources": {"requests": {"memory": request}}}));
            (pod.metadata.name, pod.spec.priority) = (name.into(), Some(priority));
            pod.origin = if name == "static" { Origin::File } else { Origin::Api };
            (pod, used)
        };
        let pods = [
            ("within", -5, 900, 800),
            ("important", 7, 0, 500),
            ("big", 0, 600, 700),
            ("greedy", 0, 0, 200),
            ("critical", 2_000_000_000, 0, 999),
            ("static", 0, 0, 999),
        ];
        let order = |signal| {
            let mut left = pods.map(make).to_vec();
            let mut order = Vec::new();
            while let Some((pod, _)) = victim(signal, left.iter().map(|(pod, used)| (pod, Some(*used)))) {
                order.push(pod.metadata.name.clone());
                left.retain(|(pod, _)| !order.contains(&pod.metadata.name));
            }
            order
        };
        assert_eq!(order(Signal::Memory), ["greedy", "big", "important", "within"]);
        assert_eq!(order(Signal::Pids), ["within", "big", "greedy", "important"]);
    }
}
