//! What is known of devices and their holders, and the file that outlives the agent.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use holdfast_core::blocker::{Blocker, Shortfall};
use holdfast_core::device::checkpoint::Checkpoint;
use holdfast_core::device::{Assignment, Inventory};
use holdfast_core::policy::Earmark;
use holdfast_store::unread;
use holdfast_sys::file::write_durably;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::plugin::Plugin;

pub const FILE: &str = "kubelet_internal_checkpoint";
/// How long a resource keeps its capacity without a plugin, as under the kubelet.
pub const LONGEST_ABSENCE: Duration = Duration::from_secs(300);

pub struct Ledger {
    /// There was no record at the start, so which resources are devices is not known.
    pub lost: AtomicBool,
    pub boot: String,
    pub capacity: watch::Sender<BTreeMap<String, (usize, usize)>>,
    pub changes: watch::Sender<()>,
    /// Held for moments only, and never during I/O.
    state: Mutex<State>,
    /// Held on a blocking thread from reading the state to syncing it. Taken before `state`.
    file: Mutex<PathBuf>,
}

#[derive(Default)]
pub struct State {
    pub resources: BTreeMap<String, Resource>,
    /// Changed only under the file's lock.
    pub assignments: Vec<Assignment>,
    /// By pod.
    pub reserved: BTreeMap<String, Reserved>,
    /// By pod. One counts until its request is met.
    pub earmarks: BTreeMap<String, Vec<Earmark>>,
    serial: u64,
}

/// Devices whose plugins are being asked.
#[derive(Default)]
pub struct Reserved {
    pub assignments: Vec<Assignment>,
    /// The pod was released meanwhile, so these must not be recorded.
    pub released: bool,
}

#[derive(Default)]
pub struct Resource {
    /// As last listed, which outlasts the plugin for a while.
    pub ids: Vec<String>,
    away_since: Option<Instant>,
    /// The open streams by serial number. The newest speaks for the resource, and the end of a
    /// stream removes its own entry only, so it cannot undo what a later one said.
    pub streams: BTreeMap<u64, (Plugin, Inventory)>,
}

impl Resource {
    fn current(&self) -> Option<&(Plugin, Inventory)> {
        self.streams.values().next_back()
    }
}

impl State {
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// What is assigned or reserved, and what some pods have earmarked.
    pub fn held(&self, earmarks_of: impl Fn(&str) -> bool) -> Vec<&Assignment> {
        let mut all =
            Vec::from_iter(self.assignments.iter().chain(self.reserved.values().flat_map(|it| &it.assignments)));
        for one in self.earmarks.values().flatten().map(|it| &it.assignment).filter(|it| earmarks_of(&it.pod)) {
            if !all.iter().any(|it| (&it.pod, &it.container, &it.resource) == (&one.pod, &one.container, &one.resource))
            {
                all.push(one);
            }
        }
        all
    }

    pub fn inventory(&self, resource: &str) -> Option<&Inventory> {
        Some(&self.resources.get(resource)?.current()?.1)
    }

    pub fn plugin(&self, resource: &str) -> Result<Plugin, Blocker> {
        let current = self.resources.get(resource).and_then(Resource::current);
        current.map(|(plugin, _)| plugin.clone()).ok_or_else(|| Blocker::Device(resource.into(), Shortfall::PluginAway))
    }

    fn checkpoint(&self) -> Checkpoint {
        let resources = self.resources.iter().map(|(name, resource)| (name.clone(), resource.ids.clone())).collect();
        Checkpoint { assignments: self.assignments.clone(), resources }
    }
}

