//! Finds the secrets that a node holds, so that a support archive can be searched for them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use holdfast_core::document;
use holdfast_core::host::redact::Redactor;
use holdfast_core::settings::Settings;
use holdfast_core::volume::slot::Kind;
use holdfast_proto::cri;
use holdfast_sys::file::{children, read_bounded};
use serde_json::Value;

use super::{Patient, network};
use crate::certificate::kubeconfig::Context;
use crate::runtime::{Runtime, label};

/// Also returns what could not be searched for.
pub async fn gather(patient: &Patient) -> (Redactor, Vec<String>) {
    let (settings, mut redactor, mut gaps) = (&patient.settings, Redactor::default(), Vec::new());
    let own = crate::layout::own(&settings.root_dir);
    match crate::store::secrets_in(&own).zip(crate::source::local::secrets_in(&own)) {
        Some((stored, local)) => stored.iter().chain(&local).for_each(|it| redactor.learn(&it.0)),
        None => gaps.push("The store is sealed, so pull secrets and drivers' Secrets were not searched for.".into()),
    }
    files(settings).iter().flat_map(|it| read_bounded(it, document::MAX_BYTES)).for_each(|it| redactor.learn(&it));
    for kubeconfig in settings.kubeconfig.iter().chain(&settings.certificates.bootstrap_kubeconfig) {
        let key = Context::read(kubeconfig).and_then(|it| it.certificate());
        key.into_iter().flatten().for_each(|it| redactor.learn(&it.key));
        for user in network::content(kubeconfig)["users"].as_array().into_iter().flatten() {
            let fields =
                ["token", "password", "client-key-data"].into_iter().filter_map(|it| user["user"][it].as_str());
            fields.for_each(|it| redactor.learn(it.as_bytes()));
        }
    }
    settings.static_pod_url_header.values().flatten().for_each(|it| redactor.learn(it.as_bytes()));
    let runtime = patient.sight.as_ref().map(|it| &it.runtime).map_err(String::clone);
    if let Err(why) = async { variables(runtime?, &mut redactor).await }.await {
        gaps.push(format!("Containers' variables were not searched for: {}", redactor.text(&why)));
    }
    redactor.spare(&crate::node::host::name(settings).unwrap_or_default());
    (redactor, gaps)
}

/// Keys, registries' logins, and the files of pods' Secret volumes.
fn files(settings: &Settings) -> Vec<PathBuf> {
    let inside = |folder: &Path| children(folder).unwrap_or_default();
    let mut all = inside(&settings.certificates.folder);
    all.extend(settings.server.tls_files.iter().map(|it| it.1.clone()));
    let home = std::env::home_dir().unwrap_or_default();
    all.extend([settings.root_dir.clone(), home.join(".docker"), "/.docker".into()].map(|it| it.join("config.json")));
    for pod in inside(&settings.root_dir.join("pods")) {
        let volumes = inside(&pod.join("volumes").join(&*Kind::Secret.folder()));
        all.extend(volumes.iter().flat_map(|it| inside(it)));
    }
    all.retain(|it| it.is_file());
    all
}

/// Nothing tells which variables are secret, so all are taken to be.
async fn variables(runtime: &Runtime, redactor: &mut Redactor) -> Result<(), String> {
    let containers = runtime.containers(BTreeMap::new()).await?;
    for container in &containers {
        let request = cri::ContainerStatusRequest { container_id: container.id.clone(), verbose: true };
        // It may have gone since it was listed.
        let Ok(status) = runtime.ask("ContainerStatus", runtime.client().container_status(request)).await else {
            continue;
        };
        let info: Value = status.info.get("info").and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default();
        let all = info["runtimeSpec"]["process"]["env"].as_array().into_iter().flatten();
        for (name, value) in all.filter_map(|it| it.as_str()?.split_once('=')) {
            if !matches!(name, "PATH" | "HOME" | "HOSTNAME") {
                redactor.learn(value.as_bytes());
            }
        }
    }
    for labels in containers.iter().map(|it| &it.labels) {
        let names = [label::POD_NAME, label::POD_NAMESPACE, label::POD_UID, label::CONTAINER_NAME];
        names.iter().filter_map(|it| labels.get(*it)).for_each(|it| redactor.spare(it));
    }
    Ok(())
}
