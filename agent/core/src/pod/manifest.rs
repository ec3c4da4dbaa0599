//! Pods written in files: static pods, and manifests on their way to the API server.

use std::sync::Arc;

use holdfast_formats::{Invalid, invalid, sha256_hex};
use serde_json::{Value, json};

use super::decode::decode;
use super::needs;
use crate::model::{CONFIG_HASH, CONFIG_MIRROR, CONFIG_SOURCE, Key, Objects, Origin, Pod};
use crate::volume::declared::Declaration;

/// A pod from a manifest folder or URL, or a local one.
#[derive(Debug, PartialEq)]
pub struct StaticPod {
    pub pod: Arc<Pod>,
    /// The whole manifest as the node completed it, in JSON: what the mirror pod is made from.
    pub manifest: Box<str>,
}

/// The node that reads a static pod.
#[derive(Clone, Copy)]
pub struct Host<'a> {
    pub node: &'a str,
    /// With no cluster, the manifests may declare claims and volumes too.
    pub standalone: bool,
}

impl<'a> Host<'a> {
    pub fn clustered(node: &'a str) -> Self {
        Self { node, standalone: false }
    }
}

fn expect_pod(document: &mut Value) -> Result<(), Invalid> {
    for (field, expected) in [("kind", "Pod"), ("apiVersion", "v1")] {
        match document.get(field) {
            Some(found) if found == expected => {}
            Some(found) => return Err(invalid!("{field}: expected \"{expected}\", found {found}")),
            None => return Err(invalid!("{field}: is missing; expected \"{expected}\"")),
        }
    }
    for field in ["metadata", "spec"] {
        if !document[field].is_object() {
            return Err(invalid!("{field}: is missing, or is not a mapping"));
        }
    }
    if document["metadata"].get("namespace").is_none_or(|it| it.is_null() || it == "") {
        document["metadata"]["namespace"] = json!("default");
    }
    if let Some(members) = document.as_object_mut() {
        members.remove("status");
    }
    Ok(())
}

/// Reads a manifest as the pod that the API server would send for it.
pub fn as_from_api(mut document: Value) -> Result<Pod, Invalid> {
    expect_pod(&mut document)?;
    if let (None, Some(prefix)) = (document["metadata"].get("name"), document["metadata"]["generateName"].as_str()) {
        document["metadata"]["name"] = json!(format!("{prefix}x"));
    }
    decode(&mut document, Origin::Api)
}

/// Reads a manifest as a static pod of this node. Its UID is a hash of its content, so an edit makes a
/// new pod, and saving the same content in another spelling does not.
pub fn as_static(
    mut document: Value,
    origin: Origin,
    Host { node, standalone }: Host<'_>,
) -> Result<StaticPod, Invalid> {
    if let Some(kind) = document.get("kind").filter(|it| standalone && *it != "Pod") {
        return Err(invalid!("kind: expected one of Pod, {}, found {kind}", Declaration::KINDS.join(", ")));
    }
    expect_pod(&mut document)?;
    // Decoding first proves the shape of everything that is edited below.
    let written = decode(&mut document, origin)?;
    if written.metadata.name.is_empty() {
        return Err("metadata.name: is required".into());
    }
    if origin != Origin::Local && crate::local::is_namespace(&written.metadata.namespace) {
        return Err("metadata.namespace: one that ends in .local is for `holdfast apply`".into());
    }
    let uid = match written.uid().as_str() {
        "" => sha256_hex(format!("{}\n{node}\n{document}", origin.as_str()).as_bytes())[..32].to_owned(),
        given => given.to_owned(),
    };
    let mut annotations = written.metadata.annotations;
    annotations.remove(CONFIG_MIRROR);
    annotations.extend([(CONFIG_HASH.into(), uid.clone()), (CONFIG_SOURCE.into(), origin.as_str().into())]);
    let name = written.metadata.name;
    document["metadata"] = json!({
        "name": if origin == Origin::Local { name } else { format!("{name}-{node}") },
        "namespace": written.metadata.namespace,
        "uid": uid,
        "labels": written.metadata.labels,
        "annotations": annotations,
    });
    document["spec"]["nodeName"] = json!(node);
    if origin == Origin::File {
        // Otherwise the control plane would evict the mirror pod from a node that it cannot reach.
        let mut tolerations = document["spec"]["tolerations"].as_array().cloned().unwrap_or_default();
        tolerations.push(json!({"operator": "Exists", "effect": "NoExecute"}));
        document["spec"]["tolerations"] = tolerations.into();
    }
    let mut pod = decode(&mut document, origin)?;
    // Without a sound identity it cannot even be known as a refused pod.
    let unsound = |it: &&String| ["metadata.name", "metadata.uid"].iter().any(|field| it.starts_with(field));
    if let Some(fault) = pod.refusals.iter().find(unsound) {
        return Err(fault.clone().into());
    }
    pod.refusals.extend(cluster_references(&pod, standalone));
    Ok(StaticPod { pod: Arc::new(pod), manifest: document.to_string().into() })
}

