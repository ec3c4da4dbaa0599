//! `holdfast hold`: defers changes from the cluster to running pods until a deadline.

use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::events::Events;
use holdfast_apiserver::events::Subject;
use holdfast_core::hold::Term;
use holdfast_core::model::{Phase, Pod, PodUid};
use holdfast_host::machine::boot_id;
use holdfast_host::task::{Complaint, changed};
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use holdfast_store::Store;
use holdfast_store::clock::{self, uptime};
use jiff::Timestamp;
use tokio::sync::{Mutex, watch};

use crate::Error;

/// The end that is shown follows the clock only when it is this far out, so that the Node is seldom written.
const DRIFT: Duration = Duration::from_secs(60);

/// The hold that is in force, if any.
pub struct Hold {
    pub node: Arc<NodeState>,
    pub events: Events,
    pub store: Arc<Store>,
    pub pods: Arc<PodRegistry>,
    is_clustered: bool,
    /// With the time at which it is likely to end, for people to read.
    state: watch::Sender<Option<(Term, Timestamp)>>,
    /// Held across each change.
    turn: Mutex<()>,
}

impl Hold {
    pub fn new(
        node: Arc<NodeState>,
        is_clustered: bool,
        events: Events,
        store: Arc<Store>,
        pods: Arc<PodRegistry>,
    ) -> Self {
        Self { node, events, store, pods, is_clustered, state: watch::Sender::default(), turn: Mutex::default() }
    }

    pub fn current(&self) -> Option<(Term, Timestamp)> {
        self.state.borrow().clone()
    }
}

pub fn start(hold: &Arc<Hold>) {
    if let Some(term) = hold.store.stored_term().filter(|_| hold.is_clustered) {
        note(hold, term);
    }
    tokio::spawn(run(hold.clone()));
}

/// Begins a hold, or gives the present one a new term. Returns once a power cut would keep it.
pub async fn begin(hold: &Hold, length: Duration, reason: &str) -> Result<(), Error> {
    if !hold.is_clustered {
        return Err(Error::NothingToHold);
    }
    let _turn = hold.turn.lock().await;
    let earlier = hold.current();
    let reason = earlier.as_ref().filter(|_| reason.is_empty()).map_or(reason, |(term, _)| &term.reason);
    let term = Term::new(length, reason, boot_id(), uptime())?;
    hold.state.send_replace(None);
    note(hold, term);
    let message = format!("Changes to running pods are deferred for {}s. {reason}", length.as_secs());
    hold.events.normal(Subject::node(&hold.node.name), "ChangesHeld", message.trim_end());
    let kept = follow_pods(hold).await.and(hold.store.disk.flush_only(&hold.store.hold_records()).await);
    kept.map_err(Error::HoldNotStored)
}

pub async fn release(hold: &Hold) {
    let _turn = hold.turn.lock().await;
    end(hold, "The hold was released").await;
}

async fn end(hold: &Hold, why: &str) {
    if hold.state.send_replace(None).is_none() && !hold.store.is_term_unknown() {
        return;
    }
    hold.store.store_term(None);
    let pods: Vec<PodUid> = hold.store.roster.borrow().held.keys().cloned().collect();
    hold.store.release_pods(&pods).await;
    hold.events.normal(Subject::node(&hold.node.name), "ChangesReleased", why);
    hold.node.outdated.notify_one();
    // A critical pod may have waited to take a held one's room.
    hold.pods.changes.send_replace(());
}

/// Writes down what is left of the term.
fn note(hold: &Hold, term: Term) {
    let term = term.at(boot_id(), uptime());
    let now = clock::now();
    let until = now.saturating_add(term.left(uptime())).unwrap_or(now);
    let shown = hold.current().map(|(_, it)| it).filter(|it| it.duration_since(until).unsigned_abs() < DRIFT);
    hold.store.store_term(Some(&term));
    hold.state.send_replace(Some((term, shown.unwrap_or(until))));
    if shown.is_none() {
        hold.node.outdated.notify_one();
    }
}

/// A pod that has yet to start may need the very change that the cluster brings, and one that has ended loses nothing.
async fn follow_pods(hold: &Hold) -> Result<(), holdfast_store::Error> {
    let views = hold.pods.all();
    let roster = hold.store.roster.borrow().clone();
    let view = |pod: &Pod| views.iter().find(|it| it.pod.uid() == pod.uid());
    let runs = |pod: &Pod| match view(pod) {
        Some(view) => view.status.phase == Phase::Running && !view.leaving,
        None => pod.status.phase == Phase::Running,
    };
    let ended = roster.held.values().filter(|pod| view(pod).is_some_and(|it| it.status.phase.is_terminal()));
    let ended: Vec<PodUid> = ended.map(|it| it.uid().clone()).collect();
    if !ended.is_empty() {
        hold.store.release_pods(&ended).await;
    }
    let mut outcome = Ok(());
    for pod in roster.api.values().filter(|it| it.mirror_of().is_none() && !roster.is_held_name(it) && runs(it)) {
        outcome = outcome.and(hold.store.hold_pod(pod.uid()).await);
    }
    outcome
}

/// Returns how long there is nothing to do.
async fn tend(hold: &Hold, complaint: &mut Complaint) -> Option<Duration> {
    let _turn = hold.turn.lock().await;
    let (term, _) = hold.current()?;
    if term.left(uptime()).is_zero() {
        end(hold, "The hold's time is up").await;
        return None;
    }
    if term.next_note(uptime()).is_zero() {
        note(hold, term);
    }
    if let Err(why) = follow_pods(hold).await {
        complaint.raise(format!("cannot hold every pod: {why}"));
    }
    Some(hold.current()?.0.next_note(uptime()))
}

async fn run(hold: Arc<Hold>) {
    let mut state = hold.state.subscribe();
    let mut activity = hold.pods.activity.subscribe();
    let mut complaint = Complaint::default();
    loop {
        let Some(pause) = Box::pin(tend(&hold, &mut complaint)).await else {
            changed(&mut state).await;
            continue;
        };
        tokio::select! {
            () = changed(&mut state) => {}
            () = changed(&mut activity) => {}
            () = tokio::time::sleep(pause) => {}
        }
    }
}
