//! Runs one pod's probes: a task for each running container that has any.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use holdfast_apiserver::events::Subject;
use holdfast_core::model::{Container, ContainerId, Pod, Probe};
use holdfast_core::pod::field::Place;
use holdfast_core::pod::observed::{Observed, RunState};
use holdfast_core::pod::probe::{self, Failure, Health, Kind, Tally};
use holdfast_host::task::Task;
use holdfast_stats::counters;
use jiff::Timestamp;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until};

use super::Handles;
use super::handler::{Outcome, Target};

/// A container that has never been ready is asked again after this, doubling up to its period.
const FIRST_RETRY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Probes {
    runs: BTreeMap<ContainerId, (watch::Sender<Health>, Option<Task>)>,
    ending: Arc<AtomicBool>,
    /// On the host's network it is the node's, which can come late or change.
    pod_ip: watch::Sender<Option<String>>,
}

struct Prober {
    handles: Arc<Handles>,
    pod: Arc<Pod>,
    name: String,
    id: ContainerId,
    pod_ip: watch::Receiver<Option<String>>,
    /// How long the container had run when this began, and when that was.
    age: (Duration, Instant),
    health: watch::Sender<Health>,
    ending: Arc<AtomicBool>,
    wake: Arc<Notify>,
}

impl Probes {
    pub fn health(&self, id: &ContainerId) -> Health {
        self.runs.get(id).map(|(health, _)| *health.borrow()).unwrap_or_default()
    }

    /// Marks a run as one to stop.
    pub fn condemn(&mut self, id: ContainerId, failure: Failure) {
        let health = Health { started: Some(false), ready: Some(false), failed: Some(failure) };
        self.runs.insert(id, (watch::Sender::new(health), None));
    }

    /// Probes what runs, and nothing else. A verdict outlives its run, since it decides the restart.
    pub fn follow(
        &mut self,
        handles: &Arc<Handles>,
        pod: Option<&Arc<Pod>>,
        observed: &Observed,
        place: &Place,
        ending: bool,
        wake: &Arc<Notify>,
    ) {
        self.ending.store(ending, Ordering::Relaxed);
        self.pod_ip.send_replace(place.pod_ips.first().cloned());
        self.runs.retain(|id, (_, task)| {
            let run = observed.runs.iter().find(|run| run.id == *id);
            task.take_if(|_| run.is_none_or(|run| !run.is_live()));
            run.is_some()
        });
        let Some(pod) = pod else { return };
        for run in observed.runs.iter().filter(|run| run.state == RunState::Running && observed.is_current(run)) {
            let probed = |it: &Container| {
                it.startup_probe.is_some() || it.liveness_probe.is_some() || it.readiness_probe.is_some()
            };
            if run.awaits_hook || self.runs.contains_key(&run.id) || !pod.container(&run.name).is_some_and(probed) {
                continue;
            }
            let age = run.started_at.and_then(|at| Duration::try_from(Timestamp::now().duration_since(at)).ok());
            let health = watch::Sender::new(run.health);
            let prober = Prober {
                handles: handles.clone(),
                pod: pod.clone(),
                name: run.name.clone(),
                id: run.id.clone(),
                pod_ip: self.pod_ip.subscribe(),
                age: (age.unwrap_or_default(), Instant::now()),
                health: health.clone(),
                ending: self.ending.clone(),
                wake: wake.clone(),
            };
            self.runs.insert(run.id.clone(), (health, Some(Task::spawn(prober.run()))));
        }
    }
}

/// With the uplink gone the host may have lost its address, and that is no fault of the pod's.
fn own_or_loopback(address: String) -> String {
    let is_lost = |ip: &IpAddr| UdpSocket::bind((*ip, 0)).is_err_and(|it| it.kind() == ErrorKind::AddrNotAvailable);
    address.parse().ok().filter(is_lost).map_or(address, |ip| if ip.is_ipv4() { "127.0.0.1" } else { "::1" }.into())
}

