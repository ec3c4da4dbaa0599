//! Where kubeadm keeps a node's files, and where the unit has the agent's flags.

pub const DEFAULTS: &str = "/etc/default/holdfast";

pub const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
pub const BOOTSTRAP: &str = "/etc/kubernetes/bootstrap-kubelet.conf";
pub const AUTHORITY: &str = "/etc/kubernetes/pki/ca.crt";
pub const CONFIG: &str = "/var/lib/kubelet/config.yaml";
pub const KUBEADM_FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";

/// The flags that lead to kubeadm's files.
pub fn cluster_flags() -> Vec<String> {
    let files = [("config", CONFIG), ("kubeconfig", KUBECONFIG), ("bootstrap-kubeconfig", BOOTSTRAP)];
    files.map(|(flag, file)| format!("--{flag}={file}")).into()
}
