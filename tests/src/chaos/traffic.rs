//! The Service and the policy of a node that has the bundled parts: only the till may call the camera, and does so by name.

use holdfast_proto::cri;
use serde_json::{Value, json};

use super::shop::{MARKS, Role, Shop, WORD};
use super::sight::Resident;
use crate::node::Node;
use crate::scope::Scope;

/// The camera notes its address, and any caller of the port that no policy opens.
pub const GUARDED: &str = "hostname -i >/marks/guarded; nc -ll -p 81 -e touch /marks/breached &";
/// Another pod tries that port all the time, so also in the camera's first moments.
pub const PROWLING: &str = "while :; do timeout 1 nc $(cat /marks/guarded) 81; sleep 0.2; done >/dev/null 2>&1 &";

pub fn settings(t: &Scope) -> Value {
    let on = json!({"enabled": true});
    let services = json!({"enabled": true, "scope": {"namespaces": [t.namespace()]}});
    json!({"cni": {"builtIn": true}, "services": services, "dns": on, "networkPolicy": on})
}

pub fn declare(t: &Scope, node: &Node) {
    t.define_pod_addresses();
    ["dns", "network", "policy"].into_iter().for_each(|role| t.grant(node, role));
    let metadata = json!({"name": "camera"});
    let ports = json!([{"port": 80}]);
    let spec = json!({"selector": Role::Camera.labels(), "ports": ports});
    t.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}));
    let rule = json!({"from": [{"podSelector": {"matchLabels": Role::Till.labels()}}], "ports": ports});
    let spec = json!({"podSelector": {"matchLabels": Role::Camera.labels()}, "ingress": [rule]});
    t.create(
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}),
    );
}

/// The titles of the two, where both are wanted.
pub fn pair(shop: &Shop) -> Option<[String; 2]> {
    Some([shop.wanted.get(&Role::Till)?.title.clone(), shop.wanted.get(&Role::Camera)?.title.clone()])
}

pub fn breach(node: &Node) -> Option<String> {
    node.path(&format!("{MARKS}/breached")).exists().then(|| "policy breached: a stranger reached the camera".into())
}

pub fn call(t: &Scope, node: &Node, till: &Resident) -> Option<String> {
    let url = format!("http://camera.{}.svc.cluster.local/word", t.namespace());
    let cmd = ["timeout", "3", "wget", "-qO-", &url].map(String::from).into();
    let request = cri::ExecSyncRequest { container_id: till.main().unwrap_or_default().into(), cmd, timeout: 60 };
    let done = node.cri(async |runtime| runtime.exec_sync(request).await).unwrap_or_default();
    let said = String::from_utf8_lossy(&done.stderr);
    (done.stdout != WORD.as_bytes())
        .then(|| format!("Service not answering: the till's call to the camera says {said:?}"))
}
