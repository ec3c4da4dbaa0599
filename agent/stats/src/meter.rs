//! Measures things that may be slow or hang. Each has at most one measurement under way, whoever asks.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_host::task::lock;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::storage::Space;

/// How long after its start anyone waits for a measurement.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long one that came late stands in for the next.
const KEPT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Meter(Arc<Mutex<BTreeMap<String, Entry>>>);

#[derive(Default)]
struct Entry {
    under_way: Option<(Instant, watch::Receiver<Option<Space>>)>,
    /// Without this, a tree that always takes too long would never be measured.
    late: Option<(Instant, Space)>,
}

impl Meter {
    /// `work` is dropped unstarted while an earlier one for the same `name` has not ended.
    pub async fn read(
        &self,
        name: String,
        work: impl Future<Output = Option<Space>> + Send + 'static,
    ) -> Option<Space> {
        let (deadline, mut outcome, late) = {
            let mut entries = lock(&self.0);
            entries.retain(|_, it| it.under_way.is_some() || it.late.is_some_and(|(at, _)| at.elapsed() < KEPT));
            let entry = entries.entry(name.clone()).or_default();
            let (deadline, outcome) = entry.under_way.get_or_insert_with(|| self.start(name, work)).clone();
            (deadline, outcome, entry.late.map(|(_, space)| space))
        };
        match timeout_at(deadline, outcome.changed()).await {
            Ok(_) => *outcome.borrow(),
            Err(_) => late,
        }
    }

    /// Waits for the measurements under way. Returns whether any has come, or may yet come, late.
    pub async fn finish(&self, limit: Duration) -> bool {
        let waits: Vec<_> = lock(&self.0).values().map(|it| it.under_way.clone()).collect();
        let deadline = Instant::now() + limit;
        for (_, mut outcome) in waits.iter().flatten().cloned().collect::<Vec<_>>() {
            let _ = timeout_at(deadline, outcome.changed()).await;
        }
        !waits.is_empty()
    }

    fn start(
        &self,
        name: String,
        work: impl Future<Output = Option<Space>> + Send + 'static,
    ) -> (Instant, watch::Receiver<Option<Space>>) {
        let entries = self.0.clone();
        let deadline = Instant::now() + PATIENCE;
        let (sender, outcome) = watch::channel(None);
        tokio::spawn(async move {
            let space = work.await;
            let now = Instant::now();
            match space.filter(|_| now >= deadline) {
                Some(space) => lock(&entries).insert(name, Entry { under_way: None, late: Some((now, space)) }),
                None => lock(&entries).remove(&name),
            };
            sender.send_replace(space);
        });
        (deadline, outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_hung_measurement_is_not_doubled_holds_up_no_other_and_counts_when_it_ends() {
        let meter = Meter::default();
        let (release, released) = tokio::sync::oneshot::channel();
        let space = |used| Some(Space { used: Some(used), ..Space::default() });
        assert_eq!(meter.read("slow".into(), async move { released.await.ok().and(space(1)) }).await, None);
        assert_eq!(meter.read("slow".into(), async move { space(2) }).await, None);
        assert_eq!(meter.read("other".into(), async move { space(3) }).await, space(3));
        release.send(()).unwrap();
        assert!(meter.finish(KEPT).await);
        assert_eq!(meter.read("slow".into(), std::future::pending()).await, space(1));
    }
}
