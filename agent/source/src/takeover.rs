//! Static pods that the kubelet started.
//!
//! The kubelet derives a static pod's UID from a dump of its own Go types, which nothing else can repeat.
//! So such a pod is known by its name, and by having been started after its manifest last changed. It then
//! keeps the kubelet's UID, and with it its volumes and its mirror pod, until the manifest is edited.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use holdfast_core::model::{CONFIG_SOURCE, Origin, PodUid};
use holdfast_cri::Runtime;
use holdfast_formats::names::is_uid;
use holdfast_proto::cri;

/// The kubelet puts this on its sandboxes, and we do not.
const SEEN: &str = "kubernetes.io/config.seen";

/// By `namespace/name`: the UID, and when its newest sandbox was made, in nanoseconds.
#[derive(Default)]
pub struct Predecessors(BTreeMap<String, (PodUid, i64)>);

impl Predecessors {
    /// Waits for the runtime, without which no static pod could start anyway.
    pub async fn find(runtime: &Runtime) -> Self {
        loop {
            let _ = runtime.state.subscribe().wait_for(|state| state.health.is_ok()).await;
            match runtime.sandboxes(BTreeMap::new()).await {
                Ok(sandboxes) => return Self::among(sandboxes),
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        }
    }

    fn among(mut sandboxes: Vec<cri::PodSandbox>) -> Self {
        let from_file =
            |it: &cri::PodSandbox| it.annotations.get(CONFIG_SOURCE).is_some_and(|it| it == Origin::File.as_str());
        sandboxes.retain(|it| it.annotations.contains_key(SEEN) && from_file(it));
        sandboxes.sort_by_key(|it| it.created_at);
        let entry = |it: cri::PodSandbox| {
            let meta = it.metadata.filter(|meta| is_uid(&meta.uid))?;
            Some((format!("{}/{}", meta.namespace, meta.name), (meta.uid.as_str().into(), it.created_at)))
        };
        Self(sandboxes.into_iter().filter_map(entry).collect())
    }

    /// The kubelet's UID for the pod of this name, where it started the pod from the file as it is now.
    pub fn uid(&self, title: &str, file: &str) -> Option<PodUid> {
        let (uid, created) = self.0.get(title)?;
        // The change time, since a file can be moved into place with an old modification time.
        let changed = |it: std::fs::Metadata| it.ctime().saturating_mul(1_000_000_000).saturating_add(it.ctime_nsec());
        let last_change = changed(std::fs::metadata(file).ok()?).max(changed(std::fs::symlink_metadata(file).ok()?));
        (last_change < *created).then(|| uid.clone())
    }
}
