//! Reads what the runtime holds for one pod.

use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::model::{Container, Lifecycle, LinuxUser, PodUid, SandboxId, User};
use holdfast_core::pod::observed::{Exit, Run, RunState, Sandbox};
use holdfast_host::task::blocking;
use holdfast_proto::cri;
use jiff::Timestamp;
use tokio::time::Instant;

use super::{Runtime, label};
use crate::Error;

/// The API's limits on a termination message, and on the log lines that stand in for one.
const MAX_MESSAGE: u64 = 4096;
const MAX_LOG_MESSAGE: usize = 2048;
const MAX_LOG_LINES: usize = 80;

/// A new pod's worker is woken by each object and volume that arrives, and only it makes the pod's sandbox.
const VACANCY: Duration = Duration::from_secs(1);

/// Each look lists afresh. Details are asked for only where a listed state is new, as they change with it.
#[derive(Default)]
pub struct Observer {
    sandboxes: BTreeMap<String, (i32, Sandbox)>,
    /// With the moment at which the details were read.
    runs: BTreeMap<String, (i32, Run, Instant)>,
    has_looked: bool,
    /// When a list last found nothing of the pod, unless something may have been made since.
    vacant_at: Option<Instant>,
}

impl Observer {
    pub async fn look(
        &mut self,
        runtime: &Runtime,
        uid: &PodUid,
        host_network: bool,
    ) -> Result<(Vec<Sandbox>, Vec<Run>), Error> {
        if self.vacant_at.is_some_and(|at| at.elapsed() < VACANCY) {
            return Ok(Default::default());
        }
        let selector = BTreeMap::from([(label::POD_UID.to_owned(), uid.to_string())]);
        let (sandboxes, containers) =
            tokio::try_join!(runtime.sandboxes(selector.clone()), runtime.containers(selector))?;
        self.vacant_at = (sandboxes.is_empty() && containers.is_empty()).then(Instant::now);
        self.sandboxes.retain(|id, (state, _)| sandboxes.iter().any(|it| it.id == *id && it.state == *state));
        self.runs.retain(|id, (state, ..)| containers.iter().any(|it| it.id == *id && it.state == *state));
        for listed in sandboxes {
            if !self.sandboxes.contains_key(&listed.id) {
                self.sandboxes.insert(listed.id.clone(), (listed.state, sandbox(runtime, listed, host_network).await?));
            }
        }
        for listed in containers {
            if !self.runs.contains_key(&listed.id) {
                let watched =
                    self.has_looked || self.sandboxes.get(&listed.pod_sandbox_id).is_some_and(|(_, it)| it.ready);
                let id = listed.id.clone();
                let (state, run) = run(runtime, listed, watched).await?;
                self.runs.insert(id, (state, run, Instant::now()));
            }
        }
        self.has_looked = true;
        let aged = |(_, run, read): &(i32, Run, Instant)| {
            let mut run = run.clone();
            if let RunState::Exited(Exit { ago: Some(ago), .. }) = &mut run.state {
                *ago += read.elapsed();
            }
            run
        };
        Ok((self.sandboxes.values().map(|(_, it)| it.clone()).collect(), self.runs.values().map(aged).collect()))
    }

    /// Notes that the runtime has confirmed a sandbox's stop, which its state does not show.
    pub fn released(&mut self, id: &SandboxId) {
        if let Some((state, sandbox)) = self.sandboxes.get_mut(id.as_str()) {
            (*state, sandbox.ready, sandbox.released) = (cri::PodSandboxState::SandboxNotready.into(), false, true);
        }
    }

    /// Comes before a sandbox is asked for.
    pub fn expect_sandbox(&mut self) {
        self.vacant_at = None;
    }

    pub fn has_runs(&self) -> bool {
        !self.runs.is_empty()
    }

    /// The runtime was away, and the node may have been too.
    pub fn interrupt(&mut self) {
        (self.has_looked, self.vacant_at) = (false, None);
    }
}

async fn sandbox(runtime: &Runtime, listed: cri::PodSandbox, host_network: bool) -> Result<Sandbox, Error> {
    let mut ready = listed.state() == cri::PodSandboxState::SandboxReady;
    let mut ips = Vec::new();
    if ready && !host_network {
        let request = cri::PodSandboxStatusRequest { pod_sandbox_id: listed.id.clone(), verbose: false };
        let status = runtime.ask("PodSandboxStatus", runtime.client().pod_sandbox_status(request)).await?.status;
        let network = status.and_then(|it| it.network).unwrap_or_default();
        ips.extend(
            [network.ip]
                .into_iter()
                .chain(network.additional_ips.into_iter().map(|it| it.ip))
                .filter(|ip| !ip.is_empty()),
        );
        ready = !ips.is_empty();
    }
    Ok(Sandbox {
        id: listed.id.as_str().into(),
        attempt: listed.metadata.map_or(0, |it| it.attempt),
        ready,
        released: false,
        ips,
    })
}

