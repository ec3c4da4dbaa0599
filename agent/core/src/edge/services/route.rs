//! What becomes of a new connection to each address of a Service.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;

use super::routing::{Hints, Routing};
use crate::digest;
use crate::edge::zone::{Endpoint, Port, ServiceName, Shape, Slice, Zone};

/// This node, as far as routes depend on it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    pub node: String,
    /// Its label `topology.kubernetes.io/zone`.
    pub zone: String,
    pub node_port_addresses: BTreeSet<IpAddr>,
    pub pod_ranges: Vec<IpNet>,
    /// Its kernel would refuse a table of that family, and with it the whole transaction.
    pub lacks_ipv6: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

/// What a client connects to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frontend {
    pub ip: IpAddr,
    pub protocol: Protocol,
    pub port: u16,
}

/// Anyone can write any address into a Service, so where two claim a frontend, the earlier kind here wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    ClusterIp,
    NodePort,
    Balancer,
    ExternalIp,
}

/// A traffic policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Pool {
    Cluster,
    Local,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Source {
    Range(IpNet),
    Host,
}

/// The clients that keep to one endpoint of one port of a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Affinity {
    pub id: u64,
    pub seconds: u32,
}

/// Few of these name a frontend or an endpoint, so most Services share theirs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Action {
    Refuse,
    Drop,
    /// To any of the frontend's endpoints in a pool.
    Spread(Pool, usize),
    /// To the endpoint that knows the client, or else any.
    Stick(Protocol, Vec<(SocketAddr, Affinity)>),
    /// The connection leaves with the host's address, so that its answers come back this way.
    Masquerade(Arc<Action>),
    /// The first case that fits, or else the last action.
    BySource(Vec<(Source, Arc<Action>)>, Arc<Action>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub kind: Kind,
    pub action: Arc<Action>,
    /// The endpoints of each [`Pool`] that is spread over.
    pub pools: [Vec<SocketAddr>; 2],
    /// The endpoints that may be on this node, and so be their own clients.
    pub hairpins: Vec<IpAddr>,
    /// For UDP, which has no end: where a flow may go on.
    pub serving: Vec<SocketAddr>,
}

/// One endpoint of one port.
struct Backend<'a> {
    address: SocketAddr,
    endpoint: &'a Endpoint,
    is_ready: bool,
}

/// One port of a Service, in one family.
struct ServicePort<'a> {
    name: &'a ServiceName,
    port: &'a Port,
    cluster_ip: IpAddr,
    routing: &'a Routing,
    place: &'a Place,
    backends: Vec<Backend<'a>>,
}

impl Protocol {
    /// In either case.
    pub fn named(word: &str) -> Option<Self> {
        let all = [("tcp", Self::Tcp), ("udp", Self::Udp), ("sctp", Self::Sctp)];
        all.into_iter().find_map(|(name, it)| name.eq_ignore_ascii_case(word).then_some(it))
    }
}

impl Route {
    /// What finally becomes of a pod's connection from this address.
    pub fn action_for(&self, pod: IpAddr) -> &Action {
        let fits = |it: &&(Source, _)| matches!(it.0, Source::Range(range) if range.contains(&pod));
        let mut action = &self.action;
        loop {
            action = match &**action {
                Action::Masquerade(next) => next,
                Action::BySource(cases, otherwise) => cases.iter().find(fits).map_or(otherwise, |it| &it.1),
                last => return last,
            };
        }
    }
}

impl Action {
    /// Those that it leads to.
    pub fn parts(&self) -> Vec<&Arc<Self>> {
        match self {
            Self::Masquerade(next) => vec![next],
            Self::BySource(cases, otherwise) => cases.iter().map(|it| &it.1).chain([otherwise]).collect(),
            _ => Vec::new(),
        }
    }

    fn spreads_over(&self, pool: Pool) -> bool {
        matches!(self, Self::Spread(it, _) if *it == pool) || self.parts().iter().any(|it| it.spreads_over(pool))
    }
}

fn masqueraded(action: &Arc<Action>) -> Arc<Action> {
    match **action {
        Action::Refuse | Action::Drop => action.clone(),
        _ => Action::Masquerade(action.clone()).into(),
    }
}

/// The sources of the cases do not overlap, so one that ends as the rest do can be left out.
fn by_source(cases: impl IntoIterator<Item = (Source, Arc<Action>)>, otherwise: Arc<Action>) -> Arc<Action> {
    let cases = Vec::from_iter(cases.into_iter().filter(|it| it.1 != otherwise));
    if cases.is_empty() { otherwise } else { Action::BySource(cases, otherwise).into() }
}

