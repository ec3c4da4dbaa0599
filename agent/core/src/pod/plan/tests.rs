use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::model::PodStatus;
use crate::pod::fixture::{self, exited, pod, sandbox};
use crate::pod::observed::Sandbox;
use crate::pod::simulation::{Fate, any_fate, any_runtime, sample_pod, seeded};

const MOST: Duration = Duration::from_secs(300);

fn observed(sandboxes: Vec<Sandbox>, runs: Vec<Run>) -> Observed {
    Observed::new(sandboxes, runs, &PodStatus::default())
}

fn started(plan: &Plan) -> Vec<(&str, u32)> {
    plan.steps
        .iter()
        .filter_map(|it| if let Step::Start { name, attempt, .. } = it { Some((&**name, *attempt)) } else { None })
        .collect()
}

#[test]
fn the_restart_policy_decides_between_a_restart_and_the_end() {
    let cases = [
        ("Always", 0, None),
        ("OnFailure", 0, Some(Phase::Succeeded)),
        ("OnFailure", 1, None),
        ("Never", 1, Some(Phase::Failed)),
    ];
    for (policy, code, expected) in cases {
        let pod = pod(json!({"restartPolicy": policy}));
        let seen = observed(vec![sandbox(0, true)], vec![fixture::run(&pod, "main", 4, exited(code))]);
        let plan = plan(Some(&pod), Goal::Run, &seen, MOST);
        assert_eq!(outcome(&pod, &seen), expected, "{policy} {code}");
        assert_eq!(started(&plan), if expected.is_none() { vec![("main", 5)] } else { vec![] });
    }
}

#[test]
fn the_back_off_doubles_to_its_cap_and_a_long_run_or_a_reboot_clears_it() {
    let pod = pod(json!({}));
    let wait = |streak, lasted: i64, ago| {
        let mut run =
            Run { streak, started_at: Some(jiff::Timestamp::UNIX_EPOCH), ..fixture::run(&pod, "main", 9, exited(1)) };
        let RunState::Exited(exit) = &mut run.state else { panic!() };
        (exit.finished_at, exit.ago) = (jiff::Timestamp::from_second(lasted).ok(), ago);
        let plan = plan(Some(&pod), Goal::Run, &observed(vec![sandbox(0, true)], vec![run]), MOST);
        plan.back_offs.get("main").map_or(0, |it| it.left.as_secs())
    };
    assert_eq!(
        [0, 1, 2, 3, 6, u32::MAX].map(|streak| wait(streak, 1, Some(Duration::ZERO))),
        [0, 10, 20, 40, 300, 300]
    );
    assert_eq!(wait(2, 1, Some(Duration::from_secs(15))), 5);
    assert_eq!([wait(6, 600, Some(Duration::ZERO)), wait(6, 1, None)], [0, 0]);
}

#[test]
fn a_new_sandbox_runs_every_init_container_again() {
    let pod = sample_pod("Always");
    let runs = ["first", "side", "second", "a"].map(|name| fixture::run(&pod, name, 0, exited(0)));
    let seen = observed(vec![Sandbox { released: true, ..sandbox(0, false) }, sandbox(1, true)], runs.into());
    assert_eq!(started(&plan(Some(&pod), Goal::Run, &seen, MOST)), [("first", 1)]);
}

#[test]
fn sidecars_stop_after_the_containers_that_they_serve() {
    let pod = sample_pod("Always");
    let steps = |state| {
        let runs = vec![fixture::run(&pod, "side", 0, RunState::Running), fixture::run(&pod, "a", 0, state)];
        plan(Some(&pod), Goal::Remove, &observed(vec![sandbox(0, true)], runs), MOST).steps
    };
    assert_eq!(steps(RunState::Running), [Step::Stop("a0".into(), StopCause::PodEnding)]);
    assert_eq!(steps(exited(0)), [Step::Stop("side0".into(), StopCause::PodEnding)]);
}

#[test]
fn a_finished_container_that_the_runtime_has_lost_does_not_run_again() {
    let pod = pod(json!({"restartPolicy": "OnFailure"}));
    let status = json!({"containerStatuses": [{"name": "main", "containerID": "c://1", "state": {"terminated": {"exitCode": 0}}}]});
    let seen = Observed::new(Vec::new(), Vec::new(), &serde_json::from_value(status).unwrap());
    assert_eq!(outcome(&pod, &seen), Some(Phase::Succeeded));
}

