//! What this node's claims and PersistentVolumes call for. No I/O.

use std::collections::BTreeMap;

use holdfast_kube::{annotation, is_leaving, items, metadata, name, strings, text, uid};
use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PersistentVolume as Volume,
    PersistentVolumeClaim as Claim, PersistentVolumeSpec, VolumeNodeAffinity,
};
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Resource, ResourceExt};
use tonic::Code;

use crate::error::{Result, fail};
use crate::handle::Handle;
use crate::pool::{Entry, Origin};
use crate::terms::{Access, Format, Range, bytes, check_keys};
use crate::volumes::Order;

/// The scheduler sets this on a claim whose class waits for its first pod.
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";

const STORAGE: &str = "storage";

type Sizes = Option<BTreeMap<String, Quantity>>;

/// The handle of a claim's volume, which is also the name of its PersistentVolume.
fn handle_for(claim: &Claim) -> Handle {
    Handle::of_name(&format!("pvc-{}", uid(claim)))
}

fn source_of(volume: &Volume) -> Option<&CSIPersistentVolumeSource> {
    volume.spec.as_ref()?.csi.as_ref()
}

fn handle_of(volume: &Volume) -> Option<Handle> {
    Handle::parse(&source_of(volume)?.volume_handle)
}

/// The name of the volume that a claim names, or nothing.
fn volume_name(claim: &Claim) -> &str {
    claim.spec.as_ref().map_or("", |it| text(&it.volume_name))
}

/// A claim can name any volume, so only a completed binding counts.
fn is_bound(claim: &Claim, volume: &Volume) -> bool {
    let holder = volume.spec.as_ref().and_then(|it| it.claim_ref.as_ref()?.uid.as_deref());
    holder == Some(uid(claim)) && claim.status.as_ref().is_some_and(|it| text(&it.phase) == "Bound")
}

fn size_in(sizes: &Sizes) -> Result<Option<u64>> {
    sizes.as_ref().and_then(|it| it.get(STORAGE)).map(|it| bytes(&it.0)).transpose()
}

/// A size in the largest binary unit that divides it.
pub fn capacity(size: u64) -> Sizes {
    let unit = [(30, "Gi"), (20, "Mi"), (10, "Ki")].into_iter().find(|(shift, _)| size.trailing_zeros() >= *shift);
    let quantity = unit.map_or(size.to_string(), |(shift, suffix)| format!("{}{suffix}", size >> shift));
    Some([(STORAGE.into(), Quantity(quantity))].into())
}

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    Provision {
        claim: &'a Claim,
    },
    Expand {
        claim: &'a Claim,
        volume: &'a Volume,
        handle: Handle,
        size: u64,
    },
    /// Delete the data, and then the PersistentVolume.
    Delete {
        volume: &'a Volume,
        handle: Handle,
    },
    /// Let a PersistentVolume go, and keep its data.
    Release {
        volume: &'a Volume,
    },
    /// A provisional volume has its PersistentVolume.
    Settle(Handle),
    /// A provisional volume's claim has gone, or chosen another node.
    Abandon(Handle),
}

/// One driver on one node.
pub struct Site<'a> {
    pub driver: &'a str,
    pub node: &'a str,
}