async fn run(runtime: &Runtime, listed: cri::Container, watched: bool) -> Result<(i32, Run), Error> {
    let request = cri::ContainerStatusRequest { container_id: listed.id.clone(), verbose: false };
    let status =
        runtime.ask("ContainerStatus", runtime.client().container_status(request)).await?.status.unwrap_or_default();
    let time = |nanoseconds: i64| Timestamp::from_nanosecond(nanoseconds.into()).ok().filter(|_| nanoseconds > 0);
    let state = match status.state() {
        cri::ContainerState::ContainerCreated => RunState::Created,
        cri::ContainerState::ContainerRunning => RunState::Running,
        cri::ContainerState::ContainerUnknown => RunState::Unknown,
        cri::ContainerState::ContainerExited => {
            let finished_at = time(status.finished_at);
            let ago = finished_at.and_then(|at| Duration::try_from(Timestamp::now().duration_since(at)).ok());
            let copy = status.clone();
            let written = blocking(move || last_words(&copy)).await.unwrap_or_default();
            let parts: Vec<&str> =
                [status.message.as_str(), &written].into_iter().filter(|it| !it.is_empty()).collect();
            let code = status.exit_code;
            let reason = status.reason;
            let message = parts.join(": ");
            RunState::Exited(Exit { code, reason, message, finished_at, ago: watched.then(|| ago.unwrap_or_default()) })
        }
    };
    let metadata = listed.metadata.unwrap_or_default();
    let note = |key: &str| listed.annotations.get(key);
    let on_stop = note(label::PRE_STOP).and_then(|it| from_json(it)).map(|hook| {
        Arc::new(Container {
            name: metadata.name.clone(),
            lifecycle: Some(Box::new(Lifecycle { pre_stop: Some(hook), ..Lifecycle::default() })),
            ports: note(label::PORTS).and_then(|it| from_json(it)).unwrap_or_default(),
            ..Container::default()
        })
    });
    let run = Run {
        id: listed.id.as_str().into(),
        sandbox: Some(listed.pod_sandbox_id.as_str().into()),
        name: metadata.name,
        attempt: metadata.attempt,
        state,
        started_at: time(status.started_at),
        hash: note(label::HASH).cloned(),
        streak: note(label::STREAK).and_then(|it| it.parse().ok()).unwrap_or(0),
        round: Some(note(label::ROUND).and_then(|it| it.parse().ok()).unwrap_or(0)),
        grace_seconds: note(label::GRACE).and_then(|it| it.parse().ok()),
        on_stop,
        image: status.image.unwrap_or_default().image,
        image_ref: status.image_ref,
        user: status.user.and_then(|it| it.linux).map(|it| User {
            linux: LinuxUser { uid: it.uid, gid: it.gid, supplemental_groups: it.supplemental_groups },
        }),
        ..Run::default()
    };
    Ok((status.state, run))
}

/// What an ended container wrote to its termination file, or else the end of its log where it asks for that.
fn last_words(status: &cri::ContainerStatus) -> std::io::Result<String> {
    let path = status.annotations.get(label::MESSAGE_PATH);
    let file = status.mounts.iter().rev().find(|mount| Some(&mount.container_path) == path);
    let written = file.and_then(|mount| tail(Path::new(&mount.host_path), MAX_MESSAGE).ok()).unwrap_or_default();
    let fall_back = status.annotations.get(label::MESSAGE_POLICY).is_some_and(|it| it == "FallbackToLogsOnError");
    if !written.is_empty() || !fall_back || status.exit_code == 0 {
        return Ok(written);
    }
    // A line of the log is a time, a stream, F or P for a whole or partial line, and the text.
    let log = tail(Path::new(&status.log_path), 64 << 10)?;
    let mut lines: Vec<String> = (log.lines().rev().take(MAX_LOG_LINES))
        .filter_map(|line| match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
            [_, "stdout" | "stderr", tag, text] => {
                Some(format!("{text}{}", if tag.starts_with('P') { "" } else { "\n" }))
            }
            _ => None,
        })
        .collect();
    lines.reverse();
    let text = lines.concat();
    Ok(text[text.ceil_char_boundary(text.len().saturating_sub(MAX_LOG_MESSAGE))..].to_owned())
}

fn tail(path: &Path, most: u64) -> std::io::Result<String> {
    let mut file = std::fs::File::open(path)?;
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(most)))?;
    file.take(most).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// By way of a `Value`, whose reader the model has already.
fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> Option<T> {
    T::deserialize(&serde_json::from_str::<serde_json::Value>(text).ok()?).ok()
}
