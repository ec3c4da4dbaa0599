//! A volume whose content is not the node's: what the pod must have for it, and all that mounting it takes.

use std::collections::BTreeMap;

use holdfast_formats::invalid;

use super::backing::{self, Backing};
use super::claim::{self, Bound};
use super::csi::{self, Csi};
use super::custody::{self, Doubt};
use super::flex::{self, Flex};
use super::id::{Lun, VolumeId};
use super::selinux;
use super::slot::Slot;
use super::want::Ownership;
use crate::blocker::{Blocker, Flaw};
use crate::model::{self, AccessMode, Bytes, Key, Name, Object, Objects, Pod, SecretRef, Strings, Volume, VolumeMode};

pub type Secrets = BTreeMap<String, Bytes>;

#[derive(Clone, Debug, PartialEq)]
pub struct Driven {
    pub id: VolumeId,
    pub attach: Attach,
    pub access: AccessMode,
    pub fs_type: String,
    pub mount_options: Vec<String>,
    /// The SELinux label that one of those options gives all its files.
    pub label: Option<String>,
    pub read_only: bool,
    pub is_device: bool,
    /// Where the node is to set the content's group.
    pub ownership: Option<Ownership>,
    /// `Some` where it is mounted only on the API server's word.
    pub doubt: Option<Doubt>,
    pub detail: Detail,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Attach {
    Never,
    ByNode,
    /// With its entry in `volumesInUse`, and what the controller says of it once it is attached.
    ByController(String, Result<Strings, Blocker>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Detail {
    Csi(Box<Csi>),
    /// With its folder or device.
    Local(String),
    /// With `server:/path`.
    Nfs(String),
    Iscsi(Iscsi),
    Flex(Flex),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Iscsi {
    pub name: String,
    pub portals: Vec<String>,
    /// The volume's own name as an initiator, and the interface of which its own is a copy.
    pub initiator: Option<(String, String)>,
    /// Settings of the session by iscsiadm's names, which are also the Secret's keys.
    pub chap: Option<Secrets>,
}

/// One volume of one pod, followed as far as its source.
pub struct Use<'a> {
    pub pod: &'a Pod,
    pub volume: &'a Volume,
    pub bound: Option<Bound<'a>>,
    pub backing: Backing<'a>,
    pub objects: &'a Objects,
}

/// The pod's field that asks for them, and the objects behind a volume as far as what is known so far shows them.
pub fn keys(pod: &Pod, volume: &Volume, objects: &Objects) -> (&'static str, Vec<Key>) {
    let mut keys = Vec::new();
    if let Some(name) = claim::name(pod, volume) {
        keys.extend(claim::settled(pod, volume, &name, objects).map(|it| Key::Volume(it.spec.volume_name.clone())));
        keys.insert(0, Key::Claim(name));
    }
    keys.extend(Use::of(pod, volume, objects).into_iter().flatten().flat_map(|it| it.keys()));
    let of_claim = if volume.ephemeral.is_some() { "ephemeral" } else { "persistentVolumeClaim" };
    (Backing::in_pod(volume).map_or(of_claim, Backing::field), keys)
}

impl<'a> Use<'a> {
    /// `None` for a volume that the node makes, an image, and a host path that the pod names itself.
    pub fn of(pod: &'a Pod, volume: &'a Volume, objects: &'a Objects) -> Option<Result<Self, Blocker>> {
        let Some(name) = claim::name(pod, volume) else {
            let backing = Backing::in_pod(volume)?;
            // A refused pod that already runs has its volumes kept too.
            let checked = backing.check().map_err(|(field, cause)| invalid!("{field}: {cause}").into());
            return Some(checked.map(|()| Self { pod, volume, bound: None, backing, objects }));
        };
        Some(claim::bound(pod, volume, name, objects).and_then(|bound| {
            let backing = Backing::persistent(&bound.volume.spec)
                .map_err(|why| Blocker::object(&bound.key(), Flaw::Invalid(why)))?;
            Ok(Self { pod, volume, bound: Some(bound), backing, objects })
        }))
    }

    /// The name of its slot.
    pub fn name(&self) -> &'a str {
        self.bound.as_ref().map_or(&self.volume.name, |it| &it.claim.spec.volume_name)
    }

    pub fn is_device(&self) -> bool {
        self.bound.as_ref().is_some_and(|it| it.volume.spec.volume_mode == VolumeMode::Block)
    }

    pub fn slot(&self) -> Option<Slot> {
        Some(Slot { is_device: self.is_device(), ..Slot::folder(self.pod.uid(), self.backing.kind()?, self.name()) })
    }

    pub fn is_read_only(&self) -> bool {
        let by_source = match self.backing {
            Backing::Csi(it) => it.read_only,
            Backing::Inline(it) => it.read_only,
            Backing::Nfs(it) => it.read_only,
            Backing::Iscsi(it) => it.read_only,
            Backing::Flex(it) => it.read_only,
            Backing::Local(_) | Backing::Host(_) => false,
        };
        // In a cluster a PersistentVolume's own word is for the controller, and pods that write under the kubelet go on.
        let counts = self.bound.is_none() || self.pod.is_static();
        (by_source && counts) || self.volume.persistent_volume_claim.as_ref().is_some_and(|it| it.read_only)
    }

    /// Whether the volume may be on this node, in the way that the pod uses it.
    pub fn check(&self, labels: &Strings) -> Result<(), Blocker> {
        let name = &self.volume.name;
        match (self.is_device(), self.backing) {
            (true, _) if self.pod.mounts(name) => Err("its volumeMode is Block, so it belongs in volumeDevices".into()),
            (false, _) if self.pod.maps(name) => {
                Err("its volumeMode is Filesystem, so it belongs in volumeMounts".into())
            }
            (true, Backing::Host(_) | Backing::Nfs(_) | Backing::Flex(_)) => {
                Err(invalid!("volumes of kind {} have no volumeMode Block", self.backing.field()))
            }
            _ => Ok(()),
        }?;
        // A driver knows its own topology, and the labels for it come only after it has registered.
        let placed = self.bound.as_ref().filter(|_| !matches!(self.backing, Backing::Csi(_)));
        placed.map_or(Ok(()), |it| it.check_place(&self.pod.spec.node_name, labels))
    }

    fn keys(&self) -> Vec<Key> {
        match self.backing {
            Backing::Csi(_) | Backing::Inline(_) => csi::keys(self),
            Backing::Flex(source) => flex::keys(self, source),
            Backing::Iscsi(source) => {
                let secret = self.secret_key(source.secret_ref.as_ref().filter(|_| source.chap_auth_session));
                secret.into_iter().chain(self.lun_entry(source).map(Key::Attached)).collect()
            }
            Backing::Local(_) | Backing::Host(_) | Backing::Nfs(_) => Vec::new(),
        }
    }

    /// `None` for a host path, which needs no mount. `labels` are the node's.
    pub fn resolve(&self, labels: &Strings) -> Option<Result<Driven, Blocker>> {
        let is_stored =
            |key: &Key| matches!(self.objects.optional(key), Ok(Some(Object::Attachment(it))) if it.is_in_doubt);
        let mut doubt = custody::of_use(self, labels.get("kubernetes.io/hostname").map(String::as_str));
        if let Some(doubt) = &mut doubt {
            doubt.has_stored_attachment = self.keys().iter().any(is_stored);
        }
        Some(self.by_kind()?.map(|driven| Driven { doubt, ..driven }))
    }

    /// Has it mounted with the pod's SELinux label, where its kind allows and its own options give it none.
    pub fn labelled(&self, mut driven: Driven, file_context: Option<&str>) -> Driven {
        let is_able = matches!(self.backing, Backing::Iscsi(_)) || csi::takes_label(self);
        let has_own = driven.mount_options.iter().any(|it| it.contains("context="));
        let file_context = file_context.filter(|_| is_able && self.bound.is_some() && !has_own);
        driven.label = file_context.and_then(|it| selinux::label(self.pod, &self.volume.name, it));
        driven.mount_options.extend(driven.label.iter().map(|label| format!("context=\"{label}\"")));
        driven
    }

    fn by_kind(&self) -> Option<Result<Driven, Blocker>> {
        let name = self.name().to_owned();
        Some(match self.backing {
            Backing::Host(_) => return None,
            Backing::Csi(source) => csi::persistent(self, source),
            Backing::Inline(source) => csi::inline(self, source),
            Backing::Flex(source) => flex::resolve(self, source),
            Backing::Iscsi(source) => self.iscsi(source),
            Backing::Local(source) => {
                Ok(self.driven(VolumeId::Local(name), &source.fs_type, Detail::Local(source.path.clone())))
            }
            Backing::Nfs(source) => {
                let id = VolumeId::nfs(self.pod.uid(), &name);
                let detail = Detail::Nfs(backing::export(source));
                Ok(Driven { ownership: None, ..self.driven(id, "nfs", detail) })
            }
        })
    }

    /// With what most kinds have: no attachment, and the pod's group.
    pub(super) fn driven(&self, id: VolumeId, fs_type: &str, detail: Detail) -> Driven {
        let security = &self.pod.spec.security_context;
        let read_only = self.is_read_only();
        let group = security.fs_group.filter(|_| !read_only && !self.is_device());
        Driven {
            id,
            attach: Attach::Never,
            access: self.bound.as_ref().and_then(|it| it.volume.spec.access_modes.first().copied()).unwrap_or_default(),
            fs_type: fs_type.into(),
            mount_options: self.bound.as_ref().map(Bound::mount_options).unwrap_or_default(),
            label: None,
            read_only,
            is_device: self.is_device(),
            ownership: group.map(|group| Ownership { group, policy: security.fs_group_change_policy }),
            doubt: None,
            detail,
        }
    }

    pub(super) fn secret_key(&self, reference: Option<&SecretRef>) -> Option<Key> {
        let SecretRef { name, namespace } = reference.filter(|it| !it.name.is_empty())?;
        Some(Key::Secret(Name::new(if namespace.is_empty() { &self.pod.metadata.namespace } else { namespace }, name)))
    }

    pub(super) fn secrets(&self, key: Option<Key>) -> Result<Secrets, Blocker> {
        // A volume may name any namespace.
        if let Some(key) = key.as_ref().filter(|it| it.is_local() != self.pod.is_local()) {
            return Err(Blocker::object(
                key,
                Flaw::Unfit("is out of this pod's reach: local pods and others share no object"),
            ));
        }
        let data = key.map(|key| self.objects.data(&key, false)).transpose()?;
        Ok(data.flatten().map(|it| it.values.clone()).unwrap_or_default())
    }

    /// Who attaches the volume that has this entry in `volumesInUse`.
    pub(super) fn attach(&self, entry: String, key: &Key, attacher: &str) -> Attach {
        let context = match self.objects.optional(key) {
            Ok(Some(Object::Attachment(it))) if it.is_up_to_node => return Attach::ByNode,
            Ok(Some(object @ Object::Attachment(it))) if object.is_settled() => {
                Ok(it.status.attachment_metadata.clone())
            }
            Ok(Some(Object::Attachment(it))) if !it.status.attach_error.message.is_empty() => {
                Err(Blocker::object(key, Flaw::AttachFailed(it.status.attach_error.message.clone())))
            }
            _ => Err(Blocker::object(key, Flaw::NotAttached(attacher.into()))),
        };
        Attach::ByController(entry, context)
    }

    fn lun(&self, source: &model::Iscsi) -> Lun {
        let portal = backing::portal(&source.target_portal);
        let interface = match source.initiator_name.is_empty() {
            true => interface(source),
            false => format!("{portal}:{}", self.name()),
        };
        Lun { interface, portal, target: source.iqn.clone(), number: source.lun, is_device: self.is_device() }
    }

    /// The controller does nothing for a LUN but keep a PersistentVolume from being on two nodes at once.
    fn lun_entry(&self, source: &model::Iscsi) -> Option<String> {
        self.bound.as_ref().map(|_| self.pod.scoped(&self.lun(source).unique_name(&source.target_portal)))
    }

    fn iscsi(&self, source: &model::Iscsi) -> Result<Driven, Blocker> {
        let mut portals = Vec::new();
        for portal in [&source.target_portal].into_iter().chain(&source.portals).map(|it| backing::portal(it)) {
            portals.extend((!portals.contains(&portal)).then_some(portal));
        }
        let detail = Iscsi {
            name: self.name().into(),
            portals,
            initiator: (!source.initiator_name.is_empty()).then(|| (source.initiator_name.clone(), interface(source))),
            chap: source
                .chap_auth_session
                .then(|| self.secrets(self.secret_key(source.secret_ref.as_ref())))
                .transpose()?,
        };
        let attach = |entry: String| self.attach(entry.clone(), &Key::Attached(entry), "the control plane");
        let driven = self.driven(VolumeId::Iscsi(self.lun(source)), &source.fs_type, Detail::Iscsi(detail));
        Ok(Driven { attach: self.lun_entry(source).map_or(Attach::Never, attach), ..driven })
    }
}

fn interface(source: &model::Iscsi) -> String {
    if source.iscsi_interface.is_empty() { "default".into() } else { source.iscsi_interface.clone() }
}

impl Driven {
    pub fn csi(&self) -> Option<&Csi> {
        if let Detail::Csi(csi) = &self.detail { Some(csi) } else { None }
    }

    /// What the controller has said of the attachment; empty for any other.
    pub fn attached(&self) -> Strings {
        if let Attach::ByController(_, Ok(context)) = &self.attach { context.clone() } else { Strings::new() }
    }
}

#[cfg(test)]
mod tests;
