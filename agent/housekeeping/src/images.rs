//! Removes images when their disk fills, or when they have gone unused for too long.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::events::Subject;
use holdfast_core::housekeeping::images::{Image, expendable};
use holdfast_core::housekeeping::pressure::Signal;
use holdfast_core::node::Supply;
use holdfast_core::pod::image::with_default_tag;
use holdfast_host::task::{Complaint, blocking, changed, until};
use holdfast_proto::cri;
use holdfast_stats::storage;
use holdfast_sys::file::{read_bounded, write_durably};
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::Handles;
use super::signals::{ImageFolder, of_disk};
use crate::Error;

/// Holds the images that pods have stopped using, a line each and the latest last.
const RETIRED_FILE: &str = "retired-images";
const MOST_RETIRED: usize = 256;
/// A disk that stays full is tried again after so many periods.
const PERIODS_BETWEEN: u32 = 6;
const LONGEST_AGE_CHECK: Duration = Duration::from_secs(300);

/// Remove images until this much is available.
pub struct Need {
    pub signal: Signal,
    pub available: i64,
}

/// A handle on the one task that removes images.
pub struct Collector(mpsc::Sender<Option<(Need, oneshot::Sender<bool>)>>);

impl Collector {
    /// Says that the disk is past the high mark.
    pub fn nudge(&self) {
        let _ = self.0.try_send(None);
    }

    /// Returns whether any image went.
    pub async fn free(&self, need: Need) -> bool {
        let (sender, outcome) = oneshot::channel();
        self.0.send(Some((need, sender))).await.is_ok() && outcome.await == Ok(true)
    }
}

struct Books {
    handles: Arc<Handles>,
    folder: ImageFolder,
    began: Instant,
    /// By id, when each was first listed, unless that was at the start, and when it was last wanted.
    known: Option<BTreeMap<String, (Option<Instant>, Instant)>>,
    /// What the statuses of the pods that have not ended call their images.
    in_use: BTreeSet<String>,
    /// With the moment, where that was in this process.
    retired: Vec<(String, Option<Instant>)>,
    /// Why the last collection fell short.
    told: Option<String>,
    complaint: Complaint,
}

pub fn start(handles: &Arc<Handles>) -> Collector {
    let (sender, requests) = mpsc::channel(1);
    let (folder, in_use, retired, told, complaint) = Default::default();
    let books = Books {
        handles: handles.clone(),
        folder,
        began: Instant::now(),
        known: None,
        in_use,
        retired,
        told,
        complaint,
    };
    tokio::spawn(books.run(requests));
    Collector(sender)
}

impl Books {
    fn file(&self) -> PathBuf {
        self.handles.layout.own().join(RETIRED_FILE)
    }

    async fn run(mut self, mut requests: mpsc::Receiver<Option<(Need, oneshot::Sender<bool>)>>) {
        let handles = self.handles.clone();
        let file = self.file();
        let stored = blocking(move || read_bounded(&file, 1 << 20)).await.unwrap_or_default();
        self.retired = String::from_utf8_lossy(&stored).lines().map(|line| (line.into(), None)).collect();
        drop(stored);
        let mut pods = handles.pods.changes.subscribe();
        let mut roster = handles.store.roster.subscribe();
        let mut pulled = handles.runtime.images_changed.subscribe();
        let mut runtime = handles.runtime.state.subscribe();
        let policy = handles.settings.housekeeping.images;
        let age_check = || policy.most_idle.map(|most| Instant::now() + (most / 2).min(LONGEST_AGE_CHECK));
        let mut aged = age_check();
        let mut rested = Instant::now();
        runtime.mark_changed();
        loop {
            tokio::select! {
                () = changed(&mut pods) => Box::pin(self.follow_pods()).await,
                () = changed(&mut roster) => Box::pin(self.follow_pods()).await,
                () = changed(&mut pulled) => drop(Box::pin(self.list()).await),
                () = changed(&mut runtime), if self.known.is_none() => drop(Box::pin(self.list()).await),
                () = until(aged) => {
                    Box::pin(self.collect(None)).await;
                    aged = age_check();
                }
                Some(request) = requests.recv() => match request {
                    Some((need, outcome)) => {
                        let enough = |disk: Supply| disk.available >= need.available;
                        let _ = outcome.send(Box::pin(self.collect(Some((need.signal, &enough)))).await);
                    }
                    None if Instant::now() < rested => {}
                    None => {
                        Box::pin(self.collect(Some((Signal::ImageBytes, &|disk| policy.is_met(disk))))).await;
                        rested = Instant::now() + super::period(&handles) * PERIODS_BETWEEN;
                    }
                },
            }
        }
    }

