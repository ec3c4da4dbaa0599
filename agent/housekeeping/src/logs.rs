//! Rotates the logs of running containers.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::Compression;
use flate2::write::GzEncoder;
use holdfast_core::housekeeping::logs::{COMPRESSED, UNFINISHED, rotation};
use holdfast_host::layout::file_name;
use holdfast_host::task::{Complaint, blocking};
use holdfast_proto::cri;
use holdfast_stats::pod_usage::container_id;
use holdfast_sys::file::{At, children, if_present};
use jiff::Timestamp;

use super::Handles;
use crate::Error;

/// Each running container's id and log.
fn running(handles: &Handles) -> Vec<(String, PathBuf)> {
    let mut all = Vec::new();
    for view in handles.pods.all() {
        let folder = handles.layout.pod_logs(&view.pod.metadata);
        for it in view.status.all_containers().filter(|it| it.state.running.is_some()) {
            all.push((container_id(it).to_owned(), folder.join(format!("{}/{}.log", it.name, it.restart_count))));
        }
    }
    all
}

pub async fn run(handles: Arc<Handles>, size: u64) {
    let mut complaint = Complaint::default();
    loop {
        tokio::time::sleep(handles.settings.housekeeping.log_interval).await;
        let mut logs = running(&handles);
        if logs.is_empty() {
            continue;
        }
        // One that is missing was renamed just before a crash, or deleted, and the runtime still writes to it.
        let due = blocking(move || {
            logs.retain(|(_, log)| {
                if_present(log.metadata()).is_ok_and(|it| it.is_none_or(|it| it.len() >= size.max(1)))
            });
            logs
        });
        for (id, log) in due.await {
            // It is no fault that a container has ended meanwhile.
            if let Err(why) = Box::pin(rotate(&handles, &id, &log)).await
                && running(&handles).iter().any(|(other, _)| *other == id)
            {
                complaint.raise(format!("cannot rotate {}: {why}", log.display()));
            }
        }
    }
}

async fn rotate(handles: &Handles, id: &str, log: &Path) -> Result<(), Error> {
    let log = log.to_owned();
    let most = handles.settings.housekeeping.log_files;
    let runtime = &handles.runtime;
    runtime.state.borrow().health.clone()?;
    let own = log.clone();
    let set_aside = blocking(move || set_aside(&own, most)).await?;
    let request = cri::ReopenContainerLogRequest { container_id: id.into() };
    let reopened = runtime.ask("ReopenContainerLog", runtime.client().reopen_container_log(request)).await;
    let Some((rotated, older)) = set_aside else { return Ok(reopened.map(drop)?) };
    if let Err(why) = reopened {
        // A link fails where the name is taken, as it is if the call went through after all.
        let _ = blocking(move || fs::hard_link(&rotated, &log).and_then(|()| fs::remove_file(&rotated))).await;
        return Err(why.into());
    }
    // This comes last, since it is the one step that needs room on the disk.
    Ok(blocking(move || older.iter().try_for_each(|it| compress(it))).await?)
}

/// Renames the log, if there is one. Returns its new name, and the earlier ones that are still plain.
fn set_aside(log: &Path, most: usize) -> io::Result<Option<(PathBuf, Vec<PathBuf>)>> {
    let Some(folder) = log.parent().filter(|_| log.exists()) else { return Ok(None) };
    let names: Vec<String> = children(folder)?.iter().map(|it| file_name(it).to_owned()).collect();
    let plan = rotation(file_name(log), &names, most, Timestamp::now());
    for file in plan.remove.iter().map(|name| folder.join(name)) {
        if_present(fs::remove_file(&file)).at(&file)?;
    }
    let rotated = folder.join(plan.rename_to);
    fs::rename(log, &rotated).at(log)?;
    Ok(Some((rotated, plan.compress.iter().map(|name| folder.join(name)).collect())))
}

fn compress(plain: &Path) -> io::Result<()> {
    let [draft, packed] =
        [UNFINISHED, COMPRESSED].map(|end| plain.with_file_name(format!("{}{end}", file_name(plain))));
    let write = || {
        let mut source = File::open(plain)?;
        let target = File::options().write(true).create_new(true).mode(source.metadata()?.mode()).open(&draft)?;
        let mut encoder = GzEncoder::new(target, Compression::fast());
        io::copy(&mut source, &mut encoder)?;
        // The plain one goes next, so this must be whole after a power cut.
        encoder.finish()?.sync_all()?;
        fs::rename(&draft, &packed)?;
        fs::remove_file(plain)
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft))).at(plain)
}
