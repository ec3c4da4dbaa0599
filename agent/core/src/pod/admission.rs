//! Whether a new pod fits beside those that the node has. A pod is judged once, before it starts.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_formats::quantity::Quantity;

use crate::blocker::{Blocker, Ground, Resource, Ruling};
use crate::model::{Amounts, Container, NodeTaint, Pod, PodUid, Port, Qos, Strings};
use crate::node::Pressure;
use crate::policy::Refusal;

pub struct Room<'a> {
    pub name: &'a str,
    pub labels: &'a Strings,
    pub taints: &'a [NodeTaint],
    /// A resource that is not listed here is for someone else to judge.
    pub allocatable: &'a Amounts,
    pub pressure: Pressure,
    pub tenants: &'a [Tenant<'a>],
}

/// A pod that holds resources.
#[derive(Clone, Copy)]
pub struct Tenant<'a> {
    pub pod: &'a Pod,
    /// It is being stopped.
    pub leaving: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Admit,
    /// It will fit once the pods that are leaving, and these, have stopped.
    Await {
        preempt: Vec<PodUid>,
        why: String,
    },
    Reject(Ruling),
}

/// What the node knows beside the room, when it acts on a decision.
pub struct Circumstances<'a> {
    pub is_clustered: bool,
    /// Whether the Node has been read from the cluster, in this life or an earlier one.
    pub knows_node: bool,
    /// How long ago admission first went against the pod.
    pub doubted_for: Duration,
    /// Whether `holdfast hold` protects a pod.
    pub is_held: &'a dyn Fn(&PodUid) -> bool,
}

/// What the worker is to do with a new pod.
#[derive(Debug, PartialEq)]
pub enum Standing {
    Admitted,
    /// These others are to be preempted meanwhile.
    Waiting(Blocker, Vec<PodUid>),
    /// It would be rejected, but what that rests on may be out of date. It is judged again after [`NODE_LAG`].
    InDoubt(Blocker),
    Rejected(Ruling),
}

/// The scheduler may have seen a change to the Node that our watch has yet to bring, and a static pod's predecessor
/// may be about to go.
pub const NODE_LAG: Duration = Duration::from_secs(1);

/// CPU in thousandths of a core, and the rest in whole units.
fn units(name: &str, amount: Quantity) -> i64 {
    if name == "cpu" { amount.milli() } else { amount.value() }
}

/// The most of each resource that the pod asks for at once, and one of `pods`.
pub fn requests(pod: &Pod) -> BTreeMap<&str, i64> {
    let containers = || pod.spec.init_containers.iter().chain(&pod.spec.containers);
    let named = containers().flat_map(|it| it.resources.requests.keys().chain(it.resources.limits.keys()));
    let named = named.filter(|name| !containers().any(|it| it.claimed_resources.contains(name)));
    let amount = |name: &str| {
        let containers = || pod.peak(|it| Some(units(name, it.resources.request(name)))).unwrap_or(0);
        let most = pod.own_request(name).map_or_else(containers, |it| units(name, it));
        most.saturating_add(pod.spec.overhead.get(name).map_or(0, |it| units(name, *it)))
    };
    let named = named.chain(pod.own_resources()).chain(pod.spec.overhead.keys());
    named.map(|name| (name.as_str(), amount(name))).chain([("pods", 1)]).collect()
}

/// The first resource of which there is too little, and the figures.
pub fn shortage<'a>(pod: &Pod, allocatable: &Amounts, others: impl Iterator<Item = &'a Pod>) -> Option<Ruling> {
    let held: Vec<_> = others.map(requests).collect();
    requests(pod).into_iter().filter(|(_, wanted)| *wanted > 0).find_map(|(name, wanted)| {
        let capacity = units(name, *allocatable.get(name)?);
        let used = held.iter().filter_map(|it| it.get(name)).fold(0_i64, |sum, it| sum.saturating_add(*it));
        let why = format!(
            "Node didn't have enough resource: {name}, requested: {wanted}, used: {used}, capacity: {capacity}"
        );
        (used.saturating_add(wanted) > capacity).then(|| Ground::OutOf(name.into()).with(why))
    })
}

