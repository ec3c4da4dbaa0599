//! Answers that are remembered for a while, in bounded space.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ring::digest::{SHA256, digest};

pub const CAPACITY: usize = 1024;

/// Only a hash of each question is kept, since a question may be a token, and of any size.
#[derive(Debug, Default)]
pub struct Cache<T>(BTreeMap<Box<[u8]>, (T, Instant)>);

impl<T: Clone> Cache<T> {
    pub fn get(&self, question: &str, now: Instant) -> Option<T> {
        let (answer, expiry) = self.0.get(digest(&SHA256, question.as_bytes()).as_ref())?;
        (now < *expiry).then(|| answer.clone())
    }

    /// When full it gives up the answer nearest its end, and one that `is_precious` only if all are.
    pub fn put(&mut self, question: &str, answer: T, life: Duration, now: Instant, is_precious: fn(&T) -> bool) {
        self.0.retain(|_, (_, expiry)| now < *expiry);
        if self.0.len() >= CAPACITY
            && let Some((key, _)) = self.0.iter().min_by_key(|(_, (answer, expiry))| (is_precious(answer), *expiry))
        {
            self.0.remove(&key.clone());
        }
        if let Some(expiry) = now.checked_add(life) {
            self.0.insert(digest(&SHA256, question.as_bytes()).as_ref().into(), (answer, expiry));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn an_answer_lasts_for_its_life_and_no_longer() {
        let mut cache = Cache::default();
        let now = Instant::now();
        cache.put("a", true, MINUTE, now, |it| *it);
        cache.put("b", true, Duration::ZERO, now, |it| *it);
        assert_eq!(cache.get("a", now + MINUTE / 2), Some(true));
        assert_eq!([cache.get("a", now + MINUTE), cache.get("b", now)], [None, None]);
    }

    #[test]
    fn a_flood_of_refusals_neither_grows_it_nor_pushes_a_grant_out() {
        let mut cache = Cache::default();
        let now = Instant::now();
        cache.put("good", true, MINUTE, now, |it| *it);
        (0..CAPACITY + 50).for_each(|number| cache.put(&number.to_string(), false, 2 * MINUTE, now, |it| *it));
        assert_eq!((cache.0.len(), cache.get("good", now)), (CAPACITY, Some(true)));
    }
}
