//! What is to become of a pod that a source still wants: whether it runs, waits, pauses or ends.

use std::time::Duration;

use jiff::Timestamp;

use super::observed::Observed;
use super::pause::{Cause, Eviction, Fate};
use super::plan;
use super::status::Verdict;
use crate::blocker::{Ground, Ruling};
use crate::model::{Pod, PodStatus};
use crate::node::Pressure;

pub const OVERDUE: &str = "Pod was active on the node longer than the specified deadline";

pub struct Facts<'a> {
    pub pod: &'a Pod,
    pub status: &'a PodStatus,
    pub observed: &'a Observed,
    pub verdict: Option<&'a Verdict>,
    pub is_admitted: bool,
    /// From [`time_left`].
    pub time_left: Option<Duration>,
    pub eviction: Option<&'a Eviction>,
    /// Whether the API server has answered since that eviction.
    pub is_online: bool,
    /// How long nothing of the evicted pod has run.
    pub stopped_for: Duration,
    pub pressure: Pressure,
    pub is_shutting_down: bool,
    /// What the kubelet would fail the pod for, were it new.
    pub rejection: Option<Ruling>,
    /// Each field of its spec that this node cannot honour.
    pub refusals: &'a [String],
}

#[derive(Debug, PartialEq)]
pub enum Course {
    /// It has ended, or has been failed before.
    Stop,
    Fail(Ruling),
    /// It is stopped, and will run again, unless the API server turns out to answer and the cause says to fail then.
    Pause(Cause, Ruling),
    /// Its pause is over. The eviction is lifted, and its course decided anew.
    Resume(Ruling),
    /// What runs of it stays, and nothing is started.
    Refuse(String),
    /// It is new, so admission has the next word.
    Admit,
    Run,
}

pub fn decide(it: Facts<'_>) -> Course {
    let has_failed = matches!(it.verdict, Some(Verdict::Failed { .. }));
    if has_failed || it.status.phase.is_terminal() || plan::outcome(it.pod, it.observed).is_some() {
        return Course::Stop;
    }
    if it.time_left == Some(Duration::ZERO) {
        return Course::Fail(Ground::Deadline.with(OVERDUE));
    }
    if let Some(eviction) = it.eviction {
        return evicted(eviction, &it);
    }
    match it.rejection {
        Some(ruling) if it.observed.sandboxes.is_empty() => Course::Fail(ruling),
        _ if !it.refusals.is_empty() => Course::Refuse(it.refusals.join("; ")),
        _ if it.is_admitted => Course::Run,
        _ if it.is_shutting_down => Course::Fail(Ground::ShuttingDown.with(crate::shutdown::REJECTED)),
        _ => Course::Admit,
    }
}

fn evicted(Eviction { cause, message, .. }: &Eviction, it: &Facts<'_>) -> Course {
    let fate = cause.fate(it.pod);
    if fate == Fate::Fail || (fate == Fate::FailIfOnline && it.is_online) {
        return Course::Fail(cause.ground().with(message));
    }
    let ruling = cause.ground().with(format!("{} It starts again when the node can take it.", message.trim_end()));
    match it.observed.is_still() && cause.is_over(it.stopped_for, it.pressure, it.is_shutting_down) {
        true => Course::Resume(ruling),
        false => Course::Pause(*cause, ruling),
    }
}

