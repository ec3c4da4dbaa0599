//! Limits how many sandboxes are made at once. While starts are queued, status updates, normal events and clean-ups are delayed.
//!
//! Starts are bound by the processor. All at once, they cost more and every pod is ready last.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

/// A start that takes longer is waiting for something, or hangs, and gives its place up.
const TURN: Duration = Duration::from_secs(1);
/// A pod's containers start within this of its sandbox.
const LULL: Duration = Duration::from_millis(500);
/// The longest that queued starts delay a status update or an event.
pub const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct StartLimiter(Arc<(Semaphore, watch::Sender<State>)>);

#[derive(Default)]
struct State {
    /// The starts that are under way or queued.
    starts: usize,
    has_queued: bool,
}

struct Counted<'a>(&'a watch::Sender<State>);

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|it| it.starts -= 1);
    }
}

impl Default for StartLimiter {
    fn default() -> Self {
        // A start also waits for the disk, and then another can use its core.
        Self::with_places(2 * std::thread::available_parallelism().map_or(1, usize::from))
    }
}

impl StartLimiter {
    fn with_places(places: usize) -> Self {
        Self(Arc::new((Semaphore::new(places), watch::Sender::default())))
    }

    /// Runs `start` in its turn. `None` where `called_off` ends before that.
    pub async fn in_turn<T>(&self, called_off: impl Future, start: impl Future<Output = T>) -> Option<T> {
        let (places, state) = &*self.0;
        state.send_modify(|it| {
            it.starts += 1;
            it.has_queued |= places.available_permits() == 0;
        });
        let _counted = Counted(state);
        let place = tokio::select! {
            biased;
            place = places.acquire() => place,
            _ = called_off => return None,
        };
        let lapse = async {
            sleep(TURN).await;
            drop(place);
            std::future::pending().await
        };
        tokio::select! {
            outcome = start => Some(outcome),
            never = lapse => never,
        }
    }

    pub fn has_queue(&self) -> bool {
        let state = self.0.1.borrow();
        state.has_queued && state.starts > 0
    }

    /// Returns at once unless pods have had to queue, and else when they have all started.
    pub async fn drained(&self) {
        let mut state = self.0.1.subscribe();
        while state.wait_for(|it| !it.has_queued || it.starts == 0).await.is_ok_and(|it| it.has_queued) {
            if timeout(LULL, state.wait_for(|it| !it.has_queued || it.starts > 0)).await.is_err() {
                self.0.1.send_modify(|it| it.has_queued = false);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use futures_util::future::join_all;
    use tokio::time::Instant;

    use super::*;

    /// The milliseconds after which each of these starts began, and after which news could go.
    async fn times(starts: &[u64]) -> (Vec<u128>, u128) {
        let start_limiter = StartLimiter::with_places(2);
        let began = Instant::now();
        let start = async |lasts| {
            let at = began.elapsed().as_millis();
            sleep(Duration::from_millis(lasts)).await;
            at
        };
        let all =
            join_all(starts.iter().map(async |it| start_limiter.in_turn(pending::<()>(), start(*it)).await.unwrap()));
        tokio::join!(biased; all, async {
            start_limiter.drained().await;
            began.elapsed().as_millis()
        })
    }

    #[tokio::test(start_paused = true)]
    async fn only_starts_that_have_to_queue_hold_news_back() {
        assert_eq!(times(&[100, 100]).await, (vec![0, 0], 0));
        assert_eq!(times(&[100, 300, 100, 100]).await, (vec![0, 0, 100, 200], 800));
    }

    #[tokio::test(start_paused = true)]
    async fn starts_that_hang_give_their_places_up() {
        assert_eq!(times(&[60_000, 60_000, 100]).await.0, [0, 0, 1000]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_start_that_is_called_off_in_the_queue_never_runs() {
        let start_limiter = StartLimiter::with_places(0);
        assert_eq!(start_limiter.in_turn(ready(()), ready("ran")).await, None);
        timeout(2 * LULL, start_limiter.drained()).await.unwrap();
    }
}