proptest! {
    #![proptest_config(seeded())]

    /// The model panics at any step that would do harm, so each case also proves that none is planned.
    #[test]
    fn a_pod_converges_from_any_state_whatever_fails_on_the_way(
        mut runtime in any_runtime(),
        goal in prop::sample::select(vec![Goal::Run, Goal::Run, Goal::Stop, Goal::Remove]),
        troubles in prop::collection::vec((prop::collection::vec(any_fate(), 0..4), 0..24_usize), 0..20),
    ) {
        for (fates, accident) in troubles {
            // The agent may die with only some of a plan carried out.
            for (step, fate) in runtime.plan(goal).steps.iter().zip(fates) {
                runtime.apply(step, fate);
            }
            runtime.suffer(accident);
            if accident % 2 == 0 {
                runtime.wait();
            }
        }
        for _ in 0..20 {
            let plan = runtime.plan(goal);
            prop_assert!(!plan.release || runtime.held.is_still());
            plan.steps.iter().for_each(|step| runtime.apply(step, Fate::Succeeds));
            runtime.wait();
        }
        let plan = runtime.plan(goal);
        let pod = &runtime.pod;
        let held = &runtime.held;
        prop_assert_eq!(&plan.steps, &[]);
        if goal == Goal::Remove {
            prop_assert_eq!(held, &Observed::default());
        } else if goal == Goal::Stop || outcome(pod, held).is_some() {
            prop_assert!(plan.release && held.is_still());
        } else {
            prop_assert_eq!(held.sandboxes.iter().filter(|it| it.ready).count(), 1);
            for name in ["side", "a", "b"] {
                let last = held.latest(name).unwrap();
                let container = pod.container(name).unwrap();
                let runs = last.is_ready(container) && held.is_current(last) && !last.is_outdated(container);
                let done = match pod.spec.restart_policy {
                    RestartPolicy::Always => false,
                    policy => name != "side" && last.exit().is_some_and(|it| it.code == 0 || policy == RestartPolicy::Never),
                };
                prop_assert!(runs || done, "{name}: {last:?}");
                prop_assert!(held.runs.iter().filter(|it| it.name == name).count() <= 2);
            }
        }
    }
}

#[test]
fn a_sidecar_does_not_restart_while_the_last_container_is_stopped_for_good() {
    use crate::pod::fixture;
    for (policy, restarted) in [("Never", false), ("OnFailure", true)] {
        let sidecar = serde_json::json!({"name": "side", "image": "app:1", "restartPolicy": "Always"});
        let pod = fixture::pod(serde_json::json!({"restartPolicy": policy, "initContainers": [sidecar]}));
        let mut main = fixture::run(&pod, "main", 0, RunState::Running);
        main.health.failed = Some(Failure::LivenessProbe);
        let runs = vec![main, fixture::run(&pod, "side", 0, fixture::exited(1))];
        let observed = Observed::new(vec![fixture::sandbox(0, true)], runs, &Default::default());
        let steps = plan(Some(&pod), Goal::Run, &observed, Duration::from_secs(300)).steps;
        assert_eq!(steps.iter().any(|it| matches!(it, Step::Start { .. })), restarted, "{policy}");
    }
}

fn rule(action: &str, operator: &str, code: i32) -> serde_json::Value {
    json!({"action": action, "exitCodes": {"operator": operator, "values": [code]}})
}

#[test]
fn a_containers_first_rule_that_fits_comes_before_its_own_policy_and_that_before_the_pods() {
    let cases = [
        ("Never", "Never", json!([rule("Restart", "In", 42)]), 42, None),
        ("Always", "Never", json!([rule("Restart", "In", 42)]), 1, Some(Phase::Failed)),
        ("Never", "Never", json!([rule("Restart", "NotIn", 42)]), 0, None),
        ("Never", "Never", json!([rule("Restart", "NotIn", 42)]), 42, Some(Phase::Failed)),
        ("Always", "OnFailure", json!([]), 0, Some(Phase::Succeeded)),
        ("Never", "Always", json!([]), 0, None),
    ];
    for (policy, own, rules, code, expected) in cases {
        let main = json!({"name": "main", "image": "app:1", "restartPolicy": own, "restartPolicyRules": rules});
        let pod = pod(json!({"restartPolicy": policy, "containers": [main]}));
        let seen = observed(vec![sandbox(0, true)], vec![fixture::run(&pod, "main", 0, exited(code))]);
        assert_eq!(outcome(&pod, &seen), expected, "{policy} {own} {code}");
        assert_eq!(started(&plan(Some(&pod), Goal::Run, &seen, MOST)).len(), usize::from(expected.is_none()));
    }
}

#[test]
fn a_rule_that_restarts_all_stops_the_rest_and_runs_each_once_more_from_the_first() {
    let rules = json!([rule("RestartAllContainers", "NotIn", 0)]);
    let named =
        |name: &str| json!({"name": name, "image": "app:1", "restartPolicy": "Never", "restartPolicyRules": rules});
    let containers = ["a", "b", "done"].map(named);
    let pod = pod(json!({"restartPolicy": "Never", "initContainers": [named("first")], "containers": containers}));
    let run = |name, round, state| Run { round: Some(round), ..fixture::run(&pod, name, round, state) };
    let next = |runs: &[Run]| {
        let seen = observed(vec![sandbox(0, true)], runs.to_vec());
        assert_eq!(outcome(&pod, &seen), None);
        plan(Some(&pod), Goal::Run, &seen, MOST)
    };
    let mut runs = vec![
        run("b", 0, RunState::Running),
        run("first", 0, exited(0)),
        run("a", 0, exited(3)),
        run("done", 0, exited(0)),
    ];
    assert_eq!(next(&runs).steps, [Step::Stop("b0".into(), StopCause::NewRound)]);
    // Its own rule fits this exit too, which must not count as another round.
    runs[0].state = exited(137);
    assert_eq!((started(&next(&runs)), next(&runs).round.number), (vec![("first", 1)], 1));
    runs.push(run("first", 1, RunState::Running));
    assert_eq!(next(&runs).steps, []);
    runs[4].state = exited(0);
    assert_eq!((started(&next(&runs)), next(&runs).round.number), (vec![("a", 1), ("b", 1), ("done", 1)], 1));
    runs.extend(["a", "b", "done"].map(|name| run(name, 1, exited(0))));
    assert_eq!(outcome(&pod, &observed(vec![sandbox(0, true)], runs)), Some(Phase::Succeeded));
}
