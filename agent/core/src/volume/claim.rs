//! From a claim to the calls that its CSI driver needs.

use std::collections::BTreeMap;

use super::want::Ownership;
use crate::model::{
    AccessMode, Bytes, ClaimRef, CsiDriverSpec, FsGroupPolicy, Key, Lack, Name, Object, Objects, PersistentVolumeSpec,
    Pod, Strings, VolumeMode, sha256_hex,
};

/// The fields of a PersistentVolume's spec that are not its source.
const NOT_A_SOURCE: &[&str] =
    &["capacity", "nodeAffinity", "persistentVolumeReclaimPolicy", "storageClassName", "volumeAttributesClassName"];

/// One volume of one driver, however many pods use it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct VolumeId {
    pub driver: String,
    pub handle: String,
}

impl VolumeId {
    /// Its entry in a Node's `volumesInUse`.
    pub fn unique_name(&self) -> String {
        format!("kubernetes.io/csi/{}^{}", self.driver, self.handle)
    }

    /// The name of its VolumeAttachment for a node.
    pub fn attachment_name(&self, node: &str) -> String {
        format!("csi-{}", sha256_hex(format!("{}{}{node}", self.handle, self.driver).as_bytes()))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Csi {
    pub id: VolumeId,
    /// `None` where the driver does not attach; else the publish context, once it is attached.
    pub attachment: Option<Result<Strings, Lack>>,
    pub access: AccessMode,
    pub fs_type: String,
    pub mount_options: Vec<String>,
    pub read_only: bool,
    pub attributes: Strings,
    /// Added to the attributes when publishing.
    pub pod_info: Strings,
    pub stage_secrets: BTreeMap<String, Bytes>,
    pub publish_secrets: BTreeMap<String, Bytes>,
    /// For a driver that sets the group itself.
    pub group: Option<u32>,
    /// For any other driver, where its policy lets the node set the group.
    pub ownership: Option<Ownership>,
}

fn claim_key(pod: &Pod, reference: &ClaimRef) -> Key {
    Key::Claim(Name::new(&pod.metadata.namespace, &reference.claim_name))
}

/// The claim's UID, and the name of the PersistentVolume that it is bound to.
fn binding<'a>(pod: &Pod, reference: &ClaimRef, objects: &'a Objects) -> Result<(&'a str, &'a str), Lack> {
    let key = claim_key(pod, reference);
    match objects.required(&key)? {
        object @ Object::Claim(claim) if object.is_settled() => Ok((&claim.metadata.uid, &claim.spec.volume_name)),
        _ => Err(Lack::Fault(format!("{key} is not bound"))),
    }
}

pub fn volume_name<'a>(pod: &Pod, reference: &ClaimRef, objects: &'a Objects) -> Result<&'a str, Lack> {
    binding(pod, reference, objects).map(|(_, name)| name)
}

fn volume<'a>(pod: &Pod, reference: &ClaimRef, objects: &'a Objects) -> Result<&'a PersistentVolumeSpec, Lack> {
    let (uid, name) = binding(pod, reference, objects)?;
    let key = Key::Volume(name.into());
    match objects.required(&key)? {
        Object::Volume(volume) if volume.spec.claim_ref.uid == uid => Ok(&volume.spec),
        _ => Err(Lack::Fault(format!("{key} belongs to another claim"))),
    }
}

/// A driver with no CSIDriver object gets the defaults, and so is attached.
fn driver(name: &str, objects: &Objects) -> Result<CsiDriverSpec, Lack> {
    Ok(match objects.optional(&Key::CsiDriver(name.into()))? {
        Some(Object::CsiDriver(driver)) => driver.spec.clone(),
        _ => CsiDriverSpec::default(),
    })
}

/// The objects behind a claim, as far as what is known so far shows them.
pub fn keys(pod: &Pod, reference: &ClaimRef, objects: &Objects) -> Vec<Key> {
    let mut keys = vec![claim_key(pod, reference)];
    keys.extend(volume_name(pod, reference, objects).map(|name| Key::Volume(name.into())));
    if let Some(csi) = volume(pod, reference, objects).ok().and_then(|it| it.csi.as_ref()) {
        keys.push(Key::CsiDriver(csi.driver.clone()));
        keys.extend(
            [&csi.node_stage_secret_ref, &csi.node_publish_secret_ref].into_iter().flatten().cloned().map(Key::Secret),
        );
        if driver(&csi.driver, objects).is_ok_and(|it| it.attach_required != Some(false)) {
            let id = VolumeId { driver: csi.driver.clone(), handle: csi.volume_handle.clone() };
            keys.push(Key::Attachment(id.attachment_name(&pod.spec.node_name)));
        }
    }
    keys
}

