//! Getting images onto the node, and onto its disk: a runtime unpacks them without a sync.

mod ahead;
mod error;
mod fetch;
pub mod import;
mod records;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::Arc;
use std::sync::Mutex;

use holdfast_apiserver::Api;
use holdfast_apiserver::events::Events;
use holdfast_core::settings::Settings;
use holdfast_cri::Runtime;
use holdfast_host::machine::boot_id;
use holdfast_host::task::{Complaint, blocking, lock};
use holdfast_proto::cri;
use holdfast_store::Store;
use holdfast_store::disk::Shelf;
use holdfast_sys::file::{At, if_present};
use nix::unistd::syncfs;
use serde::{Deserialize, Serialize};

pub use self::ahead::pull_ahead;
pub use self::error::Error;
pub use self::fetch::Fetch;
pub use self::records::Records;

/// Finds, pulls and imports images.
pub struct Images {
    pub events: Events,
    pub store: Arc<Store>,
    pub runtime: Arc<Runtime>,
    pub records: Records,
    /// `None` when standalone.
    api: Option<Api>,
    /// The pulls that began and were not seen to reach the disk, by the image's name.
    unfinished: Mutex<BTreeMap<String, Intent>>,
    /// Whether the runtime may still keep layers of those that a power cut interrupted.
    has_debris: tokio::sync::Mutex<bool>,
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
    pub fn open(
        settings: &Settings,
        api: Option<Api>,
        runtime: Arc<Runtime>,
        store: Arc<Store>,
        events: Events,
    ) -> Self {
        let unfinished = BTreeMap::from_iter(store.disk.load::<Intent>(Shelf::Pulls).map(|it| (it.name.clone(), it)));
        let has_debris = unfinished.values().any(|it| it.boot != boot_id()).into();
        Self {
            runtime,
            store,
            events,
            api,
            records: Records::new(&settings.root_dir, settings.exempt_images.clone()),
            unfinished: Mutex::new(unfinished),
            has_debris,
            synced: Mutex::default(),
            complaint: Mutex::default(),
        }
    }

    /// The pulls and imports that a power cut interrupted.
    fn interrupted(&self) -> Vec<Intent> {
        lock(&self.unfinished).values().filter(|it| it.boot != boot_id()).cloned().collect()
    }

    /// Comes before any pull or import, and before the note of an interrupted one is dropped.
    async fn clear_debris(&self) -> Result<(), Error> {
        let mut has_debris = self.has_debris.lock().await;
        if *has_debris {
            self.runtime.drop_unfinished_layers().await?;
            *has_debris = false;
        }
        Ok(())
    }

    /// Whether the power went between this image's pull and its sync. The runtime then lists it as whole, though any of its
    /// files may be empty.
    async fn may_be_damaged(&self, id: &str) -> Result<bool, Error> {
        // It may be asked for under another name than the pull's.
        for Intent { name: image, .. } in self.interrupted().into_iter().filter(|it| !it.before.contains(id)) {
            if self.runtime.image(&cri::ImageSpec { image, ..Default::default() }).await?.is_some_and(|it| it.id == id)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The image of this name, unless it may be damaged.
    pub async fn find(&self, spec: &cri::ImageSpec) -> Result<Option<cri::Image>, Error> {
        let Some(found) = self.runtime.image(spec).await? else {
            self.clear_debris().await?;
            // One that comes later, as from a USB stick, is not what a power cut left.
            self.finish(&spec.image, |it| it.boot != boot_id());
            return Ok(None);
        };
        Ok((!self.may_be_damaged(&found.id).await?).then_some(found))
    }

    /// Comes before each use of an image, whoever put it there, and does the work at the first.
    pub async fn sync(&self, name: &str, id: &str) -> Result<(), Error> {
        let is_ours = |it: &Intent| it.boot == boot_id();
        let is_unfinished = lock(&self.unfinished).get(name).is_some_and(is_ours);
        let is_synced = !is_unfinished && lock(&self.synced).contains(id);
        if !is_synced {
            self.sync_all().await?;
            lock(&self.synced).insert(id.into());
            self.finish(name, is_ours);
        }
        // While the record of its pull is on the disk, a power cut would have the image taken for damaged.
        let _ = self.store.disk.flush_only(&[self.store.disk.shelf(Shelf::Pulls)]).await;
        Ok(())
    }

    async fn sync_all(&self) -> Result<(), Error> {
        let failed = |why| Error::Sync(std::io::Error::other(why));
        let [(folder, _), _] =
            self.runtime.folders().await.ok_or_else(|| failed("the runtime does not say where they are"))?;
        let sync = move || if_present(File::open(&folder))?.map(syncfs).transpose().at(&folder);
        // A separate image service may keep them where this host cannot see.
        if blocking(sync).await.map_err(Error::Sync)?.is_none() {
            lock(&self.complaint).raise(failed("their folder is not on this host").to_string());
        }
        Ok(())
    }

    async fn begin(&self, name: &str, before: BTreeSet<String>) -> Result<(), Error> {
        self.clear_debris().await?;
        let intent = Intent { name: name.into(), boot: boot_id().into(), before };
        self.store.disk.set(Shelf::Pulls, name, Some(&intent));
        lock(&self.unfinished).insert(name.into(), intent);
        // A disk that takes no record takes no image either, and the runtime says that better.
        let _ = self.store.disk.flush_only(&[self.store.disk.path(Shelf::Pulls, name)]).await;
        Ok(())
    }

    fn finish(&self, name: &str, is_meant: impl Fn(&Intent) -> bool) {
        let mut unfinished = lock(&self.unfinished);
        if unfinished.get(name).is_some_and(is_meant) {
            unfinished.remove(name);
            self.store.disk.remove(Shelf::Pulls, name);
        }
    }
}
