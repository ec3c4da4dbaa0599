//! A filesystem on a block device: made if the device is blank, checked, and mounted.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use holdfast_core::volume::driven::Driven;
use holdfast_formats::invalid;
use holdfast_host::program::{self, Command};
use holdfast_host::task::blocking;
use holdfast_sys::file::At;
use holdfast_sys::mount;

use super::points;
use crate::Error;

/// For work that grows with the disk, and does harm when it is cut short.
const LONG: Duration = Duration::from_secs(6 * 3600);
const NOTHING_FOUND: i32 = 2;
/// fsck's code for errors that it could not mend.
const UNMENDED: i32 = 4;

/// The kind of filesystem on a device; `None` where it holds nothing that is known.
async fn probe(device: &Path) -> Result<Option<String>, Error> {
    // blkid says the same of a blank device as of one that it cannot read.
    let own = device.to_owned();
    let read = move || File::open(&own).and_then(|it| io::copy(&mut it.take(1 << 20), &mut io::sink())).at(&own);
    if blocking(read).await? == 0 {
        return Err(invalid!("{} has no room on it, or no medium", device.display()).into());
    }
    let mut blkid = Command::new("blkid");
    let (code, found) =
        program::check(blkid.args(["-p", "-o", "export"]).arg(device), points::PATIENCE, &[NOTHING_FOUND]).await?;
    let tag = |name: &str| found.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    match (tag("TYPE"), tag("PTTYPE")) {
        (Some(kind), _) if tag("USAGE") == Some("filesystem") => Ok(Some(kind.into())),
        (Some(kind), _) => {
            Err(invalid!("{} holds {kind}, which is no filesystem, so it is left as it is", device.display()).into())
        }
        (None, Some(table)) => {
            Err(invalid!("{} has a {table} partition table, so it is left as it is", device.display()).into())
        }
        // A blank partition still has its entry in the disk's table.
        (None, None) if code == NOTHING_FOUND || tag("PART_ENTRY_NUMBER").is_some() => Ok(None),
        (None, None) => {
            Err(invalid!("{} holds something that is no filesystem, so it is left as it is", device.display()).into())
        }
    }
}

/// Does nothing where the point is mounted already.
pub async fn mount(device: &Path, point: &Path, volume: &Driven) -> Result<(), Error> {
    if !points::make(point).await? {
        return Ok(());
    }
    let shown = device.display();
    let wanted = Some(volume.fs_type.as_str()).filter(|it| !it.is_empty());
    let kind = match probe(device).await? {
        None if volume.read_only => {
            return Err(invalid!("{shown} is blank, and a read-only volume is not formatted").into());
        }
        None => {
            let kind = wanted.unwrap_or("ext4");
            tracing::info!("making an {kind} filesystem on the blank device {shown}");
            let options: &[&str] = if kind.starts_with("ext") { &["-F", "-m0"] } else { &[] };
            program::check(Command::new(format!("mkfs.{kind}")).args(options).arg(device), LONG, &[]).await?;
            kind.into()
        }
        Some(found) => {
            let is_ext = |it: &str| it.starts_with("ext");
            if let Some(wanted) = wanted.filter(|it| *it != found && !(is_ext(it) && is_ext(&found))) {
                return Err(invalid!("{shown} holds {found} and not {wanted}, so it is left as it is").into());
            }
            // With no fsck, or one that fails in another way, the kernel has the last word.
            if !volume.read_only
                && let Ok(done) = program::run(Command::new("fsck").arg("-a").arg(device), b"", LONG).await
                && done.status.code().is_some_and(|code| code & UNMENDED != 0)
            {
                return Err(invalid!("{shown} has errors that `fsck -a` cannot mend; run fsck on it by hand").into());
            }
            found
        }
    };
    points::mount(&kind, device, point, &volume.mount_options, volume.read_only).await
}

/// Writes all out and unmounts, so that the device may go.
pub async fn unmount(point: &Path) -> Result<(), Error> {
    if !points::is_mounted(point).await? {
        return Ok(());
    }
    let point = point.to_owned();
    Ok(blocking(move || {
        // A filesystem that has failed can only be let go.
        let _ = File::open(&point).map(nix::unistd::syncfs);
        mount::unmount(&point)
    })
    .await?)
}