fn port_clash<'a>(pod: &Pod, mut others: impl Iterator<Item = &'a Pod>) -> Option<Ruling> {
    fn ports(pod: &Pod) -> impl Iterator<Item = (u16, &Port)> {
        let all = pod.serving_containers().flat_map(|it: &Container| &it.ports);
        let number = |it: &Port| if pod.spec.host_network { it.container_port } else { it.host_port };
        all.map(move |it| (number(it), it)).filter(|(number, _)| *number != 0)
    }
    let overlap = |one: &str, other: &str| one == other || [one, other].iter().any(|it| matches!(*it, "" | "0.0.0.0"));
    others.find_map(|other| {
        let taken = |(number, port): &(u16, &Port)| {
            ports(other).any(|(held, it)| {
                held == *number && it.protocol == port.protocol && overlap(&it.host_ip, &port.host_ip)
            })
        };
        let (number, _) = ports(pod).find(taken)?;
        let message = format!("Predicate NodePorts failed: host port {number} is held by pod {}", other.title());
        Some(Ground::PortTaken.with(message))
    })
}

fn misplacement(pod: &Pod, room: &Room<'_>) -> Option<Ruling> {
    let tolerated = |taint: &NodeTaint| pod.spec.tolerations.iter().any(|it| it.tolerates(taint));
    let selected = pod.spec.node_selector.iter().all(|(key, value)| room.labels.get(key) == Some(value))
        && pod.spec.affinity.node_affinity.required.as_ref().is_none_or(|it| it.matches(room.name, room.labels));
    let taint = room.taints.iter().find(|it| it.effect == "NoExecute" && !pod.is_static() && !tolerated(it));
    let memory = NodeTaint {
        key: "node.kubernetes.io/memory-pressure".into(),
        effect: "NoSchedule".into(),
        ..Default::default()
    };
    let pressures = [
        (Resource::Memory, room.pressure.memory && pod.qos() == Qos::BestEffort && !tolerated(&memory)),
        (Resource::Disk, room.pressure.disk),
        (Resource::Pids, room.pressure.pids),
    ];
    let pressure = pressures.into_iter().find(|(_, on)| *on && !pod.is_critical());
    if pod.spec.os.as_ref().is_some_and(|os| os.name != "linux") {
        Some(Ground::WrongOs.with("Failed to admit pod as the OS field doesn't match node OS"))
    } else if !selected {
        Some(
            Ground::NodeAffinity
                .with("Predicate NodeAffinity failed: node(s) didn't match Pod's node affinity/selector"),
        )
    } else if let Some(taint) = taint {
        Some(Ground::Taint.with(format!("Predicate TaintToleration failed: the pod does not tolerate {}", taint.key)))
    } else {
        pressure.map(|(short, _)| Ground::UnderPressure(short).with(short.pressure_message()))
    }
}

pub fn decide(pod: &Pod, room: &Room<'_>) -> Decision {
    if let Some(ruling) = misplacement(pod, room) {
        return Decision::Reject(ruling);
    }
    let obstacle = |others: &[&Pod]| {
        port_clash(pod, others.iter().copied()).or_else(|| shortage(pod, room.allocatable, others.iter().copied()))
    };
    let Some(Ruling { message: why, .. }) = obstacle(&room.tenants.iter().map(|it| it.pod).collect::<Vec<_>>()) else {
        return Decision::Admit;
    };
    let staying: Vec<&Pod> = room.tenants.iter().filter(|it| !it.leaving).map(|it| it.pod).collect();
    let Some(ruling) = obstacle(&staying) else { return Decision::Await { preempt: Vec::new(), why } };
    // Only a critical pod makes room, and only in resources.
    let outranks = |other: &&Pod| {
        !other.is_critical() || pod.spec.priority.zip(other.spec.priority).is_some_and(|(own, its)| own > its)
    };
    let (mut candidates, mut kept): (Vec<&Pod>, Vec<&Pod>) = staying.iter().copied().partition(outranks);
    if !pod.is_critical() || port_clash(pod, staying.iter().copied()).is_some() || obstacle(&kept).is_some() {
        return Decision::Reject(ruling);
    }
    // Each stays if there is still room with it, the most valued asked first.
    candidates.sort_by_key(|it| std::cmp::Reverse((it.qos() as u8, it.spec.priority)));
    let mut preempt = Vec::new();
    for candidate in candidates {
        kept.push(candidate);
        if obstacle(&kept).is_some() {
            preempt.extend(kept.pop().map(|it| it.uid().clone()));
        }
    }
    Decision::Await { preempt, why }
}