/// Parts the storage that a standalone node's manifests declare from their other documents.
pub fn declarations<'a>(documents: &'a [Value], host: Host<'_>) -> Result<(Vec<Declaration>, Vec<&'a Value>), Invalid> {
    let mut declared = Vec::new();
    let mut others = Vec::new();
    for document in documents {
        match Declaration::read(document).filter(|_| host.standalone) {
            Some(declaration) => declared.push(declaration?),
            None => others.push(document),
        }
    }
    Ok((declared, others))
}

/// A node may read only what the API server's own pods refer to.
fn cluster_references(pod: &Pod, standalone: bool) -> Vec<String> {
    let sort = if pod.is_local() { "a local pod" } else { "a static pod" };
    let mut found: Vec<String> = needs::references(pod, &Objects::default())
        .into_iter()
        .filter(|(field, key)| match key {
            Key::RuntimeClass(_) | Key::FlexDriver(_) => false,
            Key::Token(_) | Key::ResourceClaim(..) | Key::TrustBundles(_) | Key::PodCertificate(_) => true,
            _ if pod.is_local() => !key.is_local() || field.ends_with("ephemeral"),
            Key::Claim(_) | Key::CsiDriver(_) => !standalone || field.ends_with("ephemeral"),
            _ => true,
        })
        .map(|(field, key)| format!("{field}: {sort} cannot use {key}"))
        .collect();
    if pod.spec.resource_claims.iter().any(|it| it.resource_claim_template_name.is_some()) {
        found.push(format!("spec.resourceClaims: {sort} cannot use a resource claim template"));
    }
    if !pod.spec.service_account_name.is_empty() {
        found.push(format!("spec.serviceAccountName: {sort} cannot use a service account"));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn manifest(spec: Value) -> Value {
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": spec})
    }

    fn read(spec: Value) -> Arc<Pod> {
        as_static(manifest(spec), Origin::File, Host::clustered("edge-1")).unwrap().pod
    }

    #[test]
    fn a_static_pod_is_named_after_its_node_and_identified_by_its_content() {
        let one = read(json!({"containers": [{"name": "a", "image": "i:1"}]}));
        assert_eq!((one.title().as_str(), one.refusals.len()), ("default/web-edge-1", 0));
        assert_eq!(one.uid(), read(json!({"containers": [{"image": "i:1", "name": "a", "env": null}]})).uid());
        assert_ne!(one.uid(), read(json!({"containers": [{"name": "a", "image": "i:2"}]})).uid());
    }

    #[test]
    fn a_static_pod_cannot_use_the_clusters_objects() {
        let pod = read(json!({"containers": [{"name": "a", "image": "i"}],
            "volumes": [{"name": "v", "secret": {"secretName": "login"}}]}));
        assert_eq!(pod.refusals, ["spec.volumes[0].secret: a static pod cannot use secret \"login\""]);
    }

    #[test]
    fn a_document_of_any_other_shape_is_an_error_and_never_a_panic() {
        let shapes = [
            json!(7),
            json!([]),
            json!({"apiVersion": "v1", "kind": "Service"}),
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": [], "spec": {}}),
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {}, "spec": {}}),
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a", "uid": "../b"}, "spec": {}}),
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a", "namespace": "b.local"}, "spec": {}}),
            manifest(json!("text")),
            manifest(json!({"containers": {}})),
        ];
        for shape in shapes {
            assert!(as_static(shape.clone(), Origin::File, Host::clustered("n")).is_err(), "{shape}");
        }
        let misspelt = as_static(json!({"kind": "storageclass"}), Origin::File, Host { node: "n", standalone: true });
        assert!(misspelt.unwrap_err().to_string().contains("StorageClass, CSIDriver, found \"storageclass\""));
    }
}
