//! The routes that are in force, and the least that must change in the kernel when some of them do.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::route::{Action, Affinity, Frontend, Kind, Pool, Protocol, Route};
use crate::edge::zone::ServiceName;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

/// One thing in the kernel. Each kind may name those before it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Item {
    /// With its hooks and its maps.
    Table(Family),
    Affinity(Family, Affinity),
    Chain(Family, Arc<Action>),
    /// Its ports that are no frontend's are refused.
    ClusterIp(IpAddr),
    Hairpin(IpAddr),
    /// With its number in the pool.
    Endpoint(Frontend, Pool, usize, SocketAddr),
    Frontend(Frontend, Arc<Action>),
}

/// One transaction.
#[derive(Debug, Default, PartialEq)]
pub struct Edit {
    pub removed: Vec<Item>,
    pub added: Vec<Item>,
    /// The frontends whose UDP flows may have gone stale. Each has where they may go on, or `None` if it is gone.
    pub flows: BTreeMap<SocketAddr, Option<Vec<SocketAddr>>>,
}

type Claim = (Arc<ServiceName>, Route);

#[derive(Default)]
pub struct Table {
    /// The first of each is in force.
    claims: BTreeMap<Frontend, Vec<Claim>>,
    frontends: BTreeMap<Arc<ServiceName>, Vec<Frontend>>,
    /// How many frontends need each of the items that they share.
    users: BTreeMap<Item, usize>,
}

impl Table {
    pub fn services(&self) -> usize {
        self.frontends.len()
    }

    /// Takes all the routes of each of these Services.
    pub fn update(&mut self, services: impl IntoIterator<Item = (ServiceName, Vec<(Frontend, Route)>)>) -> Edit {
        let mut earlier = BTreeMap::new();
        let mut actions = BTreeSet::<Arc<Action>>::new();
        for (name, mut routes) in services {
            // Most Services do the same, and share one copy of it.
            for (at, Route { action, .. }) in &mut routes {
                let in_force = self.users.get_key_value(&Item::Chain(Family::of(at.ip), action.clone()));
                match (in_force, actions.get(action)) {
                    (Some((Item::Chain(_, same), _)), _) | (_, Some(same)) => *action = same.clone(),
                    _ => drop(actions.insert(action.clone())),
                }
            }
            self.claim(name.into(), routes, &mut earlier);
        }
        let mut edit = Edit::default();
        let mut shifts = BTreeMap::<Item, isize>::new();
        for (frontend, before) in earlier {
            let mut after = self.claims.get_mut(&frontend).and_then(|it| it.first_mut()).map(|it| &mut it.1);
            if let (Some(before), Some(after)) = (&before, &mut after) {
                before.pools.iter().zip(&mut after.pools).for_each(|(before, after)| keep_places(before, after));
            }
            let [before, after] = [before.as_ref(), after.as_deref()];
            let serving = after.map(|it| &it.serving);
            if frontend.protocol == Protocol::Udp && before.map(|it| &it.serving) != serving {
                edit.flows.insert(SocketAddr::new(frontend.ip, frontend.port), serving.cloned());
            }
            let [before, after] = [before, after].map(|it| it.map(|it| items(frontend, it)).unwrap_or_default());
            let gone = before.difference(&after).map(|it| (it, -1));
            for (item, shift) in gone.chain(after.difference(&before).map(|it| (it, 1))) {
                match item {
                    Item::Endpoint(..) | Item::Frontend(..) if shift < 0 => edit.removed.push(item.clone()),
                    Item::Endpoint(..) | Item::Frontend(..) => edit.added.push(item.clone()),
                    shared => *shifts.entry(shared.clone()).or_default() += shift,
                }
            }
        }
        for (item, shift) in shifts.into_iter().filter(|it| it.1 != 0) {
            match self.users.entry(item) {
                Entry::Vacant(entry) => {
                    edit.added.push(entry.key().clone());
                    entry.insert(shift.unsigned_abs());
                }
                Entry::Occupied(mut entry) => match entry.get().saturating_add_signed(shift) {
                    0 => edit.removed.push(entry.remove_entry().0),
                    left => drop(entry.insert(left)),
                },
            }
        }
        edit
    }

    /// `earlier` gains what was in force at each frontend that this is the first to touch.
    fn claim(
        &mut self,
        name: Arc<ServiceName>,
        routes: Vec<(Frontend, Route)>,
        earlier: &mut BTreeMap<Frontend, Option<Route>>,
    ) {
        let old = self.frontends.remove(&name).unwrap_or_default();
        let new = Vec::from_iter(routes.iter().map(|it| it.0));
        for frontend in old.iter().chain(&new) {
            earlier.entry(*frontend).or_insert_with(|| Some(self.claims.get(frontend)?.first()?.1.clone()));
        }
        for frontend in old {
            if let Entry::Occupied(mut claims) = self.claims.entry(frontend) {
                claims.get_mut().retain(|it| it.0 != name);
                claims.get().is_empty().then(|| claims.remove());
            }
        }
        for (frontend, route) in routes {
            let claims = self.claims.entry(frontend).or_insert_with(|| Vec::with_capacity(1));
            let place = claims.partition_point(|it| (it.1.kind, &it.0) <= (route.kind, &name));
            claims.insert(place, (name.clone(), route));
        }
        if !new.is_empty() {
            self.frontends.insert(name, new);
        }
    }
}

/// Orders the new endpoints so that as many as can keep their numbers.
fn keep_places(before: &[SocketAddr], after: &mut Vec<SocketAddr>) {
    let mut rest = BTreeSet::from_iter(after.iter().copied());
    let kept = Vec::from_iter((0..after.len()).map(|place| rest.take(before.get(place)?)));
    *after = kept.into_iter().filter_map(|it| it.or_else(|| rest.pop_first())).collect();
}

fn items(frontend: Frontend, route: &Route) -> BTreeSet<Item> {
    let family = Family::of(frontend.ip);
    let mut all = vec![Item::Table(family), Item::Frontend(frontend, route.action.clone())];
    all.extend((route.kind == Kind::ClusterIp).then_some(Item::ClusterIp(frontend.ip)));
    all.extend(route.hairpins.iter().copied().map(Item::Hairpin));
    for (pool, endpoints) in [Pool::Cluster, Pool::Local].into_iter().zip(&route.pools) {
        all.extend(endpoints.iter().enumerate().map(|(number, to)| Item::Endpoint(frontend, pool, number, *to)));
    }
    let mut actions = vec![&route.action];
    while let Some(action) = actions.pop() {
        all.push(Item::Chain(family, action.clone()));
        if let Action::Stick(_, endpoints) = &**action {
            all.extend(endpoints.iter().map(|it| Item::Affinity(family, it.1)));
        }
        let mut parts = action.parts();
        parts.dedup();
        actions.extend(parts);
    }
    all.into_iter().collect()
}
