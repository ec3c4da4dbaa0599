//! Gathers what decides whether this node would come through an outage.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use holdfast_core::model::Pod;
use holdfast_core::report::outage::{self, Node, Risk};
use holdfast_cri::label;
use holdfast_host::task::lock;
use holdfast_proto::cri;
use tokio::time::timeout;

use super::Handles;
use super::survey::{RUNTIME_PATIENCE, Survey};

/// `None` where the runtime does not say what it has.
pub async fn risks(handles: &Handles, survey: &Survey) -> Option<Vec<Risk>> {
    survey.runtime.is_none().then_some(())?;
    let wanted = || survey.pods.iter().filter(|it| it.is_listed && !it.status.phase.is_terminal());
    let pods = Vec::from_iter(wanted().map(|it| &*it.pod));
    let asked = async { tokio::join!(missing_images(handles, &pods), handles.runtime.sandboxes(Default::default())) };
    let (missing_images, sandboxes) = timeout(RUNTIME_PATIENCE, asked).await.ok()?;
    let own_dns = handles.local_dns.get().map(ToString::to_string);
    let is_older = |it: &cri::PodSandbox| {
        it.state() == cri::PodSandboxState::SandboxReady && it.annotations.get(label::LOCAL_DNS) != own_dns.as_ref()
    };
    let older_than_dns = sandboxes.ok()?.into_iter().filter(is_older).filter_map(|it| Some(it.metadata?.uid)).collect();
    let labels = handles.node.labels();
    let own = &handles.settings.own;
    let is_proxy = |it: &&Pod| it.spec.host_network && it.spec.containers.iter().any(|it| it.name == "kube-proxy");
    let has_proxy = pods.iter().any(is_proxy);
    let knows_services = handles.service_feed.get().is_some_and(|it| lock(it).zone().is_some());
    Some(outage::risks(&Node {
        name: &handles.node.name,
        labels: handles.api.as_ref().map(|_| &labels),
        volumes: wanted().flat_map(|it| &it.volumes).collect(),
        missing_images,
        has_services: own.services.enabled && knows_services,
        has_offline_proxy: has_proxy && own.local_api.enabled,
        has_names: handles.local_dns.get().is_some() && knows_services,
        older_than_dns,
        pods,
    }))
}

async fn missing_images(handles: &Handles, pods: &[&Pod]) -> Vec<String> {
    let if_missing = async |image: &str| {
        let found = handles.runtime.image(&cri::ImageSpec { image: image.into(), ..Default::default() }).await;
        matches!(found, Ok(None)).then(|| image.to_owned())
    };
    let mut questions = Vec::new();
    for image in BTreeSet::from_iter(pods.iter().flat_map(|it| it.images())) {
        questions.push(if_missing(image));
    }
    join_all(questions).await.into_iter().flatten().collect()
}
