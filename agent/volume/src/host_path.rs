//! `hostPath` volumes, which need no mount of their own.

use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use holdfast_core::model::{HostPath, HostPathKind};
use holdfast_host::task::{Turns, blocking};
use holdfast_sys::file::{At, if_present, make_folder};
use tokio::time::timeout;

const PATIENCE: Duration = Duration::from_secs(10);

/// Holds the path to its type, making it first where the type says so. A path on a dead mount keeps one thread, however
/// many pods ask, and no pod's worker.
pub async fn ensure(volume: HostPath) -> io::Result<()> {
    static TURNS: Turns = Turns::new();
    let path = volume.path.clone();
    let work = async {
        let turn = TURNS.take(&path).await;
        blocking(move || (check(&volume), turn).0).await
    };
    timeout(PATIENCE, work).await.unwrap_or_else(|_| {
        Err(io::Error::new(io::ErrorKind::TimedOut, format!("{path} has not answered in {PATIENCE:?}")))
    })
}

fn check(volume: &HostPath) -> io::Result<()> {
    let path = Path::new(&volume.path);
    let kind = || if_present(path.metadata()).at(path).map(|it| it.map(|it| it.file_type()));
    match volume.kind {
        HostPathKind::DirectoryOrCreate if kind()?.is_none() => make_folder(path, 0o755)?,
        HostPathKind::FileOrCreate if kind()?.is_none() => {
            OpenOptions::new().append(true).create(true).mode(0o644).open(path).at(path)?;
        }
        _ => {}
    }
    let (what, fits): (_, fn(&std::fs::FileType) -> bool) = match volume.kind {
        HostPathKind::Unchecked => return Ok(()),
        HostPathKind::Directory | HostPathKind::DirectoryOrCreate => ("directory", |it| it.is_dir()),
        HostPathKind::File | HostPathKind::FileOrCreate => ("file", |it| it.is_file()),
        HostPathKind::Socket => ("socket file", |it| it.is_socket()),
        HostPathKind::CharDevice => ("character device", |it| it.is_char_device()),
        HostPathKind::BlockDevice => ("block device", |it| it.is_block_device()),
    };
    match kind()?.as_ref().is_some_and(fits) {
        true => Ok(()),
        false => Err(io::Error::other(format!("hostPath type check failed: {} is not a {what}", volume.path))),
    }
}
