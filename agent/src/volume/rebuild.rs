//! What the node has at start-up, from the records and the mount table.

use std::io;
use std::path::Path;

use holdfast_core::volume::id::VolumeId;
use holdfast_core::volume::plan::{Actual, Mount, Progress};
use holdfast_core::volume::slot::{Kind, Slot};
use holdfast_sys::file::children;
use holdfast_sys::mount::Table;

use super::csi::folders;
use super::{confirmed, flex, iscsi, local};
use crate::layout::{Layout, file_name};

fn progress(is_done: bool) -> Progress {
    if is_done { Progress::Done } else { Progress::Uncertain }
}

fn mount(layout: &Layout, table: &Table, slot: &Slot) -> Mount {
    let volume = match &slot.kind {
        Kind::Csi => folders::volume_of(layout, slot).map(VolumeId::Csi),
        Kind::Local => Some(VolumeId::Local(slot.name.clone())),
        Kind::Nfs => Some(VolumeId::nfs(&slot.pod, &slot.name)),
        Kind::Iscsi => iscsi::lun_of(layout, slot),
        Kind::Flex(driver) => Some(VolumeId::Flex { driver: driver.clone(), name: slot.name.clone() }),
        _ => None,
    };
    let in_place = match slot.kind {
        // Making sure of one is cheap, and needs nothing from the cluster.
        Kind::EmptyDir => false,
        Kind::Csi | Kind::Iscsi if volume.is_none() => false,
        // A driver need not mount anything.
        Kind::ConfigMap | Kind::Flex(_) => true,
        _ if slot.is_device => layout.slot(slot).exists(),
        _ => table.has(&layout.content(slot)),
    };
    Mount { progress: progress(in_place && confirmed::is_set(&layout.slot(slot))), volume, content: None }
}

/// Reads no mounted volume, since one may be a dead network mount.
pub fn actual(layout: &Layout) -> io::Result<Actual> {
    let (table, mut actual) = (Table::read()?, Actual::default());
    let listed = |folder: &Path| children(folder).inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default();
    for pod in children(&layout.pods())?.iter().filter(|it| it.is_dir()).map(|it| file_name(it).into()) {
        for is_device in [false, true] {
            for folder in listed(&layout.slots(&pod, is_device)) {
                let Some(kind) = Kind::of_folder(file_name(&folder)) else { continue };
                for path in listed(&folder) {
                    let slot = Slot { is_device, ..Slot::folder(&pod, kind.clone(), file_name(&path)) };
                    actual.mounts.insert(slot.clone(), mount(layout, &table, &slot));
                }
            }
        }
    }
    let luns = iscsi::staged(layout).into_iter().map(VolumeId::Iscsi);
    let ids = actual.mounts.values().filter_map(|it| it.volume.clone()).chain(local::staged(layout));
    actual.stages.extend(ids.chain(luns).chain(flex::staged(layout)).map(|id| (id, Progress::Uncertain)));
    for id in folders::staged(layout, &table) {
        actual.stages.insert(VolumeId::Csi(id.clone()), progress(confirmed::is_set(&folders::stage(layout, &id))));
    }
    Ok(actual)
}
