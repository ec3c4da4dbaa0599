//! Keeps one of a pod's certificates fresh. Its key is made here, and leaves the node in no form.

use std::time::Duration;

use holdfast_apiserver::{Api, core_path, requests};
use holdfast_core::blocker::Blocker;
use holdfast_core::model::{CertificateKey, Entry, Key, Object};
use holdfast_core::volume::certificates::verdict;
use holdfast_formats::{Invalid, base64, invalid};
use holdfast_host::http_client::escape;
use holdfast_host::task::{Complaint, Retry, blocking};
use holdfast_store::clock;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::Handles;
use super::objects::AUTHORIZER_LAG;
use super::pod_key::{self, PodKey};

/// How long a signer has to answer before it is asked anew.
const PATIENCE: Duration = Duration::from_secs(600);
/// The clock may be set meanwhile, so the time of a renewal is looked at again after this.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);
/// Whatever time a signer names, it is not asked again sooner.
const LEAST_LIFE: Duration = Duration::from_secs(10);
const AFTER_DENIAL: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
enum Failure {
    /// No request reached the signer.
    #[error(transparent)]
    NotTaken(#[from] Invalid),
    #[error(transparent)]
    NotIssued(Invalid),
}

/// `base` is the path of the certificates API.
pub async fn renew(handles: &Handles, api: &Api, base: &str, wanted: &CertificateKey) {
    let key = Key::PodCertificate(Box::new(wanted.clone()));
    let mut retry = Retry::new(Duration::from_millis(200), Duration::from_secs(300));
    let mut complaint = Complaint::default();
    let began = tokio::time::Instant::now();
    loop {
        let due = handles.store.read(|objects| match objects.required(&key) {
            Ok(Object::PodCertificate(it)) => Some(it.begin_refresh_at),
            _ => None,
        });
        if let Some(left) = due.and_then(|due| Duration::try_from(due.duration_since(clock::now())).ok()) {
            sleep(left.min(LONGEST_SLEEP) + Duration::from_millis(fastrand::u64(..1000))).await;
            continue;
        }
        let outcome = obtain(handles, api, base, &key, wanted).await;
        // The control plane learns that the pod is on this node a moment after the node does.
        let is_early =
            began.elapsed() < AUTHORIZER_LAG && matches!(outcome, Err(Failure::NotTaken(_))) && !api.is_down();
        if let Some(why) = outcome.as_ref().err().filter(|_| !is_early) {
            handles.store.put(&key, Entry::Unknown(Blocker::failed(why)));
            if !api.is_down() {
                complaint.raise(format!("cannot get {key} for pod {}: {why}", wanted.pod.name));
            }
        }
        match outcome {
            Ok(object) => {
                handles.store.put(&key, Entry::Found(object));
                retry.reset();
                sleep(LEAST_LIFE).await;
            }
            Err(Failure::NotTaken(_)) => api.pause(&mut retry).await,
            Err(Failure::NotIssued(_)) => sleep(AFTER_DENIAL).await,
        }
    }
}

async fn obtain(handles: &Handles, api: &Api, base: &str, key: &Key, it: &CertificateKey) -> Result<Object, Failure> {
    let account =
        api.get(&core_path(&it.pod.namespace, "serviceaccounts", Some(&it.account))).await.map_err(Invalid::of)?;
    let node = handles.node.registered.borrow().clone().ok_or_else(|| invalid!("the node is not registered"))?;
    let kind = it.key_type.clone();
    let PodKey { pem, stub } = blocking(move || pod_key::generate(&kind)).await?;
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": it.pod.name, "uid": it.uid});
    let request = json!({
        "metadata": {"generateName": "req-", "ownerReferences": [owner]},
        "spec": {
            "signerName": it.signer,
            "podName": it.pod.name,
            "podUID": it.uid,
            "serviceAccountName": it.account,
            "serviceAccountUID": account["metadata"]["uid"],
            "nodeName": handles.node.name,
            "nodeUID": node.0.metadata.uid,
            "maxExpirationSeconds": it.seconds,
            "stubPKCS10Request": base64::encode(&stub),
            "unverifiedUserAnnotations": it.annotations,
        },
    });
    let path = format!("{base}/namespaces/{}/podcertificaterequests", escape(&it.pod.namespace));
    let created = api.create(&path, &request).await.map_err(Invalid::of)?;
    let name = created["metadata"]["name"].as_str().unwrap_or_default();
    // A node may watch only the requests that name it.
    let selector = format!("metadata.name={name},spec.nodeName={}", handles.node.name);
    let outcome = |request: &Value| Some(verdict(request)?.map(|()| request.clone()));
    let answer = timeout(PATIENCE, requests::settled(api, &path, &selector, outcome)).await;
    let issued = answer.unwrap_or_else(|_| Err(invalid!("its signer has not answered")));
    let issued = issued.map_err(|why| Failure::NotIssued(why.at(name)))?;
    let mut object = Object::decode(key, &issued).map_err(Failure::NotIssued)?;
    if let Object::PodCertificate(it) = &mut object {
        it.key = pem.as_str().into();
    }
    Ok(object)
}
