//! Device plugins, and the devices that pods hold.
//!
//! No lock is held across a call to a plugin. A pod reserves devices in memory, asks their plugins,
//! and only then is the assignment recorded. So a hung plugin holds up only the pods that need it.

mod allocate;
pub mod dra;
mod error;
mod grant;
mod ledger;
mod plugin;
pub mod registration;
mod socket;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use holdfast_core::device::health;
use holdfast_core::model::{Pod, ResourceStatus};
use holdfast_core::policy::{DeviceStock, Earmark};
use holdfast_core::report::Plugin;
use holdfast_host::machine::boot_id;
use holdfast_sys::file::make_folder;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

pub use self::error::Error;
pub use self::grant::Grant;
use self::ledger::Ledger;

const USUAL_ROOT: &str = "/var/lib/kubelet";
const FOLDER: &str = "device-plugins";

/// Where any agent or kubelet listens for plugins, whatever its root folder.
pub fn usual_socket() -> PathBuf {
    Path::new(USUAL_ROOT).join(FOLDER).join(socket::NAME)
}

/// The record of which pod holds which device. It too is in the usual root folder, if that can be made.
pub fn checkpoint_files(root: &Path) -> [PathBuf; 2] {
    [Path::new(USUAL_ROOT), root].map(|it| it.join(FOLDER).join(ledger::FILE))
}

/// Through a link or a bind mount.
fn is_same_folder(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    identity(one) == identity(other)
}

/// A handle on the node's devices.
#[derive(Clone)]
pub struct Devices {
    ledger: Arc<Ledger>,
}

impl Devices {
    /// Loads the assignments, and serves `device-plugins/kubelet.sock`. Plugins and the kubelet look for both in the usual
    /// root folder, wherever the node's is. Those that are told of the node's find the socket there too.
    pub async fn start(root: &Path) -> io::Result<Self> {
        let usual = Path::new(USUAL_ROOT);
        let is_apart = make_folder(usual, 0o750).is_ok() && !is_same_folder(root, usual);
        let devices = Self::start_in_boot(if is_apart { usual } else { root }, boot_id().into()).await?;
        if is_apart {
            socket::clear(&root.join(FOLDER))?;
            socket::serve(root.join(FOLDER), devices.clone());
        }
        Ok(devices)
    }

    pub(crate) async fn start_in_boot(root: &Path, boot: String) -> io::Result<Self> {
        let folder = root.join(FOLDER);
        let ledger = spawn_blocking({
            let folder = folder.clone();
            move || {
                socket::clear(&folder)?;
                io::Result::Ok(Ledger::load(&folder, boot))
            }
        });
        let devices = Self { ledger: Arc::new(ledger.await??) };
        devices.ledger.expire_later();
        socket::serve(folder, devices.clone());
        Ok(devices)
    }

    /// Whether the Node may list devices that we do not know of. A pod would get none of those, and no error.
    pub fn may_have_forgotten(&self) -> bool {
        self.ledger.lost.load(Ordering::Relaxed)
    }

    /// Notes that the Node's unknown resources have been set to zero.
    pub async fn caught_up(&self) {
        let ledger = self.ledger.clone();
        if ledger.lost.swap(false, Ordering::Relaxed) {
            let _ = spawn_blocking(move || ledger.save(|_| {})).await;
        }
    }

    /// How many devices each resource has, and how many are healthy. None is while its plugin is away.
    pub fn capacity(&self) -> watch::Receiver<BTreeMap<String, (usize, usize)>> {
        self.ledger.capacity.subscribe()
    }

    /// Changes when a plugin, a device's health or a release may let a waiting pod go on. A failed
    /// call to a plugin is followed by no change: try again after a pause.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.ledger.changes.subscribe()
    }

    /// Whether a plugin ever served this resource.
    pub fn knows(&self, resource: &str) -> bool {
        self.ledger.state().resources.contains_key(resource)
    }

    /// What a topology policy needs to know to place this pod.
    pub fn stock(&self, pod: &Pod) -> DeviceStock {
        let state = self.ledger.state();
        let mut requests = holdfast_core::device::requests(pod);
        requests.retain(|it| state.resources.contains_key(&it.resource));
        let inventories =
            requests.iter().filter_map(|it| Some((it.resource.clone(), state.inventory(&it.resource)?.clone())));
        let held = state.held(|_| true).into_iter().filter(|one| requests.iter().any(|it| it.resource == one.resource));
        DeviceStock { inventories: inventories.collect(), held: held.cloned().collect(), requests }
    }

    /// Keeps devices from other pods until this one has its own or is released.
    pub fn earmark(&self, pod_uid: &str, earmarks: Vec<Earmark>) {
        if !earmarks.is_empty() {
            self.ledger.state().earmarks.entry(pod_uid.into()).or_default().extend(earmarks);
        }
    }

    /// Frees a pod's devices. If that cannot be recorded, the pod is a holder again after a restart.
    pub async fn release(&self, pod_uid: &str) {
        let holds = {
            let mut state = self.ledger.state();
            if state.earmarks.remove(pod_uid).is_some() {
                self.ledger.changes.send_replace(());
            }
            let reserved = state.reserved.get_mut(pod_uid).map(|reserved| reserved.released = true);
            reserved.is_some() || state.assignments.iter().any(|one| one.pod == pod_uid)
        };
        if holds {
            let ledger = self.ledger.clone();
            let pod = pod_uid.to_owned();
            let _ = spawn_blocking(move || ledger.release(&pod)).await;
        }
    }

    pub fn assignments(&self) -> Vec<holdfast_core::device::Assignment> {
        self.ledger.state().assignments.clone()
    }

    /// The devices that a container holds.
    pub fn statuses(&self, pod_uid: &str, container: &str) -> Vec<ResourceStatus> {
        let state = self.ledger.state();
        let held = state.assignments.iter().filter(|it| it.pod == pod_uid && it.container == container);
        let mut all = Vec::from_iter(held.map(|it| health::of_assignment(it, state.inventory(&it.resource))));
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    /// The healthy devices of each resource, with their NUMA nodes.
    pub fn healthy(&self) -> BTreeMap<String, BTreeMap<String, Vec<i64>>> {
        let state = self.ledger.state();
        let healthy = |resource: &String| {
            let all = state.inventory(resource)?.iter().filter(|(_, it)| it.healthy);
            Some((resource.clone(), all.map(|(id, it)| (id.clone(), it.numa_nodes.clone())).collect()))
        };
        state.resources.keys().filter_map(healthy).collect()
    }

    /// A row for each resource that a plugin has served.
    pub fn survey(&self) -> Vec<Plugin> {
        let state = self.ledger.state();
        let row = |resource: &String| {
            let devices =
                state.inventory(resource).map(|all| all.iter().map(|(id, it)| (id.clone(), it.healthy)).collect());
            let held = state.assignments.iter().filter(|it| it.resource == *resource).flat_map(|it| it.devices.keys());
            Plugin::of_devices(resource, devices, held.collect::<BTreeSet<_>>().len())
        };
        state.resources.keys().map(row).collect()
    }

    /// The pods that hold devices.
    pub fn holders(&self) -> Vec<String> {
        let pods: BTreeSet<_> = self.ledger.state().assignments.iter().map(|one| one.pod.clone()).collect();
        pods.into_iter().collect()
    }
}

#[cfg(test)]
pub(crate) mod double;
#[cfg(test)]
mod tests;
