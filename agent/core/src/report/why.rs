//! The answer to `holdfast why`.

use jiff::Timestamp;

use super::worklog::{Moment, NOTABLE, Obstacle, Topic, Worklog};
use super::{Disk, Plugin, PodRow, Uplink, VolumeRow, causes, exits};
use crate::blocker::Blocker;
use crate::model::{Objects, Pod, PodStatus};
use crate::pod::plan::Goal;
use crate::pod::probe::Kind;

super::report! {
    pub struct Why {
        pub time: Timestamp,
        pub pod: PodRow,
        /// Empty for a pod that is well.
        pub findings: Vec<Finding>,
        /// The fields from a newer API server that it runs without.
        pub ignored: Vec<String>,
        pub last_restart: Option<Restart>,
        pub timeline: Vec<Moment>,
        /// The pod ran before this agent did, so the timeline has only what the runtime knows.
        pub adopted: bool,
    }

    pub struct Finding {
        /// One word for the root cause, for scripts.
        pub cause: String,
        pub container: Option<String>,
        pub waits_for: String,
        /// Each explains the one before.
        pub because: Vec<String>,
        pub since: Timestamp,
        pub advice: String,
    }

    pub struct Restart {
        pub cause: String,
        pub container: String,
        pub because: Vec<String>,
        pub at: Timestamp,
    }
}

/// What the rest of the node knows.
pub struct Surroundings<'a> {
    pub now: Timestamp,
    pub uplink: &'a Uplink,
    /// Why the runtime cannot be used.
    pub runtime: Option<&'a str>,
    pub objects: &'a Objects,
    pub plugins: &'a [Plugin],
    pub disks: &'a [Disk],
    /// The TCP ports at which something listens on the host's network.
    pub listening: &'a [u16],
}

/// One pod, as far as the node has come with it.
pub struct Case<'a> {
    pub pod: &'a Pod,
    pub status: &'a PodStatus,
    /// `None` while it has no worker.
    pub worklog: Option<&'a Worklog>,
    pub volumes: &'a [VolumeRow],
}

/// A cause, the steps that lead to it, and its remedy.
pub(super) struct Reading {
    cause: &'static str,
    because: Vec<String>,
    advice: String,
}

impl Reading {
    pub fn new(cause: &'static str, advice: &str) -> Self {
        Self { cause, because: Vec::new(), advice: advice.into() }
    }

    pub fn because(self, why: &str) -> Self {
        self.because_of(Some(why.into()))
    }

    pub fn because_of(mut self, why: Option<String>) -> Self {
        self.because.extend(why.filter(|it| !it.is_empty()));
        self
    }

    /// For a remedy that lies in the cluster.
    pub fn behind(mut self, outage: Option<&str>) -> Self {
        if let Some(outage) = outage {
            self.because.push(format!("no change can arrive, as {outage}"));
            return self.then("Restore the uplink too.");
        }
        self
    }

    /// Adds a last step to the advice.
    pub fn then(mut self, step: &str) -> Self {
        self.advice += " ";
        self.advice += step;
        self
    }

    /// Puts a consequence in front.
    pub fn after(mut self, effect: &str) -> Self {
        if !effect.is_empty() {
            self.because.insert(0, effect.into());
        }
        self
    }

    fn about(self, it: &Obstacle, waits_for: String) -> Finding {
        let Self { cause, because, advice } = self;
        Finding { cause: cause.into(), container: it.container.clone(), waits_for, because, since: it.since, advice }
    }
}

pub fn explain(case: &Case, around: &Surroundings) -> Why {
    let findings = findings(case, around);
    let unopened = Worklog::default();
    let worklog = case.worklog.unwrap_or(&unopened);
    let restart = worklog.ends.iter().filter(|it| it.is_followed).max_by_key(|it| it.at).map(|end| {
        let Reading { cause, because, .. } = exits::read(case.pod, end, worklog, around);
        Restart { cause: cause.into(), container: end.container.clone(), because, at: end.at }
    });
    Why {
        time: around.now,
        pod: PodRow { cause: findings.first().map(|it| it.cause.clone()), ..row(case.pod, case.status, worklog.goal) },
        findings,
        ignored: case.pod.ignored.clone(),
        last_restart: restart,
        timeline: worklog.timeline().cloned().collect(),
        adopted: worklog.is_adopted,
    }
}