pub fn resolve(pod: &Pod, reference: &ClaimRef, objects: &Objects) -> Result<Csi, Lack> {
    let volume = volume(pod, reference, objects)?;
    let Some(source) = &volume.csi else {
        let kind = volume.rest.keys().find(|key| !NOT_A_SOURCE.contains(&key.as_str()));
        return Err(format!("persistent volumes of kind {} are not supported", kind.map_or("unknown", |it| it)).into());
    };
    let driver = driver(&source.driver, objects)?;
    let unbuilt = [
        (volume.volume_mode == VolumeMode::Block, "volumeMode Block"),
        (!driver.token_requests.is_empty(), "the CSIDriver's tokenRequests"),
        (driver.requires_republish, "the CSIDriver's requiresRepublish"),
    ];
    if let Some((_, field)) = unbuilt.iter().find(|(set, _)| *set) {
        return Err(format!("{field} is not supported").into());
    }
    let secrets = |name: &Option<Name>| -> Result<_, Lack> {
        let data = name.clone().map(|name| objects.data(&Key::Secret(name), false)).transpose()?;
        Ok(data.flatten().map(|it| it.values.clone()).unwrap_or_default())
    };
    let id = VolumeId { driver: source.driver.clone(), handle: source.volume_handle.clone() };
    let read_only = reference.read_only || source.read_only;
    let one_writer =
        volume.access_modes.iter().any(|it| matches!(it, AccessMode::ReadWriteOnce | AccessMode::ReadWriteOncePod));
    let may_change = match driver.fs_group_policy {
        FsGroupPolicy::File => true,
        FsGroupPolicy::None => false,
        FsGroupPolicy::ReadWriteOnceWithFSType => one_writer && !source.fs_type.is_empty(),
    };
    let (meta, security) = (&pod.metadata, &pod.spec.security_context);
    let pod_info = [
        ("pod.name", meta.name.as_str()),
        ("pod.namespace", &meta.namespace),
        ("pod.uid", meta.uid.as_str()),
        ("serviceAccount.name", &pod.spec.service_account_name),
        ("ephemeral", "false"),
    ];
    let pod_info = pod_info.into_iter().filter(|_| driver.pod_info_on_mount);
    Ok(Csi {
        attachment: (driver.attach_required != Some(false)).then(|| attachment(&id, &pod.spec.node_name, objects)),
        id,
        access: volume.access_modes.first().copied().unwrap_or_default(),
        fs_type: source.fs_type.clone(),
        mount_options: volume.mount_options.clone(),
        read_only,
        attributes: source.volume_attributes.clone(),
        pod_info: pod_info.map(|(key, value)| (format!("csi.storage.k8s.io/{key}"), value.into())).collect(),
        stage_secrets: secrets(&source.node_stage_secret_ref)?,
        publish_secrets: secrets(&source.node_publish_secret_ref)?,
        group: security.fs_group,
        ownership: (security.fs_group.filter(|_| may_change && !read_only))
            .map(|group| Ownership { group, policy: security.fs_group_change_policy }),
    })
}

fn attachment(id: &VolumeId, node: &str, objects: &Objects) -> Result<Strings, Lack> {
    let key = Key::Attachment(id.attachment_name(node));
    match objects.optional(&key) {
        Ok(Some(object @ Object::Attachment(it))) if object.is_settled() => Ok(it.status.attachment_metadata.clone()),
        Ok(Some(Object::Attachment(it))) if !it.status.attach_error.message.is_empty() => {
            Err(Lack::Fault(format!("{key} failed: {}", it.status.attach_error.message)))
        }
        _ => Err(Lack::Awaited(format!("waiting for driver {} to attach it ({key})", id.driver))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::fixture::{name, objects, pod};

    fn resolved(mut volume: Value, driver: Value, attachment: Value) -> Result<Csi, Lack> {
        if volume.get("claimRef").is_none() {
            volume["claimRef"] = json!({"uid": "c1"});
        }
        let claim = json!({"metadata": {"uid": "c1"}, "spec": {"volumeName": "pv"}, "status": {"phase": "Bound"}});
        let objects = objects([
            (Key::Claim(name("data")), claim),
            (Key::Volume("pv".into()), json!({"spec": volume})),
            (Key::CsiDriver("d".into()), driver),
            (Key::Attachment(format!("csi-{}", sha256_hex(b"hdn"))), attachment),
        ]);
        resolve(&pod(json!({"nodeName": "n"})), &ClaimRef { claim_name: "data".into(), read_only: false }, &objects)
    }

    #[test]
    fn a_volume_waits_for_its_attachment_unless_the_driver_says_otherwise() {
        let attachment =
            |driver, it| resolved(json!({"csi": {"driver": "d", "volumeHandle": "h"}}), driver, it).unwrap().attachment;
        let attached = json!({"attached": true, "attachmentMetadata": {"device": "b"}});
        let leaving = json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}, "status": attached});
        assert_eq!(attachment(json!({"spec": {"attachRequired": false}}), Value::Null), None);
        assert!(matches!(attachment(Value::Null, Value::Null), Some(Err(Lack::Awaited(_)))));
        assert!(matches!(attachment(Value::Null, leaving), Some(Err(Lack::Awaited(_)))));
        assert_eq!(
            attachment(Value::Null, json!({"status": attached})),
            Some(Ok([("device".into(), "b".into())].into()))
        );
    }

    #[test]
    fn a_volume_of_another_kind_or_another_claim_is_refused() {
        let fault = |volume| resolved(volume, Value::Null, Value::Null).unwrap_err();
        let nfs = json!({"capacity": {"storage": "1Gi"}, "nfs": {"server": "s"}});
        assert_eq!(fault(nfs), Lack::Fault("persistent volumes of kind nfs are not supported".into()));
        let taken = json!({"claimRef": {"uid": "c2"}, "csi": {"driver": "d"}});
        assert_eq!(fault(taken), Lack::Fault("persistentvolume \"pv\" belongs to another claim".into()));
    }
}
