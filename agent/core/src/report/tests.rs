use std::collections::BTreeMap;

use holdfast_formats::invalid;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::status::{Certificate, Health, Status};
use super::why::{Case, Surroundings, Why, explain};
use super::worklog::{Pass, Worklog};
use super::*;
use crate::blocker::{Flaw, Ground, HoldUp, Shortfall, Stage, Symptom};
use crate::model::{Key, Objects, Pod, PodStatus};
use crate::pod::fixture::{exited, name, objects, pod, run, sandbox};
use crate::pod::observed::{Exit, Observed, Run, RunState};
use crate::pod::plan::{Goal, plan};

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// One pod, whose passes are planned by the real planner.
struct Life(Pod, Worklog);

impl Life {
    fn new() -> Self {
        Self(pod(json!({})), Worklog::open(at(0)))
    }

    fn run(&self, attempt: u32, started: i64, state: RunState) -> Run {
        Run { started_at: Some(at(started)), streak: attempt, ..run(&self.0, "main", attempt, state) }
    }

    fn pass(&mut self, now: i64, lack: Option<&str>, runs: Option<Vec<Run>>) -> Why {
        let lack = lack.map(|why| Stage::Network.held_by(Blocker::failed(why)));
        self.pass_with(now, lack.as_deref(), runs, &Objects::default())
    }

    fn pass_with(&mut self, now: i64, lack: Option<&HoldUp>, runs: Option<Vec<Run>>, objects: &Objects) -> Why {
        let Self(pod, worklog) = self;
        let status = &PodStatus::default();
        let observed =
            &Observed::new(runs.iter().map(|_| sandbox(0, true)).collect(), runs.unwrap_or_default(), status);
        worklog.follow(&Pass {
            pod,
            goal: Goal::Run,
            admitted: true,
            verdict: None,
            hold_up: None,
            lack,
            sandbox: None,
            waits: &BTreeMap::new(),
            plan: &plan(Some(pod), Goal::Run, observed, std::time::Duration::from_secs(300)),
            observed,
            status,
            condemned: &|_| None,
            now: at(now),
            skew: SignedDuration::ZERO,
        });
        let uplink = &Uplink::default();
        let around =
            Surroundings { now: at(now), uplink, runtime: None, objects, plugins: &[], disks: &[], listening: &[] };
        explain(&Case { pod, status, worklog: Some(worklog), volumes: &[] }, &around)
    }
}

fn ended(code: i32, second: i64, message: &str) -> RunState {
    let RunState::Exited(exit) = exited(code) else { unreachable!() };
    RunState::Exited(Exit { finished_at: Some(at(second)), message: message.into(), ..exit })
}

#[test]
fn a_wait_keeps_its_age_while_its_words_change_and_then_shows_in_the_timeline() {
    let mut life = Life::new();
    life.pass(1, Some("one"), None);
    let finding = life.pass(50, Some("other"), None).findings.remove(0);
    assert_eq!((finding.since, finding.because), (at(1), vec!["other".to_owned()]));
    life.pass(61, None, None);
    life.pass(61, None, Some(Vec::new()));
    let why = life.pass(61, None, Some(vec![life.run(0, 61, RunState::Running)]));
    let expected = [
        "the node took the pod up",
        "waited for the pod network: 1m0s",
        "admitted, with volumes and devices in place",
        "sandbox ready at 10.0.0.9",
        "container \"main\" started",
    ];
    assert_eq!(Vec::from_iter(why.timeline.iter().map(|it| &it.what)), expected);
    assert_eq!(why.findings, []);
}

#[test]
fn a_crash_loop_dates_from_its_first_crash_and_a_pods_own_words_name_no_cause() {
    let mut life = Life::new();
    let mut last = Why::default();
    let crash =
        |life: &Life, n: u32| life.run(n, (n * 20).into(), ended(3, (n * 20 + 1).into(), "no space left on device"));
    for n in 0..100_u32 {
        let earlier = Vec::from_iter(n.checked_sub(1).map(|n| crash(&life, n)));
        let with = |run| Some([vec![run], earlier.clone()].concat());
        life.pass((n * 20).into(), None, with(life.run(n, (n * 20).into(), RunState::Running)));
        last = life.pass((n * 20 + 1).into(), None, with(crash(&life, n)));
    }
    assert_eq!((last.findings[0].cause.as_str(), last.findings[0].since), ("Crashed", at(1)));
    assert_eq!(last.last_restart.unwrap().at, at(98 * 20 + 1));
    assert!(last.timeline.len() < 5, "{:?}", last.timeline);
}

