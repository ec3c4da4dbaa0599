//! What fills the store: the API server, a manifest folder, a manifest URL and `holdfast apply`.

mod declared;
mod folder;
pub mod local;
mod manifests;
mod mirror;
mod objects;
mod pods;
mod takeover;
mod url;

use std::sync::Arc;

use holdfast_core::model::Origin;
use holdfast_core::pod::manifest::Host;
use holdfast_core::pod::roster::Trust;

use self::manifests::Manifests;
use crate::agent::Agent;

pub fn start(agent: &Arc<Agent>) {
    let Agent { settings, name, store, api, .. } = &**agent;
    let unused = |origin| store.roster.send_modify(|roster| roster.trust.extend([(origin, Trust::Synced)]));
    // With no API server, the supervisor settles that source's trust, once it has seen that no cluster's pod is here.
    if let Some(api) = api {
        tokio::spawn(pods::follow(api.clone(), name.clone(), store.clone()));
        tokio::spawn(mirror::keep(api.clone(), agent.clone()));
    }
    tokio::spawn(objects::keep(agent.clone()));
    let manifests = |origin| Manifests::open(origin, Host { node: name, standalone: api.is_none() }, store.clone());
    match settings.static_pod_path.clone() {
        Some(path) => {
            tokio::spawn(folder::follow(path, settings.file_check_frequency, manifests(Origin::File), agent.clone()));
        }
        None => unused(Origin::File),
    }
    match settings.static_pod_url.clone() {
        Some(url) => drop(tokio::spawn(url::follow(url, settings.clone(), manifests(Origin::Http)))),
        None => unused(Origin::Http),
    }
}