/// With no cause.
pub fn row(pod: &Pod, status: &PodStatus, goal: Option<Goal>) -> PodRow {
    let is_ready = |name: &str| status.container(name).is_some_and(|it| it.ready);
    PodRow {
        namespace: pod.metadata.namespace.clone(),
        name: pod.metadata.name.clone(),
        uid: pod.uid().to_string(),
        source: pod.origin.as_str().into(),
        wanted: match goal {
            Some(Goal::Remove) => "Removed",
            Some(Goal::Stop) => "Ended",
            Some(Goal::Pause) => "Paused",
            Some(Goal::Run) | None => "Running",
        }
        .into(),
        actual: format!("{:?}", status.phase),
        ready: pod.serving_containers().filter(|it| is_ready(&it.name)).count(),
        containers: pod.serving_containers().count(),
        restarts: status.all_containers().fold(0, |sum, it| sum.saturating_add(it.restart_count)),
        address: status.pod_ips.first().map(|it| it.ip.clone()),
        started: status.start_time,
        cause: None,
    }
}

fn findings(case: &Case, around: &Surroundings) -> Vec<Finding> {
    let &Case { pod, status, .. } = case;
    let unopened = Worklog::open(around.now);
    let worklog = case.worklog.unwrap_or(&unopened);
    let mut all = worklog.obstacles.clone();
    // No plan tells of a liveness probe that gives no verdict, as it holds nothing up.
    all.extend(status.all_containers().filter_map(|it| {
        let since = worklog.lacks_cipher(it.container_id.rsplit('/').next()?, Kind::Liveness)?;
        Some(Obstacle::new(Topic::Probe(Kind::Liveness), Some(&it.name), Blocker::failed("no common cipher"), since))
    }));
    // A call says more than the plan that led to it, unless that has failed before.
    let has_lasted = |it: &&Obstacle| around.now.duration_since(it.since) >= NOTABLE;
    // A first look that fails is usually a container that went meanwhile.
    let calls = worklog.calls.iter().filter(|it| it.topic != Topic::Runtime || has_lasted(it));
    for call in calls.chain(worklog.busy.iter().filter(has_lasted)) {
        let has_failed = |it: &Obstacle| it.is_like(call) && !it.is_under_way();
        if !all.iter().any(has_failed) {
            all.retain(|it| it.container != call.container || (!it.is_under_way() && it.topic != Topic::Volumes));
            all.push(call.clone());
        }
    }
    if let Some(why) = around.runtime.filter(|_| !status.phase.is_terminal()) {
        // A worker that has lost the runtime makes no plan, so its last may be long out of date. One that has not
        // noticed may only have a slow runtime, which must not hide what it knows.
        let noticed = worklog.calls.iter().find(|it| it.topic == Topic::Runtime);
        all.retain(|_| noticed.is_none());
        all.push(Obstacle::new(Topic::Runtime, None, Blocker::failed(why), noticed.map_or(around.now, |it| it.since)));
    } else if worklog.goal.is_none() && all.is_empty() {
        let why = match case.worklog {
            Some(_) => "the node has only just taken it up",
            None => "an earlier pod of this name has yet to go",
        };
        let it = Obstacle::new(Topic::Admission, None, Blocker::UnderWay, worklog.opened);
        return vec![
            Reading::new("Starting", "Wait a moment, and ask again.").because(why).about(&it, "its turn".into()),
        ];
    }
    let mut findings = Vec::new();
    for it in &all {
        let is_unmet = |row: &&VolumeRow| match it.topic {
            Topic::Volumes => row.wanted == "Mounted" && !matches!(row.actual.as_str(), "Mounted" | "Direct"),
            Topic::Cleanup => row.wanted == "Released" && row.actual != "Absent" && it.is_under_way(),
            _ => false,
        };
        let mut volumes: Vec<_> = case.volumes.iter().filter(is_unmet).collect();
        volumes.sort_by_key(|row| row.problem.is_none());
        if volumes.is_empty() {
            findings.push(causes::read(pod, status, worklog, it, around).about(it, it.subject()));
        }
        for row in volumes {
            let release = if it.topic == Topic::Cleanup { "the release of " } else { "" };
            findings.push(causes::of_volume(pod, row, around).about(it, format!("{release}volume {:?}", row.name)));
        }
    }
    // A container that only keeps its turn must not hide the one that it waits for, nor a slow runtime either.
    findings.sort_by_key(|it| (it.cause == "RuntimeDown", it.cause == "Starting"));
    findings
}
