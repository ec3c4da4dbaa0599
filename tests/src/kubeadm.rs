//! What kubeadm does for a cluster that nodes are to join.

use std::sync::Once;

use serde_json::json;

use crate::node::{KUBECONFIG, Node};
use crate::parts::kubernetes;
use crate::scope::Scope;
use crate::shell::quote;

fn kubeadm(t: &Scope, node: &Node, arguments: &str) -> String {
    node.sh(&format!("{} {arguments} --kubeconfig {}", quote(kubernetes("kubeadm")), quote(&t.cluster().admin)))
}

/// Takes a prepared node's credentials away, and returns the arguments that kubeadm prints for it, from `join` on.
pub fn invite_anew(t: &Scope, node: &Node) -> String {
    static PREPARED: Once = Once::new();
    node.sh(&format!("rm -f {KUBECONFIG} /etc/default/holdfast"));
    PREPARED.call_once(|| {
        let version = node.sh(&format!("{} version --output short", quote(kubernetes("kubeadm"))));
        let documents = [
            json!({"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "kubernetesVersion": version}),
            json!({
                "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
                "cgroupDriver": "cgroupfs", "failSwapOn": false, "maxPods": 42,
            }),
        ];
        node.write("/run/kubeadm.yaml", documents.map(|it| it.to_string()).join("\n---\n"));
        for phase in ["upload-config kubelet", "bootstrap-token"] {
            kubeadm(t, node, &format!("init phase {phase} --config /run/kubeadm.yaml"));
        }
    });
    invite(t, node)
}

/// The same arguments with another token.
pub fn invite(t: &Scope, node: &Node) -> String {
    let command = kubeadm(t, node, "token create --print-join-command");
    command.strip_prefix("kubeadm ").expect(&command).into()
}
