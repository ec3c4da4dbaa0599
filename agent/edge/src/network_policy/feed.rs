//! Follows what the node's pods' policies depend on, and keeps each answer on disk.

use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::Error;
use holdfast_apiserver::watch::{Change, follow_patiently};
use holdfast_core::edge::network_policy::known::{Facts, Known, Query};
use holdfast_host::task::lock;
use holdfast_store::disk::{Disk, Shelf};
use http::StatusCode;

use super::Enforcer;

/// Why a query has no answer, or no news.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Trouble {
    #[error("the uplink is down")]
    Offline,
    #[error("this node lacks a right or a definition for NetworkPolicy: {0}. Run: kubectl apply -k deploy")]
    NotDeployed(String),
    #[error("the API server refuses: {0}")]
    Refused(String),
}

impl From<&Error> for Trouble {
    fn from(error: &Error) -> Self {
        match error {
            Error::Unreachable(_) => Self::Offline,
            Error::Refused(StatusCode::FORBIDDEN | StatusCode::NOT_FOUND, why) => Self::NotDeployed(why.clone()),
            Error::Refused(_, why) => Self::Refused(why.clone()),
        }
    }
}

pub fn stored(disk: &Disk) -> Known {
    Known(disk.load::<(Query, Facts)>(Shelf::NetworkPolicy).collect())
}

pub fn store(disk: &Disk, query: &Query, facts: Option<&Facts>) {
    disk.set(Shelf::NetworkPolicy, &query.path(), facts.map(|it| (query, it)).as_ref());
}

pub async fn run(enforcer: Arc<Enforcer>, query: Query) {
    let on = |change| {
        let mut state = lock(&enforcer.state);
        if let Change::Failed(error) = &change {
            if state.troubles.insert(query.clone(), error.into()) != Some(error.into()) {
                enforcer.ask();
            }
            return;
        }
        let mut is_news = state.troubles.remove(&query).is_some() | !state.known.0.contains_key(&query);
        let facts = state.known.0.entry(query.clone()).or_default();
        is_news |= match change {
            Change::Listed(all) => std::mem::replace(facts, Facts::from_iter(all)) != *facts,
            Change::Put((name, fact)) => facts.insert(name, fact.clone()) != Some(fact),
            Change::Deleted((name, _)) => facts.remove(&name).is_some(),
            Change::Failed(_) => false,
        };
        if is_news {
            enforcer.is_on().then(|| store(&enforcer.handles.store.disk, &query, Some(facts)));
            enforcer.ask();
        }
    };
    // A node that enforces nothing may never be given the role.
    let longest = Duration::from_secs(if enforcer.is_on() { 15 } else { 3600 });
    let watched = (&*query.path(), &*query.fields(&enforcer.handles.node.name));
    follow_patiently(&enforcer.api, watched, longest, |it| query.read(&it), on).await;
}
