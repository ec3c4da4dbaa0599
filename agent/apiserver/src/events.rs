//! Events: logged and kept at once, and sent to the API server when it can be reached.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_core::digest;
use holdfast_core::model::{Pod, Strings};
use holdfast_core::report::events::{self as kept, Ring};
use holdfast_host::task::{Complaint, Retry, lock};
use http::StatusCode;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::{Api, Error, core_path, if_found};
use crate::start_limiter::{self, StartLimiter};

/// Different events that may wait for the uplink.
const BACKLOG: usize = 512;
const BURST: u32 = 25;
const REMEMBERED: usize = 128;
const MAX_MESSAGE: usize = 1024;
/// A repeated event is counted each time, but told less and less often, down to this.
const SLOWEST_REPEAT: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Events {
    outbox: Option<Arc<(Mutex<Backlog>, Notify)>>,
    recent: Arc<Mutex<Ring>>,
}

/// The oldest first. Repeats are only counted, so that one failing probe does not crowd out the rest of an outage.
#[derive(Default)]
struct Backlog(VecDeque<Waiting>);

struct Waiting {
    report: Box<Report>,
    first: Timestamp,
    last: Timestamp,
    count: i32,
    /// Until when it may wait for queued starts.
    due: Instant,
}

impl Backlog {
    fn add(&mut self, report: Report, at: Timestamp) {
        if let Some(same) = self.0.iter_mut().find(|it| *it.report == report) {
            (same.last, same.count) = (at, same.count.saturating_add(1));
            return;
        }
        if self.0.len() >= BACKLOG {
            self.0.remove(self.0.iter().position(|it| !it.report.warning).unwrap_or(0));
        }
        let due = Instant::now() + start_limiter::PATIENCE;
        self.0.push_back(Waiting { report: Box::new(report), first: at, last: at, count: 1, due });
    }

    /// Until when the oldest may wait. A warning does not, and takes those before it along.
    fn slack(&self) -> Option<Instant> {
        self.0.front().map(|it| it.due).filter(|_| self.0.iter().all(|it| !it.report.warning))
    }
}

/// What an event is about.
#[derive(Clone, Debug, PartialEq)]
pub struct Subject(ObjectReference);

#[derive(PartialEq)]
struct Report {
    subject: Subject,
    warning: bool,
    reason: String,
    message: String,
    annotations: Strings,
}

struct Series {
    /// Of its report.
    digest: u64,
    /// Ends the event's name.
    stamp: Timestamp,
    first: Timestamp,
    count: i32,
    quiet_until: Instant,
    quiet: Retry,
}

impl Report {
    fn digest(&self) -> u64 {
        let ObjectReference { uid, field_path, .. } = &self.subject.0;
        digest((uid, field_path, self.warning, &self.reason, &self.message))
    }
}

impl Subject {
    pub fn node(name: &str) -> Self {
        let name = Some(name.to_owned());
        Self(ObjectReference { kind: Some("Node".into()), uid: name.clone(), name, ..Default::default() })
    }

    pub fn pod(pod: &Pod) -> Self {
        Self(ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(pod.metadata.namespace.clone()),
            name: Some(pod.metadata.name.clone()),
            uid: Some(pod.uid().to_string()),
            ..Default::default()
        })
    }

    pub fn container(pod: &Pod, name: &str) -> Self {
        let lists =
            [("initContainers", &pod.spec.init_containers), ("ephemeralContainers", &pod.spec.ephemeral_containers)];
        let list = lists.iter().find(|(_, all)| all.iter().any(|it| it.name == name)).map_or("containers", |it| it.0);
        Self(ObjectReference { field_path: Some(format!("spec.{list}{{{name}}}")), ..Self::pod(pod).0 })
    }
}

impl Events {
    pub fn start(api: Option<Api>, node: &str, start_limiter: StartLimiter) -> Self {
        let outbox = api.map(|api| {
            let shared = Arc::default();
            tokio::spawn(send_all(api, node.to_owned(), start_limiter, Arc::clone(&shared)));
            shared
        });
        Self { outbox, recent: Arc::default() }
    }