/// Nothing for a Service that is gone, has no address, or is another proxy's.
pub fn routes(zone: &Zone, name: &ServiceName, place: &Place) -> Vec<(Frontend, Route)> {
    let Some(service) = zone.services().get(name) else { return Vec::new() };
    let (Shape::Addressed { addresses, ports }, Some(routing)) = (&service.shape, &service.routing) else {
        return Vec::new();
    };
    let scope = zone.scope(name);
    let mut all = Vec::new();
    let addresses = addresses.iter().filter(|it| it.is_ipv4() || !place.lacks_ipv6);
    for (&cluster_ip, port) in addresses.flat_map(|ip| ports.iter().map(move |port| (ip, port))) {
        let mut backends = Vec::from_iter(zone.routed_slices(name).flat_map(|slice| backends(zone, name, slice, port)));
        backends.retain(|it| it.address.is_ipv4() == cluster_ip.is_ipv4());
        backends.retain(|it| scope.has(it.endpoint.node.as_deref().unwrap_or_default()));
        // An endpoint that moves between slices is in both for a moment.
        backends.sort_by_key(|it| (it.address, !it.is_ready));
        backends.dedup_by_key(|it| it.address);
        all.extend(ServicePort { name, port, cluster_ip, routing, place, backends }.routes());
    }
    all
}

fn backends<'a>(
    zone: &'a Zone,
    name: &ServiceName,
    slice: &'a Slice,
    port: &'a Port,
) -> impl Iterator<Item = Backend<'a>> + use<'a> {
    let target = slice.ports.iter().find(|it| it.name == port.name && it.protocol == port.protocol);
    let all = zone.ready(name, slice).map(|it| (it, true)).chain(zone.ending(slice).map(|it| (it, false)));
    all.filter_map(move |(endpoint, is_ready)| {
        Some(Backend { address: SocketAddr::new(endpoint.address, target?.number), endpoint, is_ready })
    })
}

/// A Service's port for load balancers' checks, and how many ready endpoints it has here.
pub fn health_check(zone: &Zone, name: &ServiceName, node: &str) -> Option<(u16, usize)> {
    let port = zone.services().get(name)?.routing.as_ref()?.health_check_port?;
    let here =
        zone.routed_slices(name).flat_map(|it| zone.ready(name, it)).filter(|it| it.node.as_deref() == Some(node));
    let (v4, v6): (BTreeSet<_>, _) = here.map(|it| it.address).partition(IpAddr::is_ipv4);
    Some((port, v4.len().max(v6.len())))
}

