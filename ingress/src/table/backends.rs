//! From a Service's port to the endpoints that this node is to use.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;

use holdfast_formats::site::Mates;
use holdfast_formats::{Invalid, invalid};

use super::{Backend, Link, Table};
use crate::objects::route::Strategy;
use crate::objects::{All, Endpoint, Port, Service, Slice, State};

pub struct Backends<'a> {
    services: &'a All<Service>,
    slices: HashMap<&'a str, Vec<&'a Slice>>,
    mates: &'a Mates,
    made: Vec<Backend>,
    indexes: HashMap<(&'a str, i64, Strategy, Link), usize>,
}

impl<'a> Backends<'a> {
    pub fn new(services: &'a All<Service>, all: &'a All<Slice>, mates: &'a Mates) -> Self {
        let mut slices = HashMap::<_, Vec<_>>::new();
        all.values().for_each(|it| slices.entry(it.service.as_str()).or_default().push(&**it));
        Self { services, slices, mates, made: Vec::new(), indexes: HashMap::new() }
    }

    /// `port` is a number or a name.
    pub fn add(
        &mut self,
        title: &str,
        port: &str,
        strategy: Strategy,
        link: impl FnOnce(&Port) -> Link,
    ) -> Result<usize, Invalid> {
        let (title, service) =
            self.services.get_key_value(title).ok_or_else(|| invalid!("Service {title} is missing"))?;
        let found = service.ports.iter().find(|it| it.name == port || port.parse() == Ok(it.number));
        let port = found.ok_or_else(|| invalid!("Service {title} has no TCP port {port}"))?;
        let key = (title.as_str(), port.number, strategy, link(port));
        if let Some(index) = self.indexes.get(&key) {
            return Ok(*index);
        }
        let [endpoints, unready] = self.endpoints(title, service, port);
        self.made.push(Backend { service: title.clone(), strategy, link: key.3.clone(), endpoints, unready });
        Ok(*self.indexes.entry(key).or_insert(self.made.len() - 1))
    }

    /// Those that serve, and those that are not ready. Those that are ending serve only where none is ready, and IPv6 only
    /// where there is no IPv4.
    fn endpoints(&self, title: &str, service: &Service, port: &Port) -> [Box<[SocketAddr]>; 2] {
        let slices = self.slices.get(title).into_iter().flatten();
        let with_port = slices.filter_map(|slice| Some((slice, slice.ports.iter().find(|it| it.0 == port.name)?.1)));
        let mut all =
            Vec::from_iter(with_port.flat_map(|(slice, number)| slice.endpoints.iter().map(move |it| (it, number))));
        let serving = all.iter().filter(|it| it.0.state == State::Ready).map(|it| it.0.node.as_str()).collect();
        let scope = self.mates.scope(&service.topology_keys, &serving);
        all.retain(|it| scope.has(&it.0.node));
        let (unready, usable): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| it.0.state == State::Unready);
        [usable, unready].map(|all| {
            let rank = |it: &Endpoint| (it.state, it.address.is_ipv4());
            let best = all.iter().map(|it| rank(it.0)).max();
            let chosen = all.iter().filter(|it| Some(rank(it.0)) == best);
            BTreeSet::from_iter(chosen.map(|it| SocketAddr::new(it.0.address, it.1))).into_iter().collect()
        })
    }

    /// Gives the table those that it uses.
    pub fn finish(self, table: &mut Table) {
        let mut used = Vec::new();
        let mut moved = HashMap::new();
        for target in table.targets() {
            target.backend = *moved.entry(target.backend).or_insert_with(|| {
                used.push(self.made[target.backend].clone());
                used.len() - 1
            });
        }
        table.backends = used;
    }
}