    /// The oldest first.
    pub fn recent(&self) -> Vec<kept::Event> {
        lock(&self.recent).all()
    }

    pub fn normal(&self, subject: Subject, reason: &str, message: impl ToString) {
        self.add(Report {
            subject,
            warning: false,
            reason: reason.into(),
            message: message.to_string(),
            annotations: Strings::new(),
        });
    }

    pub fn warning(&self, subject: Subject, reason: &str, message: impl ToString) {
        self.annotated_warning(subject, reason, message.to_string(), Strings::new());
    }

    pub fn annotated_warning(&self, subject: Subject, reason: &str, message: String, annotations: Strings) {
        self.add(Report { subject, warning: true, reason: reason.into(), message, annotations });
    }

    fn add(&self, mut report: Report) {
        report.message.truncate(report.message.floor_char_boundary(MAX_MESSAGE));
        let it = &report.subject.0;
        let reason = &report.reason;
        let name = it.name.as_deref().unwrap_or_default();
        let about = it.namespace.as_ref().map_or(format!("node {name}"), |namespace| format!("pod {namespace}/{name}"));
        // A probe's output is the pod's own text, and must not start a line of the log.
        let message = report.message.trim_end().replace(char::is_control, " ");
        match report.warning {
            true => tracing::warn!("{about}: {reason}: {message}"),
            false => tracing::info!("{about}: {reason}: {message}"),
        }
        let now = holdfast_store::clock::now();
        lock(&self.recent).add(kept::Event {
            pod: it.namespace.as_ref().map(|namespace| format!("{namespace}/{name}")),
            container: it.field_path.as_ref().and_then(|path| path.split(['{', '}']).nth(1)).map(String::from),
            warning: report.warning,
            reason: reason.clone(),
            message: report.message.trim_end().into(),
            count: 1,
            first: now,
            last: now,
        });
        // The cluster has no namespace for a local pod's events.
        let is_local = it.namespace.as_deref().is_some_and(holdfast_core::local::is_namespace);
        if let Some((backlog, added)) = self.outbox.as_deref().filter(|_| !is_local) {
            lock(backlog).add(report, now);
            added.notify_one();
        }
    }
}

/// Each object may have a burst of events sent, and then one for each period, whatever they say.
/// This holds a digest of its UID, and the moment at which its burst is whole again.
#[derive(Default)]
struct Allowances(Vec<(u64, Instant)>);

impl Allowances {
    fn take(&mut self, subject: &Subject) -> bool {
        let now = Instant::now();
        let object = digest(&subject.0.uid);
        let whole = self.0.iter().find(|it| it.0 == object).map_or(now, |it| it.1.max(now));
        let allowed = whole - now <= SLOWEST_REPEAT * (BURST - 1);
        self.0.retain(|it| it.0 != object && it.1 > now);
        self.0.push((object, whole + if allowed { SLOWEST_REPEAT } else { Duration::ZERO }));
        allowed
    }
}