#[test]
fn an_outage_and_a_starting_pod_are_warnings_and_what_needs_a_person_fails() {
    let disk = |available_bytes| vec![Disk { capacity_bytes: 1 << 30, available_bytes, ..Disk::default() }];
    let well = || Status {
        time: at(1_000_000),
        uplink: Uplink { state: "Up".into(), ..Uplink::default() },
        network: Some(Default::default()),
        plugins: Some(Vec::new()),
        disks: disk(1 << 29),
        ..Status::default()
    };
    let until = |end| vec![Certificate { not_after: at(end), ..Certificate::default() }];
    let pods = |wanted: &str, cause: &str| {
        vec![PodRow { source: "api".into(), wanted: wanted.into(), cause: Some(cause.into()), ..PodRow::default() }]
    };
    let missing = plugins::beside(Vec::new(), [("csi", "disk".to_owned())].into_iter());
    for (status, expected) in [
        (well(), Health::Ok),
        (Status { uplink: Uplink { state: "Down".into(), ..Uplink::default() }, ..well() }, Health::Warning),
        (Status { disks: disk(1 << 25), ..well() }, Health::Warning),
        (Status { disks: disk(0), ..well() }, Health::Failing),
        (Status { pressure: vec!["MemoryPressure".into()], ..well() }, Health::Failing),
        (Status { certificates: until(2_000_000), ..well() }, Health::Ok),
        (Status { certificates: until(1_100_000), ..well() }, Health::Warning),
        (Status { certificates: until(900_000), ..well() }, Health::Failing),
        (Status { pods: pods("Running", "Pulling"), ..well() }, Health::Warning),
        (Status { pods: pods("Ended", "Crashed"), ..well() }, Health::Warning),
        (Status { pods: pods("Running", "Crashed"), ..well() }, Health::Failing),
        (Status { plugins: Some(missing), ..well() }, Health::Failing),
    ] {
        let status = status.judged();
        assert_eq!(status.health(), expected, "{:?}", status.checks);
    }
}

#[test]
fn a_cause_comes_from_the_blocker_and_never_from_the_names_in_its_message() {
    let trap = "driver-key-no space left on device";
    let map = Key::ConfigMap(name(trap));
    let objects = &objects([(map.clone(), json!({"data": {"tea": "1"}}))]);
    let failed = |symptom| Blocker::Failed(symptom, trap.into());
    let unregistered = Blocker::DriverNotRegistered { driver: trap.into(), folder: "/plugins".into() };
    let unmade = Blocker::object(&Key::Volume("v".into()), Flaw::Unreadable(Box::new(unregistered.clone())));
    for (stage, blocker, expected) in [
        (Stage::Volumes, Blocker::failed(trap).within(format!("volume {trap:?}")), "MountFailed"),
        (Stage::Volumes, unregistered.within("volume \"v\""), "DriverNotRegistered"),
        (Stage::Volumes, unmade, "DriverNotRegistered"),
        (Stage::Volumes, Blocker::VolumeNotAnnounced, "Starting"),
        (Stage::Volumes, Blocker::object(&map, Flaw::NoKeyForFile("milk".into())), "KeyMissing"),
        (Stage::Config, invalid!("{map}: key tea holds binary data").into(), "BadConfig"),
        (Stage::Config, Blocker::Device(trap.into(), Shortfall::PluginFailed("no".into())), "DevicePluginFailed"),
        (Stage::Sandbox, failed(Symptom::Unknown), "SandboxFailed"),
        (Stage::Sandbox, failed(Symptom::NoAddresses), "AddressesExhausted"),
        (Stage::Creation, failed(Symptom::DiskFull), "DiskFull"),
        (Stage::Pull, failed(Symptom::Unknown), "RegistryUnreachable"),
        (Stage::PullBackOff(trap.into()), failed(Symptom::RegistryRefusal), "ImageAbsent"),
        (Stage::Admission, Blocker::Held("NodePorts".into()), "Held"),
        (Stage::Pause(Ground::Restart), Blocker::Node(Ground::Restart.with("shutdown")), "StoppedByNode"),
    ] {
        let hold_up = stage.held_by(blocker);
        let why = Life::new().pass_with(1, Some(&hold_up), None, objects);
        assert_eq!(why.findings[0].cause, expected, "{hold_up:?}");
    }
}
