//! What a verdict means for a lost Node and its pods.

use holdfast_formats::peers::vote::short;
use holdfast_kube::{is_leaving, items, name, node_of, uid};
use k8s_openapi::api::authentication::v1::UserInfo;
use k8s_openapi::api::core::v1::{Node, Pod, PodCondition, Taint};
use serde::Deserialize;
use serde_json::{Value, json};

use super::tally::{Standing, Verdict};

pub const VERDICT_ANNOTATION: &str = "holdfast/peer-verdict";

/// That of an AdmissionReview.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    #[serde(default)]
    pub uid: String,
    #[serde(default)]
    user_info: UserInfo,
    object: Option<Subject>,
    old_object: Option<Subject>,
}

#[derive(Deserialize)]
#[serde(tag = "kind")]
enum Subject {
    Node(Box<Node>),
    Pod(Box<Pod>),
    #[serde(other)]
    Other,
}

fn evicts(taint: &Taint) -> bool {
    taint.key == "node.kubernetes.io/unreachable" && taint.effect == "NoExecute"
}

/// The Node's taints without the one that evicts, if it has that and is shielded. The one that keeps new pods off stays.
pub fn taints<'a>(node: &'a Node, standing: Option<&Standing>) -> Option<Vec<&'a Taint>> {
    let all = items(&node.spec.as_ref()?.taints);
    let is_shielded = standing?.verdict == Verdict::Alive && all.iter().any(evicts);
    is_shielded.then(|| all.iter().filter(|it| !evicts(it)).collect())
}

/// One of a pod's conditions, with its place among them.
fn find_condition<'a>(pod: &'a Pod, kind: &str) -> Option<(usize, &'a PodCondition)> {
    items(&pod.status.as_ref()?.conditions).iter().enumerate().find(|it| it.1.type_ == kind)
}

/// Its `status`, or nothing.
pub fn condition<'a>(pod: &'a Pod, kind: &str) -> &'a str {
    find_condition(pod, kind).map_or("", |it| &it.1.status)
}

/// Whether a pod of a lost node is to count as ready. `None` leaves it as it is.
///
/// The control plane clears only the condition `Ready`, so `ContainersReady` is still the node's last word.
pub fn is_ready(pod: &Pod, standing: &Standing) -> Option<bool> {
    let gates = pod.spec.iter().flat_map(|it| items(&it.readiness_gates)).map(|it| it.condition_type.as_str());
    let was_ready = gates.chain(["ContainersReady"]).all(|it| condition(pod, it) == "True");
    match (standing.verdict, &standing.unready) {
        (Verdict::Pending, _) => None,
        (Verdict::Alive, _) if !was_ready || is_leaving(pod) => Some(false),
        (Verdict::Alive, Some(unready)) => Some(!unready.contains(&short(uid(pod)))),
        // Its own word may have run out, and what it last said is on the pod.
        (Verdict::Alive, None) => None,
        (Verdict::Dead | Verdict::Undecided, _) => Some(false),
    }
}

/// The JSON patch for an admission request, if it needs one. `standing` looks a node up.
pub fn admit<'a>(request: &Request, standing: impl Fn(&str) -> Option<&'a Standing>) -> Option<Value> {
    let (path, value) = match (request.object.as_ref()?, &request.old_object) {
        (Subject::Node(new), _) => ("/spec/taints".into(), json!(taints(new, standing(name(&**new)))?)),
        (Subject::Pod(new), Some(Subject::Pod(old))) => {
            let standing = standing(node_of(new)).filter(|it| it.verdict == Verdict::Alive)?;
            let is_by_node = items(&request.user_info.groups).iter().any(|it| it == "system:nodes");
            let (_, before) = find_condition(old, "Ready")?;
            let (place, after) = find_condition(new, "Ready")?;
            let falls = before.status == "True" && after.status == "False";
            (falls && !is_by_node && is_ready(new, standing) != Some(false)).then_some(())?;
            (format!("/status/conditions/{place}"), json!(before))
        }
        _ => return None,
    };
    Some(json!([{"op": "replace", "path": path, "value": value}]))
}

#[cfg(test)]
mod tests {
    use holdfast_formats::novel::novel_throughout;

    use super::*;

    fn standing(verdict: Verdict, unready: Option<&str>) -> Standing {
        Standing { verdict, unready: unready.map(|it| [it.into()].into()), summary: String::new() }
    }

    fn pod(ready: &str, containers: &str, gate: &str) -> Value {
        let conditions = [("Ready", ready), ("ContainersReady", containers), ("gate", gate)];
        json!({
            "kind": "Pod",
            "metadata": {"uid": "12345678-9"},
            "spec": {"nodeName": "a", "readinessGates": [{"conditionType": "gate"}]},
            "status": {"conditions": conditions.map(|(kind, status)| json!({"type": kind, "status": status}))},
        })
    }

    #[test]
    fn only_a_pod_that_is_ready_by_its_own_nodes_word_keeps_its_place() {
        for (verdict, unready, containers, gate, group, is_kept) in [
            (Verdict::Alive, Some(""), "True", "True", "", true),
            (Verdict::Alive, None, "True", "True", "", true),
            (Verdict::Alive, Some("12345678"), "True", "True", "", false),
            (Verdict::Alive, Some(""), "False", "True", "", false),
            (Verdict::Alive, Some(""), "True", "False", "", false),
            (Verdict::Alive, Some(""), "True", "True", "system:nodes", false),
            (Verdict::Pending, Some(""), "True", "True", "", false),
            (Verdict::Undecided, Some(""), "True", "True", "", false),
            (Verdict::Dead, None, "True", "True", "", false),
        ] {
            let old = pod("True", "True", "True");
            let standing = standing(verdict, unready);
            let request =
                json!({"object": pod("False", containers, gate), "oldObject": old, "userInfo": {"groups": [group]}});
            let kept = admit(&Request::deserialize(novel_throughout(request.clone())).unwrap(), |_| Some(&standing))
                .map(|patch| {
                    let mut pod = request["object"].clone();
                    json_patch::patch(&mut pod, &json_patch::Patch::deserialize(patch).unwrap()).unwrap();
                    pod["status"]["conditions"].take()
                });
            assert_eq!(kept, is_kept.then(|| old["status"]["conditions"].clone()), "{standing:?} {request}");
        }
    }

    #[test]
    fn a_live_node_loses_only_the_taint_that_evicts() {
        let taint = |key: &str, effect: &str| json!({"key": format!("node.kubernetes.io/{key}"), "effect": effect});
        let others = [taint("unreachable", "NoSchedule"), taint("out-of-service", "NoExecute")];
        let node = json!({"spec": {"taints": [others[0], taint("unreachable", "NoExecute"), others[1]]}});
        let node = Node::deserialize(node).unwrap();
        assert_eq!(json!(taints(&node, Some(&standing(Verdict::Alive, None)))), json!(others));
        assert_eq!((taints(&node, Some(&standing(Verdict::Undecided, None))), taints(&node, None)), (None, None));
    }
}
