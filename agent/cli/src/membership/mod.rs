//! Joining a cluster, and leaving it. These run in the `holdfast` command, not in the agent.

mod discovery;
mod erase;
pub mod join;
pub mod reset;
mod teardown;

use std::path::{Path, PathBuf};

use anyhow::anyhow;

/// Tells the person who waits how it goes.
pub type Say<'a> = &'a dyn Fn(&str);

/// What join adds to the name of a file that it replaces, and that reset puts back.
const EARLIER: &str = "old";

/// This path if nothing is there, or else the first of `PATH.1`, `PATH.2` and so on that is free.
fn vacant(path: &Path) -> PathBuf {
    let others = (1_u32..).map(|number| path.with_added_extension(number.to_string()));
    std::iter::once(path.to_owned()).chain(others).find(|it| it.symlink_metadata().is_err()).unwrap_or_default()
}

/// A control plane's keys and etcd membership are kubeadm's to make and to remove.
fn refuse_control_plane(instead: &str) -> anyhow::Result<()> {
    let signs = ["/etc/kubernetes/pki/ca.key", "/etc/kubernetes/manifests/kube-apiserver.yaml"];
    match signs.into_iter().find(|it| Path::new(it).exists()) {
        Some(sign) => Err(anyhow!("this host runs a control plane, as it has {sign}; {instead}")),
        None => Ok(()),
    }
}
