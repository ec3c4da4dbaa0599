//! `local` volumes: a folder of the node's, or a device that is mounted or handed over raw.

use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use holdfast_core::volume::driven::Driven;
use holdfast_core::volume::id::VolumeId;
use holdfast_core::volume::slot::{Kind, Slot};
use holdfast_formats::invalid;
use holdfast_host::layout::{Layout, file_name};
use holdfast_host::task::blocking;
use holdfast_sys::file::{At, children};
use holdfast_sys::mount::Table;

use super::{disk, points};
use crate::Error;

fn stages(layout: &Layout) -> PathBuf {
    layout.plugin("local-volume").join("mounts")
}

fn kubelets_holds(layout: &Layout, name: &str) -> PathBuf {
    // For this kind alone, the kubelet spells the folder as in a pod's.
    layout.root.join("plugins").join(&*Kind::Local.folder()).join("volumeDevices").join(name)
}

/// Blocks.
pub fn staged(layout: &Layout) -> impl Iterator<Item = VolumeId> {
    children(&stages(layout)).into_iter().flatten().map(|it| VolumeId::Local(file_name(&it).into()))
}

/// Whether another device is mounted there, as after an edit of the volume's path. Some filesystems do not tell.
fn has_another(stage: &Path, device: u64) -> io::Result<bool> {
    let mounted = Table::read()?.has(stage).then(|| stage.metadata().at(stage)).transpose()?;
    Ok(mounted.is_some_and(|it| it.dev() != device && nix::sys::stat::major(it.dev()) != 0))
}

/// `is_shared` says whether another pod has the volume.
pub async fn publish(layout: &Layout, slot: &Slot, volume: &Driven, path: &Path, is_shared: bool) -> Result<(), Error> {
    let own = path.to_owned();
    let (kind, device) = blocking(move || own.metadata().map(|it| (it.file_type(), it.rdev())).at(&own)).await?;
    match (slot.is_device, kind.is_block_device()) {
        (true, true) => points::link(path.into(), layout.slot(slot)).await,
        (true, false) => Err(invalid!("{} is not a block device", path.display()).into()),
        (false, true) => {
            let stage = stages(layout).join(&slot.name);
            let own = stage.clone();
            match blocking(move || has_another(&own, device)).await? {
                true if is_shared => {
                    return Err(invalid!("another pod has it, from the device that it named before").into());
                }
                true => disk::unmount(&stage).await?,
                false => {}
            }
            disk::mount(path, &stage, volume).await?;
            points::bind(&stage, &layout.slot(slot), &[], volume.read_only).await
        }
        _ if kind.is_dir() => points::bind(path, &layout.slot(slot), &volume.mount_options, volume.read_only).await,
        _ => Err(invalid!("{} is neither a folder nor a block device", path.display()).into()),
    }
}

pub async fn unpublish(layout: &Layout, slot: &Slot) -> Result<(), Error> {
    let hold = kubelets_holds(layout, &slot.name).join(slot.pod.as_str());
    blocking(move || points::release_kubelets_hold(&hold)).await?;
    points::clear(&layout.slot(slot)).await
}

pub async fn unstage(layout: &Layout, name: &str) -> Result<(), Error> {
    let stage = stages(layout).join(name);
    let holds = kubelets_holds(layout, name);
    disk::unmount(&stage).await?;
    Ok(blocking(move || points::remove(&stage).and(points::remove(&holds))).await?)
}
