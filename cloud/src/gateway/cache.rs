//! A bounded cache, where callers with one question share one answer.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use holdfast_controller::part::lock;
use ring::digest::{SHA256, digest};
use tokio::sync::OnceCell;

/// It holds up to twice this.
const GENERATION: usize = 25_000;

type Slot<T> = Arc<OnceCell<(T, Instant)>>;

/// Keys are kept as digests, so it holds no token. What has been used lately is in the first map.
pub struct Cache<T>(Mutex<[HashMap<Vec<u8>, Slot<T>>; 2]>);

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Cache<T> {
    fn slot(&self, key: &[u8]) -> Slot<T> {
        let key = digest(&SHA256, key);
        let [new, old] = &mut *lock(&self.0);
        let is_good = |it: &Slot<T>| it.get().is_none_or(|it| it.1 > Instant::now());
        if let Some(slot) = new.get(key.as_ref()).filter(|it| is_good(it)) {
            return slot.clone();
        }
        let slot = old.remove(key.as_ref()).filter(is_good).unwrap_or_default();
        if new.len() >= GENERATION {
            *old = std::mem::take(new);
        }
        new.insert(key.as_ref().into(), slot.clone());
        slot
    }

    /// `ask` gives an answer and how long it holds. An error is not kept.
    pub async fn get<E, F>(&self, key: &[u8], ask: impl FnOnce() -> F) -> Result<T, E>
    where
        F: Future<Output = Result<(T, Duration), E>>,
    {
        let slot = self.slot(key);
        let ask = || async { Box::pin(ask()).await.map(|(answer, life)| (answer, Instant::now() + life)) };
        Ok(slot.get_or_try_init(ask).await?.0.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn it_is_bounded_and_keeps_what_is_in_use_until_that_runs_out() {
        let cache = Cache::default();
        let get = async |key: usize, answer: usize, life| {
            cache.get(&key.to_le_bytes(), || async { Ok::<_, ()>((answer, life)) }).await
        };
        let hour = Duration::from_secs(3600);
        for key in 0..3 * GENERATION {
            assert_eq!(get(if key % 1000 == 0 { 0 } else { key }, key, hour).await == Ok(0), key % 1000 == 0);
        }
        assert!(lock(&cache.0).iter().all(|it| it.len() <= GENERATION));
        assert_eq!(
            [get(1, 7, Duration::ZERO).await, get(1, 8, hour).await, get(1, 9, hour).await],
            [Ok(7), Ok(8), Ok(8)]
        );
    }
}
