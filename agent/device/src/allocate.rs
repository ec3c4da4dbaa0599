//! Giving a pod its devices.

use std::sync::Arc;

use holdfast_core::blocker::Blocker;
use holdfast_core::device::{self, Assignment, Inventory, Offer, Request};
use tokio::task::spawn_blocking;

use super::Devices;
use super::ledger::{Ledger, Reserved, State};

/// How often a plugin is asked for its preference while other pods keep taking what it prefers.
const PREFERENCE_TRIES: usize = 3;

impl Devices {
    /// Meets all of a pod's requests, given in container order, or none. The assignments are on disk
    /// when this returns, and calling again changes nothing. The error says what the pod waits for.
    /// Cancel-safe.
    pub async fn allocate(&self, pod_uid: &str, requests: &[Request]) -> Result<(), Blocker> {
        let reservation = Reservation::open(&self.ledger, pod_uid)?;
        let mut new = Vec::new();
        while let Some(assignment) = reservation.extend(requests).await? {
            new.push(assignment);
        }
        // Devices are set up again after a reboot, and their paths may differ. Where the boot is not
        // known, a container may be using them, so that is left to `grant`.
        self.renew(|one| one.pod == pod_uid && one.boot.is_some()).await?;
        if new.is_empty() {
            return Ok(());
        }
        for assignment in &mut new {
            let plugin = self.ledger.state().plugin(&assignment.resource)?;
            assignment.answer = plugin.allocate(assignment.ids()).await?;
        }
        // The reservation moves along, to last until the write ends even if this call is cancelled.
        holdfast_host::task::urgent(move || reservation.commit(new)).await
    }

    /// Comes before [`Self::allocate`], which then gives other devices in place of those that have gone.
    pub async fn give_up_lost(&self, pod_uid: &str, requests: &[Request], runs: impl Fn(&str) -> bool) {
        let lost = {
            let state = self.ledger.state();
            device::replaceable(pod_uid, requests, &state.held(|pod| pod != pod_uid), |it| state.inventory(it), runs)
        };
        for Assignment { container, resource, .. } in &lost {
            tracing::warn!("pod {pod_uid}: container {container:?} has lost a device of {resource}, and gets another");
        }
        if !lost.is_empty() {
            let ledger = self.ledger.clone();
            let _ = spawn_blocking(move || ledger.save(|all| all.retain(|it| !lost.contains(it)))).await;
        }
    }

    /// Calls Allocate again for those of the `chosen` assignments that were not answered in this boot.
    pub(super) async fn renew(&self, chosen: impl Fn(&Assignment) -> bool) -> Result<(), Blocker> {
        let boot = Some(self.ledger.boot.clone());
        let is_stale = |one: &&Assignment| one.boot != boot && chosen(one);
        let stale: Vec<_> = self.ledger.state().assignments.iter().filter(is_stale).cloned().collect();
        for old in stale {
            let plugin = self.ledger.state().plugin(&old.resource)?;
            let new = Assignment { answer: plugin.allocate(old.ids()).await?, boot: boot.clone(), ..old.clone() };
            let ledger = self.ledger.clone();
            let replace = move |all: &mut Vec<Assignment>| {
                if let Some(slot) = all.iter_mut().find(|one| **one == old) {
                    *slot = new;
                }
            };
            let _ = spawn_blocking(move || ledger.save(replace)).await;
        }
        Ok(())
    }
}

/// Keeps devices from other pods until it is dropped.
struct Reservation {
    ledger: Arc<Ledger>,
    pod: String,
}

impl Reservation {
    fn open(ledger: &Arc<Ledger>, pod: &str) -> Result<Self, Blocker> {
        let mut state = ledger.state();
        if state.reserved.contains_key(pod) {
            return Err(Blocker::failed("waiting for an earlier attempt to assign the pod's devices"));
        }
        state.reserved.insert(pod.to_owned(), Reserved::default());
        Ok(Self { ledger: ledger.clone(), pod: pod.to_owned() })
    }

    /// Reserves devices for the next request that has none.
    async fn extend(&self, requests: &[Request]) -> Result<Option<Assignment>, Blocker> {
        let mut preference: Option<(Offer, Vec<String>)> = None;
        let mut tries = 0;
        loop {
            let (plugin, offer) = {
                let mut state = self.ledger.state();
                let held = state.held(|pod| pod != self.pod);
                let Some((request, offer)) = device::next(&self.pod, requests, &held, |name| state.inventory(name))?
                else {
                    return Ok(None);
                };
                let mut earmarks = state.earmarks.get(&self.pod).into_iter().flatten();
                let offer = match earmarks
                    .find(|it| it.assignment.serves(&self.pod, request))
                    .zip(state.inventory(&request.resource))
                {
                    Some((earmark, inventory)) => offer.near(&earmark.nodes, inventory),
                    None => offer,
                };
                if let Some((asked, preferred)) = &preference
                    && (*asked == offer || tries == PREFERENCE_TRIES)
                {
                    return Ok(Some(self.take(&mut state, request, &offer, preferred)));
                }
                (state.plugin(&request.resource)?, offer)
            };
            let preferred = plugin.preferred(&offer).await?;
            preference = Some((offer, preferred));
            tries += 1;
        }
    }

    fn take(&self, state: &mut State, request: &Request, offer: &Offer, preferred: &[String]) -> Assignment {
        let chosen = request.met_by(
            &self.pod,
            offer.choose(preferred),
            state.inventory(&request.resource).unwrap_or(&Inventory::new()),
        );
        let assignment = Assignment { boot: Some(self.ledger.boot.clone()), ..chosen };
        state.reserved.entry(self.pod.clone()).and_modify(|reserved| reserved.assignments.push(assignment.clone()));
        assignment
    }

    fn commit(self, new: Vec<Assignment>) -> Result<(), Blocker> {
        self.ledger.commit(&self.pod, new)
    }
}

impl Drop for Reservation {
    // Announces nothing: that would wake the pod that just failed, into failing again without pause.
    fn drop(&mut self) {
        self.ledger.state().reserved.remove(&self.pod);
    }
}
