//! Plugins that announce themselves with a socket in `plugins_registry/`.
//!
//! One task compares the sockets that are there with those that it knows. Each socket has a task of
//! its own, so a plugin that hangs delays no other, and ending that task is what deregisters it.

mod csi;
mod dra;
mod dra_health;
mod list;
mod scan;
mod session;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use holdfast_host::folder_watch::FolderWatch;
use tokio::task::{AbortHandle, spawn_blocking};

pub use self::csi::{CsiDriver, CsiDrivers};
pub(crate) use self::dra::Versioned;
pub use self::dra::{DraDriver, DraDrivers};
use self::list::Drivers;
use self::scan::Socket;
use crate::Devices;

const RESCAN_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// Why each socket that has been tried is not registered, by its path.
pub type Unregistered = tokio::sync::watch::Receiver<BTreeMap<String, String>>;

/// Where each kind of plugin goes once it is registered.
#[derive(Clone)]
struct Lists {
    csi: Drivers<CsiDriver>,
    dra: Drivers<DraDriver>,
    devices: Devices,
    unregistered: Drivers<String>,
}

/// Registers the plugins under `root` from now on. Must be called inside the runtime.
pub fn start(root: &Path, devices: Devices) -> (CsiDrivers, DraDrivers, Unregistered) {
    let lists = Lists { csi: Drivers::default(), dra: Drivers::default(), devices, unregistered: Drivers::default() };
    let published = (lists.csi.subscribe(), lists.dra.subscribe(), lists.unregistered.subscribe());
    tokio::spawn(run(root.join("plugins_registry"), lists));
    published
}

async fn run(folder: PathBuf, lists: Lists) {
    let mut watch = FolderWatch::new(std::slice::from_ref(&folder), true);
    let mut sessions = BTreeMap::<Socket, AbortHandle>::new();
    let mut reported = BTreeMap::new();
    let mut first = true;
    loop {
        let folder = folder.clone();
        let make = std::mem::take(&mut first);
        let Ok(found) = spawn_blocking(move || scan::sockets(&folder, make)).await else { return };
        for (path, cause) in found.unreadable.iter().filter(|(path, _)| !reported.contains_key(*path)) {
            tracing::warn!("cannot look for plugins in {}: {cause}", path.display());
        }
        sessions.retain(|socket, task| {
            // What cannot be seen is not known to be gone.
            let stays =
                found.sockets.contains(socket) || found.unreadable.keys().any(|path| socket.path.starts_with(path));
            if !stays {
                tracing::info!("the plugin socket {} is gone", socket.path.display());
                task.abort();
            }
            stays
        });
        for socket in found.sockets {
            sessions
                .entry(socket)
                .or_insert_with_key(|socket| tokio::spawn(session::run(socket.clone(), lists.clone())).abort_handle());
        }
        reported = found.unreadable;
        tokio::select! {
            () = watch.changed() => {}
            () = tokio::time::sleep(RESCAN_AFTER_FAILURE), if !reported.is_empty() => {}
        }
    }
}

#[cfg(test)]
mod tests;
