//! What fills the store: the API server, a manifest folder and a manifest URL.

mod declared;
mod folder;
mod manifests;
mod mirror;
mod objects;
mod pod_certificate;
mod pod_key;
mod pods;
mod takeover;
mod url;

use std::sync::Arc;

use holdfast_apiserver::Api;
use holdfast_core::model::Origin;
use holdfast_core::pod::manifest::Host;
use holdfast_core::pod::roster::Trust;
use holdfast_core::settings::Settings;
use holdfast_cri::Runtime;
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use holdfast_store::Store;
use holdfast_volume::Volumes;

use self::manifests::Manifests;

/// The other parts that this one uses.
pub struct Handles {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    /// `None` when standalone.
    pub api: Option<Api>,
    pub store: Arc<Store>,
    pub runtime: Arc<Runtime>,
    pub pods: Arc<PodRegistry>,
    pub volumes: Arc<Volumes>,
}

pub fn start(handles: &Arc<Handles>) {
    let Handles { settings, store, api, .. } = &**handles;
    let name = &handles.node.name;
    let unused = |origin| store.roster.send_modify(|roster| roster.trust.extend([(origin, Trust::Synced)]));
    // With no API server, the supervisor settles that source's trust, once it has seen that no cluster's pod is here.
    if let Some(api) = api {
        tokio::spawn(pods::follow(api.clone(), name.clone(), store.clone()));
        tokio::spawn(mirror::reconcile(api.clone(), handles.clone()));
    }
    tokio::spawn(objects::run(handles.clone()));
    let manifests = |origin| Manifests::open(origin, Host { node: name, standalone: api.is_none() }, store.clone());
    match settings.static_pod_path.clone() {
        Some(path) => {
            tokio::spawn(folder::follow(path, settings.file_check_frequency, manifests(Origin::File), handles.clone()));
        }
        None => unused(Origin::File),
    }
    match settings.static_pod_url.clone() {
        Some(url) => drop(tokio::spawn(url::follow(url, settings.clone(), manifests(Origin::Http)))),
        None => unused(Origin::Http),
    }
}
