//! Gathers what decides whether this node would come through an outage.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use holdfast_core::model::Pod;
use holdfast_core::report::outage::{self, Node, Risk};
use holdfast_host::task::lock;
use holdfast_proto::cri;
use tokio::time::timeout;

use super::Handles;
use super::survey::{RUNTIME_PATIENCE, Survey};

pub async fn risks(handles: &Handles, survey: &Survey) -> Vec<Risk> {
    let wanted = || survey.pods.iter().filter(|it| it.is_listed && !it.status.phase.is_terminal());
    let pods = Vec::from_iter(wanted().map(|it| &*it.pod));
    let missing_images = if survey.runtime.is_none() { missing_images(handles, &pods).await } else { Vec::new() };
    let labels = handles.node.labels();
    let own = &handles.settings.own;
    let is_proxy = |it: &&Pod| it.spec.host_network && it.spec.containers.iter().any(|it| it.name == "kube-proxy");
    let has_proxy = pods.iter().any(is_proxy);
    let knows_services = handles.service_feed.get().is_some_and(|it| lock(it).zone().is_some());
    outage::risks(&Node {
        name: &handles.node.name,
        labels: handles.api.as_ref().map(|_| &labels),
        volumes: wanted().flat_map(|it| &it.volumes).collect(),
        missing_images,
        has_services: own.services.enabled && knows_services,
        has_offline_proxy: has_proxy && own.local_api.enabled,
        has_names: handles.local_dns.get().is_some() && knows_services,
        pods,
    })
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
    timeout(RUNTIME_PATIENCE / 2, join_all(questions)).await.unwrap_or_default().into_iter().flatten().collect()
}
