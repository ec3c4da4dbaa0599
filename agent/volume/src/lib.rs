//! The volume reconciler: one task that owns every stage and mount on the node.

mod act;
pub mod csi;
mod disk;
mod error;
mod files;
pub mod flex;
pub mod host_path;
mod iscsi;
mod local;
mod nfs;
mod own;
mod points;
mod rebuild;
pub mod sub_path;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_apiserver::Api;
use holdfast_core::blocker::Blocker;
use holdfast_core::model::PodUid;
use holdfast_core::report::VolumeRow;
use holdfast_core::settings::Settings;
use holdfast_core::volume::id::{Form, VolumeId};
use holdfast_core::volume::plan::{Aim, Demand, Lane, Mount, Progress, State, Step};
use holdfast_core::volume::slot::{Share, Slot};
use holdfast_device::registration::CsiDrivers;
use holdfast_host::layout::Layout;
use holdfast_host::task::{Retry, Turns, blocking, changed, lock, publish, until};
use holdfast_store::Store;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

pub use self::error::Error;

pub struct Volumes {
    layout: Layout,
    node: String,
    settings: Arc<Settings>,
    api: Option<Api>,
    pub drivers: CsiDrivers,
    confirmed: watch::Receiver<BTreeSet<PodUid>>,
    books: Mutex<Books>,
    turns: Turns,
    dirty: Notify,
    /// Changes when the Node's `volumesInUse` should.
    pub in_use: watch::Sender<BTreeSet<String>>,
}

#[derive(Default)]
struct Books {
    state: State,
    /// By the step's subject and aim.
    failures: BTreeMap<(Lane, Aim), Failure>,
    /// Each pod's worker, and the standing that it last saw.
    workers: BTreeMap<PodUid, (Arc<Notify>, Result<(), Blocker>)>,
}

struct Failure {
    why: Blocker,
    retry: Retry,
    again: Instant,
}

fn failure_key(step: &Step) -> (Lane, Aim) {
    (step.subject(), step.aim())
}

impl Volumes {
    /// Rebuilds what the node has from the records and the mount table, and starts the reconciler.
    pub async fn start(
        layout: Layout,
        node: &str,
        settings: Arc<Settings>,
        drivers: CsiDrivers,
        api: Option<&Api>,
        store: Option<&Store>,
    ) -> std::io::Result<Arc<Self>> {
        let own = layout.clone();
        let stored = store.map(Store::csi_volumes).unwrap_or_default();
        let actual = blocking(move || rebuild::actual(&own, &stored)).await?;
        let confirmed = store.map_or_else(|| watch::channel(BTreeSet::new()).1, |it| it.confirmed.subscribe());
        let books = Mutex::new(Books { state: State { actual, ..State::default() }, ..Books::default() });
        let volumes = Arc::new(Self {
            layout,
            node: node.into(),
            settings,
            api: api.cloned(),
            drivers,
            confirmed,
            books,
            turns: Turns::new(),
            dirty: Notify::new(),
            in_use: Default::default(),
        });
        tokio::spawn(
            volumes.clone().run(api.map_or_else(|| watch::channel(holdfast_apiserver::State::Untried).1, Api::state)),
        );
        Ok(volumes)
    }

