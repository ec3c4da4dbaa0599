//! What a pod needs from the cluster.

use std::collections::BTreeSet;

use crate::model::{Key, KeyFiles, Name, Objects, Pod, TokenFile, TokenKey};
use crate::volume::{certificates, driven};

/// Every key that must be in the store for this pod. It grows as a claim leads to its volume.
pub fn keys(pod: &Pod, objects: &Objects) -> BTreeSet<Key> {
    let mut keys: BTreeSet<Key> = references(pod, objects).into_iter().map(|(_, key)| key).collect();
    keys.extend(service_keys(pod));
    keys
}

/// The Services that become variables, later ones winning. A local pod has none.
pub fn service_keys(pod: &Pod) -> impl Iterator<Item = Key> {
    let links = pod.spec.enable_service_links.unwrap_or(true);
    let all = [Some(Key::ApiService), links.then(|| Key::Services(pod.metadata.namespace.clone()))];
    (!pod.is_local()).then_some(all).into_iter().flatten().flatten()
}

pub fn runtime_class(pod: &Pod) -> Option<Key> {
    pod.spec.runtime_class_name.as_ref().map(|name| Key::RuntimeClass(pod.scoped(name)))
}

pub fn token_key(pod: &Pod, file: &TokenFile) -> Key {
    token_for(pod, &file.audience, file.expiration_seconds)
}

pub fn token_for(pod: &Pod, audience: &str, seconds: Option<i64>) -> Key {
    Key::Token(Box::new(token_of(pod, audience, seconds)))
}

pub fn token_of(pod: &Pod, audience: &str, seconds: Option<i64>) -> TokenKey {
    TokenKey {
        pod: Name::new(&pod.metadata.namespace, &pod.metadata.name),
        uid: pod.uid().clone(),
        account: pod.spec.service_account_name.clone(),
        audience: audience.into(),
        seconds: seconds.unwrap_or(3600),
    }
}

/// The objects that the pod names, each with the field that names it.
pub fn references(pod: &Pod, objects: &Objects) -> Vec<(String, Key)> {
    let name = |name: &str| Name::new(&pod.metadata.namespace, name);
    let mut found = Vec::new();
    let mut add = |at: &str, field: &str, key: Option<Key>| found.extend(key.map(|key| (format!("{at}.{field}"), key)));
    let config_map = |it: &Option<Box<KeyFiles>>| it.as_ref().map(|it| Key::ConfigMap(name(&it.name)));
    let secret = |it: &Option<Box<KeyFiles>>| it.as_ref().map(|it| Key::Secret(name(&it.name)));

    add("spec", "runtimeClassName", runtime_class(pod));
    for it in pod.spec.image_pull_secrets.iter().filter(|it| !it.name.is_empty()) {
        add("spec", "imagePullSecrets", Some(Key::Secret(name(&it.name))));
    }
    for container in pod.all_containers() {
        let at = format!("container {:?}", container.name);
        for from in &container.env_from {
            add(&at, "envFrom", from.config_map_ref.as_ref().map(|it| Key::ConfigMap(name(&it.name))));
            add(&at, "envFrom", from.secret_ref.as_ref().map(|it| Key::Secret(name(&it.name))));
        }
        for from in container.env.iter().filter_map(|it| it.value_from.as_ref()) {
            add(&at, "env", from.config_map_key_ref.as_ref().map(|it| Key::ConfigMap(name(&it.name))));
            add(&at, "env", from.secret_key_ref.as_ref().map(|it| Key::Secret(name(&it.name))));
        }
    }
    for (index, volume) in pod.spec.volumes.iter().enumerate() {
        let at = format!("spec.volumes[{index}]");
        add(&at, "configMap", config_map(&volume.config_map));
        add(&at, "secret", secret(&volume.secret));
        for (index, source) in volume.projected.iter().flat_map(|it| &it.sources).enumerate() {
            add(&at, "projected", config_map(&source.config_map));
            add(&at, "projected", secret(&source.secret));
            add(&at, "projected", source.service_account_token.as_ref().map(|it| token_key(pod, it)));
            add(&at, "projected", source.cluster_trust_bundle.as_deref().map(certificates::bundles_of));
            add(
                &at,
                "projected",
                source.pod_certificate.as_ref().map(|it| certificates::key_of(pod, volume, index, it)),
            );
        }
        let (field, keys) = driven::keys(pod, volume, objects);
        keys.into_iter().for_each(|key| add(&at, field, Some(key)));
    }
    for (_, key) in crate::dra::keys(pod).flatten() {
        add("spec", "resourceClaims", Some(key));
    }
    found
}