    /// Notes the images that pods stop using. Which came last cannot be seen again, so that is written down.
    async fn follow_pods(&mut self) {
        let views = self.handles.pods.all();
        let named = |view: &holdfast_state::pods::PodView| {
            let statuses = view.status.all_containers().filter(|it| !it.image_id.is_empty());
            statuses.map(|it| it.image_id.clone()).collect::<Vec<_>>()
        };
        let before = std::mem::replace(&mut self.in_use, views.iter().flat_map(named).collect());
        let order = |all: &[(String, _)]| all.iter().map(|(name, _)| format!("{name}\n")).collect::<String>();
        let Some(written) = before.difference(&self.in_use).next().map(|_| order(&self.retired)) else { return };
        for name in before.difference(&self.in_use) {
            self.retired.retain(|(other, _)| other != name);
            self.retired.push((name.clone(), Some(Instant::now())));
        }
        self.retired.drain(..self.retired.len().saturating_sub(MOST_RETIRED));
        let text = order(&self.retired);
        let file = self.file();
        if text != written
            && let Err(why) = blocking(move || write_durably(&file, text.as_bytes(), 0o600)).await
        {
            self.complaint.raise(format!("cannot record which images were in use: {why}"));
        }
    }

    async fn list(&mut self) -> Result<Vec<cri::Image>, Error> {
        let all = self.handles.runtime.images().await?;
        let now = Instant::now();
        let times = |id: &String| match &self.known {
            Some(known) => known.get(id).copied().unwrap_or((Some(now), now)),
            None => (None, self.began),
        };
        self.known = Some(all.iter().map(|it| (it.id.clone(), times(&it.id))).collect());
        Ok(all)
    }

    /// The images that are pinned, or that listed pods name. A list that may lack pods proves nothing.
    fn named(&self) -> Result<BTreeSet<String>, Error> {
        if !self.handles.store.knows_every_pod() {
            return Err(Error::SourcesUnread);
        }
        let roster = self.handles.store.roster.borrow();
        let pods = roster.api.values().chain(roster.held.values());
        let pods = pods.chain(roster.statics.values().flatten().map(|it| &it.pod));
        let named = pods.flat_map(|it| it.images()).filter_map(|it| with_default_tag(it).ok());
        Ok(named.chain(self.handles.settings.own.images.pinned.clone()).collect())
    }