    /// Sets a pod's demand, and says whether it is met. `wake` is told when that changes.
    pub fn demand(&self, pod: &PodUid, demand: Demand, wake: &Arc<Notify>) -> Result<(), Blocker> {
        let mut books = lock(&self.books);
        if books.state.demand(pod, demand) {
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

    /// Every volume that is wanted or is here, with its pod.
    pub fn survey(&self) -> Vec<(Option<PodUid>, VolumeRow)> {
        let books = lock(&self.books);
        books.state.survey(&|step| self.hindrance(&books, step))
    }

    /// Whether a pod has a volume that it must give up for a shutdown, and that can be given up.
    pub fn has_driven(&self, pod: &PodUid) -> bool {
        let state = &lock(&self.books).state;
        let counts = |(slot, it): (&Slot, &Mount)| {
            let undo = Step::Undo(slot.clone(), it.volume.clone());
            slot.pod == *pod && it.goes_with(Share::Driven, slot) && self.obstacle(state, &undo).is_none()
        };
        state.actual.mounts.iter().any(counts)
    }

    /// A volume for each stage and mount that has a driver, and whether any step is under way.
    pub fn driven(&self) -> (Vec<VolumeId>, bool) {
        let State { actual, busy, .. } = &lock(&self.books).state;
        let mounted = actual.mounts.values().filter_map(|it| it.volume.as_ref());
        (mounted.chain(actual.stages.keys()).cloned().collect(), !busy.is_empty())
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

    fn standing(&self, books: &Books, pod: &PodUid) -> Result<(), Blocker> {
        books.state.standing(pod, |step| self.hindrance(books, step))
    }

    /// Why a step cannot be tried, or last failed.
    fn hindrance(&self, books: &Books, step: &Step) -> Option<Blocker> {
        self.obstacle(&books.state, step).or_else(|| books.failures.get(&failure_key(step)).map(|it| it.why.clone()))
    }

    /// Why a step cannot even be tried.
    fn obstacle(&self, state: &State, step: &Step) -> Option<Blocker> {
        if state.is_taken(step) {
            return Some(Blocker::VolumeInUse);
        }
        let Some(VolumeId::Csi(id)) = step.volume() else { return None };
        (id.form != Form::Nameless).then_some(())?;
        let name = &id.driver;
        match self.drivers.borrow().get(name).map(|it| it.max_volumes) {
            None => Some(self.unregistered(name)),
            Some(most) => state.is_past_limit(step, most).then(|| Blocker::AttachLimit { driver: name.clone(), most }),
        }
    }

    pub fn unregistered(&self, driver: &str) -> Blocker {
        Blocker::DriverNotRegistered { driver: driver.into(), folder: self.layout.registry() }
    }

    async fn run(self: Arc<Self>, mut uplink: watch::Receiver<holdfast_apiserver::State>) {
        let mut drivers = self.drivers.clone();
        let mut confirmed = self.confirmed.clone();
        let mut republish = None;
        loop {
            lock(&self.books).state.offline = *uplink.borrow_and_update() != holdfast_apiserver::State::Up;
            let again = self.pass();
            let next = republish.unwrap_or(Instant::now() + self.settings.sync_frequency);
            republish = lock(&self.books).state.republishes().then_some(next);
            tokio::select! {
                () = self.dirty.notified() => {}
                () = changed(&mut confirmed) => {}
                () = until(again) => {}
                () = until(republish) => {
                    lock(&self.books).state.age();
                    republish = None;
                }
                // What has come back deserves a try at once.
                () = changed(&mut uplink) => self.hurry(*uplink.borrow() == holdfast_apiserver::State::Up),
                () = changed(&mut drivers) => self.hurry(true),
                never = holdfast_host::sd_notify::VOLUMES.at_rest() => match never {},
            }
        }
    }

    fn hurry(&self, is_time: bool) {
        lock(&self.books).failures.values_mut().filter(|_| is_time).for_each(|it| it.again = Instant::now());
    }

    /// Starts every step that is due, and returns when the next retry is.
    fn pass(self: &Arc<Self>) -> Option<Instant> {
        let mut books = lock(&self.books);
        let now = Instant::now();
        books.state.confirmed.clone_from(&self.confirmed.borrow());
        books.state.node_ids =
            self.drivers.borrow().iter().map(|(name, it)| (name.clone(), it.node_id.clone())).collect();
        let due = |step: &Step| books.failures.get(&failure_key(step)).is_none_or(|it| it.again <= now);
        for step in books.state.plan(|step| due(step) && self.obstacle(&books.state, step).is_none()) {
            // A step that has just begun may have taken the last place.
            if self.obstacle(&books.state, &step).is_none() {
                books.state.begin(&step);
                tokio::spawn(self.clone().carry_out(step));
            }
        }
        publish(&self.in_use, books.state.in_use(&books.state.announced));
        for (_, (wake, _)) in books.workers.iter().filter(|(pod, (_, seen))| *seen != self.standing(&books, pod)) {
            wake.notify_one();
        }
        books.failures.values().map(|it| it.again).filter(|again| *again > now).min()
    }

    async fn carry_out(self: Arc<Self>, step: Step) {
        let outcome = Box::pin(self.act(&step)).await.map_err(Blocker::from);
        let mut books = lock(&self.books);
        books.state.finish(&step, outcome.is_ok());
        let key = failure_key(&step);
        let earlier = books.failures.remove(&key);
        match outcome {
            Ok(()) if key.1 == Aim::Tend => {}
            Ok(()) => books.failures.retain(|(subject, _), _| *subject != key.0),
            Err(why) => {
                if earlier.as_ref().is_none_or(|it| it.why != why) {
                    match &key.0 {
                        Lane::Slot(slot) => tracing::warn!("volume {:?} of pod {}: {why}", slot.name, slot.pod),
                        Lane::Volume(id) => tracing::warn!("{id}: {why}"),
                    }
                }
                let mut retry =
                    earlier.map_or(Retry::new(Duration::from_millis(500), Duration::from_secs(120)), |it| it.retry);
                books.failures.insert(key, Failure { why, again: Instant::now() + retry.next_pause(), retry });
            }
        }
        self.dirty.notify_one();
    }
}
