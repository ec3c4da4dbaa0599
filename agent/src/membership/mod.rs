//! Joining a cluster, and leaving it. These run in the `holdfast` command, not in the agent.

mod discovery;
mod erase;
pub mod join;
pub mod reset;
mod teardown;

use std::path::Path;

/// Tells the person who waits how it goes.
pub type Say<'a> = &'a dyn Fn(&str);

/// A control plane's keys and etcd membership are kubeadm's to make and to remove.
fn refuse_control_plane(instead: &str) -> Result<(), String> {
    let signs = ["/etc/kubernetes/pki/ca.key", "/etc/kubernetes/manifests/kube-apiserver.yaml"];
    match signs.into_iter().find(|it| Path::new(it).exists()) {
        Some(sign) => Err(format!("this host runs a control plane, as it has {sign}; {instead}")),
        None => Ok(()),
    }
}