/// Adds the word of the CPU, memory and topology policies. `Err` is what the pod waits for.
pub fn with_policies(decision: Decision, refusal: Option<Refusal>) -> Result<Decision, Blocker> {
    match (decision, refusal) {
        // The kubelet asks the policies after pressure, and before all else, so it gives their reason.
        (decision @ Decision::Reject(Ruling { ground: Ground::UnderPressure(_), .. }), _) => Ok(decision),
        (_, Some(Refusal::Reject(ruling))) => Ok(Decision::Reject(ruling)),
        (Decision::Admit, Some(Refusal::Wait(blocker))) => Err(blocker),
        (decision, _) => Ok(decision),
    }
}

pub fn standing(pod: &Pod, decision: Decision, it: &Circumstances<'_>) -> Standing {
    match decision {
        Decision::Admit => Standing::Admitted,
        Decision::Await { preempt, why } if !pod.is_static() && preempt.iter().any(it.is_held) => {
            Standing::Waiting(Blocker::Held(why), Vec::new())
        }
        Decision::Await { preempt, why } => Standing::Waiting(Blocker::OthersLeaving(why), preempt),
        Decision::Reject(ruling) => {
            let rests_on_node = match &ruling.ground {
                // Only the Node tells of an extended resource.
                Ground::OutOf(resource) => resource.contains('/'),
                ground => matches!(ground, Ground::NodeAffinity | Ground::Taint),
            };
            let may_lag = rests_on_node && it.is_clustered;
            if (may_lag && !it.knows_node) || ((may_lag || pod.is_static()) && it.doubted_for < NODE_LAG) {
                return Standing::InDoubt(Blocker::Node(ruling));
            }
            Standing::Rejected(ruling.ground.with(format!("Pod was rejected: {}", ruling.message)))
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::model::Origin;
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::fixture::{pod, pod_with};

    fn judged(pod: &Pod, tenants: &[Tenant<'_>]) -> Decision {
        let room = Room {
            name: "n",
            labels: &[("zone".into(), "7".into())].into(),
            taints: &[NodeTaint { key: "soft".into(), effect: "NoSchedule".into(), ..Default::default() }],
            allocatable: &[("cpu".into(), Quantity::from_value(2)), ("pods".into(), Quantity::from_value(9))].into(),
            pressure: Pressure::default(),
            tenants,
        };
        decide(pod, &room)
    }

    fn reason(decision: Decision) -> String {
        if let Decision::Reject(it) = decision { it.ground.reason().into() } else { format!("{decision:?}") }
    }

    fn asking(uid: &str, resources: Value) -> Pod {
        let mut pod = pod_with(json!({"resources": resources}));
        pod.metadata.uid = uid.into();
        pod
    }

    #[test]
    fn an_init_container_counts_beside_the_sidecars_before_it_and_not_beside_the_rest() {
        let cpu = |name: &str, cpu: &str, policy: Value| json!({"name": name, "image": "i", "restartPolicy": policy, "resources": {"limits": {"cpu": cpu}}});
        let inits = [cpu("side", "100m", json!("Always")), cpu("init", "500m", Value::Null)];
        let pod = pod(
            json!({"initContainers": inits, "containers": [cpu("app", "300m", Value::Null)], "overhead": {"cpu": "1m"}}),
        );
        assert_eq!(requests(&pod), [("cpu", 601), ("pods", 1)].into());
    }

    #[test]
    fn selectors_and_affinity_must_match_the_nodes_labels() {
        let term = |key: &str, operator: &str, value: &str| {
            let terms = json!([{"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]}]);
            json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
        };
        let cases = [
            (json!({"nodeSelector": {"zone": "7"}}), "Admit"),
            (json!({"nodeSelector": {"zone": "8"}}), "NodeAffinity"),
            (term("zone", "Gt", "6"), "Admit"),
            (term("zone", "NotIn", "7"), "NodeAffinity"),
            (term("rack", "NotIn", "7"), "Admit"),
            (json!({"os": {"name": "windows"}}), "PodOSNotSupported"),
        ];
        for (spec, expected) in cases {
            assert_eq!(reason(judged(&pod(spec.clone()), &[])), expected, "{spec}");
        }
    }

    #[test]
    fn what_a_leaving_pod_holds_is_waited_for_and_what_a_staying_one_holds_is_not() {
        let cases = [
            (json!({"ports": [{"containerPort": 1, "hostPort": 80}]}), "NodePorts"),
            (json!({"resources": {"requests": {"cpu": 2}}}), "OutOfcpu"),
        ];
        for (fields, expected) in cases {
            let pod = &pod_with(fields);
            assert_eq!(reason(judged(pod, &[Tenant { pod, leaving: false }])), expected);
            assert!(
                matches!(judged(pod, &[Tenant { pod, leaving: true }]), Decision::Await { preempt, .. } if preempt.is_empty())
            );
        }
    }

    #[test]
    fn a_critical_pod_preempts_no_more_than_it_must_and_spares_the_guaranteed() {
        let pods = [
            asking("idle", json!({})),
            asking("burstable", json!({"requests": {"cpu": 1}})),
            asking("guaranteed", json!({"limits": {"cpu": 1, "memory": 1}})),
        ];
        let tenants: Vec<_> = pods.iter().map(|pod| Tenant { pod, leaving: false }).collect();
        let mut critical = asking("new", json!({"requests": {"cpu": 1}}));
        critical.spec.priority = Some(2_000_000_000);
        assert!(
            matches!(judged(&critical, &tenants), Decision::Await { preempt, .. } if preempt == ["burstable".into()])
        );
    }

    #[test]
    fn a_rejection_that_may_rest_on_old_news_waits_a_moment_and_a_hold_keeps_victims() {
        use Origin::{Api, File};
        let reject = |ground: Ground| Decision::Reject(ground.with("no"));
        let sensor = || reject(Ground::OutOf("vendor.example/sensor".into()));
        let preempt = |uid: &str| Decision::Await { preempt: vec![uid.into()], why: "full".into() };
        for (origin, decision, is_clustered, knows_node, doubted_seconds, expected) in [
            (Api, Decision::Admit, true, false, 0, "admitted"),
            (Api, reject(Ground::NodeAffinity), true, true, 0, "in doubt"),
            (Api, reject(Ground::NodeAffinity), true, true, 1, "Pod was rejected: no"),
            (Api, reject(Ground::Taint), true, false, 99, "in doubt"),
            (Api, sensor(), true, true, 0, "in doubt"),
            (Api, reject(Ground::OutOf("cpu".into())), true, false, 0, "Pod was rejected: no"),
            (File, reject(Ground::PortTaken), false, false, 0, "in doubt"),
            (File, reject(Ground::NodeAffinity), false, false, 1, "Pod was rejected: no"),
            (Api, preempt("free"), true, true, 0, "waiting for other pods to stop: full, 1"),
            (Api, preempt("held"), true, true, 0, "waiting for the hold on running pods to end: full, 0"),
            (File, preempt("held"), true, true, 0, "waiting for other pods to stop: full, 1"),
        ] {
            let doubted_for = Duration::from_secs(doubted_seconds);
            let it = Circumstances { is_clustered, knows_node, doubted_for, is_held: &|uid| uid.as_str() == "held" };
            let found = match standing(&Pod { origin, ..pod(json!({})) }, decision.clone(), &it) {
                Standing::Admitted => "admitted".into(),
                Standing::InDoubt(_) => "in doubt".into(),
                Standing::Waiting(blocker, victims) => format!("{blocker}, {}", victims.len()),
                Standing::Rejected(ruling) => ruling.message,
            };
            assert_eq!(found, expected, "{origin:?} {decision:?}");
        }
    }

    #[test]
    fn the_policies_speak_after_pressure_and_before_all_else() {
        let pressure = Decision::Reject(Ground::UnderPressure(Resource::Disk).with(""));
        let port = Decision::Reject(Ground::PortTaken.with(""));
        let ruling = Ground::Other("SMTAlignmentError".into()).with("");
        let wait = Some(Refusal::Wait(Blocker::UnderWay));
        for (decision, refusal, expected) in [
            (pressure.clone(), Some(Refusal::Reject(ruling.clone())), Ok(pressure)),
            (port.clone(), Some(Refusal::Reject(ruling.clone())), Ok(Decision::Reject(ruling))),
            (port.clone(), wait.clone(), Ok(port)),
            (Decision::Admit, wait, Err(Blocker::UnderWay)),
            (Decision::Admit, None, Ok(Decision::Admit)),
        ] {
            assert_eq!(with_policies(decision, refusal), expected);
        }
    }
}
