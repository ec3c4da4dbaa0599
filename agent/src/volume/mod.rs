//! The volume reconciler: one task that owns every stage and mount on the node.

mod confirmed;
mod csi;
mod files;
pub mod host_path;
mod local;
mod rebuild;
pub mod sub_path;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_core::model::{Lack, PodUid};
use holdfast_core::volume::claim::VolumeId;
use holdfast_core::volume::plan::{Demand, Lane, Progress, State, Step};
use holdfast_core::volume::want::Slot;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::api::{self, Api};
use crate::layout::Layout;
use crate::registry::{CsiDriver, CsiDrivers};
use crate::task::{Retry, blocking, changed, lock, publish, until};

pub struct Volumes {
    layout: Layout,
    node: String,
    drivers: CsiDrivers,
    books: Mutex<Books>,
    dirty: Notify,
    /// Changes when the Node's `volumesInUse` should.
    pub in_use: watch::Sender<BTreeSet<String>>,
}

#[derive(Default)]
struct Books {
    state: State,
    /// By the step's subject, and whether it undoes.
    failures: BTreeMap<(Lane, bool), Failure>,
    /// Each pod's worker, and the standing that it last saw.
    workers: BTreeMap<PodUid, (Arc<Notify>, Result<(), Lack>)>,
}

struct Failure {
    why: String,
    retry: Retry,
    again: Instant,
}

fn failure_key(step: &Step) -> (Lane, bool) {
    (step.subject(), step.is_undo())
}

impl Volumes {
    /// Rebuilds what the node has from the records and the mount table, and starts the reconciler.
    pub async fn start(
        layout: Layout,
        node: &str,
        drivers: CsiDrivers,
        api: Option<&Api>,
    ) -> Result<Arc<Self>, String> {
        let own = layout.clone();
        let actual = blocking(move || rebuild::actual(&own)).await?;
        let books = Mutex::new(Books { state: State { actual, ..State::default() }, ..Books::default() });
        let volumes = Arc::new(Self {
            layout,
            node: node.into(),
            drivers,
            books,
            dirty: Notify::new(),
            in_use: Default::default(),
        });
        tokio::spawn(volumes.clone().run(api.map_or_else(|| watch::channel(api::State::Untried).1, Api::state)));
        Ok(volumes)
    }

    /// Sets a pod's demand, and says whether it is met. `wake` is told when that changes.
    pub fn demand(&self, pod: &PodUid, demand: Demand, wake: &Arc<Notify>) -> Result<(), Lack> {
        let mut books = lock(&self.books);
        if books.state.demands.get(pod) != Some(&demand) {
            books.state.demands.insert(pod.clone(), demand);
            self.dirty.notify_one();
        }
        let standing = self.standing(&books, pod);
        books.workers.insert(pod.clone(), (wake.clone(), standing.clone()));
        standing
    }

    /// A pod's volumes that are in place, each with its name in the pod.
    pub fn placed(&self, pod: &PodUid) -> Vec<(String, Slot, Option<VolumeId>)> {
        let state = &lock(&self.books).state;
        let Some(Demand::Needs(wants)) = state.demands.get(pod) else { return Vec::new() };
        let placed = wants.iter().filter_map(|want| {
            let (slot, mount) = state.actual.mounts.get_key_value(want.slot.as_ref()?)?;
            (mount.progress == Progress::Done).then(|| (want.volume.clone(), slot.clone(), mount.volume.clone()))
        });
        placed.collect()
    }

    pub fn driver(&self, name: &str) -> Option<CsiDriver> {
        self.drivers.borrow().get(name).cloned()
    }

    /// Drops a pod whose release is complete.
    pub fn forget(&self, pod: &PodUid) {
        let mut books = lock(&self.books);
        books.state.demands.remove(pod);
        books.workers.remove(pod);
        books.failures.retain(|(subject, _), _| !matches!(subject, Lane::Slot(slot) if slot.pod == *pod));
    }

    /// What the Node's `volumesInUse` should be, given what it was last seen to be. An entry that is
    /// left out stops counting as announced now, since the patch may land at any moment.
    pub fn propose(&self, listed: &BTreeSet<String>) -> BTreeSet<String> {
        let state = &mut lock(&self.books).state;
        let in_use = state.in_use(listed);
        state.announced.retain(|name| in_use.contains(name));
        in_use
    }

