//! Restarting all of a pod's containers in place, when a rule of one says so.
//!
//! Each run carries the number of its round. An exit that asks for the restart begins the next round, and every run of an
//! earlier one is then stopped and replaced, init containers first. The runtime holds all that this needs, so a crash of the
//! agent at any moment neither repeats a round nor drops one.

use super::observed::{Observed, Run};
use crate::model::{Container, Pod, RestartAction};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Round {
    pub number: u32,
    /// Nothing has started in it yet.
    pub is_new: bool,
}

fn members(pod: &Pod) -> impl Iterator<Item = &Container> {
    pod.spec.init_containers.iter().chain(&pod.spec.containers)
}

/// Whether some exit could restart all of the pod's containers.
pub fn is_possible(pod: &Pod) -> bool {
    let mut rules = members(pod).flat_map(|it| &it.restart_policy_rules);
    rules.any(|it| it.action == Some(RestartAction::RestartAllContainers))
}

/// Whether this run ended in a way that restarts them all.
pub fn is_trigger(container: &Container, run: &Run) -> bool {
    run.exit().and_then(|it| container.action_on(it.code)) == Some(RestartAction::RestartAllContainers)
}

impl Round {
    pub fn of(pod: &Pod, observed: &Observed) -> Self {
        let latest = || members(pod).filter_map(|it| Some((it, observed.latest(&it.name)?)));
        let last = Self { number: latest().filter_map(|(_, run)| run.round).max().unwrap_or(0), is_new: false };
        match latest().any(|(container, run)| !last.replaces(run) && is_trigger(container, run)) {
            true => Self { number: last.number.saturating_add(1), is_new: true },
            false => last,
        }
    }

    /// Whether this run of an init or app container is from an earlier round.
    pub fn replaces(self, run: &Run) -> bool {
        self.is_new || run.round.is_some_and(|it| it < self.number)
    }
}
