//! Sites of three, whose nodes lose their uplink or their power.

use std::time::Duration;

use holdfast_tests::prelude::*;
use holdfast_tests::{fleet, world};

use crate::rig::{self, SITE, Site, TOLERATION, cloud, pods_of, workload};

suite!(; holdfast_only:
    a_lost_uplink_moves_no_pod_though_it_does_with_peer_health_off,
    a_power_cut_moves_pods_whatever_votes_are_forged,
    a_verdict_expires_though_its_votes_are_replayed,
);

const VOTES: &str = "holdfast/peer-votes";
/// For the control plane to give a node up, and then evict.
const LOSING: Duration = Duration::from_secs(200);

fn site(t: &Scope, letter: &str, enabled: bool) -> Site {
    cloud(t);
    let site = Site::boot(t, (SITE, letter), 3, json!({"peerHealth": {"enabled": enabled}}));
    for node in site.nodes.iter().filter(|_| enabled) {
        until("a whole roster", || node.cli("status").stdout.contains("where 3 take part"));
    }
    site
}

/// A Deployment's one pod, which starts on the site's first node. A file makes it unready.
fn deploy(t: &Scope, site: &Site, app: &str) -> Value {
    let first = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [site.nodes[0].name]}]});
    let affinity = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": first}]}});
    let main = json!({"readinessProbe": {"httpGet": {"port": 80}, "periodSeconds": 1, "timeoutSeconds": 20}});
    let spec =
        workload(app, &serving("echo open"), main, json!({"nodeSelector": {SITE: site.name}, "affinity": affinity}));
    t.create(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": app}, "spec": spec}));
    let spec = json!({"selector": {"app": app}, "ports": [{"port": 80}]});
    t.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": app}, "spec": spec}));
    let pod = t.await_ready(&find("the pod", || pods_of(t, app).pop()));
    assert_eq!(pod["spec"]["nodeName"], *site.nodes[0].name);
    assert_eq!(
        item(&pod["spec"]["tolerations"], "key", "node.kubernetes.io/unreachable")["tolerationSeconds"],
        TOLERATION
    );
    until("its endpoint", || is_served(t, app));
    pod
}

fn is_served(t: &Scope, app: &str) -> bool {
    let path = format!("/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices", t.namespace());
    let slices = t.api().get(&format!("{path}?labelSelector=kubernetes.io/service-name%3D{app}"));
    items(&slices["items"]).iter().flat_map(|it| items(&it["endpoints"])).any(|it| it["conditions"]["ready"] == true)
}

fn has_moved(t: &Scope, app: &str, from: &Node) -> bool {
    pods_of(t, app).iter().any(|it| is_ready(it) && it["spec"]["nodeName"] != *from.name)
}

fn verdict(t: &Scope, node: &Node) -> String {
    text(&t.node_object(node)["metadata"]["annotations"]["holdfast/peer-verdict"]).into()
}

fn lease(node: &Node) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{}", node.name)
}

fn votes(t: &Scope, node: &Node) -> Value {
    find("votes", || serde_json::from_str(text(&t.api().get(&lease(node))["metadata"]["annotations"][VOTES])).ok())
}

/// Writes on a Lease with a node's credentials, and returns what kubectl says.
fn write_votes(t: &Scope, writer: &Node, on: &Node, votes: &Value) -> String {
    let credentials = quote(world::folder().join(format!("{}.kubeconfig", writer.name)));
    let patch = quote(json!({"metadata": {"annotations": {VOTES: votes.to_string()}}}).to_string());
    let kubectl = format!("{} --kubeconfig {credentials} -n kube-node-lease", t.cluster().kubectl());
    sh(&format!("{kubectl} patch lease {} --type merge -p {patch} 2>&1 || :", on.name))
}

fn refused(t: &Scope, cause: &str) -> f64 {
    let address = format!("{}:8141", text(&rig::pods(t, "peer-health")[0]["status"]["podIP"]));
    fleet::metric(&address, &format!("holdfast_peer_refused_votes_total{{cause=\"{cause}\""))
}