impl ServicePort<'_> {
    fn routes(&self) -> Vec<(Frontend, Route)> {
        let Some(protocol) = Protocol::named(&self.port.protocol) else { return Vec::new() };
        let Self { routing, port, .. } = self;
        let node_port = routing.node_ports.iter().find(|it| it.name == port.name && it.protocol == port.protocol);
        let mut frontends = vec![(Kind::ClusterIp, self.cluster_ip, port.number)];
        for node_port in node_port.iter() {
            frontends.extend(self.place.node_port_addresses.iter().map(|&ip| (Kind::NodePort, ip, node_port.number)));
        }
        frontends.extend(routing.balancer_ips.iter().map(|&ip| (Kind::Balancer, ip, port.number)));
        frontends.extend(routing.external_ips.iter().map(|&ip| (Kind::ExternalIp, ip, port.number)));
        frontends.retain(|it| self.is_of_family(it.1));

        let pools = [self.cluster_pool(), self.local_pool()];
        let actions = [Pool::Cluster, Pool::Local].map(|it| self.choice(protocol, it, &pools[it as usize]));
        let may_be_here = |it: &&Backend| it.endpoint.node.as_deref().is_none_or(|it| it == self.place.node);
        let route = |(kind, ip, port)| {
            let action = match kind {
                Kind::ClusterIp => self.internal(&actions),
                Kind::Balancer => self.guarded(ip, self.external(&actions)),
                Kind::NodePort | Kind::ExternalIp => self.external(&actions),
            };
            let used = |pool| if action.spreads_over(pool) { pools[pool as usize].clone() } else { Vec::new() };
            let route = Route {
                kind,
                pools: [Pool::Cluster, Pool::Local].map(used),
                hairpins: self.backends.iter().filter(may_be_here).map(|it| it.address.ip()).collect(),
                serving: self.backends.iter().filter(|_| protocol == Protocol::Udp).map(|it| it.address).collect(),
                action,
            };
            (Frontend { ip, protocol, port }, route)
        };
        frontends.into_iter().map(route).collect()
    }

    fn is_of_family(&self, ip: IpAddr) -> bool {
        ip.is_ipv4() == self.cluster_ip.is_ipv4()
    }

    /// The ready ones among these, or else the terminating ones.
    fn usable(&self, is_wanted: impl Fn(&Backend) -> bool) -> Vec<SocketAddr> {
        let wanted = || self.backends.iter().filter(|it| is_wanted(it));
        let has_ready = wanted().any(|it| it.is_ready);
        wanted().filter(|it| it.is_ready == has_ready).map(|it| it.address).collect()
    }

    /// Hints count only if every ready endpoint has one, and one is for this node.
    fn cluster_pool(&self) -> Vec<SocketAddr> {
        let hinted = |own: &String, names: fn(&Hints) -> &[String]| {
            let is_for_us = |it: &Backend| it.endpoint.hints.as_deref().is_some_and(|it| names(it).contains(own));
            let has_any = |it: &Backend| it.endpoint.hints.as_deref().is_some_and(|it| !names(it).is_empty());
            let all_have = self.backends.iter().filter(|it| it.is_ready).all(has_any);
            Some(self.usable(|it| all_have && it.is_ready && is_for_us(it))).filter(|it| !it.is_empty())
        };
        hinted(&self.place.node, |it| &it.nodes)
            .or_else(|| hinted(&self.place.zone, |it| &it.zones))
            .unwrap_or_else(|| self.usable(|_| true))
    }

    fn local_pool(&self) -> Vec<SocketAddr> {
        self.usable(|it| it.endpoint.node.as_deref() == Some(&self.place.node))
    }

    fn choice(&self, protocol: Protocol, pool: Pool, endpoints: &[SocketAddr]) -> Arc<Action> {
        let sticky = |seconds, to: SocketAddr| (to, Affinity { id: digest((self.name, &self.port.name, to)), seconds });
        Arc::new(match self.routing.affinity {
            _ if self.backends.is_empty() => Action::Refuse,
            // A balancer that has not yet seen the failed health check sends the client's next try elsewhere.
            _ if endpoints.is_empty() => Action::Drop,
            Some(seconds) => Action::Stick(protocol, endpoints.iter().map(|&to| sticky(seconds, to)).collect()),
            None => Action::Spread(pool, endpoints.len()),
        })
    }

    fn pods(&self, action: &Arc<Action>) -> Vec<(Source, Arc<Action>)> {
        let ranges = self.place.pod_ranges.iter().filter(|it| self.is_of_family(it.addr()));
        ranges.map(|it| (Source::Range(*it), action.clone())).collect()
    }

    /// Where the pods' ranges are not known, whoever is not the host is taken for a pod.
    fn internal(&self, [cluster, local]: &[Arc<Action>; 2]) -> Arc<Action> {
        let plain = if self.routing.is_internally_local { local } else { cluster };
        match self.pods(plain) {
            pods if pods.is_empty() => by_source([(Source::Host, masqueraded(plain))], plain.clone()),
            pods => by_source(pods, masqueraded(plain)),
        }
    }

    /// Under the policy Local, the node's own clients would have come back from the balancer to any node.
    fn external(&self, [cluster, local]: &[Arc<Action>; 2]) -> Arc<Action> {
        if !self.routing.is_externally_local {
            return masqueraded(cluster);
        }
        by_source(self.pods(cluster).into_iter().chain([(Source::Host, masqueraded(cluster))]), local.clone())
    }

    fn guarded(&self, balancer: IpAddr, action: Arc<Action>) -> Arc<Action> {
        let Some(ranges) = &self.routing.source_ranges else { return action };
        let ranges = || ranges.iter().copied().filter(|it| self.is_of_family(it.addr()));
        // A host that has the balancer's address calls from it.
        let has_host = ranges().any(|range| self.place.node_port_addresses.iter().any(|ip| range.contains(ip)));
        let allowed = ranges().chain(has_host.then(|| balancer.into()));
        by_source(allowed.map(|it| (Source::Range(it), action.clone())), Action::Drop.into())
    }
}
