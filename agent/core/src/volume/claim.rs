//! From a pod's claim to its PersistentVolume.

use serde::Deserialize;

use crate::blocker::{Blocker, Flaw};
use crate::model::{Claim, Key, Name, NodeSelector, Object, Objects, PersistentVolume, Pod, Strings, Volume};

pub struct Bound<'a> {
    pub name: Name,
    pub claim: &'a Claim,
    pub volume: &'a PersistentVolume,
}

/// The claim behind a pod's volume, if that is one.
pub fn name(pod: &Pod, volume: &Volume) -> Option<Name> {
    let made = || volume.ephemeral.as_ref().map(|_| format!("{}-{}", pod.metadata.name, volume.name));
    let name = volume.persistent_volume_claim.as_ref().map(|it| it.claim_name.clone()).or_else(made)?;
    Some(Name { namespace: pod.metadata.namespace.clone(), name })
}

/// The claim, once it is bound and the pod may use it.
pub fn settled<'a>(pod: &Pod, volume: &Volume, name: &Name, objects: &'a Objects) -> Result<&'a Claim, Blocker> {
    let key = Key::Claim(name.clone());
    let Some(object) = objects.optional(&key)? else {
        return Err(match volume.ephemeral {
            Some(_) => Blocker::object(&key, Flaw::NotMade),
            None => Blocker::object(&key, Flaw::Missing),
        });
    };
    let is_own =
        |claim: &Claim| claim.metadata.owner_references.iter().any(|it| it.controller && it.uid == pod.uid().as_str());
    match object {
        Object::Claim(claim) if volume.ephemeral.is_some() && !is_own(claim) => {
            Err(Blocker::object(&key, Flaw::Unfit("was not made for this pod")))
        }
        Object::Claim(claim) if object.is_settled() => Ok(claim),
        _ => Err(Blocker::object(&key, Flaw::Unfit("is not bound"))),
    }
}

pub fn bound<'a>(pod: &Pod, volume: &Volume, name: Name, objects: &'a Objects) -> Result<Bound<'a>, Blocker> {
    let claim = settled(pod, volume, &name, objects)?;
    let key = Key::Volume(claim.spec.volume_name.clone());
    match objects.required(&key)? {
        Object::Volume(volume) if volume.spec.claim_ref.uid == claim.metadata.uid => Ok(Bound { name, claim, volume }),
        _ => Err(Blocker::object(&key, Flaw::Unfit("belongs to another claim"))),
    }
}

impl Bound<'_> {
    /// A pod can bypass the scheduler, and the same path on another node is other data.
    pub fn check_place(&self, node: &str, labels: &Strings) -> Result<(), Blocker> {
        let required = self.volume.spec.rest.get("nodeAffinity").and_then(|it| it.get("required"));
        match required.is_none_or(|it| NodeSelector::deserialize(it).is_ok_and(|it| it.matches(node, labels))) {
            true => Ok(()),
            false => Err(Blocker::object(&self.key(), Flaw::WrongNode)),
        }
    }

    pub fn key(&self) -> Key {
        Key::Volume(self.claim.spec.volume_name.clone())
    }

    pub fn mount_options(&self) -> Vec<String> {
        match &self.volume.metadata.annotations.mount_options {
            Some(text) => text.split(',').map(|it| it.trim().to_owned()).filter(|it| !it.is_empty()).collect(),
            None => self.volume.spec.mount_options.clone(),
        }
    }

    /// The group that the pod's processes are given. As for the kubelet, what is no number is none.
    pub fn group(&self) -> Option<u32> {
        self.volume.metadata.annotations.group.as_ref()?.parse().ok()
    }
}
