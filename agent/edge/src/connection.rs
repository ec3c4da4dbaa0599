//! `holdfast why --from --to`: what this node's rules do with one connection.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use holdfast_core::edge::network_policy::spec::Direction;
use holdfast_core::edge::services::route::{self, Action, Frontend, Protocol};
use holdfast_core::edge::zone::{ServiceName, Shape, Zone};
use holdfast_core::model::{Pod, PodStatus};
use holdfast_core::report::connection::{Connection, Hop, Target};
use holdfast_core::settings::Settings;
use holdfast_formats::Invalid;
use holdfast_host::task::lock;
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;

use crate::feed::Feed;
use crate::network_policy::{Enforcer, exempt};
use crate::services::place;

/// The parts that are asked. Each is `None` where it is off.
pub struct Parts<'a> {
    pub settings: &'a Settings,
    pub node: &'a NodeState,
    pub pods: &'a PodRegistry,
    pub feed: Option<&'a Arc<Mutex<Feed>>>,
    pub enforcer: Option<&'a Arc<Enforcer>>,
}

fn addresses(status: &PodStatus) -> Vec<IpAddr> {
    status.pod_ips.iter().flat_map(|it| it.ip.parse()).collect()
}

fn ready_endpoints(zone: &Zone, name: &ServiceName, shape: &Shape, to: Frontend) -> Vec<SocketAddr> {
    let Shape::Addressed { ports, .. } = shape else { return Vec::new() };
    let called = ports.iter().find(|it| it.number == to.port && Protocol::named(&it.protocol) == Some(to.protocol));
    let mut all = Vec::new();
    for slice in zone.routed_slices(name) {
        let port = slice.ports.iter().find(|it| Some(&it.name) == called.map(|it| &it.name));
        let ready = zone.ready(name, slice).filter(|it| it.address.is_ipv4() == to.ip.is_ipv4());
        all.extend(ready.filter_map(|it| Some(SocketAddr::new(it.address, port?.number))));
    }
    all
}

impl Parts<'_> {
    pub fn explain(&self, pod: &Pod, status: &PodStatus, target: &Target) -> Result<Connection, Invalid> {
        let feed = self.feed.map(|it| lock(it));
        let zone = feed.as_ref().and_then(|it| it.zone());
        let own = addresses(status);
        let candidates = self.resolve(zone, &pod.metadata.namespace, &target.host)?;
        let pair = |to: &IpAddr| Some((*own.iter().find(|it| it.is_ipv4() == to.is_ipv4())?, *to));
        let lack = || Invalid::from(format!("{} has no address of that family, or none yet", pod.title()));
        let (source, ip) = candidates.iter().find_map(pair).ok_or_else(lack)?;
        let (service, endpoints) =
            self.through_services(zone, source, Frontend { ip, protocol: target.protocol, port: target.port });
        let hops = endpoints.into_iter().map(|to| self.hop(pod, source, target.protocol, to)).collect();
        Ok(Connection { from: pod.title(), to: target.to_string(), service, hops })
    }

    /// An address, `NAMESPACE/POD`, or a name as the pod would give it for a Service. A bare one may be a pod's here.
    fn resolve(&self, zone: Option<&Zone>, namespace: &str, host: &str) -> Result<Vec<IpAddr>, Invalid> {
        let of_service = || {
            let mut labels = host.split('.').map(String::from);
            let name = labels.next()?;
            let name = (labels.next().unwrap_or(namespace.into()), name);
            match &zone?.services().get(&name)?.shape {
                Shape::Addressed { addresses, .. } => Some(addresses.clone()),
                _ => Some(zone?.slices(&name).flat_map(|it| &it.endpoints).map(|it| it.address).collect()),
            }
        };
        let title = if host.contains('/') { host.into() } else { format!("{namespace}/{host}") };
        let of_pod = || self.pods.all().iter().find(|it| it.pod.title() == title).map(|it| addresses(&it.status));
        let found =
            host.parse().ok().map(|it| vec![it]).or_else(of_service).or_else(of_pod).filter(|it| !it.is_empty());
        found.ok_or_else(|| {
            format!("{host:?} is no address, and names no Service or pod with one that this node knows of").into()
        })
    }

    /// What is to be said of a Service, and where the connection may go on to.
    fn through_services(&self, zone: Option<&Zone>, source: IpAddr, to: Frontend) -> (Option<String>, Vec<SocketAddr>) {
        let direct = vec![SocketAddr::new(to.ip, to.port)];
        let (Some(zone), Ok(place)) = (zone, place(self.settings, self.node)) else { return (None, direct) };
        let routes = zone
            .services()
            .keys()
            .flat_map(|name| route::routes(zone, name, &place).into_iter().map(move |it| (name, it)));
        let Some((name, (_, route))) = routes.filter(|it| it.1.0 == to).min_by_key(|it| it.1.1.kind) else {
            let has_ip =
                |shape: &Shape| matches!(shape, Shape::Addressed { addresses, .. } if addresses.contains(&to.ip));
            return match zone.services().iter().find(|it| has_ip(&it.1.shape)) {
                Some((name, it)) if it.routing.is_some() => {
                    (Some(format!("{}/{} has no such port", name.0, name.1)), Vec::new())
                }
                Some((name, it)) => {
                    let said = format!("{}/{} is served by another proxy, which has these endpoints", name.0, name.1);
                    (Some(said), ready_endpoints(zone, name, &it.shape, to))
                }
                None => (None, direct),
            };
        };
        let (fate, endpoints) = match route.action_for(source) {
            Action::Spread(pool, _) => ("sends it to one of these endpoints", route.pools[*pool as usize].clone()),
            Action::Stick(_, all) => {
                ("keeps the client to one of these endpoints", all.iter().map(|it| it.0).collect())
            }
            Action::Refuse => ("has no ready endpoint that this node may use, and refuses it", Vec::new()),
            _ => ("drops it, by its source ranges or as its policy is Local and no endpoint is here", Vec::new()),
        };
        (Some(format!("{}/{} {fate}", name.0, name.1)), endpoints)
    }

    fn hop(&self, pod: &Pod, source: IpAddr, protocol: Protocol, to: SocketAddr) -> Hop {
        let mut hop = Hop { address: to.to_string(), passes: true, because: Vec::new() };
        let Some(enforcer) = self.enforcer.filter(|it| it.is_on()) else {
            hop.because.push("holdfast enforces no NetworkPolicy on this node".into());
            return hop;
        };
        if exempt(self.settings).contains(&to) {
            hop.because.push("every pod may call the node's own DNS and local API".into());
            return hop;
        }
        let mut note = |side: String, (passes, why)| {
            hop.passes &= passes;
            hop.because.push(format!("{side}: {why}"));
        };
        enforcer
            .guard(pod.uid())
            .inspect(|it| note(format!("egress of {}", pod.title()), it.judge(Direction::Egress, protocol, to)));
        match enforcer.holder(to.ip()) {
            Some((title, _)) if pod.spec.host_network => {
                note(format!("ingress of {title}"), (true, "the node itself may call its pods".into()))
            }
            Some((title, it)) => note(
                format!("ingress of {title}"),
                it.judge(Direction::Ingress, protocol, SocketAddr::new(source, to.port())),
            ),
            None => note(
                "ingress".into(),
                (true, "it is no pod of this node; if it is another's, that node decides".into()),
            ),
        }
        hop
    }
}
