//! The pace of a worker's retries.

use std::time::Duration;

use holdfast_host::task::Retry;
use tokio::time::Instant;

use super::worker::Worker;

/// Work that can fail, and is then retried at a pace of its own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Job {
    Look,
    HostPaths,
    Supplies,
    /// Looking whether a volume that does not mount has been attached anew.
    Attachments,
    Sandbox,
    Addresses,
    Container(String),
    /// Stopping or removing the sandbox or container with this id.
    Ending(String),
    Resize,
    /// Preparing resource claims, or giving them back.
    Claims,
    Cleanup,
}

pub(super) struct Setback {
    why: String,
    retry: Retry,
    again: Instant,
}

impl Worker {
    pub(super) fn ring_at(&mut self, moment: Instant) {
        self.alarm = Some(self.alarm.map_or(moment, |alarm| alarm.min(moment)));
    }

    /// Whether a job may be tried now. If not, the loop runs again when it may.
    pub(super) fn is_due(&mut self, job: &Job) -> bool {
        let again = self.setbacks.get(job).map(|it| it.again).filter(|again| *again > Instant::now());
        again.inspect(|again| self.ring_at(*again)).is_none()
    }

    pub(super) fn setback(&self, job: &Job) -> Option<String> {
        self.setbacks.get(job).map(|it| it.why.clone())
    }

    /// Notes how a job went, and passes the outcome on.
    pub(super) fn settle<T>(&mut self, job: Job, outcome: Result<T, String>) -> Result<T, String> {
        let earlier = self.setbacks.remove(&job);
        if let Err(why) = &outcome {
            let mut retry =
                earlier.map_or(Retry::new(Duration::from_millis(250), Duration::from_secs(15)), |it| it.retry);
            let again = Instant::now() + retry.next_pause();
            // The others are told as events. A first failed look is usually a container that went meanwhile.
            if matches!(job, Job::Ending(_) | Job::Cleanup)
                || (job == Job::Look && again > Instant::now() + Duration::from_secs(1))
            {
                let title = self.pod.as_ref().map_or(self.uid.to_string(), |pod| pod.title());
                self.complaint.raise(format!("pod {title}: {why}"));
            }
            self.ring_at(again);
            self.setbacks.insert(job, Setback { why: why.clone(), retry, again });
        }
        outcome
    }
}
