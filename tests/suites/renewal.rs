//! The one test that must wait long: the API server grants no token of less than ten minutes.

use std::time::Duration;

use holdfast_tests::prelude::*;

suite!(a_projected_token_is_replaced_before_it_expires);

fn a_projected_token_is_replaced_before_it_expires(t: &Scope) {
    let node = t.boot(t.spec());
    let sources = json!([{"serviceAccountToken": {"path": "token", "expirationSeconds": 600}}]);
    let mounts = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    let pod = t.start(
        &node,
        pod("holder", IDLE, mounts, json!({"volumes": [{"name": "v", "projected": {"sources": sources}}]})),
    );
    let file =
        format!("/var/lib/kubelet/pods/{}/volumes/kubernetes.io~projected/v/token", text(&pod["metadata"]["uid"]));
    let first = node.read(&file);
    find_within(Duration::from_secs(600), "a new token", || (node.read(&file) != first).then_some(()));
    for token in [first.clone(), node.exec(&pod, "cat /v/token")] {
        let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": token}});
        assert_eq!(t.api().create(&review)["status"]["authenticated"], true);
    }
    assert_ne!(node.exec(&pod, "cat /v/token"), first);
}