/// What is left of `activeDeadlineSeconds`, for a pod that has begun. `watched` is how long this process has seen it
/// active, and `surely` a time that has certainly come, so no step of the host's clock brings the end nearer.
pub fn time_left(pod: &Pod, status: &PodStatus, watched: Duration, surely: Timestamp) -> Option<Duration> {
    let (limit, began) = pod.spec.active_deadline_seconds.zip(status.start_time)?;
    let active = watched.as_secs().cast_signed().max(surely.as_second() - began.as_second());
    Some(Duration::from_secs(limit.saturating_sub(active).max(0).unsigned_abs()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::blocker::Resource;
    use crate::model::Phase;
    use crate::pod::fixture::{exited, pod, run, sandbox};
    use crate::pod::observed::RunState;

    const MEMORY: Cause = Cause::Shortage(Some(Resource::Memory));

    /// Of an admitted pod that runs.
    fn course(policy: &str, change: impl for<'a> FnOnce(&mut Facts<'a>, &'a Others)) -> String {
        let pod = pod(json!({"restartPolicy": policy}));
        let status = PodStatus::default();
        let with = |state| Observed::new(vec![sandbox(0, true)], vec![run(&pod, "main", 0, state)], &status);
        let order =
            |cause| Eviction { cause, message: "Go.".into(), grace_seconds: None, annotations: Default::default() };
        let others = Others {
            finished: with(exited(0)),
            nothing: Observed::new(Vec::new(), Vec::new(), &status),
            failed: PodStatus { phase: Phase::Failed, ..PodStatus::default() },
            verdict: Verdict::Failed { reason: "Evicted".into(), message: String::new() },
            evictions: [Cause::Reissue, MEMORY, Cause::Shutdown, Cause::Preemption].map(order),
            refusals: ["a".into(), "b".into()],
        };
        let running = with(RunState::Running);
        let mut facts = Facts {
            pod: &pod,
            status: &status,
            observed: &running,
            verdict: None,
            is_admitted: true,
            time_left: None,
            eviction: None,
            is_online: false,
            stopped_for: Duration::ZERO,
            pressure: Pressure::default(),
            is_shutting_down: false,
            rejection: None,
            refusals: &[],
        };
        change(&mut facts, &others);
        match decide(facts) {
            Course::Fail(it) => format!("Fail {}", it.ground.reason()),
            Course::Pause(_, it) => format!("Pause {}", it.ground.reason()),
            Course::Resume(_) => "Resume".into(),
            other => format!("{other:?}"),
        }
    }

    struct Others {
        finished: Observed,
        nothing: Observed,
        failed: PodStatus,
        verdict: Verdict,
        evictions: [Eviction; 4],
        refusals: [String; 2],
    }

    impl Others {
        fn eviction(&self, cause: Cause) -> Option<&Eviction> {
            self.evictions.iter().find(|it| it.cause == cause)
        }
    }

    fn sysctl() -> Option<Ruling> {
        Some(Ground::Other("SysctlForbidden".into()).with(""))
    }

    #[test]
    fn an_end_comes_before_a_deadline_and_a_refusal_before_admission() {
        type Change = for<'a> fn(&mut Facts<'a>, &'a Others);
        let rows: [(&str, Change, &str); 14] = [
            ("Always", |_, _| {}, "Run"),
            ("Always", |it, all| it.observed = &all.finished, "Run"),
            ("Never", |it, all| it.observed = &all.finished, "Stop"),
            ("Always", |it, all| it.status = &all.failed, "Stop"),
            ("Always", |it, all| it.verdict = Some(&all.verdict), "Stop"),
            ("Always", |it, _| it.time_left = Some(Duration::from_secs(1)), "Run"),
            ("Always", |it, _| it.time_left = Some(Duration::ZERO), "Fail DeadlineExceeded"),
            ("Never", |it, all| (it.observed, it.time_left) = (&all.finished, Some(Duration::ZERO)), "Stop"),
            ("Always", |it, _| it.is_admitted = false, "Admit"),
            ("Always", |it, _| it.is_shutting_down = true, "Run"),
            ("Always", |it, _| (it.is_admitted, it.is_shutting_down) = (false, true), "Fail NodeShutdown"),
            ("Always", |it, all| (it.is_admitted, it.refusals) = (false, &all.refusals), "Refuse(\"a; b\")"),
            ("Always", |it, all| (it.rejection, it.observed) = (sysctl(), &all.nothing), "Fail SysctlForbidden"),
            // A setting that changes under a running pod does not end it.
            ("Always", |it, all| (it.rejection, it.refusals) = (sysctl(), &all.refusals), "Refuse(\"a; b\")"),
        ];
        for (index, (policy, change, expected)) in rows.into_iter().enumerate() {
            assert_eq!(course(policy, change), expected, "row {index}");
        }
    }

    #[test]
    fn an_evicted_pod_fails_only_where_a_controller_can_replace_it_or_it_may_not_restart() {
        for (policy, cause, is_online, expected) in [
            ("Always", MEMORY, true, "Fail Evicted"),
            ("Always", MEMORY, false, "Pause Evicted"),
            ("Never", MEMORY, false, "Fail Evicted"),
            ("OnFailure", Cause::Shutdown, true, "Pause Terminated"),
            ("Never", Cause::Shutdown, false, "Fail Terminated"),
            ("Always", Cause::Preemption, false, "Fail Preempting"),
            ("Never", Cause::Reissue, true, "Pause Restarting"),
        ] {
            let found = course(policy, |it, all| (it.eviction, it.is_online) = (all.eviction(cause), is_online));
            assert_eq!(found, expected, "{policy} {cause:?}");
        }
    }

    #[test]
    fn a_pause_ends_once_nothing_runs_and_its_cause_has_passed() {
        for (cause, seconds, is_short, is_shutting_down, expected) in [
            (Cause::Reissue, 0, true, false, "Resume"),
            (Cause::Reissue, 0, false, true, "Pause Restarting"),
            (Cause::Shutdown, 0, false, false, "Resume"),
            (MEMORY, 9, false, false, "Pause Evicted"),
            (MEMORY, 10, false, false, "Resume"),
            (MEMORY, 99, true, false, "Pause Evicted"),
        ] {
            let found = course("Always", |it, all| {
                (it.observed, it.eviction) = (&all.nothing, all.eviction(cause));
                it.stopped_for = Duration::from_secs(seconds);
                it.pressure.disk = is_short;
                it.is_shutting_down = is_shutting_down;
            });
            assert_eq!(found, expected, "{cause:?} after {seconds}s");
        }
    }

    #[test]
    fn a_deadline_goes_by_whichever_clock_is_surely_further_on() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let status = PodStatus { start_time: Some(at(1000)), ..PodStatus::default() };
        let timed = pod(json!({"activeDeadlineSeconds": 60}));
        for (watched, surely, expected) in [(0, 1010, 50), (20, 1010, 40), (20, 0, 40), (0, 9000, 0), (61, 0, 0)] {
            let left = time_left(&timed, &status, Duration::from_secs(watched), at(surely));
            assert_eq!(left, Some(Duration::from_secs(expected)));
        }
        assert_eq!(time_left(&timed, &PodStatus::default(), Duration::ZERO, at(9000)), None);
    }
}
