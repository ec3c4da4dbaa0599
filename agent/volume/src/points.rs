//! Mount points and device links of volumes whose content is not the node's. Nothing here deletes content, or looks
//! at a mounted point, which may be of a dead server.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use holdfast_core::model::ChangePolicy;
use holdfast_core::volume::want::Ownership;
use holdfast_formats::invalid;
use holdfast_host::program::{self, Command};
use holdfast_host::task::blocking;
use holdfast_sys::block::Loop;
use holdfast_sys::file::{At, if_present, make_folder, make_folder_durably, sync_parent};
use holdfast_sys::mount::{self, Table};

use crate::Error;

pub const PATIENCE: Duration = Duration::from_secs(120);

pub async fn is_mounted(point: &Path) -> Result<bool, Error> {
    let point = point.to_owned();
    Ok(blocking(move || Table::read().map(|table| table.has(&point))).await?)
}

pub async fn is_absent(path: PathBuf) -> bool {
    blocking(move || if_present(path.symlink_metadata())).await.is_ok_and(|it| it.is_none())
}

/// Makes a mount point. Returns whether it has yet to be mounted.
pub async fn make(point: &Path) -> Result<bool, Error> {
    let is_free = !is_mounted(point).await?;
    let point = point.to_owned();
    Ok(blocking(move || if is_free { make_folder_durably(&point, 0o750).map(|()| true) } else { Ok(false) }).await?)
}

/// Through mount(8), which knows every option and each filesystem's helper.
pub async fn mount(kind: &str, source: &Path, point: &Path, options: &[String], read_only: bool) -> Result<(), Error> {
    // With `bg`, mount.nfs succeeds at once and mounts later, or never.
    let options: Vec<&str> =
        options.iter().flat_map(|it| it.split(',')).filter(|it| *it != "bg").chain(read_only.then_some("ro")).collect();
    let mut command = Command::new("mount");
    command.args(if kind == "bind" { vec!["--bind"] } else { vec!["-t", kind] });
    if !options.is_empty() {
        command.args(["-o", &options.join(",")]);
    }
    program::check(command.arg("--").args([source, point]), PATIENCE, &[]).await?;
    // As with `nofail`. The pod would write to the node's own disk.
    if is_mounted(point).await? { Ok(()) } else { Err(invalid!("mount succeeded, and mounted nothing").into()) }
}

/// Binds a folder at a point, unless something is mounted there.
pub async fn bind(source: &Path, point: &Path, options: &[String], read_only: bool) -> Result<(), Error> {
    if make(point).await? { mount("bind", source, point, options, read_only).await } else { Ok(()) }
}

/// Removes a point with nothing on it, or a link.
pub fn remove(point: &Path) -> io::Result<()> {
    match if_present(fs::remove_dir(point)) {
        Err(_) if point.is_symlink() => fs::remove_file(point).at(point),
        outcome => outcome.at(point).map(drop),
    }
}

/// Unmounts a pod's own point, and removes it.
pub async fn clear(point: &Path) -> Result<(), Error> {
    let point = point.to_owned();
    Ok(blocking(move || mount::clear(&point).and_then(|()| remove(&point))).await?)
}

/// Points a slot at a device. A driver may be called once this returns, so it outlasts a power cut.
pub async fn link(device: PathBuf, slot: PathBuf) -> Result<(), Error> {
    Ok(blocking(move || {
        if fs::read_link(&slot).is_ok_and(|it| it == device) {
            return Ok(());
        }
        make_folder_durably(slot.parent().unwrap_or(&slot), 0o750)?;
        remove(&slot)?;
        std::os::unix::fs::symlink(device, &slot).at(&slot)?;
        sync_parent(&slot)
    })
    .await?)
}

/// The kubelet holds a pod's device open, by a loop device on a bind mount at this file.
pub fn release_kubelets_hold(file: &Path) -> io::Result<()> {
    Loop::all_of(file)?.into_iter().try_for_each(Loop::detach)?;
    mount::clear(file)?;
    if_present(fs::remove_file(file)).at(file).map(drop)
}

pub async fn make_parent(path: &Path) -> Result<(), Error> {
    let folder = path.parent().unwrap_or(path).to_owned();
    Ok(blocking(move || make_folder(&folder, 0o750)).await?)
}

pub async fn give(point: PathBuf, ownership: Option<Ownership>) -> Result<(), Error> {
    let Some(Ownership { group, policy }) = ownership else { return Ok(()) };
    Ok(blocking(move || {
        let root = point.metadata().at(&point)?;
        let already = policy == ChangePolicy::OnRootMismatch && root.gid() == group && root.mode() & 0o2770 == 0o2770;
        // Many servers and filesystems allow no change of owner, and the pod may be able to write all the same.
        if !already && let Err(error) = holdfast_sys::beneath::give_to_group(&point, group) {
            tracing::warn!("cannot give all of a volume to group {group}: {error}");
        }
        Ok::<_, io::Error>(())
    })
    .await?)
}
