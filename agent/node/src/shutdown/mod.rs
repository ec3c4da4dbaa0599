//! Delays the host's shutdown, and ends pods in the order of their priority meanwhile.

mod drain;
mod logind;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::Api;
use holdfast_apiserver::events::Events;
use holdfast_apiserver::events::Subject;
use holdfast_core::settings::Settings;
use holdfast_core::shutdown::whole_period;
use holdfast_host::dbus::{Descriptor, Error};
use holdfast_host::task::{Complaint, Retry, publish};
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use holdfast_store::Store;
use holdfast_volume::Volumes;

use self::logind::Logind;

/// The other parts that this one uses.
pub struct Handles {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    /// `None` when standalone.
    pub api: Option<Api>,
    pub events: Events,
    pub store: Arc<Store>,
    pub pods: Arc<PodRegistry>,
    pub volumes: Arc<Volumes>,
}

/// With no grace period set there is no task and no connection.
pub fn start(handles: &Arc<Handles>) {
    if !handles.settings.shutdown.is_empty() {
        tokio::spawn(run(handles.clone()));
    }
}

async fn run(handles: Arc<Handles>) {
    let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(60));
    let mut complaint = Complaint::default();
    // The lock is good for as long as it is open, so it outlives a connection.
    let mut lock = None;
    loop {
        let Err(error) = follow(&handles, &mut lock, &mut retry).await;
        // The bus goes away in the course of every shutdown.
        if !*handles.node.shutting_down.borrow() {
            complaint.raise(format!("pods get no time to stop at a shutdown until logind answers: {error}"));
        }
        retry.pause().await;
    }
}

async fn follow(handles: &Handles, lock: &mut Option<Descriptor>, retry: &mut Retry) -> Result<Infallible, Error> {
    let mut logind = Logind::connect().await?;
    let period = whole_period(&handles.settings.shutdown);
    let mut asked = false;
    loop {
        let going_down = logind.is_shutting_down().await?;
        if publish(&handles.node.shutting_down, going_down) {
            let news = if going_down { "The node is shutting down" } else { "The shutdown was called off" };
            handles.events.normal(Subject::node(&handles.node.name), "Shutdown", news);
            if going_down {
                drain::drain(handles).await;
                *lock = None;
            }
        }
        if !going_down && lock.is_none() {
            *lock = Some(logind.inhibit().await?);
            tracing::info!("a shutdown will wait up to {period:?} for pods");
        }
        // A shorter delay is better than none, so the lock is kept whatever comes of this.
        if !going_down
            && !std::mem::replace(&mut asked, true)
            && let Err(error) = logind.allow(period).await
        {
            tracing::warn!("logind will not delay a shutdown for the whole {period:?}: {error}");
        }
        retry.reset();
        logind.news().await?;
    }
}