fn a_lost_uplink_moves_no_pod_though_it_does_with_peer_health_off(t: &Scope) {
    let on = site(t, "a", true);
    let off = site(t, "b", false);
    let kept = deploy(t, &on, "kept");
    let failing = deploy(t, &on, "failing");
    let node = &on.nodes[0];
    deploy(t, &off, "moved");
    node.set_uplink(false);
    off.nodes[0].set_uplink(false);
    let is_kept = || {
        is_served(t, "kept")
            && pods_of(t, "kept").iter().map(|it| &it["metadata"]["uid"]).eq([&kept["metadata"]["uid"]])
    };
    find_within(LOSING, "a pod to move with peer health off", || {
        assert!(is_kept());
        has_moved(t, "moved", &off.nodes[0]).then_some(())
    });
    let lost = t.node_object(node);
    assert_eq!((text(&condition(&lost, "Ready")["status"]), &*verdict(t, node)), ("Unknown", "alive"));
    assert_eq!(Vec::from_iter(items(&lost["spec"]["taints"]).iter().map(|it| &it["effect"])), ["NoSchedule"]);
    let late = t.create(pod("late", IDLE, json!({}), json!({"nodeSelector": {"kubernetes.io/hostname": node.name}})));
    t.await_that(&late, "unschedulable", |it| condition(it, "PodScheduled")["reason"] == "Unschedulable");

    // Its peers carry the node's word on its own pods.
    assert!(is_served(t, "failing"));
    node.exec(&failing, "mv /tmp/www/index.html /tmp");
    until("a pod that fails its readiness to leave its Service", || !is_served(t, "failing"));
    throughout(TOLERATION, "one stays in and one out", || is_kept() && !is_served(t, "failing"));

    node.set_uplink(true);
    t.await_ready(&late);
    until("the verdict to go", || verdict(t, node).is_empty());
    assert!(is_kept());
}

fn a_power_cut_moves_pods_whatever_votes_are_forged(t: &Scope) {
    let site = site(t, "a", true);
    let [dead, liar, honest] = [0, 1, 2].map(|it| &*site.nodes[it]);
    deploy(t, &site, "till");
    dead.cut_power();
    until("a verdict", || verdict(t, dead) == "dead");
    assert!(write_votes(t, liar, honest, &json!([])).contains("forbidden"));
    let before = refused(t, "forged");
    find_within(LOSING, "the pod to move", || {
        let own = votes(t, liar)[0].take();
        let forged = [dead, honest].map(|voter| merge(own.clone(), json!({"voter": voter.name, "marks": "+"})));
        assert!(write_votes(t, liar, liar, &json!(forged)).contains("patched"));
        throughout(3, "it is dead", || verdict(t, dead) == "dead");
        has_moved(t, "till", dead).then_some(())
    });
    assert!(refused(t, "forged") > before);
    assert!(text(&t.await_event(&t.node_object(dead), "PeerVerdict")["message"]).contains("0 see it and 2 do not"));
}

fn a_verdict_expires_though_its_votes_are_replayed(t: &Scope) {
    let site = site(t, "a", true);
    let node = &site.nodes[0];
    let peers = &site.nodes[1..];
    node.set_uplink(false);
    until("a verdict", || verdict(t, node) == "alive");
    let mut overheard = Vec::from_iter(peers.iter().flat_map(|it| items(&votes(t, it)).to_vec()));
    assert!(overheard.len() > 1 && overheard.iter().any(|it| it["marks"] == "+"), "{overheard:?}");
    peers.iter().for_each(|it| it.set_uplink(false));
    let before = refused(t, "stale");
    until("the verdict to expire, and a replay to be refused", || {
        overheard.rotate_left(1);
        assert!(write_votes(t, &peers[0], &peers[0], &json!(overheard)).contains("patched"));
        std::thread::sleep(Duration::from_secs(3));
        verdict(t, node) == "undecided" && refused(t, "stale") > before
    });
    t.await_node(node, "the taint that evicts", |it| !item(&it["spec"]["taints"], "effect", "NoExecute").is_null());
}
