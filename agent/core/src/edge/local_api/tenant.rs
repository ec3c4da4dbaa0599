//! Which pods trust the node-local API, and which tokens are theirs.
//!
//! A client reads its trust bundle once. So a pod is steered only while each of its running containers is known to
//! have started with the node's authority in the bundle; any other goes on talking to the API server itself.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::identity::{Account, Credential};
use super::steering::Source;
use crate::hashed::Hashed;
use crate::model::{Bytes, Key, Object, Objects, Pod, TrustFile};
use crate::pod::needs;
use crate::pod::observed::Observed;
use crate::volume::want::{self, Want};

/// On a pod, `"false"` leaves its traffic and its trust bundle alone.
pub const ANNOTATION: &str = "holdfast/local-api";
const ROOT_CA: (&str, &str) = ("kube-root-ca.crt", "ca.crt");
const SERVING_SIGNER: &str = "kubernetes.io/kube-apiserver-serving";
/// A client may go on with a token for long after the node has renewed it.
const MAX_TOKENS: usize = 16;

/// What is known of a pod that runs. It holds for one boot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tenant {
    /// The name and attempt of each container that started with the authority in its bundle.
    trusting: BTreeSet<(String, u32)>,
    /// The digests of its tokens, the one longest out of use first.
    tokens: Vec<(String, Account)>,
    /// Where its traffic comes from; empty unless it is steered.
    pub sources: Vec<Source>,
}

/// The volume and path of each trust bundle: the cluster's authority, projected beside a token.
pub fn bundles(pod: &Pod) -> Vec<(&str, &str)> {
    let mut found = Vec::new();
    let is_mounted = |name: &str| pod.all_containers().flat_map(|it| &it.volume_mounts).any(|it| it.name == name);
    let is_willing = pod.metadata.annotations.get(ANNOTATION).is_none_or(|it| it != "false");
    for volume in pod.spec.volumes.iter().filter(|it| is_willing && is_mounted(&it.name)) {
        let sources = volume.projected.iter().flat_map(|it| &it.sources);
        let has_token = sources.clone().any(|it| it.service_account_token.is_some());
        for map in sources.filter_map(|it| it.config_map.as_ref()).filter(|it| has_token && it.name == ROOT_CA.0) {
            let paths = map.items.iter().filter(|it| it.key == ROOT_CA.1).map(|it| it.path.as_str());
            found.extend(paths.chain(map.items.is_empty().then_some(ROOT_CA.1)).map(|it| (volume.name.as_str(), it)));
        }
        // A control plane may give pods its authority as a trust bundle, in the same file.
        let files =
            volume.projected.iter().flat_map(|it| &it.sources).filter_map(|it| it.cluster_trust_bundle.as_ref());
        let is_the_servers = |it: &&TrustFile| has_token && it.signer_name.as_deref() == Some(SERVING_SIGNER);
        found.extend(files.map(|it| &**it).filter(is_the_servers).map(|it| (volume.name.as_str(), it.path.as_str())));
    }
    found
}

/// Adds the node's authority to a pod's bundles.
pub fn extend_bundles(pod: &Pod, wants: &mut [Want], authority: &str) {
    for (volume, path) in bundles(pod) {
        if let Some(want) = wants.iter_mut().find(|it| it.volume == volume)
            && let Ok(want::Source::Local(local)) = &mut want.source
            && let Some(mut files) = local.files.as_deref().cloned()
            && let Some(file) = files.get_mut(path)
        {
            file.content = Bytes([file.content.0.trim_ascii_end(), b"\n", authority.as_bytes()].concat().into());
            Arc::make_mut(local).files = Some(Hashed::new(files));
        }
    }
}

impl Tenant {
    /// `starting` are about to start with the authority in their bundle.
    pub fn follow(&mut self, observed: &Observed, starting: Vec<(String, u32)>, sources: Vec<Source>) {
        let live: BTreeSet<_> =
            observed.runs.iter().filter(|it| it.is_live()).map(|it| (it.name.clone(), it.attempt)).collect();
        let has_ended = |(name, attempt): &(String, u32)| {
            observed.runs.iter().any(|it| it.name == *name && it.attempt > *attempt)
                && !live.contains(&(name.clone(), *attempt))
        };
        self.trusting.retain(|it| !has_ended(it));
        self.trusting.extend(starting);
        self.sources = if !self.trusting.is_empty() && live.is_subset(&self.trusting) { sources } else { Vec::new() };
    }

    /// Notes the tokens that the node holds for the pod now.
    pub fn learn_tokens(&mut self, pod: &Pod, objects: &Objects) {
        for (_, key) in needs::references(pod, objects) {
            let (Key::Token(request), Ok(Object::Token(token))) = (&key, objects.required(&key)) else { continue };
            let digest = Credential::of_token(&token.0).digest;
            if self.tokens.iter().all(|(known, _)| *known != digest) {
                self.tokens.push((digest, Account::of(request, &token.0)));
            }
        }
        self.tokens.drain(..self.tokens.len().saturating_sub(MAX_TOKENS));
    }

    /// Whose credential this is, if the node obtained it for this pod.
    pub fn account(&mut self, credential: &Credential) -> Option<Account> {
        let at = self.tokens.iter().position(|(known, _)| *known == credential.digest)?;
        self.tokens[at..].rotate_left(1);
        self.tokens.last().map(|(_, account)| account.clone())
    }
}