async fn send_all(api: Api, node: String, start_limiter: StartLimiter, shared: Arc<(Mutex<Backlog>, Notify)>) {
    let mut recent = VecDeque::<Series>::new();
    let mut complaint = Complaint::default();
    let mut allowances = Allowances::default();
    loop {
        let slack = lock(&shared.0).slack();
        if let Some(due) = slack {
            tokio::select! {
                biased;
                _ = tokio::time::timeout_at(due, start_limiter.drained()) => {}
                () = shared.1.notified() => continue,
            }
        }
        let next = lock(&shared.0).0.pop_front();
        let Some(Waiting { report, first, last: at, count, .. }) = next else {
            shared.1.notified().await;
            continue;
        };
        let digest = report.digest();
        let known = recent.iter().position(|it| it.digest == digest).and_then(|index| recent.remove(index));
        let mut series = known.unwrap_or_else(|| {
            let quiet = Retry::new(Duration::from_millis(1), SLOWEST_REPEAT);
            Series { digest, stamp: at, first, count: 0, quiet_until: Instant::now(), quiet }
        });
        let is_new = series.count == 0;
        series.count = series.count.saturating_add(count);
        if series.quiet_until <= Instant::now() && allowances.take(&report.subject) {
            let mut retry = Retry::uplink();
            while let Err(error) = send(&api, &node, (&report, &series), is_new, at).await {
                if !is_moot(&error) {
                    error.complain(&mut complaint, "record an event");
                }
                if matches!(error, Error::Refused(..)) && !api.is_down() {
                    break;
                }
                api.pause(&mut retry).await;
            }
            series.quiet_until = Instant::now() + series.quiet.next_pause();
        }
        recent.push_front(series);
        recent.truncate(REMEMBERED);
    }
}

/// A namespace that is being deleted, or has gone, takes no events. Each of its pods has some as it stops.
fn is_moot(error: &Error) -> bool {
    error.is(StatusCode::NOT_FOUND)
        || matches!(error, Error::Refused(StatusCode::FORBIDDEN, why) if why.ends_with("because it is being terminated"))
}

async fn send(
    api: &Api,
    node: &str,
    (report, series): (&Report, &Series),
    is_new: bool,
    at: Timestamp,
) -> Result<(), Error> {
    let Report { subject, warning, reason, message, annotations } = report;
    let name: String = subject.0.name.iter().flat_map(|name| name.chars()).take(230).collect();
    let name = format!("{}.{:x}", name.trim_end_matches(['-', '.']), series.stamp.as_nanosecond());
    let namespace = subject.0.namespace.as_deref().unwrap_or("default");
    if !is_new {
        let patch = json!({"count": series.count, "lastTimestamp": Time(at)});
        if if_found(api.patch(&core_path(namespace, "events", Some(&name)), &patch).await)?.is_some() {
            return Ok(());
        }
    }
    // Dashboards and alerts select a node's events by the component "kubelet".
    let event = Event {
        metadata: ObjectMeta {
            name: Some(name),
            annotations: Some(annotations.clone()).filter(|it| !it.is_empty()),
            ..Default::default()
        },
        involved_object: subject.0.clone(),
        type_: Some(if *warning { "Warning" } else { "Normal" }.into()),
        reason: Some(reason.clone()),
        message: Some(message.clone()),
        count: Some(series.count),
        first_timestamp: Some(Time(series.first)),
        last_timestamp: Some(Time(at)),
        source: Some(EventSource { component: Some("kubelet".into()), host: Some(node.into()) }),
        reporting_component: Some("kubelet".into()),
        reporting_instance: Some(node.into()),
        ..Default::default()
    };
    api.create(&core_path(namespace, "events", None), &event).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_backlog_counts_repeats_and_drops_the_oldest_normal_event() {
        let mut backlog = Backlog::default();
        let at = Timestamp::UNIX_EPOCH;
        let report = |warning, n: usize| Report {
            subject: Subject::node("n"),
            warning,
            reason: "R".into(),
            message: n.to_string(),
            annotations: Strings::new(),
        };
        for n in 1..=2 * BACKLOG {
            backlog.add(report(true, 0), at);
            backlog.add(report(false, n), at);
        }
        let row = |index: usize| (backlog.0[index].report.message.as_str(), backlog.0[index].count);
        assert_eq!(
            (backlog.0.len(), row(0), row(1), row(BACKLOG - 1)),
            (BACKLOG, ("0", 1024), ("514", 1), ("1024", 1))
        );
    }

    #[test]
    fn one_objects_flood_is_cut_off_and_anothers_events_are_not() {
        let mut allowances = Allowances::default();
        assert_eq!((0..100).filter(|_| allowances.take(&Subject::node("loud"))).count(), 25);
        assert!(allowances.take(&Subject::node("quiet")));
    }
}