    async fn survey(&mut self, named: &BTreeSet<String>) -> Result<Vec<Image>, Error> {
        let runtime = self.handles.runtime.clone();
        let listed = self.list().await?;
        let mut wanted = BTreeSet::new();
        // Only the runtime knows what a short name stands for.
        for image in named.iter().cloned().chain(self.sandbox_image().await?) {
            wanted.extend(runtime.image(&cri::ImageSpec { image, ..Default::default() }).await?.map(|it| it.id));
        }
        for it in runtime.containers(BTreeMap::new()).await? {
            wanted.extend([it.image_id, it.image_ref, it.image.unwrap_or_default().image]);
        }
        let imported = holdfast_image::import::names(&self.handles.images).await?;
        let known = self.known.get_or_insert_default();
        let now = Instant::now();
        let image = |it: cri::Image| {
            let mut image = Image {
                id: it.id,
                tags: it.repo_tags,
                digests: it.repo_digests,
                pinned: it.pinned,
                ..Image::default()
            };
            image.pinned |= imported.iter().any(|name| image.answers_to(name));
            image.wanted = wanted.iter().any(|name| image.answers_to(name));
            image.retired = self.retired.iter().rposition(|(name, _)| image.answers_to(name));
            let (came, used) = known.entry(image.id.clone()).or_insert((Some(now), now));
            let retired = image.retired.and_then(|index| self.retired[index].1);
            *used = if image.wanted { now } else { retired.map_or(*used, |at| at.max(*used)) };
            Image { age: came.map(|at| now - at), idle: now - *used, ..image }
        };
        Ok(listed.into_iter().map(image).collect())
    }

    /// containerd 1.6 does not pin it.
    async fn sandbox_image(&self) -> Result<Option<String>, Error> {
        let runtime = &self.handles.runtime;
        let status = runtime.ask("Status", runtime.client().status(cri::StatusRequest { verbose: true })).await?;
        let config: Option<Value> = status.info.get("config").and_then(|text| serde_json::from_str(text).ok());
        Ok(config.and_then(|it| it["sandboxImage"].as_str().filter(|name| !name.is_empty()).map(String::from)))
    }

    /// Removes the images that are past their age, and others until the disk has `enough`. Returns whether any went.
    async fn collect(&mut self, enough: Option<(Signal, &(dyn Fn(Supply) -> bool + Sync))>) -> bool {
        let mut removed = 0;
        match self.remove_spare(enough, &mut removed).await {
            Ok(()) => self.told = None,
            Err(why) => {
                let message = format!("cannot free space for images: {why}");
                if self.told.replace(why.to_string()) != self.told {
                    self.handles.events.warning(Subject::node(&self.handles.node.name), "ImageGCFailed", message);
                }
            }
        }
        if removed > 0 {
            self.handles.runtime.images_changed.send_replace(());
        }
        removed > 0
    }

    async fn remove_spare(
        &mut self,
        enough: Option<(Signal, &(dyn Fn(Supply) -> bool + Sync))>,
        removed: &mut usize,
    ) -> Result<(), Error> {
        let handles = self.handles.clone();
        let named = self.named()?;
        let policy = handles.settings.housekeeping.images;
        let all = self.survey(&named).await?;
        let folder = self.folder.get(&handles).await.map(PathBuf::from);
        // Images share layers, so their sizes do not tell what a removal frees. The disk does.
        let is_short = async || match enough.zip(folder.as_ref()) {
            Some(((signal, enough), folder)) => {
                of_disk(storage::filesystem(&handles.stats, folder).await, signal).is_some_and(|it| !enough(it))
            }
            None => false,
        };
        let mut outcome = Ok(());
        for image in expendable(&policy, &all) {
            if policy.most_idle.is_none_or(|most| image.idle < most) && !is_short().await {
                continue;
            }
            // A pod that has come meanwhile may name it.
            if !self.named()?.is_subset(&named) {
                return Ok(());
            }
            let request = cri::RemoveImageRequest {
                image: Some(cri::ImageSpec { image: image.id.clone(), ..Default::default() }),
            };
            match handles.runtime.ask("RemoveImage", handles.runtime.image_client().remove_image(request)).await {
                Ok(_) => {
                    tracing::info!(
                        "removed image {}",
                        image.tags.iter().chain(&image.digests).next().unwrap_or(&image.id)
                    );
                    handles.images.records.forget(&image.id).await;
                    *removed += 1;
                }
                Err(why) => outcome = Err(why),
            }
        }
        outcome?;
        match is_short().await {
            true => Err(Error::NoSpareImage),
            false => Ok(()),
        }
    }
}
