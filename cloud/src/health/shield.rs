//! What a verdict means for a lost Node and its pods.

use holdfast_controller::api::{condition, is_leaving, items, of_type, text};
use holdfast_formats::peers::vote::short;
use serde_json::{Value, json};

use super::tally::{Standing, Verdict};

pub const VERDICT_ANNOTATION: &str = "holdfast/peer-verdict";

fn evicts(taint: &Value) -> bool {
    taint["key"] == "node.kubernetes.io/unreachable" && taint["effect"] == "NoExecute"
}

/// The Node's taints without the one that evicts, if it has that and is shielded. The one that keeps new pods off stays.
pub fn taints(node: &Value, standing: Option<&Standing>) -> Option<Value> {
    let all = items(&node["spec"]["taints"]);
    let is_shielded = standing?.verdict == Verdict::Alive && all.iter().any(evicts);
    is_shielded.then(|| all.iter().filter(|it| !evicts(it)).cloned().collect())
}

/// Whether a pod of a lost node is to count as ready. `None` leaves it as it is.
///
/// The control plane clears only the condition `Ready`, so `ContainersReady` is still the node's last word.
pub fn is_ready(pod: &Value, standing: &Standing) -> Option<bool> {
    let gates = items(&pod["spec"]["readinessGates"]).iter().map(|it| text(&it["conditionType"]));
    let was_ready = gates.chain(["ContainersReady"]).all(|it| condition(pod, it) == "True");
    match (standing.verdict, &standing.unready) {
        (Verdict::Pending, _) => None,
        (Verdict::Alive, _) if !was_ready || is_leaving(pod) => Some(false),
        (Verdict::Alive, Some(unready)) => Some(!unready.contains(&short(text(&pod["metadata"]["uid"])))),
        // Its own word may have run out, and what it last said is on the pod.
        (Verdict::Alive, None) => None,
        (Verdict::Dead | Verdict::Undecided, _) => Some(false),
    }
}

/// The pod's conditions with `Ready` replaced.
pub fn with_ready(pod: &Value, ready: &Value) -> Value {
    items(&pod["status"]["conditions"])
        .iter()
        .map(|it| if it["type"] == "Ready" { ready } else { it })
        .cloned()
        .collect()
}

/// The patch for an admission request, if it needs one. `standing` looks a node up.
pub fn admit<'a>(request: &Value, standing: impl Fn(&str) -> Option<&'a Standing>) -> Option<Value> {
    let new = &request["object"];
    let old = &request["oldObject"];
    let (path, value) = if request["kind"]["kind"] == "Node" {
        ("/spec/taints", taints(new, standing(text(&new["metadata"]["name"])))?)
    } else {
        let standing = standing(text(&new["spec"]["nodeName"])).filter(|it| it.verdict == Verdict::Alive)?;
        let is_by_node = items(&request["userInfo"]["groups"]).iter().any(|it| it == "system:nodes");
        let falls = condition(old, "Ready") == "True" && condition(new, "Ready") == "False";
        (falls && !is_by_node && is_ready(new, standing) != Some(false)).then_some(())?;
        ("/status/conditions", with_ready(new, of_type(&old["status"]["conditions"], "Ready")))
    };
    Some(json!([{"op": "replace", "path": path, "value": value}]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn standing(verdict: Verdict, unready: Option<&str>) -> Standing {
        Standing { verdict, unready: unready.map(|it| [it.into()].into()), summary: String::new() }
    }

    fn pod(ready: &str, containers: &str, gate: &str) -> Value {
        let conditions = [("Ready", ready), ("ContainersReady", containers), ("gate", gate)];
        json!({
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
            let kept = admit(&request, |_| Some(&standing)).map(|patch| patch[0]["value"].clone());
            assert_eq!(kept, is_kept.then(|| old["status"]["conditions"].clone()), "{standing:?} {request}");
        }
    }

    #[test]
    fn a_live_node_loses_only_the_taint_that_evicts() {
        let taint = |key: &str, effect: &str| json!({"key": format!("node.kubernetes.io/{key}"), "effect": effect});
        let others = [taint("unreachable", "NoSchedule"), taint("out-of-service", "NoExecute")];
        let node = json!({"spec": {"taints": [others[0], taint("unreachable", "NoExecute"), others[1]]}});
        assert_eq!(taints(&node, Some(&standing(Verdict::Alive, None))), Some(json!(others)));
        assert_eq!((taints(&node, Some(&standing(Verdict::Undecided, None))), taints(&node, None)), (None, None));
    }
}