impl Ledger {
    /// Blocks. Writes nothing, so that a full disk does not stop a start.
    pub fn load(folder: &Path, boot: String) -> Self {
        let file = folder.join(FILE);
        let read = match unread::load(&file) {
            Ok(Some(bytes)) => Checkpoint::decode(&bytes).map(Some),
            // A file that could not be read is never written, so no device is given until it has been.
            Ok(None) | Err(unread::Error::Io(_)) => Ok(None),
            Err(unread::Error::Damaged(why)) => Err(why.into()),
        };
        let lost = AtomicBool::new(!matches!(read, Ok(Some(_))));
        let read = read.map(Option::unwrap_or_default);
        let Checkpoint { assignments, resources } = read.unwrap_or_else(|cause| {
            let aside = file.with_extension("corrupt");
            let fate = match std::fs::rename(&file, &aside) {
                Ok(()) => format!("it is now {}", aside.display()),
                Err(error) => format!("it cannot be set aside either: {error}"),
            };
            tracing::error!(
                "{} cannot be read: {cause}; {fate}. Restart the pods that hold devices, or others may get the same ones",
                file.display()
            );
            Checkpoint::default()
        });
        let mut state = State::default();
        state.resources.extend(assignments.iter().map(|one| (one.resource.clone(), Resource::default())));
        state.resources.extend(resources.into_iter().map(|(name, ids)| (name, Resource { ids, ..Default::default() })));
        state.resources.values_mut().for_each(|resource| resource.away_since = Some(Instant::now()));
        state.assignments = assignments;
        let (capacity, changes) = Default::default();
        let ledger = Self { boot, lost, capacity, changes, state: Mutex::new(state), file: Mutex::new(file) };
        ledger.announce();
        ledger
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn file(&self) -> MutexGuard<'_, PathBuf> {
        self.file.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Edits a resource's streams, and tells of it if that made a difference. True if its ids
    /// changed, which calls for `save`; health alone is not worth a write.
    pub fn edit_streams(&self, name: &str, edit: impl FnOnce(&mut BTreeMap<u64, (Plugin, Inventory)>)) -> bool {
        let view =
            |resource: &Resource| resource.streams.last_key_value().map(|(serial, (_, all))| (*serial, all.clone()));
        let mut state = self.state();
        let is_new = !state.resources.contains_key(name);
        let resource = state.resources.entry(name.to_owned()).or_default();
        let before = view(resource);
        edit(&mut resource.streams);
        let after = view(resource);
        resource.away_since = after.is_none().then(|| resource.away_since.unwrap_or_else(Instant::now));
        let ids: Option<Vec<_>> = after.as_ref().map(|(_, all)| all.keys().cloned().collect());
        let ids_changed = ids.is_some_and(|ids| std::mem::replace(&mut resource.ids, ids) != resource.ids);
        drop(state);
        if is_new || before != after {
            self.announce();
        }
        is_new || ids_changed
    }

    /// Calls [`Self::expire`] once the plugins that are away now have had their time.
    pub fn expire_later(self: &Arc<Self>) {
        let (Ok(runtime), ledger) = (Handle::try_current(), Arc::downgrade(self)) else { return };
        runtime.spawn(async move {
            sleep(LONGEST_ABSENCE).await;
            if let Some(ledger) = ledger.upgrade() {
                ledger.expire(Instant::now());
            }
        });
    }

    /// Takes the capacity of resources whose plugins have been away for long. Pods keep what they hold.
    pub fn expire(&self, now: Instant) {
        for resource in self.state().resources.values_mut() {
            if resource.away_since.is_some_and(|since| now.duration_since(since) >= LONGEST_ABSENCE) {
                resource.ids.clear();
            }
        }
        self.announce();
    }

    fn announce(&self) {
        let count = |(name, resource): (&String, &Resource)| {
            let healthy = resource.current().map_or(0, |(_, all)| all.values().filter(|device| device.healthy).count());
            (name.clone(), (resource.ids.len(), healthy))
        };
        let now = self.state().resources.iter().map(count).collect();
        self.capacity.send_if_modified(|known| std::mem::replace(known, now) != *known);
        self.changes.send_replace(());
    }

    /// Blocks. Turns a reservation into assignments, which count only once they are on disk.
    pub fn commit(&self, pod: &str, new: Vec<Assignment>) -> Result<(), Blocker> {
        let file = self.file();
        let mut checkpoint = {
            let state = self.state();
            state
                .reserved
                .get(pod)
                .filter(|reserved| !reserved.released)
                .ok_or_else(|| Blocker::failed("the pod was released meanwhile"))?;
            state.checkpoint()
        };
        checkpoint.assignments.extend(new);
        write(&file, &checkpoint).map_err(|cause| Blocker::from(cause).within("cannot record the pod's devices"))?;
        self.state().assignments = checkpoint.assignments;
        Ok(())
    }

    /// Blocks.
    pub fn release(&self, pod: &str) {
        self.save(|assignments| assignments.retain(|one| one.pod != pod));
        self.changes.send_replace(());
    }

    /// Blocks. For an edit that is safe to lose: it stands even if the file cannot be written.
    pub fn save(&self, edit: impl FnOnce(&mut Vec<Assignment>)) {
        let file = self.file();
        let checkpoint = {
            let mut state = self.state();
            edit(&mut state.assignments);
            state.checkpoint()
        };
        if let Err(cause) = write(&file, &checkpoint) {
            tracing::warn!("cannot update the record of devices: {cause}");
        }
    }
}

fn write(file: &Path, checkpoint: &Checkpoint) -> io::Result<()> {
    unread::guard(file)?;
    write_durably(file, &checkpoint.encode().map_err(io::Error::other)?, 0o600)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_that_cannot_be_read_is_neither_set_aside_nor_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let held = Assignment { pod: "p".into(), devices: [("a".into(), vec![])].into(), ..Assignment::default() };
        Ledger::load(folder.path(), "boot".into()).save(|all| all.push(held));
        let broken = holdfast_store::broken::Broken::new(&folder.path().join(FILE));
        let ledger = Ledger::load(folder.path(), "boot".into());
        ledger.state().reserved.insert("q".into(), Reserved::default());
        assert!(ledger.commit("q", Vec::new()).unwrap_err().to_string().contains("could not be read"));
        ledger.release("p");
        assert!(broken.stands());
        drop(broken);
        assert_eq!(Ledger::load(folder.path(), "boot".into()).state().assignments.len(), 1);
    }
}
