//! What this node's claims and PersistentVolumes call for. No I/O.

use std::collections::BTreeMap;

use serde_json::{Value, json};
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

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

fn is_leaving(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// The handle of a claim's volume, which is also the name of its PersistentVolume.
fn handle_for(claim: &Value) -> Handle {
    Handle::of_name(&format!("pvc-{}", text(&claim["metadata"]["uid"])))
}

pub fn handle_of(volume: &Value) -> Option<Handle> {
    Handle::parse(text(&volume["spec"]["csi"]["volumeHandle"]))
}

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    Provision {
        claim: &'a Value,
    },
    Expand {
        claim: &'a Value,
        volume: &'a Value,
        handle: Handle,
        size: u64,
    },
    /// Delete the data, and then the PersistentVolume.
    Delete {
        volume: &'a Value,
        handle: Handle,
    },
    /// Let a PersistentVolume go, and keep its data.
    Release {
        volume: &'a Value,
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

    fn is_chosen_by(&self, claim: &Value) -> bool {
        let notes = &claim["metadata"]["annotations"];
        notes[PROVISIONER] == self.driver && notes[SELECTED_NODE] == self.node
    }

    pub fn concerns(&self, claim: &Value, volumes: &[Value]) -> bool {
        self.is_chosen_by(claim) || volumes.iter().any(|volume| claim["spec"]["volumeName"] == name(volume))
    }

    /// Both lists must be complete. `volumes` are those with this node's label.
    pub fn plan<'a>(&self, claims: &'a [Value], volumes: &'a [Value], provisional: &[Handle]) -> Vec<Step<'a>> {
        let is_listed = |handle: &Handle| volumes.iter().any(|it| handle_of(it).as_ref() == Some(handle));
        let is_waiting =
            |it: &&Value| self.is_chosen_by(it) && !is_leaving(it) && text(&it["spec"]["volumeName"]).is_empty();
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

    fn step_for<'a>(&self, volume: &'a Value, claims: &'a [Value]) -> Option<Step<'a>> {
        let metadata = &volume["metadata"];
        let spec = &volume["spec"];
        let phase = text(&volume["status"]["phase"]);
        let handle = handle_of(volume).filter(|_| spec["csi"]["driver"] == self.driver)?;
        let is_ours = metadata["annotations"][PROVISIONED_BY] == self.driver;
        if is_ours && phase == "Released" && spec["persistentVolumeReclaimPolicy"] == "Delete" {
            return Some(Step::Delete { volume, handle });
        }
        if is_leaving(volume) && phase != "Bound" {
            return items(&metadata["finalizers"])
                .contains(&self.finalizer().into())
                .then_some(Step::Release { volume });
        }
        let is_bound =
            |it: &&Value| it["metadata"]["uid"] == spec["claimRef"]["uid"] && it["status"]["phase"] == "Bound";
        let claim = claims.iter().find(is_bound)?;
        let size = bytes(text(&claim["spec"]["resources"]["requests"]["storage"])).ok()?;
        let has = bytes(text(&claim["status"]["capacity"]["storage"])).ok()?;
        (size > has).then_some(Step::Expand { claim, volume, handle, size })
    }

    /// The PersistentVolume for a volume that was made for a claim.
    pub fn persistent_volume(&self, claim: &Value, class: &Value, made: &Entry) -> Value {
        let format = made.record.format;
        let owner = &claim["metadata"];
        let here = json!({"matchExpressions": [{"key": self.key(), "operator": "In", "values": [self.node]}]});
        let filesystem = (format != Format::Block).then(|| format.name());
        json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {
                "name": made.handle,
                "labels": {self.key(): self.node},
                "annotations": {PROVISIONED_BY: self.driver},
                "finalizers": [self.finalizer()],
            },
            "spec": {
                "accessModes": claim["spec"]["accessModes"],
                "capacity": {"storage": quantity(made.size)},
                "claimRef": {
                    "apiVersion": "v1",
                    "kind": "PersistentVolumeClaim",
                    "namespace": owner["namespace"],
                    "name": owner["name"],
                    "uid": owner["uid"],
                },
                "csi": {"driver": self.driver, "volumeHandle": made.handle, "fsType": filesystem},
                "mountOptions": class["mountOptions"],
                "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
                "persistentVolumeReclaimPolicy": class["reclaimPolicy"],
                "storageClassName": name(class),
                "volumeMode": claim["spec"]["volumeMode"],
            },
        })
    }
}

/// A size in the largest binary unit that divides it.
pub fn quantity(size: u64) -> String {
    let unit = [(30, "Gi"), (20, "Mi"), (10, "Ki")].into_iter().find(|(shift, _)| size.trailing_zeros() >= *shift);
    unit.map_or(size.to_string(), |(shift, suffix)| format!("{}{suffix}", size >> shift))
}

/// The name of the claim, in the same namespace, that this one is to be a copy of.
pub fn source_claim(claim: &Value) -> Result<Option<&str>> {
    let source = &claim["spec"]["dataSourceRef"];
    match (text(&source["kind"]), text(&source["apiGroup"]), text(&source["namespace"])) {
        ("", ..) => Ok(None),
        ("PersistentVolumeClaim", "", "") => Ok(Some(text(&source["name"]))),
        _ => fail(Code::InvalidArgument, "the only data source that is served is a claim in the same namespace"),
    }
}

/// The volume of a claim that is to be copied. A claim can name any volume, so only a completed binding counts.
pub fn origin(source: &Value, volumes: &[Value]) -> Result<Origin> {
    let is_its = |volume: &&Value| volume["spec"]["claimRef"]["uid"] == source["metadata"]["uid"];
    match volumes.iter().find(is_its).filter(|_| source["status"]["phase"] == "Bound").and_then(handle_of) {
        Some(handle) => Ok(Origin::Volume(handle)),
        None => fail(Code::NotFound, "the claim to copy has no volume of this driver on this node"),
    }
}

pub fn order(claim: &Value, class: &Value, origin: Option<Origin>) -> Result<Order> {
    let spec = &claim["spec"];
    let is_served = |mode: &&Value| matches!(text(mode), "ReadWriteOnce" | "ReadWriteOncePod");
    if let Some(mode) = items(&spec["accessModes"]).iter().find(|mode| !is_served(mode)) {
        return fail(
            Code::InvalidArgument,
            format!("access mode {} is not served: a volume is on one node", text(mode)),
        );
    }
    if !spec["selector"].is_null() || !text(&spec["volumeAttributesClassName"]).is_empty() {
        return fail(Code::InvalidArgument, "a claim with a selector or a volume attributes class is not served");
    }
    let parameters: BTreeMap<String, String> = serde_json::from_value(class["parameters"].clone()).unwrap_or_default();
    check_keys(&parameters, &[])?;
    let format = match spec["volumeMode"] == "Block" {
        true => Some(Format::Block),
        false => parameters.get("csi.storage.k8s.io/fstype").map(|it| Format::filesystem(it)).transpose()?,
    };
    let size = |of: &str| spec["resources"][of]["storage"].as_str().map(bytes).transpose();
    let range = Range { least: size("requests")?.unwrap_or_default(), most: size("limits")? };
    let uses = vec![Access { format, ..Access::default() }];
    Ok(Order { handle: handle_for(claim), range, uses, origin, provisional: true })
}

#[cfg(test)]
mod tests;
