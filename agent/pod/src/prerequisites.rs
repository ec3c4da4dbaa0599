//! What a pod must have before anything of it starts: volumes, the network, devices, resource claims and user ids.

use std::time::Duration;

use holdfast_core::blocker::{Blocker, Flaw, Ground, HoldUp, Ruling, Stage};
use holdfast_core::dra;
use holdfast_core::model::Pod;
use holdfast_core::pod::observed::Observed;
use holdfast_core::pod::plan::Step;
use holdfast_core::pod::support;
use holdfast_core::pod::users::Block;
use holdfast_core::report::worklog::Topic;
use holdfast_core::volume::plan::Demand;
use holdfast_core::volume::want::{self, At, Spots, Wishes};
use holdfast_host::task::blocking;
use holdfast_volume::host_path;

use super::pass::Pass;
use super::retries::Job;
use super::users;
use super::worker::Worker;

pub struct Prerequisites {
    /// The runtime handler; empty for the default.
    pub handler: String,
    pub spots: Spots,
    /// The host ids of the pod's own user namespace.
    pub users: Option<Block>,
}

/// Most waits end within this, and showing each would double the status writes.
const BRIEF_WAIT: Duration = Duration::from_secs(2);

async fn ensure_host_paths(spots: &Spots) -> Result<(), Blocker> {
    for (name, spot) in &spots.by_name {
        if let At::Host(path) = &spot.at {
            host_path::ensure(path.clone())
                .await
                .map_err(|why| Blocker::from(why).within(format!("volume {name:?}")))?;
        }
    }
    Ok(())
}

impl Worker {
    /// Gives the pass what a start needs, or else what is missing and what to show meanwhile.
    pub(super) async fn supply(&mut self, pod: &Pod, pass: &mut Pass) {
        let shown = match self.gather(pod, pass).await {
            Ok(prerequisites) => {
                let refusal = self.told.take().filter(|_| self.standing.verdict.is_some());
                self.told = self.retries.failure(&Job::Sandbox).cloned().or(refusal);
                let is_due = self.retries.is_due(&Job::Sandbox);
                pass.prerequisites = (is_due && pass.hold_up.is_none()).then_some(prerequisites);
                self.told.clone().filter(|_| !is_due)
            }
            Err(lack)
                if matches!(lack.blocker.root(), Blocker::Object(_, Flaw::AttachLimit(_)))
                    && pass.observed.sandboxes.is_empty() =>
            {
                let ground = Ground::Other("VolumeAttachmentLimitExceeded".into());
                self.fail(pod, Ruling { ground, message: lack.blocker.to_string() });
                self.handles.node.recount_volumes.notify_one();
                self.wake.notify_one();
                None
            }
            Err(lack) => self.show(pod, pass.lack.insert(lack)),
        };
        pass.hold_up = pass.hold_up.take().or(shown);
    }

    /// A fault is told at once, and a wait shows only when it has lasted.
    fn show(&mut self, pod: &Pod, HoldUp { stage, blocker }: &HoldUp) -> Option<Blocker> {
        if !blocker.is_awaited() {
            return Some(self.tell(pod, stage.clone(), blocker.clone()));
        }
        let waited = self.status.start_time.map(|began| holdfast_store::clock::now().as_second() - began.as_second());
        if waited.is_none_or(|seconds| seconds < BRIEF_WAIT.as_secs().cast_signed()) {
            self.retries.ring_in(BRIEF_WAIT);
            return None;
        }
        Some(blocker.clone()).filter(|it| *it != Blocker::UnderWay)
    }

    async fn gather(&mut self, pod: &Pod, pass: &Pass) -> Result<Prerequisites, Box<HoldUp>> {
        let Pass { place, plan, observed, .. } = pass;
        let handles = self.handles.clone();
        // Volumes are asked for on every pass, which is how their content follows the cluster's.
        let labels = handles.node.labels();
        let (Wishes { mut wants, spots }, handler, claims) = handles.store.read(|objects| {
            (want::wishes(pod, place, &labels, objects), support::handler(pod, objects), dra::needs(pod, objects))
        });
        handles.local_api.iter().for_each(|it| it.extend_bundles(pod, &mut wants));
        let mounted = handles.volumes.demand(&self.uid, Demand::Needs(wants), &self.wake);
        let mut prerequisites = Prerequisites { handler: handler.clone().unwrap_or_default(), spots, users: None };
        // From here on, only starts are held up: what runs is never disturbed by what has gone missing.
        if !plan.steps.iter().any(|step| matches!(step, Step::RunSandbox { .. } | Step::Start { .. })) {
            // Should their record have been lost, the claims are still given back at the end.
            for claim in claims.iter().flatten().filter(|_| self.observer.has_runs()) {
                let _ = handles.claims.enter(claim).await;
            }
            return Ok(prerequisites);
        }
        if let Err(why) = &mounted
            && !why.is_awaited()
            && self.retries.is_due(&Job::Attachments)
        {
            handles.store.refresh_attachments(&self.uid);
            self.retries.fail(Job::Attachments, why.clone());
        }
        mounted.map_err(|why| Stage::Volumes.held_by(why))?;
        handler.map_err(|why| Stage::Sandbox.held_by(why))?;
        claims.and_then(|all| self.prepare_claims(all)).map_err(|why| Stage::Claims.held_by(why))?;
        if !pod.spec.host_network && plan.steps.iter().any(|step| matches!(step, Step::RunSandbox { .. })) {
            handles.network.first_check().await;
            handles.network.check().map_err(|why| Stage::Network.held_by(why))?;
        }
        let paths = self.attempt(Job::HostPaths, async |_| ensure_host_paths(&prerequisites.spots).await).await;
        paths.map_err(|why| Stage::Volumes.held_by(why))?;
        let claimed = self.attempt(Job::Allocation, async |it| it.claim_from_host(pod, observed).await).await;
        prerequisites.users = claimed.map_err(|why| Stage::Allocation.held_by(why))?;
        Ok(prerequisites)
    }

    /// Until a job that has failed is due again, its last failure stands.
    async fn attempt<T>(
        &mut self,
        job: Job,
        work: impl AsyncFnOnce(&Self) -> Result<T, Blocker>,
    ) -> Result<T, Blocker> {
        if let Some(why) = self.retries.failure(&job).cloned().filter(|_| !self.retries.is_due(&job)) {
            return Err(why);
        }
        self.note_busy(Topic::Allocation, None);
        let outcome = work(self).await;
        self.settle(job, outcome)
    }

    /// CPUs and memory, devices and user ids.
    async fn claim_from_host(&self, pod: &Pod, observed: &Observed) -> Result<Option<Block>, Blocker> {
        let devices = &self.handles.devices;
        let requests = self.device_requests(pod)?;
        self.claim_place(pod).await?;
        if !requests.is_empty() {
            let runs = |name: &str| observed.runs.iter().any(|it| it.name == name && it.is_live());
            devices.give_up_lost(self.uid.as_str(), &requests, runs).await;
            devices.allocate(self.uid.as_str(), &requests).await?;
        }
        if !pod.has_own_users() {
            return Ok(None);
        }
        let layout = self.handles.layout.clone();
        let uid = self.uid.clone();
        Ok(Some(blocking(move || users::block(&layout, &uid)).await?))
    }
}
