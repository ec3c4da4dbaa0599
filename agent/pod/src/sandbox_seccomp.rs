//! Gives sandboxes a tighter seccomp profile than the runtime's default, for as long as they bear it.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use holdfast_core::blocker::Blocker;
use holdfast_core::model::Pod;
use holdfast_core::pod::seccomp;
use holdfast_host::task::{Turns, blocking};
use holdfast_proto::cri;
use holdfast_proto::cri::security_profile::ProfileType;
use holdfast_sys::file::{read_bounded, write_durably};
use tokio::time::Instant;

use super::config::Context;

const FILE: &str = "sandbox-seccomp.json";
/// A pod that needs another sandbox within this may have lost the last one to its profile.
const TRIAL: Duration = Duration::from_secs(30);

/// For the whole node.
#[derive(Default)]
pub struct SandboxSeccomp {
    is_given_up: AtomicBool,
    writing: Turns,
}

/// When one pod got its latest sandbox, if that has the profile.
#[derive(Default)]
pub(super) struct Trial(Option<Instant>);

fn write_profile(file: &Path) -> std::io::Result<()> {
    let wanted = seccomp::profile().to_string().into_bytes();
    match read_bounded(file, wanted.len()) {
        Ok(found) if found == wanted => Ok(()),
        _ => write_durably(file, &wanted, 0o600),
    }
}

impl SandboxSeccomp {
    fn give_up(&self, pod: &Pod) {
        if !self.is_given_up.swap(true, Relaxed) {
            let title = pod.title();
            tracing::info!(
                "pod {title} lost a new sandbox, so sandboxes now get the runtime's default seccomp profile"
            );
        }
    }
}

impl Trial {
    /// The profile for the next sandbox. `None` leaves it the runtime's default.
    pub async fn begin(&mut self, context: &Context<'_>) -> Option<cri::SecurityProfile> {
        let Context { handles, pod, runtime, handler, .. } = *context;
        let node = &handles.sandbox_seccomp;
        if self.0.take().is_some_and(|at| at.elapsed() < TRIAL) {
            node.give_up(pod);
        }
        let is_wanted = handles.settings.own.sandbox.tight_seccomp && !node.is_given_up.load(Relaxed);
        (is_wanted && seccomp::suits(&runtime.name, handler)).then_some(())?;
        let file = handles.layout.own().join(FILE);
        let turn = node.writing.take(FILE).await;
        let localhost_ref = file.to_str()?.into();
        blocking(move || write_profile(&file).inspect(|()| drop(turn))).await.ok()?;
        self.0 = Some(Instant::now());
        Some(cri::SecurityProfile { profile_type: ProfileType::Localhost.into(), localhost_ref })
    }

    /// Takes the runtime's answer, from which the trial runs.
    pub fn note(&mut self, context: &Context<'_>, outcome: &Result<(), Blocker>) {
        match (self.0.take(), outcome) {
            (Some(_), Ok(())) => self.0 = Some(Instant::now()),
            (Some(_), Err(why)) if seccomp::may_explain(why.symptom()) => {
                context.handles.sandbox_seccomp.give_up(context.pod)
            }
            _ => {}
        }
    }

    /// For a sandbox that has lived until the agent stops it.
    pub fn pass(&mut self) {
        self.0 = None;
    }
}
