//! The pace of a worker's retries.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_core::blocker::Blocker;
use holdfast_host::task::Retry;
use tokio::time::Instant;

/// Work that can fail, and is then retried at a pace of its own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Job {
    Look,
    HostPaths,
    /// Taking CPUs, memory, devices and user ids.
    Allocation,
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

#[derive(Default)]
pub(super) struct Retries {
    failures: BTreeMap<Job, Failure>,
    /// When the loop must run again though nothing wakes it. Each pass sets it anew.
    pub alarm: Option<Instant>,
}

struct Failure {
    blocker: Blocker,
    retry: Retry,
    again: Instant,
}

impl Retries {
    pub fn ring_at(&mut self, moment: Instant) {
        self.alarm = Some(self.alarm.map_or(moment, |alarm| alarm.min(moment)));
    }

    pub fn ring_in(&mut self, pause: Duration) {
        self.ring_at(Instant::now() + pause);
    }

    /// Whether a job may be tried now. If not, the loop runs again when it may.
    pub fn is_due(&mut self, job: &Job) -> bool {
        let again = self.failures.get(job).map(|it| it.again).filter(|again| *again > Instant::now());
        again.inspect(|again| self.ring_at(*again)).is_none()
    }

    pub fn failure(&self, job: &Job) -> Option<&Blocker> {
        self.failures.get(job).map(|it| &it.blocker)
    }

    pub fn failures(&self) -> impl Iterator<Item = (&Job, &Blocker)> {
        self.failures.iter().map(|(job, it)| (job, &it.blocker))
    }

    /// Returns the pause until the next try.
    pub fn fail(&mut self, job: Job, blocker: Blocker) -> Duration {
        let first = Retry::new(Duration::from_millis(250), Duration::from_secs(15));
        let mut retry = self.failures.remove(&job).map_or(first, |it| it.retry);
        let pause = retry.next_pause();
        let again = Instant::now() + pause;
        self.ring_at(again);
        self.failures.insert(job, Failure { blocker, retry, again });
        pause
    }

    /// For a job that has succeeded, or whose cause of failure may have gone.
    pub fn forget(&mut self, job: &Job) {
        self.failures.remove(job);
    }

    pub fn forget_all(&mut self) {
        self.failures.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_job_waits_ever_longer_and_holds_up_no_other() {
        let mut retries = Retries::default();
        let pauses = [(); 8].map(|()| retries.fail(Job::Sandbox, Blocker::failed("no")));
        assert!(pauses[0] < Duration::from_millis(301) && pauses[..7].is_sorted(), "{pauses:?}");
        assert!((15..=18).contains(&pauses[7].as_secs()), "{pauses:?}");
        retries.alarm = None;
        assert!(retries.is_due(&Job::Look) && retries.alarm.is_none());
        assert!(!retries.is_due(&Job::Sandbox) && retries.alarm.is_some());
        retries.forget(&Job::Sandbox);
        assert!(retries.is_due(&Job::Sandbox));
        assert!(retries.fail(Job::Sandbox, Blocker::failed("no")) < Duration::from_millis(301));
    }
}
