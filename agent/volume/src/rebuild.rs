//! What the node has at start-up, from the records and the mount table.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use holdfast_core::volume::id::{CsiId, Form, VolumeId};
use holdfast_core::volume::plan::{Actual, Mount, Progress};
use holdfast_core::volume::slot::{Kind, Slot};
use holdfast_host::confirmed;
use holdfast_host::layout::{Layout, file_name};
use holdfast_store::unread;
use holdfast_sys::file::children;
use holdfast_sys::mount::Table;

use super::csi::folders;
use super::{flex, iscsi, local};

fn progress(is_done: bool) -> Progress {
    if is_done { Progress::Done } else { Progress::Uncertain }
}

/// The volume of a slot whose record is lost. A claim's slot has the name of its PersistentVolume.
fn named_again(slot: &Slot, stored: &BTreeMap<String, CsiId>) -> Option<CsiId> {
    let form = if slot.is_device { Form::Device(slot.name.clone()) } else { Form::Files };
    Some(CsiId { form, ..stored.get(&slot.name)?.clone() })
}

fn mount(layout: &Layout, table: &Table, slot: &Slot, stored: &BTreeMap<String, CsiId>) -> Mount {
    let recorded = (slot.kind == Kind::Csi).then(|| folders::volume_of(layout, slot)).flatten();
    let volume = match &slot.kind {
        Kind::Csi => recorded.clone().or_else(|| named_again(slot, stored)).map(VolumeId::Csi),
        Kind::Local => Some(VolumeId::Local(slot.name.clone())),
        Kind::Nfs => Some(VolumeId::nfs(&slot.pod, &slot.name)),
        Kind::Iscsi => iscsi::lun_of(layout, slot),
        Kind::Flex(driver) => Some(VolumeId::Flex { driver: driver.clone(), name: slot.name.clone() }),
        _ => None,
    };
    let in_place = match slot.kind {
        // Making sure of one is cheap, and needs nothing from the cluster.
        Kind::EmptyDir => false,
        // Publishing it again writes its record again.
        Kind::Csi if recorded.is_none() => false,
        Kind::Iscsi if volume.is_none() => false,
        // A driver need not mount anything.
        Kind::ConfigMap | Kind::Flex(_) => true,
        _ if slot.is_device => layout.slot(slot).exists(),
        _ => table.has(&layout.content(slot)),
    };
    Mount { progress: progress(in_place && confirmed::is_set(&layout.slot(slot))), volume, content: None }
}

/// Reads no mounted volume, since one may be a dead network mount. `stored` are the CSI volumes that the store knows, by name.
pub fn actual(layout: &Layout, stored: &BTreeMap<String, CsiId>) -> io::Result<Actual> {
    let table = Table::read()?;
    let mut actual = Actual::default();
    let mut listed = |folder: &Path| {
        let found = unread::list(folder);
        actual.is_partial |= matches!(found, Err(unread::Error::Io(_)));
        found.unwrap_or_default()
    };
    for pod in children(&layout.pods())?.iter().filter(|it| it.is_dir()).map(|it| file_name(it).into()) {
        for is_device in [false, true] {
            for folder in listed(&layout.slots(&pod, is_device)) {
                let Some(kind) = Kind::of_folder(file_name(&folder)) else { continue };
                for path in listed(&folder) {
                    let slot = Slot { is_device, ..Slot::folder(&pod, kind.clone(), file_name(&path)) };
                    actual.mounts.insert(slot.clone(), mount(layout, &table, &slot, stored));
                }
            }
        }
    }
    let luns = iscsi::staged(layout).into_iter().map(VolumeId::Iscsi);
    let ids = actual.mounts.values().filter_map(|it| it.volume.clone()).chain(local::staged(layout));
    actual.stages.extend(ids.chain(luns).chain(flex::staged(layout)).map(|id| (id, Progress::Uncertain)));
    let known = Vec::from_iter(actual.stages.keys().cloned().chain(stored.values().cloned().map(VolumeId::Csi)));
    for id in folders::staged(layout, &table) {
        let is_done = id.form != Form::Nameless && confirmed::is_set(&folders::stage(layout, &id));
        let id = VolumeId::Csi(id);
        actual.stages.insert(known.iter().find(|it| it.turn() == id).cloned().unwrap_or(id), progress(is_done));
    }
    Ok(actual)
}
