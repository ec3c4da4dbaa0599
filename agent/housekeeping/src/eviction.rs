//! Sets the node's pressure conditions, and evicts one pod at a time until the pressure ends.

use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::events::Subject;
use holdfast_core::housekeeping::pressure::{Breach, Signal, Watch};
use holdfast_core::housekeeping::ranking;
use holdfast_core::model::PodUid;
use holdfast_core::pod::pause::{Cause, Eviction};
use holdfast_core::volume::slot::Kind;
use holdfast_host::task::blocking;
use holdfast_state::node::Facts;
use holdfast_state::pods::PodView;
use holdfast_sys::file::children;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::Handles;
use super::images::{Collector, Need};
use super::signals::{self, ImageFolder, Supplies};
use super::{AT_ONCE, containers, usage};

/// How long anything that may be stuck holds up the next eviction: a pod's end, a reclaim, the workers' start.
const PATIENCE: Duration = Duration::from_secs(30);
/// The period while a pod is on its way out.
const QUICK: Duration = Duration::from_secs(1);
/// A runtime frees a writable layer a little after it says that the container has gone.
const DISK_SETTLES: Duration = Duration::from_secs(3);

pub struct Evictor {
    handles: Arc<Handles>,
    facts: watch::Sender<Facts>,
    collector: Collector,
    image_folder: ImageFolder,
    began: Instant,
    watch: Watch,
    /// The signal that the last event was about.
    told: Option<Signal>,
    /// The breach that the last pass answered with a reclaim, and when to stop waiting for that to show.
    reclaimed: Option<(Breach, Instant)>,
    /// The pod last evicted, whether that was for a soft threshold, and when to stop waiting for it.
    leaving: Option<(PodUid, bool, Instant)>,
    /// No eviction for the disk before this.
    settled: Instant,
}

impl Evictor {
    pub fn new(handles: Arc<Handles>, facts: watch::Sender<Facts>, collector: Collector) -> Self {
        let began = Instant::now();
        let image_folder = Default::default();
        let watch = Watch::default();
        let told = None;
        let leaving = None;
        Self { handles, facts, collector, image_folder, began, watch, told, reclaimed: None, leaving, settled: began }
    }

    pub async fn run(mut self) {
        loop {
            let period = super::period(&self.handles);
            sleep(if self.leaving.is_some() || self.reclaimed.is_some() { QUICK.min(period) } else { period }).await;
            Box::pin(self.pass()).await;
        }
    }

    /// Reads the supplies and publishes the conditions.
    pub async fn look(&mut self) -> (Supplies, Option<Breach>) {
        let supplies = signals::read(&self.handles, self.image_folder.get(&self.handles).await).await;
        let policy = &self.handles.settings.housekeeping;
        let now = self.began.elapsed();
        let breach = self.watch.observe(&policy.thresholds, &supplies.by_signal, now);
        let pressure = self.watch.pressure(policy.transition, now);
        self.facts.send_if_modified(|facts| std::mem::replace(&mut facts.pressure, pressure) != pressure);
        (supplies, breach)
    }

    async fn pass(&mut self) {
        // This comes before the reading, so that the reading shows what the pod has given back.
        self.follow_leaving().await;
        let (supplies, breach) = self.look().await;
        if supplies
            .by_signal
            .get(&Signal::ImageBytes)
            .is_some_and(|it| self.handles.settings.housekeeping.images.is_crossed(*it))
        {
            self.collector.nudge();
        }
        let reclaimed = self.reclaimed.take();
        let Some(breach) = breach else {
            self.told = None;
            return;
        };
        // A hard threshold cuts short the grace period that a soft one gave.
        if let Some((uid, was_soft @ true, give_up)) = self.leaving.as_mut().filter(|_| !breach.is_soft) {
            let eviction = Eviction {
                cause: Cause::Shortage(Some(breach.signal.resource())),
                message: breach.message(),
                grace_seconds: Some(AT_ONCE),
                annotations: Default::default(),
            };
            self.handles.pods.evict(uid, eviction);
            (*was_soft, *give_up) = (false, Instant::now() + PATIENCE);
        }
        if self.leaving.is_some() || !self.can_act() || (breach.signal.is_disk() && Instant::now() < self.settled) {
            return;
        }
        if self.told.replace(breach.signal) != Some(breach.signal) {
            let message = format!("Attempting to reclaim {}", breach.signal.resource().name());
            self.handles.events.warning(Subject::node(&self.handles.node.name), "EvictionThresholdMet", message);
        }
        // A reclaim always buys another look, since the collector may have been at work meanwhile, and more looks
        // while space keeps coming free. A trickle of ended pods must not put the eviction off for ever.
        let give_up = match reclaimed.filter(|(earlier, _)| earlier.signal == breach.signal) {
            Some((earlier, give_up)) => {
                Some(give_up).filter(|it| breach.available > earlier.available && Instant::now() < *it)
            }
            None if breach.signal.is_disk() => {
                self.reclaim(&breach, supplies.images_apart).await;
                Some(Instant::now() + PATIENCE)
            }
            None => None,
        };
        if let Some(give_up) = give_up {
            self.reclaimed = Some((breach, give_up));
            return sleep(DISK_SETTLES).await;
        }
        self.evict_one(&breach, supplies.images_apart).await;
    }

