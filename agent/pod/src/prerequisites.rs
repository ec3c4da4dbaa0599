//! What a pod must have before anything of it starts: volumes, the network, devices, resource claims and user ids.

use std::time::Duration;

use holdfast_core::dra;
use holdfast_core::model::{Lack, Pod};
use holdfast_core::pod::field::Place;
use holdfast_core::pod::observed::Observed;
use holdfast_core::pod::plan::{Plan, Step};
use holdfast_core::pod::support;
use holdfast_core::pod::users::Block;
use holdfast_core::report::worklog::Topic;
use holdfast_core::volume::plan::Demand;
use holdfast_core::volume::want::{self, At, Spots, Wishes};
use holdfast_host::task::blocking;
use holdfast_volume::host_path;
use tokio::time::Instant;

use super::retries::Job;
use super::users;
use super::worker::Worker;

pub struct Supplies {
    /// The runtime handler; empty for the default.
    pub handler: String,
    pub spots: Spots,
    /// The host ids of the pod's own user namespace.
    pub users: Option<Block>,
}

/// An event's reason, and the cause.
pub type HoldUp = (&'static str, Lack);

async fn ensure_host_paths(spots: &Spots) -> Result<(), String> {
    for (name, spot) in &spots.by_name {
        if let At::Host(path) = &spot.at {
            host_path::ensure(path.clone()).await.map_err(|why| format!("volume {name:?}: {why}"))?;
        }
    }
    Ok(())
}

impl Worker {
    /// Why this pod must not start here, if there is a reason.
    pub(super) fn refusal(&self, pod: &Pod) -> Option<String> {
        let handler = self.handles.store.read(|objects| support::handler(pod, objects)).unwrap_or_default();
        let offer = &self.handles.runtime.state.borrow().offer;
        let all = support::refusals(pod, &handler, offer, &self.handles.settings.allowed_unsafe_sysctls);
        (!all.is_empty()).then(|| all.join("; "))
    }

    /// The reason and message with which this pod fails, if it is new here.
    pub(super) fn rejection(&self, pod: &Pod) -> Option<(&'static str, String)> {
        let offer = &self.handles.runtime.state.borrow().offer;
        support::rejections(pod, offer, &self.handles.settings.allowed_unsafe_sysctls).into_iter().next()
    }

    /// Gathers what a start needs. `Err` holds what to show meanwhile, if anything.
    pub(super) async fn supply(
        &mut self,
        pod: &Pod,
        place: &Place,
        plan: &Plan,
        observed: &Observed,
    ) -> Result<Supplies, Option<String>> {
        let (reason, lack) = match self.gather(pod, place, plan, observed).await {
            Ok(supplies) => {
                self.told = self.setback(&Job::Sandbox).or(self.told.take().filter(|_| self.verdict.is_some()));
                return match self.is_due(&Job::Sandbox) {
                    true => Ok(supplies),
                    false => Err(self.told.clone()),
                };
            }
            Err(hold_up) => self.lack.insert(hold_up).clone(),
        };
        match lack {
            Lack::Fault(why) => {
                self.tell(pod, reason, Some(why.clone()));
                Err(Some(why))
            }
            // Most waits end within moments, and telling of each would double the status writes.
            Lack::Awaited(why) => {
                let long = self
                    .status
                    .start_time
                    .is_some_and(|began| holdfast_store::clock::now().as_second() - began.as_second() >= 2);
                if !long {
                    self.ring_at(Instant::now() + Duration::from_secs(2));
                }
                Err(Some(why).filter(|why| long && !why.is_empty()))
            }
        }
    }

    async fn gather(&mut self, pod: &Pod, place: &Place, plan: &Plan, observed: &Observed) -> Result<Supplies, HoldUp> {
        let handles = self.handles.clone();
        // Volumes are asked for on every pass, which is how their content follows the cluster's.
        let labels = handles.node.labels();
        let (Wishes { mut wants, spots }, handler, claims) = handles.store.read(|objects| {
            (want::wishes(pod, place, &labels, objects), support::handler(pod, objects), dra::needs(pod, objects))
        });
        handles.local_api.iter().for_each(|it| it.extend_bundles(pod, &mut wants));
        let mounted = handles.volumes.demand(&self.uid, Demand::Needs(wants), &self.wake);
        let mut supplies = Supplies { handler: handler.clone().unwrap_or_default(), spots, users: None };
        // From here on, only starts are held up: what runs is never disturbed by what has gone missing.
        if !plan.steps.iter().any(|step| matches!(step, Step::RunSandbox { .. } | Step::Start { .. })) {
            // Should their record have been lost, the claims are still given back at the end.
            for claim in claims.iter().flatten().filter(|_| self.observer.has_runs()) {
                let _ = handles.claims.enter(claim).await;
            }
            return Ok(supplies);
        }
        if let Err(Lack::Fault(why)) = &mounted
            && self.is_due(&Job::Attachments)
        {
            handles.store.refresh_attachments(&self.uid);
            let _ = self.settle::<()>(Job::Attachments, Err(why.clone()));
        }
        mounted.map_err(|lack| ("FailedMount", lack))?;
        handler.map_err(|lack| ("FailedCreatePodSandBox", lack))?;
        claims.and_then(|all| self.prepare_claims(all)).map_err(|lack| ("FailedPrepareDynamicResources", lack))?;
        if !pod.spec.host_network && plan.steps.iter().any(|step| matches!(step, Step::RunSandbox { .. })) {
            handles.network.first_check().await;
            handles.network.check().map_err(|why| ("NetworkNotReady", Lack::Fault(why)))?;
        }
        let paths = self.attempt(Job::HostPaths, async |_| ensure_host_paths(&supplies.spots).await).await;
        paths.map_err(|why| ("FailedMount", Lack::Fault(why)))?;
        let claimed = self.attempt(Job::Supplies, async |it| it.claim_from_host(pod, observed).await).await;
        supplies.users = claimed.map_err(|why| ("FailedAllocation", Lack::Fault(why)))?;
        Ok(supplies)
    }

    /// Until a job that has failed is due again, its last failure stands.
    async fn attempt<T>(&mut self, job: Job, work: impl AsyncFnOnce(&Self) -> Result<T, String>) -> Result<T, String> {
        if let Some(why) = self.setback(&job).filter(|_| !self.is_due(&job)) {
            return Err(why);
        }
        self.note_busy(Topic::Allocation, None);
        let outcome = work(self).await;
        self.settle(job, outcome)
    }

    /// CPUs and memory, devices and user ids.
    async fn claim_from_host(&self, pod: &Pod, observed: &Observed) -> Result<Option<Block>, String> {
        let (devices, requests) = (&self.handles.devices, self.device_requests(pod)?);
        self.claim_place(pod).await?;
        if !requests.is_empty() {
            let runs = |name: &str| observed.runs.iter().any(|it| it.name == name && it.is_live());
            devices.give_up_lost(self.uid.as_str(), &requests, runs).await;
            devices.allocate(self.uid.as_str(), &requests).await?;
        }
        if !pod.has_own_users() {
            return Ok(None);
        }
        let (layout, uid) = (self.handles.layout.clone(), self.uid.clone());
        blocking(move || users::block(&layout, &uid)).await.map(Some)
    }
}
