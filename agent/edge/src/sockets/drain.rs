//! A server's clean stop: it takes nothing new, and finishes what it has taken.

use std::time::Duration;

use tokio::sync::watch;

/// What arrives meanwhile waits, and resolvers ask again after as little as 2.5 s.
const PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub struct Drain(watch::Sender<bool>);

/// The stop waits until each of these is dropped.
#[derive(Clone)]
pub struct Duty(watch::Receiver<bool>);

impl Drain {
    pub fn duty(&self) -> Duty {
        Duty(self.0.subscribe())
    }

    pub async fn finish(&self) {
        self.0.send_replace(true);
        let _ = tokio::time::timeout(PATIENCE, self.0.closed()).await;
    }
}

impl Duty {
    /// Returns once the stop has begun.
    pub async fn ending(&mut self) {
        let _ = self.0.wait_for(|it| *it).await;
    }

    /// The outcome of a wait for new work, unless the stop comes first.
    pub async fn unless_ending<T>(&mut self, wait: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.ending() => None,
            outcome = wait => Some(outcome),
        }
    }
}
