//! A table as it is served, and the choice of an endpoint.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use holdfast_formats::readiness::Verdicts;

use super::endpoint::Endpoint;
use super::metrics::Metrics;
use crate::control::store::Accepted;
use crate::objects::route::Strategy;
use crate::table::{Link, Target};

/// Steps of the golden ratio spread turns over any weights far more evenly than chance does.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Default)]
pub struct Routing {
    pub accepted: Arc<Accepted>,
    /// The node's agent's, which count before the table's.
    pub verdicts: Arc<Verdicts>,
    /// One for each of the table's backends.
    balancers: Vec<Balancer>,
    /// For each of its hosts.
    pub metrics: HashMap<String, Arc<Mutex<Metrics>>>,
}

struct Balancer {
    strategy: Strategy,
    endpoints: Box<[Arc<Endpoint>]>,
    turn: AtomicU64,
    /// For the routes whose first target it is.
    spin: AtomicU64,
}

fn digest(parts: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    parts.hash(&mut hasher);
    hasher.finish()
}

impl Routing {
    pub fn after(&self, accepted: Arc<Accepted>, verdicts: Arc<Verdicts>) -> Self {
        let old = self.accepted.table.backends.iter().zip(&self.balancers);
        let old =
            old.flat_map(|(backend, it)| it.endpoints.iter().map(move |it| ((it.address, &backend.link), it.clone())));
        let mut known: HashMap<(SocketAddr, &Link), _> = old.collect();
        let mut balancers = Vec::new();
        for backend in &accepted.table.backends {
            let endpoint = |address: &SocketAddr| {
                let key = (*address, &backend.link);
                let endpoint = known.get(&key).cloned().or_else(|| Endpoint::start(*address, &backend.link).ok())?;
                Some(known.entry(key).or_insert(endpoint).clone())
            };
            let said =
                backend.endpoints.iter().map(|it| (it, true)).chain(backend.unready.iter().map(|it| (it, false)));
            let ready = said.filter(|(address, is_ready)| *verdicts.get(&address.ip()).unwrap_or(is_ready));
            let endpoints = ready.map(|it| it.0).filter_map(endpoint).collect();
            let [turn, spin] = [(); 2].map(|()| fastrand::u64(..1 << 62).into());
            balancers.push(Balancer { strategy: backend.strategy, endpoints, turn, spin });
        }
        let metrics = accepted
            .table
            .hosts
            .keys()
            .map(|it| (it.clone(), self.metrics.get(it).cloned().unwrap_or_default()))
            .collect();
        Self { accepted, verdicts, balancers, metrics }
    }

    pub fn trim(&self) {
        self.balancers.iter().flat_map(|it| &it.endpoints).for_each(|it| it.pool.trim());
    }

    pub fn is_sticky(&self, targets: &[Target]) -> bool {
        targets.iter().any(|it| self.balancers.get(it.backend).is_some_and(|it| it.strategy == Strategy::Cookie))
    }

    /// A Service with no endpoint to offer leaves its share to the others. `failed` are passed over if any other is left.
    pub fn choose(&self, targets: &[Target], session: Option<&str>, failed: &[SocketAddr]) -> Option<&Arc<Endpoint>> {
        let is_open = |it: &Balancer| it.endpoints.iter().any(|it| it.rank().is_some());
        let open = || {
            targets
                .iter()
                .filter_map(|it| Some((u64::from(it.weight), self.balancers.get(it.backend).filter(|it| is_open(it))?)))
        };
        let mut balancer = open().next()?.1;
        if targets.len() > 1 {
            let fraction = session.map_or_else(|| balancer.spin.fetch_add(GOLDEN, Relaxed), digest);
            let mut point = ((u128::from(fraction) * u128::from(open().map(|it| it.0).sum::<u64>())) >> 64) as u64;
            balancer = open()
                .find(|(weight, _)| point.checked_sub(*weight).map(|rest| point = rest).is_none())
                .map_or(balancer, |it| it.1);
        }
        balancer.choose(session, failed)
    }
}

impl Balancer {
    fn choose(&self, session: Option<&str>, failed: &[SocketAddr]) -> Option<&Arc<Endpoint>> {
        let rank = |it: &Endpoint| Some((!failed.contains(&it.address), it.rank()?));
        let best = self.endpoints.iter().filter_map(|it| rank(it)).max()?;
        let all = || self.endpoints.iter().filter(move |it| rank(it) == Some(best));
        let count = all().count().max(1);
        let chosen = match self.strategy {
            Strategy::RoundRobin => all().nth(self.turn.fetch_add(1, Relaxed) as usize % count),
            Strategy::Random => all().nth(fastrand::usize(..count)),
            // Only the sessions of an endpoint that goes are moved.
            Strategy::Cookie => all().max_by_key(|it| digest((session, it.address))),
            Strategy::WeightedLeastRequest => {
                let first = fastrand::usize(..count);
                let step = fastrand::usize(1..count.max(2));
                [first, (first + step) % count]
                    .into_iter()
                    .filter_map(|it| all().nth(it))
                    .min_by_key(|it| it.pool.active())
            }
        };
        // Health may have changed meanwhile.
        chosen.or_else(|| self.endpoints.iter().find(|it| it.rank().is_some()))
    }
}
