//! What one pod wants of the volume reconciler.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::backing::Backing;
use super::claim;
use super::driven::{Detail, Driven, Use};
use super::files::{self, Files};
use super::slot::{Kind, Slot};
use crate::blocker::Blocker;
use crate::hashed::Hashed;
use crate::model::{ChangePolicy, HostPath, Medium, Objects, Pod, Strings, Volume};
use crate::pod::field::Place;

/// What a pod's volumes come to.
#[derive(Debug, Default)]
pub struct Wishes {
    /// For the reconciler.
    pub wants: Vec<Want>,
    /// For its containers.
    pub spots: Spots,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spots {
    /// By the volume's name in the pod. An image has none, nor has a claim that has not led to its volume.
    pub by_name: BTreeMap<String, Spot>,
    /// The groups that its PersistentVolumes ask for.
    pub groups: BTreeSet<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Spot {
    pub at: At,
    pub read_only: bool,
    /// Whether the runtime may give its files the pod's SELinux label.
    pub relabel: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum At {
    Slot(Slot),
    Host(HostPath),
}

impl Spot {
    pub fn slot(&self) -> Option<&Slot> {
        if let At::Slot(slot) = &self.at { Some(slot) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Want {
    /// The volume's name in the pod.
    pub volume: String,
    /// `None` while a claim has not led to its volume.
    pub slot: Option<Slot>,
    pub source: Result<Source, Blocker>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Local(Arc<Local>),
    Driven(Arc<Driven>),
}

/// A volume that the node makes by itself.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Local {
    /// The size of its memory filesystem, zero being the kernel's default. `None` is on disk.
    pub memory: Option<i64>,
    /// The page size, where it is made of huge pages.
    pub huge_pages: Option<i64>,
    /// `None` for an `emptyDir`.
    pub files: Option<Hashed<Files>>,
    pub group: Option<u32>,
    /// An `emptyDir`'s own.
    pub mode: Option<u32>,
}

/// The group that must own a volume's content.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ownership {
    pub group: u32,
    pub policy: ChangePolicy,
}

/// The name of the claim behind a pod's volume.
pub fn claim_name(pod: &Pod, volume: &Volume) -> Option<String> {
    claim::name(pod, volume).map(|it| it.name)
}

/// Of the volumes that some container of the pod uses. `labels` are the node's.
pub fn wishes(pod: &Pod, place: &Place, labels: &Strings, objects: &Objects) -> Wishes {
    let mut all = Wishes::default();
    for volume in
        pod.spec.volumes.iter().filter(|it| it.image.is_none() && (pod.mounts(&it.name) || pod.maps(&it.name)))
    {
        let on_host = |path: &HostPath, read_only| Spot { at: At::Host(path.clone()), read_only, relabel: false };
        let want = |slot, source| Some(Want { volume: volume.name.clone(), slot, source });
        let (spot, want) = match (Use::of(pod, volume, objects), &volume.host_path) {
            (None, Some(path)) => (Some(on_host(path, false)), None),
            (None, None) => {
                let (slot, source) = own(pod, volume, place, objects);
                // The node writes these as root, so a container must not be able to plant links in them.
                let spot = Spot { read_only: slot.kind.is_projected(), at: At::Slot(slot.clone()), relabel: true };
                (Some(spot), want(Some(slot), source))
            }
            (Some(Err(lack)), _) => (None, want(None, Err(lack))),
            (Some(Ok(it)), _) => {
                all.spots.groups.extend(it.bound.as_ref().and_then(|it| it.group()));
                let read_only = it.is_read_only();
                match (it.check(labels).map(|()| it.resolve(labels)).transpose().map(Result::flatten), it.backing) {
                    (Some(driven), _) => {
                        let driven = driven.map(|driven| it.labelled(driven, place.file_context.as_deref()));
                        // A claim that is only read is not the pod's to change.
                        let is_barred = |it: &Driven| matches!(&it.detail, Detail::Flex(flex) if !flex.relabel);
                        let relabel = !read_only && !driven.as_ref().is_ok_and(is_barred);
                        let spot = it.slot().map(|slot| Spot { at: At::Slot(slot), read_only, relabel });
                        (spot, want(it.slot(), driven.map(|it| Source::Driven(it.into()))))
                    }
                    (None, Backing::Host(path)) => (Some(on_host(path, read_only)), None),
                    (None, _) => (None, None),
                }
            }
        };
        all.spots.by_name.extend(spot.map(|spot| (volume.name.clone(), spot)));
        all.wants.extend(want);
    }
    all
}

fn own(pod: &Pod, volume: &Volume, place: &Place, objects: &Objects) -> (Slot, Result<Source, Blocker>) {
    let kind = match volume {
        Volume { config_map: Some(_), .. } => Kind::ConfigMap,
        Volume { secret: Some(_), .. } => Kind::Secret,
        Volume { downward_api: Some(_), .. } => Kind::Downward,
        Volume { projected: Some(_), .. } => Kind::Projected,
        _ => Kind::EmptyDir,
    };
    let memory = match (&kind, &volume.empty_dir) {
        (Kind::EmptyDir, Some(dir)) if dir.medium == Medium::Memory => {
            let bounds = [
                dir.size_limit.map(|it| it.value()),
                pod.limit("memory").map(|it| it.value()),
                place.allocatable.get("memory").map(|it| it.value()),
            ];
            Some(bounds.into_iter().flatten().filter(|bytes| *bytes > 0).min().unwrap_or(0))
        }
        (Kind::EmptyDir | Kind::ConfigMap, _) => None,
        _ => Some(0),
    };
    let huge_pages = match volume.empty_dir.as_ref().map(|it| it.medium) {
        Some(Medium::HugePages(size)) => crate::pod::huge::volume_page_size(pod, size).ok(),
        _ => None,
    };
    let files = (kind != Kind::EmptyDir).then(|| files::of(pod, volume, place, objects).map(Hashed::new)).transpose();
    let group = pod.spec.security_context.fs_group;
    let mode = volume.empty_dir.as_ref().and_then(|it| it.mode);
    let local = |files| Source::Local(Arc::new(Local { memory, huge_pages, files, group, mode }));
    (Slot::folder(pod.uid(), kind, &volume.name), files.map(local))
}
