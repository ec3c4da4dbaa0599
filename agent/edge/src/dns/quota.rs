//! A bound on work in all and for each client, so that one pod cannot shut the others out.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use holdfast_host::task::lock;

pub struct Quota {
    what: &'static str,
    most: (usize, usize),
    held: Mutex<Vec<IpAddr>>,
    told: std::sync::Once,
}

/// Counts against its client until it is dropped.
pub struct Place(Arc<Quota>, IpAddr);

impl Quota {
    pub fn new(what: &'static str, most: (usize, usize)) -> Arc<Self> {
        Arc::new(Self { what, most, held: Mutex::default(), told: std::sync::Once::new() })
    }

    pub fn take(self: &Arc<Self>, client: IpAddr) -> Option<Place> {
        let mut held = lock(&self.held);
        let (in_all, each) = self.most;
        if held.len() >= in_all || held.iter().filter(|it| **it == client).count() >= each {
            let what = self.what;
            self.told
                .call_once(|| tracing::warn!("dns: {client} is past the limit of {each} {what}, or {in_all} in all"));
            return None;
        }
        held.push(client);
        Some(Place(self.clone(), client))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut held = lock(&self.0.held);
        if let Some(index) = held.iter().position(|it| *it == self.1) {
            held.swap_remove(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_client_cannot_take_every_place_and_a_place_comes_back() {
        let quota = Quota::new("things", (3, 2));
        let places = [1, 1, 1, 2, 3].map(|n| quota.take([127, 0, 0, n].into()));
        assert_eq!(places.each_ref().map(Option::is_some), [true, true, false, true, false]);
        drop(places);
        assert!(quota.take([127, 0, 0, 1].into()).is_some());
    }
}
