//! What came of each test on one side, and how two sides compare.

use std::collections::BTreeMap;
use std::path::Path;

use holdfast_tests::prelude::*;

/// Those that need no peer to say that they can pass here.
pub const UNRIVALLED: [&str; 2] = ["DNS", "NetworkPolicy"];
/// Each with the start of its files' paths in Kubernetes. The first that fits counts.
pub const SUITES: [(&str, &str); 6] = [
    ("test/e2e/common", "test/e2e/common"),
    ("test/e2e_node", "test/e2e_node"),
    (UNRIVALLED[0], "test/e2e/network/dns"),
    (UNRIVALLED[1], "test/e2e/network/netpol"),
    ("Services", "test/e2e/network"),
    ("critest", "cri-tools"),
];

/// By a test's full name: its `suite`, its `state` in Ginkgo's words, and `why` it did not pass.
pub type Results = BTreeMap<String, Value>;

pub fn read(report: &Path) -> Results {
    let bytes = std::fs::read(report).unwrap_or_else(|why| panic!("the suite left no {}: {why}", report.display()));
    from_report(&serde_json::from_slice(&bytes).unwrap())
}

/// The tests in a Ginkgo report, without those that the focus left out.
fn from_report(report: &Value) -> Results {
    let ran = |spec: &&Value| {
        spec["LeafNodeType"] == "It" && spec["State"] != "pending" && spec["NumAttempts"].as_u64() > Some(0)
    };
    let entry = |spec: &Value| {
        let words = items(&spec["ContainerHierarchyTexts"]).iter().chain([&spec["LeafNodeText"]]);
        let name = words.map(text).filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
        let suite = SUITES.iter().find(|it| text(&spec["LeafNodeLocation"]["FileName"]).contains(it.1));
        let why = &spec["Failure"]["Message"];
        (name, json!({"suite": suite.unwrap_or(&SUITES[1]).0, "state": spec["State"], "why": why}))
    };
    items(report).iter().flat_map(|run| items(&run["SpecReports"])).filter(ran).map(entry).collect()
}

/// How many tests of a suite passed, failed and skipped themselves.
pub fn counts(results: &Results, suite: &str) -> [usize; 3] {
    let mut counts = [0; 3];
    for result in results.values().filter(|result| result["suite"] == suite) {
        counts[match text(&result["state"]) {
            "passed" => 0,
            "skipped" => 2,
            _ => 1,
        }] += 1;
    }
    counts
}

/// The tests that the peer passed and holdfast failed, skipped or never reached, and those with no peer that it failed.
pub fn gaps<'a>(peer: &'a Results, holdfast: &'a Results) -> Vec<&'a str> {
    let passed = |results: &Results, name: &str| results.get(name).is_some_and(|result| result["state"] == "passed");
    let is_due = |it: &Value| UNRIVALLED.contains(&text(&it["suite"])) && it["state"] != "skipped";
    let due = holdfast.iter().filter(|(name, result)| is_due(result) && !passed(peer, name)).map(|it| it.0);
    let due = peer.keys().filter(|name| passed(peer, name)).chain(due);
    due.map(String::as_str).filter(|name| !passed(holdfast, name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(name: &str, state: &str, attempts: u32, file: &str) -> Value {
        json!({
            "LeafNodeType": "It", "ContainerHierarchyTexts": ["Pods", ""], "LeafNodeText": name, "State": state,
            "NumAttempts": attempts, "LeafNodeLocation": {"FileName": file},
        })
    }

    fn side(states: &[(&str, &str)]) -> Results {
        let specs: Vec<_> = states.iter().map(|(name, state)| spec(name, state, 1, "test/e2e_node/a.go")).collect();
        from_report(&json!([{"SpecReports": specs}]))
    }

    #[test]
    fn a_test_that_skips_itself_counts_and_one_outside_the_focus_does_not() {
        let file = "k8s.io/kubernetes/test/e2e/common/node/pods.go";
        let specs = [spec("a", "passed", 1, file), spec("b", "skipped", 1, file), spec("c", "skipped", 0, file)];
        let results = from_report(&json!([{"SpecReports": specs}]));
        assert_eq!(results.keys().collect::<Vec<_>>(), ["Pods a", "Pods b"]);
        assert_eq!([0, 1].map(|it| counts(&results, SUITES[it].0)), [[1, 0, 1], [0, 0, 0]]);
    }

    #[test]
    fn anything_but_a_pass_is_a_gap_where_the_kubelet_passed() {
        let kubelet = side(&[("a", "passed"), ("b", "passed"), ("c", "passed"), ("d", "passed"), ("e", "failed")]);
        let holdfast = side(&[("a", "passed"), ("b", "timedout"), ("c", "skipped"), ("e", "failed")]);
        assert_eq!(gaps(&kubelet, &holdfast), ["Pods b", "Pods c", "Pods d"]);
    }

    #[test]
    fn a_failed_test_of_policy_is_a_gap_by_itself() {
        let specs = ["passed", "failed", "skipped"].map(|it| spec(it, it, 1, "test/e2e/network/netpol/a.go"));
        assert_eq!(gaps(&Results::new(), &from_report(&json!([{"SpecReports": specs}]))), ["Pods failed"]);
    }
}
