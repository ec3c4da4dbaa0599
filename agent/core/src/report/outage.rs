//! What of a node would not come through an outage of its uplink, with a power cut in it.

use std::collections::BTreeSet;

use super::VolumeRow;
use crate::model::{DnsPolicy, NodeTaint, Pod, Strings};
use crate::volume::custody;

pub const AUTONOMOUS: &str = "holdfast.node-restriction.kubernetes.io/autonomous";
/// The control plane gives a node that it misses one or the other.
const TAINTS: [&str; 2] = ["node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready"];
const SET_UP: &str = "run `holdfast setup` here, and `kubectl apply -k deploy`";

super::report! {
    pub struct Risk {
        /// `eviction`, `services`, `names`, `image` or `volume`.
        pub kind: String,
        pub problem: String,
        pub fix: String,
    }
}

#[derive(Clone, Default)]
pub struct Node<'a> {
    pub name: &'a str,
    /// `None` when standalone.
    pub labels: Option<&'a Strings>,
    /// Those that are to run.
    pub pods: Vec<&'a Pod>,
    pub volumes: Vec<&'a VolumeRow>,
    /// Those of the pods' images that the runtime lacks.
    pub missing_images: Vec<String>,
    /// Whether the agent holds the Services. It then serves them also where a rival cannot start.
    pub has_services: bool,
    /// Whether a kube-proxy runs as a pod that the local API answers.
    pub has_offline_proxy: bool,
    /// Whether its own DNS server listens, and knows the cluster's Services.
    pub has_names: bool,
    /// The UIDs of the pods whose sandboxes were made without that server.
    pub older_than_dns: BTreeSet<String>,
}

/// The first toleration that matches a taint decides.
fn is_evicted(pod: &Pod) -> bool {
    let stays = |key: &&str| {
        let taint = NodeTaint { key: (*key).into(), effect: "NoExecute".into(), ..NodeTaint::default() };
        pod.spec.tolerations.iter().find(|it| it.tolerates(&taint)).is_some_and(|it| it.toleration_seconds.is_none())
    };
    !pod.is_static() && !TAINTS.iter().all(stays)
}

fn uses_cluster_names(pod: &Pod) -> bool {
    match pod.spec.dns_policy {
        DnsPolicy::ClusterFirst => !pod.spec.host_network,
        policy => policy == DnsPolicy::ClusterFirstWithHostNet,
    }
}

pub fn risks(node: &Node<'_>) -> Vec<Risk> {
    let mut all = Vec::new();
    let mut add = |kind: &str, names: Vec<String>, problem: &str, fix: &str| {
        let problem = format!("{problem}: {}", names.join(", "));
        all.extend((!names.is_empty()).then(|| Risk { kind: kind.into(), problem, fix: fix.into() }));
    };
    let titles =
        |is_so: &dyn Fn(&Pod) -> bool| Vec::from_iter(node.pods.iter().filter(|it| is_so(it)).map(|it| it.title()));
    if let Some(labels) = node.labels {
        let is_autonomous = labels.get(AUTONOMOUS).is_some_and(|it| it == "true");
        let label = format!("run `kubectl apply -k deploy`, and `kubectl label node {} {AUTONOMOUS}=true`", node.name);
        add("eviction", titles(&|it| !is_autonomous && is_evicted(it)), "the cluster would evict these pods", &label);
        let has_rules = node.has_services || node.has_offline_proxy;
        let callers = titles(&|it| !has_rules && !it.spec.host_network);
        add("services", callers, "after a power cut, these pods would reach no Service", SET_UP);
        let askers = titles(&|it| !node.has_names && uses_cluster_names(it));
        add("names", askers, "these pods could not look up Services by name", SET_UP);
        let older =
            titles(&|it| node.has_names && uses_cluster_names(it) && node.older_than_dns.contains(it.uid().as_str()));
        add(
            "names",
            older,
            "these pods still ask the cluster's DNS",
            "replace them, as with `kubectl rollout restart`",
        );
    }
    let fetch = "let them be pulled, or load them with `holdfast images import`";
    add("image", node.missing_images.clone(), "these images are not on the node", fetch);
    let waiting = node.volumes.iter().filter(|it| it.waits_offline).map(|it| format!("{} ({})", it.pod, it.name));
    let problem = "after a power cut these pods would wait, as their single-writer volumes may have moved";
    add("volume", waiting.collect(), problem, &custody::advice());
    all
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(spec: Value) -> Pod {
        serde_json::from_value(json!({"metadata": {"namespace": "shop", "name": "till"}, "spec": spec})).unwrap()
    }

    #[test]
    fn a_pod_stays_only_if_the_first_match_for_each_taint_has_no_bound() {
        let bounded = json!({"key": TAINTS[0], "operator": "Exists", "tolerationSeconds": 300});
        let [first, second] = TAINTS.map(|key| json!({"key": key, "operator": "Exists", "effect": "NoExecute"}));
        let any = json!({"operator": "Exists"});
        for (tolerations, expected) in [
            (json!([]), true),
            (json!([first]), true),
            (json!([first, second]), false),
            (json!([any, bounded]), false),
            (json!([bounded, any]), true),
        ] {
            assert_eq!(is_evicted(&pod(json!({"tolerations": tolerations}))), expected, "{tolerations}");
        }
    }

    #[test]
    fn each_remedy_takes_its_own_risk_away() {
        let kinds = |node: Node<'_>| Vec::from_iter(risks(&node).into_iter().map(|it| it.kind)).join(" ");
        let (till, on_host) = (pod(json!({})), pod(json!({"hostNetwork": true})));
        let (none, autonomous) = (Strings::new(), Strings::from([(AUTONOMOUS.into(), "true".into())]));
        let bare = || Node { labels: Some(&none), pods: vec![&till], ..Node::default() };
        let volume = VolumeRow { waits_offline: true, ..VolumeRow::default() };
        let standalone = Node { labels: None, missing_images: vec!["a".into()], volumes: vec![&volume], ..bare() };
        assert_eq!(kinds(bare()), "eviction services names");
        assert_eq!(kinds(Node { labels: Some(&autonomous), ..bare() }), "services names");
        assert_eq!(kinds(Node { has_services: true, ..bare() }), "eviction names");
        assert_eq!(kinds(Node { has_offline_proxy: true, has_names: true, ..bare() }), "eviction");
        let older_than_dns = [till.uid().to_string()].into();
        assert_eq!(kinds(Node { has_services: true, has_names: true, older_than_dns, ..bare() }), "eviction names");
        assert_eq!(kinds(Node { pods: vec![&on_host], ..bare() }), "eviction");
        assert_eq!(kinds(Node { pods: Vec::new(), ..bare() }), "");
        assert_eq!(kinds(standalone), "image volume");
    }
}
