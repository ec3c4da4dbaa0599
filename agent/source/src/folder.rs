//! The manifest folder, or the one manifest file.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::pod::pause::{Cause, Eviction};
use holdfast_core::pod::roster::Trust;
use holdfast_formats::document;
use holdfast_host::folder_watch::FolderWatch;
use holdfast_host::layout::file_name;
use holdfast_host::task::{Complaint, blocking};
use holdfast_sys::file::{children, read_bounded};
use holdfast_sys::writer::is_being_written;
use tokio::time::{sleep, timeout};

use super::Handles;
use super::manifests::{Manifests, Reading};
use super::takeover::Predecessors;

/// An editor saves in several moves, and between two of them the file may be missing.
const SETTLE: Duration = Duration::from_millis(100);

pub async fn follow(path: PathBuf, recheck: Duration, mut manifests: Manifests, handles: Arc<Handles>) {
    manifests.predecessors = Predecessors::find(&handles.runtime).await;
    let watched = if path.is_file() { path.parent().unwrap_or(&path) } else { &path };
    let mut watch = FolderWatch::new(&[watched.to_owned()], false);
    let mut complaint = Complaint::default();
    let mut has_changed = true;
    loop {
        let folder = path.clone();
        let deleted = watch.take_deleted();
        let look = move || {
            // A manifest that a power cut leaves empty keeps its pod, and one whose name it loses does not.
            if has_changed {
                let _ = std::fs::File::open(&folder).and_then(|it| it.sync_all());
            }
            read(&folder)
        };
        match blocking(look).await {
            Ok(readings) => {
                complaint.clear();
                let was_deleted = |name: &str| deleted.iter().any(|it| it.file_name() == Path::new(name).file_name());
                let before = manifests.uids(was_deleted);
                manifests.update(readings);
                // Operators restart a static pod this way. An editor renames, and deletes nothing.
                for uid in before.intersection(&manifests.uids(was_deleted)) {
                    let message = "Its manifest was removed and put back.".into();
                    handles.pods.evict(
                        uid,
                        Eviction {
                            cause: Cause::Reissue,
                            message,
                            grace_seconds: None,
                            annotations: Default::default(),
                        },
                    );
                }
            }
            Err(why) => {
                complaint.raise(format!("cannot read the manifest folder: {why}"));
                manifests.publish(Trust::Partial);
            }
        }
        // The timer finds what the watch cannot: a change behind a link, or on a network filesystem.
        has_changed = timeout(recheck, watch.changed()).await.is_ok();
        if has_changed {
            sleep(SETTLE).await;
        }
    }
}

fn read(path: &Path) -> io::Result<BTreeMap<String, Reading>> {
    let paths = if path.is_file() { vec![path.to_owned()] } else { children(path)? };
    // Hidden files and backups that end in '~' are editors' own.
    let is_manifest =
        |path: &PathBuf| !file_name(path).starts_with('.') && !file_name(path).ends_with('~') && !path.is_dir();
    let reading = |path: &Path| match path.is_file() {
        false => Reading::Failed("it is not a regular file".into()),
        true if is_being_written(path) => Reading::Unfinished,
        true => match read_bounded(path, document::MAX_BYTES) {
            _ if is_being_written(path) => Reading::Unfinished,
            Ok(bytes) => Reading::Bytes(bytes),
            Err(error) => Reading::Failed(error.to_string()),
        },
    };
    Ok(paths.into_iter().filter(is_manifest).map(|path| (path.display().to_string(), reading(&path))).collect())
}
