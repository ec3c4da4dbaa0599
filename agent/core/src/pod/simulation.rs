//! A model of a runtime, for property tests. It refuses, by a panic, every step that would do harm.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use super::fixture::{exited, pod, run, sandbox};
use super::observed::{Observed, RunState, Sandbox};
use super::plan::{self, Goal, Plan, Step};
use crate::model::{Pod, PodStatus};

pub const NAMES: [&str; 5] = ["first", "side", "second", "a", "b"];

/// The same cases on every run.
pub fn seeded() -> Config {
    Config { cases: 512, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

/// What becomes of one call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Succeeds,
    Fails,
    /// It does its work, and the caller hears of a failure.
    TimesOut,
    /// It stops part of the way.
    HalfDone,
}

pub fn any_fate() -> impl Strategy<Value = Fate> {
    prop_oneof![3 => Just(Fate::Succeeds), 1 => Just(Fate::Fails), 1 => Just(Fate::TimesOut), 1 => Just(Fate::HalfDone)]
}

#[derive(Clone, Debug)]
pub struct Runtime {
    pub pod: Pod,
    pub held: Observed,
}

pub fn sample_pod(policy: &str) -> Pod {
    let container = |name: &str| json!({"name": name, "image": "app:1"});
    let sidecar = json!({"name": "side", "image": "app:1", "restartPolicy": "Always"});
    let inits = [container("first"), sidecar, container("second")];
    pod(json!({"restartPolicy": policy, "initContainers": inits, "containers": [container("a"), container("b")]}))
}

/// Any mix of sandboxes and runs, including ones that no correct agent would leave.
pub fn any_runtime() -> impl Strategy<Value = Runtime> {
    let state =
        prop::sample::select(vec![RunState::Created, RunState::Running, RunState::Unknown, exited(0), exited(1)]);
    let name = prop::sample::select([&NAMES[..], &["stranger"]].concat());
    let runs = prop::collection::vec((name, 0..3_u32, state, 0..4_u32, prop::bool::weighted(0.1)), 0..8);
    let policy = prop::sample::select(vec!["Always", "OnFailure", "Never"]);
    (policy, prop::collection::vec(any::<bool>(), 0..4), runs).prop_map(|(policy, sandboxes, runs)| {
        let pod = sample_pod(policy);
        let count = sandboxes.len() as u32;
        let sandboxes = (0..).zip(sandboxes).map(|(attempt, ready)| sandbox(attempt, ready)).collect();
        let runs = (0..).zip(runs).filter(|_| count > 0).map(|(attempt, (name, place, state, streak, outdated))| {
            let mut it = run(&pod, name, attempt, state);
            (it.sandbox, it.streak) = (Some(sandbox(place % count, true).id), streak);
            it.hash = if outdated { Some("old".into()) } else { it.hash };
            it
        });
        Runtime { held: Observed::new(sandboxes, runs.collect(), &PodStatus::default()), pod }
    })
}

impl Runtime {
    pub fn plan(&self, goal: Goal) -> Plan {
        plan::plan(Some(&self.pod), goal, &self.held, Duration::from_secs(300))
    }

    pub fn apply(&mut self, step: &Step, fate: Fate) {
        self.refuse_harm(step);
        let Observed { sandboxes, runs } = &mut self.held;
        match step {
            _ if fate == Fate::Fails => {}
            Step::RunSandbox { attempt } => sandboxes.insert(0, sandbox(*attempt, fate != Fate::HalfDone)),
            Step::StopSandbox(id) => sandboxes.iter_mut().filter(|it| it.id == *id).for_each(|it| {
                (it.ready, it.released) = (false, fate == Fate::Succeeds);
            }),
            Step::RemoveSandbox(id) => sandboxes.retain(|it| it.id != *id),
            Step::Start { name, attempt, streak, sandbox } => {
                let state = if fate == Fate::HalfDone { RunState::Created } else { RunState::Running };
                let mut it = run(&self.pod, name, *attempt, state);
                (it.sandbox, it.streak) = (Some(sandbox.clone()), *streak);
                runs.push(it);
                runs.sort_by_key(|it| std::cmp::Reverse(it.attempt));
            }
            Step::Stop(id, _) => runs.iter_mut().filter(|it| it.id == *id).for_each(|it| it.state = exited(137)),
            Step::Remove(id) => runs.retain(|it| it.id != *id),
        }
    }

    fn refuse_harm(&self, step: &Step) {
        let Observed { sandboxes, runs } = &self.held;
        let live = || runs.iter().filter(|it| it.is_live());
        match step {
            Step::RunSandbox { attempt } => {
                assert!(sandboxes.iter().all(|it| it.released && it.attempt < *attempt), "two sandboxes at once");
                assert_eq!(live().count(), 0, "a new sandbox beside a running container");
            }
            Step::StopSandbox(id) => assert!(live().all(|it| it.sandbox.as_ref() != Some(id)), "killed with no grace"),
            Step::RemoveSandbox(id) => {
                assert!(sandboxes.iter().any(|it| it.id == *id && it.released), "address leaked")
            }
            Step::Remove(id) => assert!(live().all(|it| it.id != *id), "removed while running"),
            Step::Stop(..) => {}
            Step::Start { name, attempt, sandbox, .. } => {
                assert!(live().all(|it| it.name != *name), "{name} would run twice");
                assert!(runs.iter().all(|it| it.name != *name || it.attempt < *attempt), "{name} reuses an attempt");
                let here = |name: &str| {
                    runs.iter()
                        .find(|it| it.name == name && it.state != RunState::Created)
                        .filter(|it| it.sandbox.as_ref() == Some(sandbox))
                };
                let turn = NAMES.iter().position(|it| it == name).unwrap().min(3);
                let began = NAMES[turn..].iter().any(|later| here(later).is_some());
                let done = |earlier: &str| {
                    here(earlier).is_some_and(|it| {
                        if earlier == "side" { it.is_live() } else { it.exit().is_some_and(|it| it.code == 0) }
                    })
                };
                assert!(began || turn == 0 || done(NAMES[turn - 1]), "{name} starts before its turn");
            }
        }
    }

    /// Time passes: init containers finish, and every back-off runs out.
    pub fn wait(&mut self) {
        for it in &mut self.held.runs {
            if it.state == RunState::Running && matches!(it.name.as_str(), "first" | "second") {
                it.state = exited(0);
            }
            if let RunState::Exited(exit) = &mut it.state {
                exit.ago = Some(Duration::from_secs(300));
            }
        }
    }

    /// One of: nothing, a crash, a failed probe, a dead sandbox, and the agent forgetting all that it knew.
    pub fn suffer(&mut self, accident: usize) {
        let Observed { sandboxes, runs } = &mut self.held;
        let victim = runs.iter_mut().filter(|it| it.is_live()).nth(accident / 8 % 3);
        match (accident % 8, victim) {
            (0, Some(it)) => it.state = exited(1),
            (1, Some(it)) => it.health.failed = Some(super::probe::Failure::LivenessProbe),
            (2, _) => sandboxes.iter_mut().for_each(|it| it.ready = false),
            (3, _) => {
                sandboxes.iter_mut().for_each(|it: &mut Sandbox| it.released = false);
                runs.iter_mut().for_each(|it| it.health = Default::default());
            }
            _ => {}
        }
    }
}
