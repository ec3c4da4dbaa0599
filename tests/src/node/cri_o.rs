//! What a node does differently when its runtime is CRI-O.

use std::path::Path;

use holdfast_proto::cri;

use super::Node;
use crate::image::{self, PAUSE};

pub(super) const COMMAND: [&str; 2] = ["crio", "--config=/etc/crio/crio.conf"];

/// What `restrict_oom_score_adj` and `tolerate_missing_hugetlb_controller` do for containerd. A lower score needs a
/// capability, and the kubelet's limits of huge pages a controller, that the machine may lack.
const RUNC: &str = r#"#!/bin/sh
for word; do
    [ "$last" != --bundle ] ||
        sed -Ezi 's/("oomScoreAdj": *)-[0-9]+/\10/; s/("hugepageLimits": *\[)[^]]*/\1/' "$word/config.json"
    last=$word
done
exec /usr/sbin/runc "$@"
"#;

pub(super) fn configure(node: &Node) {
    let config = format!(
        r#"[crio]
storage_driver = "overlay"
[crio.runtime]
cgroup_manager = "cgroupfs"
default_runtime = "runc"
[crio.runtime.runtimes.runc]
runtime_path = "/etc/crio/runc"
runtime_root = "/run/containers/runc"
monitor_cgroup = "pod"
[crio.image]
pause_image = "{PAUSE}"
pause_command = ""
"#
    );
    node.write("/etc/crio/crio.conf", config);
    node.write("/etc/crio/crio.conf.d/50-holdfast.conf", include_str!("../../../deploy/cri-o.conf"));
    node.write("/etc/crio/runc", RUNC);
    node.write("/etc/containers/policy.json", r#"{"default": [{"type": "insecureAcceptAnything"}]}"#);
    node.write("/etc/containers/registries.conf", "");
    // The addons' images have upstream's names.
    for host in ["gcr.io", "registry.k8s.io"] {
        name_registry(node, host, &image::registry_url());
    }
}

pub(super) fn name_registry(node: &Node, host: &str, url: &str) {
    let location = url.trim_start_matches("http://");
    let entry = format!("[[registry]]\nprefix = {host:?}\nlocation = {location:?}\ninsecure = true\n");
    node.write(&format!("/etc/containers/registries.conf.d/{host}.conf"), entry);
}

/// CRI-O reads no archives, so the image goes by way of the registry.
pub(super) fn import(node: &Node, archive: &Path) {
    let image = Some(cri::ImageSpec { image: image::push_archive(archive), ..Default::default() });
    let request = cri::PullImageRequest { image, ..Default::default() };
    node.cri_images(async |images| images.pull_image(request).await).unwrap();
}

/// Most sandboxes have no process to kill, and can only be stopped.
pub(super) fn kill(node: &Node, id: &str) {
    if node.run(&node.kill_command(id)).code != Some(0) {
        let request = cri::StopPodSandboxRequest { pod_sandbox_id: id.into() };
        node.cri(async |runtime| runtime.stop_pod_sandbox(request).await).unwrap();
    }
}
