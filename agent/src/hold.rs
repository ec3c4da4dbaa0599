//! Keeps a hold for its term: takes in each pod that comes to run, and lets all go at the end.

use std::sync::Arc;
use std::time::Duration;

use holdfast_core::hold::Term;
use holdfast_core::model::{Phase, Pod, PodUid};
use jiff::Timestamp;
use tokio::sync::{Mutex, watch};

use crate::agent::Agent;
use crate::api::events::Subject;
use crate::clock::{self, uptime};
use crate::node::machine::boot_id;
use crate::task::{Complaint, changed};

/// The end that is shown follows the clock only when it is this far out, so that the Node is seldom written.
const DRIFT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Hold {
    /// With the time at which it is likely to end, for people to read.
    state: watch::Sender<Option<(Term, Timestamp)>>,
    /// Held across each change.
    turn: Mutex<()>,
}

impl Hold {
    pub fn current(&self) -> Option<(Term, Timestamp)> {
        self.state.borrow().clone()
    }
}

pub fn start(agent: &Arc<Agent>) {
    if let Some(term) = agent.store.stored_term().filter(|_| agent.api.is_some()) {
        note(agent, term);
    }
    tokio::spawn(keep(agent.clone()));
}

/// Begins a hold, or gives the present one a new term. Returns once a power cut would keep it.
pub async fn begin(agent: &Agent, length: Duration, reason: &str) -> Result<(), String> {
    if agent.api.is_none() {
        return Err("this node has no cluster, so there is nothing to hold".into());
    }
    let (_turn, earlier) = (agent.hold.turn.lock().await, agent.hold.current());
    let reason = earlier.as_ref().filter(|_| reason.is_empty()).map_or(reason, |(term, _)| &term.reason);
    let term = Term::new(length, reason, boot_id(), uptime())?;
    agent.hold.state.send_replace(None);
    note(agent, term);
    let message = format!("Changes to running pods are deferred for {}s. {reason}", length.as_secs());
    agent.events.normal(Subject::node(&agent.name), "ChangesHeld", message.trim_end());
    let kept = follow_pods(agent).await.and(agent.store.disk.flush_only(&agent.store.hold_records()).await);
    kept.map_err(|why| format!("the hold is in force, but may not outlast the agent: {why}"))
}

pub async fn release(agent: &Agent) {
    let _turn = agent.hold.turn.lock().await;
    end(agent, "The hold was released").await;
}

async fn end(agent: &Agent, why: &str) {
    if agent.hold.state.send_replace(None).is_none() && !agent.store.is_term_unknown() {
        return;
    }
    agent.store.keep_term(None);
    let pods: Vec<PodUid> = agent.store.roster.borrow().held.keys().cloned().collect();
    agent.store.release_pods(&pods).await;
    agent.events.normal(Subject::node(&agent.name), "ChangesReleased", why);
    agent.node_news.notify_one();
    // A critical pod may have waited to take a held one's room.
    agent.board.changes.send_replace(());
}

/// Writes down what is left of the term.
fn note(agent: &Agent, term: Term) {
    let (term, now) = (term.at(boot_id(), uptime()), clock::now());
    let until = now.saturating_add(term.left(uptime())).unwrap_or(now);
    let shown = agent.hold.current().map(|(_, it)| it).filter(|it| it.duration_since(until).unsigned_abs() < DRIFT);
    agent.store.keep_term(Some(&term));
    agent.hold.state.send_replace(Some((term, shown.unwrap_or(until))));
    if shown.is_none() {
        agent.node_news.notify_one();
    }
}

/// A pod that has yet to start may need the very change that the cluster brings, and one that has ended loses nothing.
async fn follow_pods(agent: &Agent) -> Result<(), String> {
    let (posts, roster) = (agent.board.all(), agent.store.roster.borrow().clone());
    let post = |pod: &Pod| posts.iter().find(|it| it.pod.uid() == pod.uid());
    let runs = |pod: &Pod| match post(pod) {
        Some(post) => post.status.phase == Phase::Running && !post.leaving,
        None => pod.status.phase == Phase::Running,
    };
    let ended = roster.held.values().filter(|pod| post(pod).is_some_and(|it| it.status.phase.is_terminal()));
    let ended: Vec<PodUid> = ended.map(|it| it.uid().clone()).collect();
    if !ended.is_empty() {
        agent.store.release_pods(&ended).await;
    }
    let mut outcome = Ok(());
    for pod in roster.api.values().filter(|it| it.mirror_of().is_none() && !roster.is_held_name(it) && runs(it)) {
        outcome = outcome.and(agent.store.hold_pod(pod.uid()).await);
    }
    outcome
}

/// Returns how long there is nothing to do.
async fn tend(agent: &Agent, complaint: &mut Complaint) -> Option<Duration> {
    let _turn = agent.hold.turn.lock().await;
    let (term, _) = agent.hold.current()?;
    if term.left(uptime()).is_zero() {
        end(agent, "The hold's time is up").await;
        return None;
    }
    if term.next_note(uptime()).is_zero() {
        note(agent, term);
    }
    if let Err(why) = follow_pods(agent).await {
        complaint.raise(format!("cannot hold every pod: {why}"));
    }
    Some(agent.hold.current()?.0.next_note(uptime()))
}

async fn keep(agent: Arc<Agent>) {
    let (mut state, mut activity) = (agent.hold.state.subscribe(), agent.board.activity.subscribe());
    let mut complaint = Complaint::default();
    loop {
        let Some(pause) = Box::pin(tend(&agent, &mut complaint)).await else {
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
