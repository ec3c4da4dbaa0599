//! What the node has at start-up, from the records and the mount table.

use std::io;

use holdfast_core::volume::plan::{Actual, Mount, Progress};
use holdfast_core::volume::want::{Kind, Slot};
use holdfast_sys::file::children;
use holdfast_sys::mount::Table;

use super::{confirmed, csi};
use crate::layout::{Layout, file_name};

/// Reads no mounted volume, since one may be a dead network mount.
pub fn actual(layout: &Layout) -> io::Result<Actual> {
    let (table, mut actual) = (Table::read()?, Actual::default());
    let progress = |done| if done { Progress::Done } else { Progress::Uncertain };
    let listed =
        |folder: &std::path::Path| children(folder).inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default();
    for pod in children(&layout.pods())?.into_iter().filter(|it| it.is_dir()) {
        for kind in Kind::ALL {
            for folder in listed(&pod.join("volumes").join(kind.folder())) {
                let slot = Slot { pod: file_name(&pod).into(), kind, name: file_name(&folder).into() };
                let volume = (kind == Kind::Csi).then(|| csi::read_record(&folder)).flatten();
                let in_place = match kind {
                    Kind::ConfigMap => true,
                    // Making sure of one is cheap, and needs nothing from the cluster.
                    Kind::EmptyDir => false,
                    Kind::Csi => volume.is_some() && table.has(&layout.content(&slot)),
                    _ => table.has(&folder),
                };
                actual.stages.extend(volume.clone().map(|id| (id, Progress::Uncertain)));
                actual.mounts.insert(
                    slot,
                    Mount { progress: progress(in_place && confirmed::is_set(&folder)), volume, content: None },
                );
            }
        }
    }
    // The kubelet keeps block volumes beside the drivers' folders.
    for driver in listed(&layout.stages()).into_iter().filter(|it| file_name(it) != "volumeDevices") {
        for folder in listed(&driver) {
            match csi::read_record(&folder).filter(|id| layout.stage(id) == folder) {
                Some(id) => drop(actual.stages.insert(id, progress(confirmed::is_set(&folder)))),
                // With nothing mounted there, no call was made or all were undone.
                None if table.under(&folder).is_empty() => drop(csi::remove_folder(&folder, csi::STAGE_POINT)),
                None => tracing::warn!(
                    "{}: its record is lost; it is unstaged only if a pod's record names it",
                    folder.display()
                ),
            }
        }
    }
    Ok(actual)
}