    /// Without the runtime no pod stops, and each would be condemned in turn. Just after a start, not all are posted.
    fn can_act(&self) -> bool {
        let all_posted = || {
            let views = self.handles.pods.all();
            self.handles.store.roster.borrow().orders().keys().all(|uid| views.iter().any(|it| it.pod.uid() == uid))
        };
        self.handles.runtime.state.borrow().health.is_ok() && (self.began.elapsed() > PATIENCE || all_posted())
    }

    async fn follow_leaving(&mut self) {
        let (Some((uid, _, give_up)), handles) = (self.leaving.clone(), self.handles.clone()) else { return };
        let is_active = handles.pods.all().iter().any(|it| *it.pod.uid() == uid && it.runs());
        let has_left = async {
            let scratch = handles.layout.slots(&uid, false).join(&*Kind::EmptyDir.folder());
            blocking(move || children(&scratch)).await.is_ok_and(|all| all.is_empty())
                && containers::of_pod(&handles, &uid).await.is_ok_and(|all| all.is_empty())
        };
        if Instant::now() > give_up || (!is_active && timeout(QUICK, has_left).await == Ok(true)) {
            (self.leaving, self.settled) = (None, Instant::now() + DISK_SETTLES);
        }
    }

    /// Removes what no running pod needs.
    async fn reclaim(&self, breach: &Breach, images_apart: bool) {
        let work = async {
            containers::remove_all_ended(&self.handles).await;
            let need = Need { signal: breach.signal, available: breach.available.saturating_add(breach.shortfall) };
            if breach.signal.is_of_images() || !images_apart {
                self.collector.free(need).await;
            }
        };
        let _ = timeout(PATIENCE, work).await;
    }

    async fn evict_one(&mut self, breach: &Breach, images_apart: bool) {
        let handles = self.handles.clone();
        let views: Vec<PodView> = super::unevicted(&handles).filter(|it| !it.pod.is_critical()).collect();
        if views.is_empty() {
            return;
        }
        let used = usage::of(&handles, &views, breach.signal, images_apart).await;
        let candidates = views.iter().map(|it| (&*it.pod, used.get(it.pod.uid()).copied()));
        let Some(victim @ (pod, _)) = ranking::victim(breach.signal, candidates) else { return };
        let grace_seconds =
            if breach.is_soft { handles.settings.housekeeping.soft_grace_seconds } else { Some(AT_ONCE) };
        let grace = pod.grace_seconds().min(grace_seconds.unwrap_or(i64::MAX)).clamp(0, i32::MAX.into());
        let give_up = Instant::now() + Duration::from_secs(grace.unsigned_abs()) + PATIENCE;
        self.leaving = Some((pod.uid().clone(), breach.is_soft, give_up));
        let message = ranking::message(breach, victim);
        let annotations =
            ranking::annotations(breach.signal, pod, &usage::of_containers(&handles, pod.uid(), breach.signal).await);
        super::evict(
            &handles,
            pod,
            breach.signal.name(),
            Eviction { cause: Cause::Shortage(Some(breach.signal.resource())), message, grace_seconds, annotations },
        );
    }
}