impl Prober {
    async fn run(self) {
        let Some(container) = self.pod.container(&self.name) else { return };
        if self.health.borrow().started != Some(true) {
            self.repeat(Kind::Startup, container, container.startup_probe.as_deref()).await;
        }
        if container.startup_probe.is_none() || self.health.borrow().started == Some(true) {
            let liveness = self.repeat(Kind::Liveness, container, container.liveness_probe.as_deref());
            tokio::join!(liveness, self.repeat(Kind::Readiness, container, container.readiness_probe.as_deref()));
        }
    }

    async fn repeat(&self, kind: Kind, container: &Container, probe: Option<&Probe>) {
        let Some(probe) = probe else { return };
        let period = probe::period(probe);
        let delay = Duration::from_secs(probe.initial_delay_seconds.into());
        let mut due = (self.age.1 + delay.saturating_sub(self.age.0)).max(Instant::now());
        // A first look in the very moment of the start can only help: the kubelet's comes up to a period later.
        let mut forgiven = kind != Kind::Readiness && delay.is_zero();
        let mut early = (kind == Kind::Readiness && self.health.borrow().ready != Some(true)).then_some(0);
        let mut tally = Tally::default();
        let mut lacks_cipher = false;
        let mut has_warned = false;
        loop {
            sleep_until(due).await;
            // A pod that is being stopped is not killed for being slow about it.
            if kind != Kind::Readiness && self.ending.load(Ordering::Relaxed) {
                return;
            }
            let began = Instant::now();
            let pod_ip = self.pod_ip.borrow().clone();
            let pod_ip = pod_ip.map(|ip| if self.pod.spec.host_network { own_or_loopback(ip) } else { ip });
            let target = Target { runtime: &self.handles.runtime, container, id: &self.id, pod_ip: pod_ip.as_ref() };
            let outcome = Box::pin(target.probe(probe)).await;
            let succeeded = match outcome {
                Outcome::Success | Outcome::Warning(_) => Some(true),
                Outcome::Failure(_) => Some(false),
                Outcome::Error(_) | Outcome::NoCommonCipher(_) => None,
            };
            counters::probe(&self.handles.pods, (self.pod.uid(), &self.name), kind, succeeded, began.elapsed());
            if let Outcome::Failure(why) | Outcome::Error(why) | Outcome::NoCommonCipher(why) = &outcome {
                self.handles.worklogs.write(self.pod.uid(), &mut |it| it.hear(&self.id, Some(kind), why));
            }
            if std::mem::replace(&mut lacks_cipher, matches!(outcome, Outcome::NoCommonCipher(_))) != lacks_cipher {
                let since = lacks_cipher.then(holdfast_store::clock::now);
                self.handles.worklogs.write(self.pod.uid(), &mut |it| it.note_cipher(&self.id, kind, since));
            }
            early = early.filter(|_| succeeded != Some(true)).map(|count: u32| count.saturating_add(1));
            due = began + early.map_or(period, |count| holdfast_formats::doubled(FIRST_RETRY, count - 1, period));
            let quiet = std::mem::take(&mut forgiven) || (early.is_some() && due < began + period);
            let warn = |what: &str, why: String| {
                let about = Subject::container(&self.pod, &self.name);
                self.handles.events.warning(about, "Unhealthy", format!("{kind:?} probe {what}: {why}"));
            };
            let verdict = match outcome {
                Outcome::Success => tally.add(probe, true),
                Outcome::Warning(why) => {
                    // Once is enough for the uplink, as it will be the same each time.
                    if !std::mem::replace(&mut has_warned, true) {
                        let about = Subject::container(&self.pod, &self.name);
                        self.handles.events.warning(about, "ProbeWarning", format!("{kind:?} probe warning: {why}"));
                    }
                    tally.add(probe, true)
                }
                _ if quiet => None,
                Outcome::Failure(why) => {
                    warn("failed", why);
                    tally.add(probe, false)
                }
                Outcome::Error(why) | Outcome::NoCommonCipher(why) => {
                    warn("errored", why);
                    None
                }
            };
            let Some(success) = verdict else { continue };
            let mut health = *self.health.borrow();
            let goes_on = health.record(kind, success);
            if self.health.send_replace(health) != health {
                self.wake.notify_one();
            }
            if !goes_on {
                return;
            }
        }
    }
}