    /// Takes in the `volumesInUse` that the API server has just confirmed.
    pub fn announce(&self, confirmed: BTreeSet<String>) {
        lock(&self.books).state.announced = confirmed;
        self.dirty.notify_one();
    }

    fn standing(&self, books: &Books, pod: &PodUid) -> Result<(), Lack> {
        let failure = |step: &Step| books.failures.get(&failure_key(step)).map(|it| it.why.clone());
        books.state.standing(pod, |step| self.missing_driver(step).or_else(|| failure(step)).map(Lack::Fault))
    }

    fn missing_driver(&self, step: &Step) -> Option<String> {
        let Lane::Volume(id) = step.lane() else { return None };
        let folder = self.layout.registry();
        (!self.drivers.borrow().contains_key(&id.driver))
            .then(|| format!("driver {} is not registered; no socket for it in {}", id.driver, folder.display()))
    }

    async fn run(self: Arc<Self>, mut uplink: watch::Receiver<api::State>) {
        let mut drivers = self.drivers.clone();
        loop {
            lock(&self.books).state.offline = *uplink.borrow_and_update() != api::State::Up;
            let again = self.pass();
            tokio::select! {
                () = self.dirty.notified() => {}
                () = until(again) => {}
                () = changed(&mut uplink) => {}
                // A driver that has come back deserves a try at once.
                () = changed(&mut drivers) => lock(&self.books).failures.values_mut().for_each(|it| it.again = Instant::now()),
            }
        }
    }

    /// Starts every step that is due, and returns when the next retry is.
    fn pass(self: &Arc<Self>) -> Option<Instant> {
        let (mut books, now) = (lock(&self.books), Instant::now());
        let due = |step: &Step| books.failures.get(&failure_key(step)).is_none_or(|it| it.again <= now);
        for step in books.state.plan(|step| due(step) && self.missing_driver(step).is_none()) {
            books.state.begin(&step);
            tokio::spawn(self.clone().carry_out(step));
        }
        publish(&self.in_use, books.state.in_use(&books.state.announced));
        for (_, (wake, _)) in books.workers.iter().filter(|(pod, (_, seen))| *seen != self.standing(&books, pod)) {
            wake.notify_one();
        }
        books.failures.values().map(|it| it.again).filter(|again| *again > now).min()
    }

    async fn carry_out(self: Arc<Self>, step: Step) {
        let outcome = self.act(&step).await;
        let mut books = lock(&self.books);
        books.state.finish(&step, outcome.is_ok());
        let key = failure_key(&step);
        let earlier = books.failures.remove(&key);
        match outcome {
            Ok(()) => drop(books.failures.remove(&(key.0, !key.1))),
            Err(why) => {
                if earlier.as_ref().is_none_or(|it| it.why != why) {
                    match &key.0 {
                        Lane::Slot(slot) => tracing::warn!("volume {:?} of pod {}: {why}", slot.name, slot.pod),
                        Lane::Volume(id) => tracing::warn!("volume {:?} of driver {}: {why}", id.handle, id.driver),
                    }
                }
                let mut retry =
                    earlier.map_or(Retry::new(Duration::from_millis(500), Duration::from_secs(120)), |it| it.retry);
                books.failures.insert(key, Failure { why, again: Instant::now() + retry.next(), retry });
            }
        }
        self.dirty.notify_one();
    }

    async fn act(&self, step: &Step) -> Result<(), String> {
        let driver = |name: &str| {
            let driver = self.drivers.borrow().get(name).cloned().ok_or(format!("driver {name} has gone"));
            driver.map(|driver| csi::Driver { driver, layout: &self.layout, node: &self.node })
        };
        match step {
            Step::Stage(volume) => driver(&volume.id.driver)?.stage(volume).await,
            Step::Publish(slot, volume) => driver(&volume.id.driver)?.publish(slot, volume).await,
            Step::Undo(slot, Some(id)) => driver(&id.driver)?.unpublish(slot, id).await,
            Step::Unstage(id) => driver(&id.driver)?.unstage(id).await,
            Step::Fill(slot, volume) => {
                let (folder, volume) = (self.layout.slot(slot), volume.clone());
                blocking(move || local::fill(&folder, &volume)).await
            }
            Step::Undo(slot, None) => {
                let folder = self.layout.slot(slot);
                blocking(move || local::remove(&folder)).await
            }
        }
    }
}
