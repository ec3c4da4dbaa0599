//! NFS volumes. Whatever touches the server does so in another process, which can be given up on.

use std::path::Path;

use holdfast_core::volume::driven::Driven;
use holdfast_host::program::{self, Command};
use holdfast_host::task::blocking;

use super::points;
use crate::Error;

pub async fn publish(point: &Path, volume: &Driven, export: &str) -> Result<(), Error> {
    if !points::make(point).await? {
        return Ok(());
    }
    let mounted = points::mount("nfs", export.as_ref(), point, &volume.mount_options, volume.read_only).await;
    mounted.map_err(|why| match ["/sbin", "/usr/sbin"].iter().any(|it| Path::new(it).join("mount.nfs").exists()) {
        true => why.within(export),
        false => why.within(format!("{export}: the host lacks mount.nfs, which nfs-common or nfs-utils has")),
    })
}

/// Lazily, so that a server that has gone keeps no pod. What is unwritten still reaches one that returns.
pub async fn unpublish(point: &Path) -> Result<(), Error> {
    if points::is_mounted(point).await? {
        let mut umount = Command::new("umount");
        umount.args(["--lazy", "--no-canonicalize", "--internal-only"]).arg(point);
        program::check(&mut umount, points::PATIENCE, &[]).await?;
    }
    let point = point.to_owned();
    Ok(blocking(move || points::remove(&point)).await?)
}
