//! `local` volumes: a folder of the node's, or a device that is mounted or handed over raw.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use holdfast_core::volume::driven::Driven;
use holdfast_core::volume::id::VolumeId;
use holdfast_core::volume::slot::Slot;
use holdfast_sys::file::{At, children};

use super::{disk, points};
use crate::layout::{Layout, file_name};
use crate::task::blocking;

fn stages(layout: &Layout) -> PathBuf {
    layout.plugin("local-volume").join("mounts")
}

fn kubelets_holds(layout: &Layout, name: &str) -> PathBuf {
    layout.plugin("local-volume").join("volumeDevices").join(name)
}

/// Blocks.
pub fn staged(layout: &Layout) -> impl Iterator<Item = VolumeId> {
    children(&stages(layout)).into_iter().flatten().map(|it| VolumeId::Local(file_name(&it).into()))
}

pub async fn publish(layout: &Layout, slot: &Slot, volume: &Driven, path: &Path) -> Result<(), String> {
    let own = path.to_owned();
    let kind = blocking(move || own.metadata().at(&own)).await?.file_type();
    match (slot.is_device, kind.is_block_device()) {
        (true, true) => points::link(path.into(), layout.slot(slot)).await,
        (true, false) => Err(format!("{} is not a block device", path.display())),
        (false, true) => {
            let stage = stages(layout).join(&slot.name);
            disk::mount(path, &stage, volume).await?;
            points::bind(&stage, &layout.slot(slot), &[], volume.read_only).await
        }
        _ if kind.is_dir() => points::bind(path, &layout.slot(slot), &volume.mount_options, volume.read_only).await,
        _ => Err(format!("{} is neither a folder nor a block device", path.display())),
    }
}

pub async fn unpublish(layout: &Layout, slot: &Slot) -> Result<(), String> {
    let hold = kubelets_holds(layout, &slot.name).join(slot.pod.as_str());
    blocking(move || points::release_kubelets_hold(&hold)).await?;
    points::clear(&layout.slot(slot)).await
}

pub async fn unstage(layout: &Layout, name: &str) -> Result<(), String> {
    let (stage, holds) = (stages(layout).join(name), kubelets_holds(layout, name));
    disk::unmount(&stage).await?;
    blocking(move || points::remove(&stage).and(points::remove(&holds))).await
}
