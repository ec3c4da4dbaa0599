//! Where a CSI volume lies, and its records. Each call to a driver is preceded by a record that outlives it, since a
//! call that timed out may still complete. They are the kubelet's `vol_data.json`, so either agent can undo them.

use std::io;
use std::path::{Path, PathBuf};

use holdfast_core::volume::id::{CsiId, Form};
use holdfast_core::volume::slot::Slot;
use holdfast_host::confirmed;
use holdfast_host::layout::{Layout, file_name};
use holdfast_host::task::blocking;
use holdfast_store::unread;
use holdfast_sys::file::{At, children, if_present, make_folder_durably, write_durably};
use holdfast_sys::mount::Table;
use serde_json::{Value, json};

use crate::{Error, points};

const RECORD: &str = "vol_data.json";
const STAGE_POINT: &str = "globalmount";
const DEVICES: &str = "volumeDevices";

fn devices(layout: &Layout) -> PathBuf {
    layout.plugin("csi").join(DEVICES)
}

/// Holds the volume's own record.
pub fn stage(layout: &Layout, id: &CsiId) -> PathBuf {
    match &id.form {
        Form::Device(name) => devices(layout).join(name).join("data"),
        _ => layout.plugin("csi").join(&id.driver).join(id.folder()),
    }
}

pub fn staging_path(layout: &Layout, id: &CsiId) -> PathBuf {
    match &id.form {
        Form::Device(name) => devices(layout).join("staging").join(name),
        _ => stage(layout, id).join(STAGE_POINT),
    }
}

/// Where the driver publishes. A device's slot is a link to it.
pub fn target_path(layout: &Layout, slot: &Slot) -> PathBuf {
    match slot.is_device {
        true => devices(layout).join("publish").join(&slot.name).join(slot.pod.as_str()),
        false => layout.content(slot),
    }
}

/// Fails while the record in this folder could not be read. It may be whole, so nothing there may be given up.
pub fn check_read(folder: &Path) -> io::Result<()> {
    unread::guard(&folder.join(RECORD))
}

fn read(folder: &Path, form: Form) -> Option<CsiId> {
    let record: Value = serde_json::from_slice(&unread::load(&folder.join(RECORD)).ok()??).ok()?;
    let form = if record["volumeLifecycleMode"] == "Ephemeral" { Form::Inline } else { form };
    Some(CsiId { driver: record["driverName"].as_str()?.into(), handle: record["volumeHandle"].as_str()?.into(), form })
}

fn device(layout: &Layout, name: &str) -> Option<CsiId> {
    read(&devices(layout).join(name).join("data"), Form::Device(name.into()))
}

/// Blocks.
pub fn volume_of(layout: &Layout, slot: &Slot) -> Option<CsiId> {
    if slot.is_device { device(layout, &slot.name) } else { read(&layout.slot(slot), Form::Files) }
}

/// Blocks. The volumes that have a folder of their own. Folders that nothing came of are removed.
pub fn staged(layout: &Layout, table: &Table) -> Vec<CsiId> {
    let listed = |folder: &Path| unread::list(folder).unwrap_or_default();
    let mut all: Vec<CsiId> = listed(&devices(layout)).iter().filter_map(|it| device(layout, file_name(it))).collect();
    for folder in listed(&layout.plugin("csi")).iter().filter(|it| file_name(it) != DEVICES).flat_map(|it| listed(it)) {
        match read(&folder, Form::Files).filter(|id| stage(layout, id) == folder) {
            Some(id) => all.push(id),
            None if check_read(&folder).is_err() => {}
            // With nothing mounted there, no call was made or all were undone.
            None if table.under(&folder).is_empty() => drop(remove(&folder, &folder.join(STAGE_POINT))),
            None => {
                let driver = folder.parent().map(file_name).unwrap_or_default().into();
                all.push(CsiId { driver, handle: file_name(&folder).into(), form: Form::Nameless });
            }
        }
    }
    all
}

pub async fn write(folder: PathBuf, id: &CsiId, mut record: Value) -> Result<(), Error> {
    (record["driverName"], record["volumeHandle"]) = (json!(id.driver), json!(id.handle));
    let id = id.clone();
    Ok(blocking(move || {
        confirmed::unset(&folder)?;
        make_folder_durably(&folder, 0o750)?;
        match read(&folder, id.form.clone()) == Some(id) {
            true => Ok(()),
            false => write_durably(&folder.join(RECORD), record.to_string().as_bytes(), 0o640),
        }
        .inspect(|()| unread::forget(&folder.join(RECORD)))
    })
    .await?)
}

/// It may be a broken mount, which is for the driver to mend.
pub async fn make_point(point: PathBuf) -> Result<(), Error> {
    points::make_parent(&point).await?;
    Ok(blocking(move || match std::fs::create_dir(&point) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error).at(&point),
        _ => Ok(()),
    })
    .await?)
}

/// Removes a mount point and then its record. It deletes no content: a point that is mounted or not empty is an error.
fn remove(folder: &Path, point: &Path) -> io::Result<()> {
    points::remove(point)?;
    for file in children(folder)? {
        std::fs::remove_file(&file).at(&file)?;
    }
    unread::forget(&folder.join(RECORD));
    points::remove(folder)
}

/// Blocks. Lets go of a device that the kubelet held open for a pod, so that its driver can detach it.
pub fn let_go(layout: &Layout, slot: &Slot) -> io::Result<()> {
    let hold = devices(layout).join(&slot.name).join("dev").join(slot.pod.as_str());
    if slot.is_device { points::release_kubelets_hold(&hold) } else { Ok(()) }
}

/// Blocks. For a slot that is no longer published.
pub fn remove_slot(layout: &Layout, slot: &Slot) -> io::Result<()> {
    let target = target_path(layout, slot);
    if !slot.is_device {
        return remove(&layout.slot(slot), &target);
    }
    if_present(std::fs::remove_file(&target)).at(&target)?;
    points::remove(&layout.slot(slot))
}

/// Blocks. For a volume that is no longer staged.
pub fn remove_stage(layout: &Layout, id: &CsiId) -> io::Result<()> {
    remove(&stage(layout, id), &staging_path(layout, id))?;
    let Form::Device(name) = &id.form else { return Ok(()) };
    let own = devices(layout).join(name);
    // A volume may be named as one of the folders that all share.
    for folder in [devices(layout).join("publish").join(name), own.join("dev"), own] {
        let _ = points::remove(&folder);
    }
    Ok(())
}
