//! Finds the secrets that a node holds, so that a support archive can be searched for them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use holdfast_core::host::redact::Redactor;
use holdfast_core::settings::Settings;
use holdfast_core::volume::slot::Kind;
use holdfast_cri::{Runtime, label};
use holdfast_formats::document;
use holdfast_node::certificate::kubeconfig::Context;
use holdfast_proto::cri;
use holdfast_store::disk::{Shelf, peek};
use holdfast_sys::file::{children, read_bounded};
use serde_json::{Value, json};

use super::{Host, network};

/// `pods` is the agent's report of them. Also returns what could not be searched for.
pub async fn gather(subject: &Host, pods: Option<&Value>) -> (Redactor, Vec<String>) {
    let settings = &subject.settings;
    let mut redactor = Redactor::default();
    let mut gaps = Vec::new();
    let own = holdfast_host::layout::own(&settings.root_dir);
    let mut kinds = vec![Kind::Secret];
    match holdfast_store::secrets_in(&own).zip(holdfast_store::local::secrets_in(&own)) {
        Some((stored, local)) => stored.iter().chain(&local).for_each(|it| redactor.learn(&it.0)),
        None => {
            gaps.push("The store is sealed, so pull secrets and drivers' Secrets were not searched for.".into());
            // Much in these is no secret, so they are a last resort.
            kinds.push(Kind::Projected);
        }
    }
    let contents = files(settings, &kinds).into_iter().flat_map(|it| read_bounded(&it, document::MAX_BYTES));
    contents.for_each(|it| redactor.learn(&it));
    // A container that could not be made has left its variables nowhere else.
    let stored = [Shelf::Pods, Shelf::Held, Shelf::Manifests, Shelf::LocalPods].map(|shelf| peek(&own, shelf));
    stored.iter().flatten().for_each(|it| redactor.learn_specs(it));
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
    let runtime = subject.runtime_info.as_ref().map(|it| &it.runtime).map_err(|why| anyhow!("{why}"));
    let labelled = async { variables(runtime?, &mut redactor).await }.await.unwrap_or_else(|why| {
        gaps.push(format!(
            "Variables from images and ConfigMaps were not searched for: {}",
            redactor.text(&why.to_string())
        ));
        Vec::new()
    });
    if own.is_dir() {
        let reported = pods.and_then(|it| it["items"].as_array()).into_iter().flatten();
        for pod in reported.chain(stored.iter().flatten().map(|it| &it["metadata"])).chain(&labelled) {
            let [namespace, name, uid] = ["namespace", "name", "uid"].map(|it| pod[it].as_str().unwrap_or_default());
            redactor.vouch_for(namespace, name, uid);
        }
    } else {
        gaps.push(format!("There is no store in {}, so all messages about pods are left out.", own.display()));
    }
    redactor.spare(&holdfast_node::host::name(settings).unwrap_or_default());
    (redactor, gaps)
}

/// Keys, registries' logins, and the files of pods' volumes of these kinds.
fn files(settings: &Settings, kinds: &[Kind]) -> Vec<PathBuf> {
    let inside = |folder: &Path| children(folder).unwrap_or_default();
    let mut all = inside(&settings.certificates.folder);
    all.extend(settings.server.tls_files.iter().map(|it| it.1.clone()));
    let home = std::env::home_dir().unwrap_or_default();
    all.extend([settings.root_dir.clone(), home.join(".docker"), "/.docker".into()].map(|it| it.join("config.json")));
    for pod in inside(&settings.root_dir.join("pods")) {
        let mut rest = Vec::from_iter(kinds.iter().map(|kind| pod.join("volumes").join(&*kind.folder())));
        while let Some(path) = rest.pop() {
            match path.symlink_metadata() {
                Ok(it) if it.is_dir() => rest.extend(inside(&path)),
                Ok(it) if it.is_file() => all.push(path),
                _ => {}
            }
        }
    }
    all.retain(|it| it.is_file());
    all
}

/// Learns the variables of each container, and returns the names of their pods.
async fn variables(runtime: &Runtime, redactor: &mut Redactor) -> anyhow::Result<Vec<Value>> {
    let containers = runtime.containers(BTreeMap::new()).await?;
    for container in &containers {
        let request = cri::ContainerStatusRequest { container_id: container.id.clone(), verbose: true };
        // It may have gone since it was listed.
        let Ok(status) = runtime.ask("ContainerStatus", runtime.client().container_status(request)).await else {
            continue;
        };
        let info: Value = status.info.get("info").and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default();
        let all = info["runtimeSpec"]["process"]["env"].as_array().into_iter().flatten();
        all.filter_map(|it| it.as_str()?.split_once('='))
            .for_each(|(name, value)| redactor.learn_variable(name, value));
    }
    containers.iter().filter_map(|it| it.labels.get(label::CONTAINER_NAME)).for_each(|it| redactor.spare(it));
    let pod = |it: &cri::Container| {
        let [namespace, name, uid] =
            [label::POD_NAMESPACE, label::POD_NAME, label::POD_UID].map(|key| it.labels.get(key));
        json!({"namespace": namespace, "name": name, "uid": uid})
    };
    Ok(containers.iter().map(pod).collect())
}