impl Site<'_> {
    /// The topology key, which also labels the node's PersistentVolumes.
    pub fn key(&self) -> String {
        crate::driver::topology_key(self.driver)
    }

    /// It keeps a PersistentVolume that is deleted before its claim until the data has gone too.
    pub fn finalizer(&self) -> String {
        format!("{}/data", self.driver)
    }

    fn is_chosen_by(&self, claim: &Claim) -> bool {
        annotation(claim, PROVISIONER) == Some(self.driver) && annotation(claim, SELECTED_NODE) == Some(self.node)
    }

    pub fn concerns(&self, claim: &Claim, volumes: &[Volume]) -> bool {
        self.is_chosen_by(claim) || volumes.iter().any(|volume| volume_name(claim) == name(volume))
    }

    /// Both lists must be complete. `volumes` are those with this node's label.
    pub fn plan<'a>(&self, claims: &'a [Claim], volumes: &'a [Volume], provisional: &[Handle]) -> Vec<Step<'a>> {
        let is_listed = |handle: &Handle| volumes.iter().any(|it| handle_of(it).as_ref() == Some(handle));
        let is_waiting = |it: &&Claim| self.is_chosen_by(it) && !is_leaving(*it) && volume_name(it).is_empty();
        let mut steps = Vec::new();
        for handle in provisional {
            if is_listed(handle) {
                steps.push(Step::Settle(handle.clone()));
            } else if !claims.iter().any(|claim| self.is_chosen_by(claim) && handle_for(claim) == *handle) {
                steps.push(Step::Abandon(handle.clone()));
            }
        }
        // Deletions come before provisioning, as they make room.
        steps.extend(volumes.iter().filter_map(|volume| self.step_for(volume, claims)));
        let unserved = claims.iter().filter(is_waiting).filter(|claim| !is_listed(&handle_for(claim)));
        steps.extend(unserved.map(|claim| Step::Provision { claim }));
        steps
    }

    fn step_for<'a>(&self, volume: &'a Volume, claims: &'a [Claim]) -> Option<Step<'a>> {
        let phase = volume.status.as_ref().map_or("", |it| text(&it.phase));
        let policy = text(&volume.spec.as_ref()?.persistent_volume_reclaim_policy);
        let handle = handle_of(volume).filter(|_| source_of(volume).is_some_and(|it| it.driver == self.driver))?;
        if annotation(volume, PROVISIONED_BY) == Some(self.driver) && phase == "Released" && policy == "Delete" {
            return Some(Step::Delete { volume, handle });
        }
        if is_leaving(volume) && phase != "Bound" {
            return volume.finalizers().contains(&self.finalizer()).then_some(Step::Release { volume });
        }
        let claim = claims.iter().find(|it| is_bound(it, volume))?;
        let size = size_in(&claim.spec.as_ref()?.resources.as_ref()?.requests).ok()??;
        let has = size_in(&claim.status.as_ref()?.capacity).ok()??;
        (size > has).then_some(Step::Expand { claim, volume, handle, size })
    }

    /// The PersistentVolume for a volume that was made for a claim.
    pub fn persistent_volume(&self, claim: &Claim, class: &StorageClass, made: &Entry) -> Volume {
        let format = made.record.format;
        let asked = claim.spec.clone().unwrap_or_default();
        let here =
            NodeSelectorRequirement { key: self.key(), operator: "In".into(), values: Some(vec![self.node.into()]) };
        let node_selector_terms = vec![NodeSelectorTerm { match_expressions: Some(vec![here]), match_fields: None }];
        let source = CSIPersistentVolumeSource {
            driver: self.driver.into(),
            volume_handle: made.handle.to_string(),
            fs_type: (format != Format::Block).then(|| format.name().into()),
            ..Default::default()
        };
        let metadata = ObjectMeta {
            labels: strings([(&*self.key(), self.node)]),
            annotations: strings([(PROVISIONED_BY, self.driver)]),
            finalizers: Some(vec![self.finalizer()]),
            ..metadata("", &source.volume_handle)
        };
        let spec = PersistentVolumeSpec {
            access_modes: asked.access_modes,
            capacity: capacity(made.size),
            claim_ref: Some(claim.object_ref(&())),
            csi: Some(source),
            mount_options: class.mount_options.clone(),
            node_affinity: Some(VolumeNodeAffinity { required: Some(NodeSelector { node_selector_terms }) }),
            persistent_volume_reclaim_policy: class.reclaim_policy.clone(),
            storage_class_name: class.metadata.name.clone(),
            volume_mode: asked.volume_mode,
            ..Default::default()
        };
        Volume { metadata, spec: Some(spec), status: None }
    }
}

/// The name of the claim, in the same namespace, that this one is to be a copy of.
pub fn source_claim(claim: &Claim) -> Result<Option<&str>> {
    let Some(source) = claim.spec.as_ref().and_then(|it| it.data_source_ref.as_ref()) else { return Ok(None) };
    match (source.kind.as_str(), text(&source.api_group), text(&source.namespace)) {
        ("PersistentVolumeClaim", "", "") => Ok(Some(&source.name)),
        _ => fail(Code::InvalidArgument, "the only data source that is served is a claim in the same namespace"),
    }
}

/// The volume of a claim that is to be copied.
pub fn origin(source: &Claim, volumes: &[Volume]) -> Result<Origin> {
    match volumes.iter().find(|it| is_bound(source, it)).and_then(handle_of) {
        Some(handle) => Ok(Origin::Volume(handle)),
        None => fail(Code::NotFound, "the claim to copy has no volume of this driver on this node"),
    }
}

pub fn order(claim: &Claim, class: &StorageClass, origin: Option<Origin>) -> Result<Order> {
    let spec = claim.spec.clone().unwrap_or_default();
    if let Some(mode) =
        items(&spec.access_modes).iter().find(|it| !matches!(it.as_str(), "ReadWriteOnce" | "ReadWriteOncePod"))
    {
        return fail(Code::InvalidArgument, format!("access mode {mode} is not served: a volume is on one node"));
    }
    if spec.selector.is_some() || !text(&spec.volume_attributes_class_name).is_empty() {
        return fail(Code::InvalidArgument, "a claim with a selector or a volume attributes class is not served");
    }
    let parameters = class.parameters.clone().unwrap_or_default();
    check_keys(&parameters, &[])?;
    let format = match text(&spec.volume_mode) {
        "Block" => Some(Format::Block),
        "" | "Filesystem" => {
            parameters.get("csi.storage.k8s.io/fstype").map(|it| Format::filesystem(it)).transpose()?
        }
        other => return fail(Code::InvalidArgument, format!("volume mode {other} is not served")),
    };
    let resources = spec.resources.unwrap_or_default();
    let range = Range { least: size_in(&resources.requests)?.unwrap_or_default(), most: size_in(&resources.limits)? };
    let uses = vec![Access { format, ..Access::default() }];
    Ok(Order { handle: handle_for(claim), range, uses, origin, provisional: true })
}

#[cfg(test)]
mod tests;
