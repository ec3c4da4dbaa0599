//! A cluster's pods, on a node whose agent was started with no kubeconfig.

use std::collections::BTreeMap;
use std::path::Path;

use holdfast_core::model::{Origin, PodUid};
use holdfast_cri::Resident;
use holdfast_host::kubeadm::{DEFAULTS, KUBECONFIG, cluster_flags};
use holdfast_host::task::blocking;
use holdfast_store::disk::Shelf;

use super::super::Handles;

/// Which of these pods are a cluster's, or may be.
pub async fn find(handles: &Handles, pods: &BTreeMap<PodUid, Resident>) -> Vec<PodUid> {
    let pods = Vec::from_iter(pods.iter().map(|(uid, it)| (uid.clone(), it.origin)));
    let disk = handles.store.disk.clone();
    let renewed = handles.settings.certificates.folder.join("kubelet-client-current.pem");
    blocking(move || {
        let may_exist = |path: &Path| path.try_exists().unwrap_or(true);
        let has_credentials = may_exist(KUBECONFIG.as_ref()) || may_exist(&renewed);
        // A pod whose sandbox the runtime has lost is only a folder, which does not say where it came from.
        let is_a_clusters = |(uid, origin): &(PodUid, Option<Origin>)| match origin {
            Some(origin) => *origin == Origin::Api,
            None => has_credentials || may_exist(&disk.path(Shelf::Pods, uid.as_str())),
        };
        pods.into_iter().filter(is_a_clusters).map(|(uid, _)| uid).collect()
    })
    .await
}

pub fn advice(count: usize) -> Option<String> {
    (count > 0).then(|| {
        format!(
            "the agent has no --kubeconfig, and leaves alone the pods of a cluster that are here ({count}). To run them, put \
             HOLDFAST_FLAGS=\"{}\" in {DEFAULTS} and restart it. To remove them, run `holdfast reset`",
            cluster_flags().join(" ")
        )
    })
}
