//! Getting images onto the node, and onto its disk: a runtime unpacks them without a sync.

mod ahead;
mod fetch;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::Mutex;

use holdfast_proto::cri;
use holdfast_sys::file::At;
use nix::unistd::syncfs;
use serde::{Deserialize, Serialize};

pub use self::ahead::pull_ahead;
pub use self::fetch::Fetch;
use crate::agent::Agent;
use crate::figures::storage::runtime_folders;
use crate::node::machine::boot_id;
use crate::store::disk::{Disk, Shelf};
use crate::task::{Complaint, blocking, lock};

pub struct Images {
    /// The pulls that began and were not seen to reach the disk, by the image's name.
    unfinished: Mutex<BTreeMap<String, Intent>>,
    /// The ids of the images that this process has synced.
    synced: Mutex<BTreeSet<String>>,
    complaint: Mutex<Complaint>,
}

/// Written before a pull, and removed once the image is synced.
#[derive(Clone, Serialize, Deserialize)]
struct Intent {
    name: String,
    boot: String,
    /// The images that were here before, which the pull cannot have harmed.
    before: BTreeSet<String>,
}

impl Images {
    pub fn open(disk: &Disk) -> Self {
        let unfinished = disk.load::<Intent>(Shelf::Pulls).map(|it| (it.name.clone(), it)).collect();
        Self { unfinished: Mutex::new(unfinished), synced: Mutex::default(), complaint: Mutex::default() }
    }

    /// Whether the power went between this image's pull and its sync. The runtime then lists it as whole, though any of its
    /// files may be empty.
    fn may_be_damaged(&self, name: &str, id: &str) -> bool {
        lock(&self.unfinished).get(name).is_some_and(|it| it.boot != boot_id() && !it.before.contains(id))
    }

    /// The image of this name, unless it may be damaged.
    pub async fn find(&self, agent: &Agent, spec: &cri::ImageSpec) -> Result<Option<cri::Image>, String> {
        let found = agent.runtime.image(spec).await?;
        if found.is_none() {
            // One that comes later, as from a USB stick, is not what a power cut left.
            self.finish(agent, &spec.image, |it| it.boot != boot_id());
        }
        Ok(found.filter(|it| !self.may_be_damaged(&spec.image, &it.id)))
    }

    /// Comes before each use of an image, whoever put it there, and does the work at the first.
    pub async fn sync(&self, agent: &Agent, name: &str, id: &str) {
        let is_ours = |it: &Intent| it.boot == boot_id();
        let is_unfinished = lock(&self.unfinished).get(name).is_some_and(is_ours);
        let is_synced = !is_unfinished && lock(&self.synced).contains(id);
        if !is_synced {
            self.sync_all(agent).await;
            lock(&self.synced).insert(id.into());
            self.finish(agent, name, is_ours);
        }
    }

    async fn sync_all(&self, agent: &Agent) {
        let outcome = match runtime_folders(agent).await {
            Some([(folder, _), _]) => blocking(move || syncfs(File::open(&folder).at(&folder)?).at(&folder)).await,
            None => Err("the runtime does not say where they are".into()),
        };
        outcome.unwrap_or_else(|why| lock(&self.complaint).raise(format!("cannot sync images to the disk: {why}")));
    }

    async fn begin(&self, agent: &Agent, name: &str, before: BTreeSet<String>) {
        let intent = Intent { name: name.into(), boot: boot_id().into(), before };
        agent.store.disk.set(Shelf::Pulls, name, Some(&intent));
        lock(&self.unfinished).insert(name.into(), intent);
        // A disk that takes no record takes no image either, and the runtime says that better.
        let _ = agent.store.disk.flush().await;
    }

    fn finish(&self, agent: &Agent, name: &str, is_meant: impl Fn(&Intent) -> bool) {
        let mut unfinished = lock(&self.unfinished);
        if unfinished.get(name).is_some_and(is_meant) {
            unfinished.remove(name);
            agent.store.disk.remove(Shelf::Pulls, name);
        }
    }
}
