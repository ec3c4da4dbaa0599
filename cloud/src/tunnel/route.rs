//! From what a caller names to a stream.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use holdfast_controller::listen::{self, within};
use holdfast_controller::part::lock;
use holdfast_formats::names::is_subdomain;
use holdfast_formats::tunnel::Target;
use holdfast_http::Io;
use holdfast_http::tunnel::Refusal;
use holdfast_kube::{Selection, internal_ip, name, namespace, node_of, text};
use http::StatusCode;
use k8s_openapi::api::core::v1::{Node, Pod};
use tokio::net::{TcpStream, lookup_host};

use super::Tunnel;
use super::access::{Caller, Right};

/// For a node's answer, which may queue behind other streams on a slow link.
pub const OPENING: Duration = Duration::from_secs(20);
const DIALLING: Duration = Duration::from_secs(10);
/// A tunnel that is silent for this long may be one that its node has left for another replica.
const DOUBT: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
enum Named {
    Address(SocketAddr),
    /// A node, or else a host on the cloud's side.
    Host(String, u16),
    Pod {
        namespace: String,
        name: String,
        port: u16,
    },
}

/// `None` where no replica that was asked holds the node's tunnel.
pub type Answer = Option<Result<Io, Refusal>>;

impl Named {
    fn parse(authority: &str) -> Option<Self> {
        let authority = authority.to_ascii_lowercase();
        if let Some(Target::Pod { namespace, name, port }) = Target::parse(&authority) {
            return Some(Self::Pod { namespace, name, port });
        }
        let (host, port) = authority.rsplit_once(':')?;
        let host = host.strip_suffix('.').unwrap_or(host);
        let port = port.parse::<NonZeroU16>().ok()?.get();
        match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) => Some(Self::Address((ip.to_canonical(), port).into())),
            Err(_) => is_subdomain(host).then(|| Self::Host(host.into(), port)),
        }
    }
}

/// The node of the live pod among these, which have one address or one name, and what to ask it for.
fn place_of(pods: &[Pod], port: u16) -> Result<Option<(String, Target)>, Refusal> {
    let has_ended = |pod: &Pod| pod.status.as_ref().is_some_and(|it| matches!(text(&it.phase), "Succeeded" | "Failed"));
    let is_live = |it: &&Pod| !node_of(it).is_empty() && !has_ended(it);
    let nodes = BTreeSet::from_iter(pods.iter().filter(is_live).map(node_of));
    if nodes.len() > 1 {
        let why = format!("pods on {} nodes have that address; name one as POD.NAMESPACE.pod", nodes.len());
        return Err(Refusal::new(StatusCode::CONFLICT, why));
    }
    Ok(pods.iter().find(is_live).map(|pod| {
        let target = match pod.spec.as_ref().is_some_and(|it| it.host_network == Some(true)) {
            true => Target::Port(port),
            false => Target::Pod { namespace: namespace(pod).into(), name: name(pod).into(), port },
        };
        (node_of(pod).into(), target)
    }))
}

fn unavailable(why: impl ToString) -> Refusal {
    Refusal::new(StatusCode::SERVICE_UNAVAILABLE, why.to_string())
}

pub fn no_tunnel(node: &str) -> Refusal {
    unavailable(format!("node {node} has no tunnel open"))
}

impl Tunnel {
    pub fn count<T>(&self, outcome: &Result<T, Refusal>) {
        let status = outcome.as_ref().map_or_else(|it| it.status, |_| StatusCode::OK);
        *lock(&self.streams).entry(status.as_u16()).or_default() += 1;
    }

    /// Each right is checked before anything is looked up under it.
    pub async fn open(&self, caller: &Caller, authority: &str) -> Result<Io, Refusal> {
        let named =
            Named::parse(authority).ok_or_else(|| Refusal::new(StatusCode::BAD_REQUEST, "expected HOST:PORT"))?;
        let (place, missing) = match named {
            Named::Address(address) if self.is_direct(address.ip()) => return self.dial(caller, &[address]).await,
            Named::Host(host, port) => return self.open_host(caller, &host, port).await,
            Named::Address(address) => {
                caller.needs(&self.api, Right::Pod { namespace: "", name: "" }).await?;
                let ip = address.ip().to_string();
                let port = address.port();
                let selection = Selection { fields: format!("status.podIP={ip}"), ..Selection::default() };
                let place = place_of(&self.api.list(&selection).await.map_err(unavailable)?, port)?;
                // Some fleets name their nodes by address.
                if place.is_none() && self.node(&ip).await?.is_some() {
                    return self.open_host(caller, &ip, port).await;
                }
                let hint = "the API server names nodes with --kubelet-preferred-address-types=Hostname";
                (place, format!("{ip} is no pod's address, and in no --direct range; {hint}"))
            }
            Named::Pod { namespace, name, port } => {
                caller.needs(&self.api, Right::Pod { namespace: &namespace, name: &name }).await?;
                let pod = self.api.get(&namespace, &name).await.map_err(unavailable)?;
                (place_of(pod.as_slice(), port)?, format!("no pod {namespace}/{name} runs on a node"))
            }
        };
        let (node, target) = place.ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, missing))?;
        self.through(&node, &target).await.unwrap_or_else(|| Err(no_tunnel(&node)))
    }

    async fn node(&self, name: &str) -> Result<Option<Node>, Refusal> {
        self.api.get("", name).await.map_err(unavailable)
    }

    async fn open_host(&self, caller: &Caller, host: &str, port: u16) -> Result<Io, Refusal> {
        caller.needs(&self.api, Right::Node(host)).await?;
        if let Some(outcome) = self.through(host, &Target::Port(port)).await {
            return outcome;
        }
        // The cloud's own nodes have no tunnel, and a webhook may go by a name.
        let (mut addresses, refusal) = match self.node(host).await? {
            Some(node) => (Vec::from_iter(internal_ip(&node).map(|ip| SocketAddr::new(ip, port))), no_tunnel(host)),
            None => {
                let why = format!("{host} is no node, and has no address in a --direct range");
                let resolve = lookup_host((host, port));
                let found = if self.direct.is_empty() { None } else { within(DIALLING, resolve).await.ok() };
                (found.into_iter().flatten().collect(), Refusal::new(StatusCode::NOT_FOUND, why))
            }
        };
        addresses.retain(|it| self.is_direct(it.ip()));
        if addresses.is_empty() { Err(refusal) } else { self.dial(caller, &addresses).await }
    }

    fn is_direct(&self, ip: IpAddr) -> bool {
        self.direct.iter().any(|range| range.contains(&ip.to_canonical()))
    }

    async fn dial(&self, caller: &Caller, addresses: &[SocketAddr]) -> Result<Io, Refusal> {
        caller.needs(&self.api, Right::Direct).await?;
        let stream = within(DIALLING, TcpStream::connect(addresses));
        let failed = |why| Refusal::new(StatusCode::BAD_GATEWAY, format!("dial {addresses:?}: {why}"));
        Ok(Box::new(stream.await.inspect(listen::tune).map_err(failed)?))
    }

    /// Through the node's tunnel at this replica.
    pub async fn here(&self, node: &str, target: &Target) -> Answer {
        let opened =
            tokio::time::timeout(OPENING, self.nodes.opener(node)?.open(&target.to_string())).await.ok()?.ok()?;
        Some(opened.map_err(|it| Refusal::new(it.status, format!("node {node}: {}", it.why))))
    }

    /// Through the node's tunnel at any replica. All are asked at once, so one that has died holds nobody up.
    pub async fn through(&self, node: &str, target: &Target) -> Answer {
        let mut attempts = FuturesUnordered::from_iter([self.here(node, target).boxed()]);
        if let Ok(Some(Some(outcome))) = tokio::time::timeout(DOUBT, attempts.next()).await {
            return Some(outcome);
        }
        if let Some(replicas) = &self.replicas {
            attempts.extend(replicas.others().into_iter().map(|other| replicas.ask(other, node, target).boxed()));
        }
        while let Some(answer) = attempts.next().await {
            if answer.is_some() {
                return answer;
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_caller_names_an_address_a_host_or_a_pod_and_nothing_that_could_bend_a_path() {
        let address = |text: &str| Some(Named::Address(text.parse().unwrap()));
        assert_eq!(Named::parse("[::ffff:10.0.0.1]:80"), address("10.0.0.1:80"));
        assert_eq!(Named::parse("[fd00::1]:80"), address("[fd00::1]:80"));
        assert_eq!(Named::parse("Till-1.:22"), Some(Named::Host("till-1".into(), 22)));
        assert_eq!(
            Named::parse("a.b.c.pod:1"),
            Some(Named::Pod { namespace: "c".into(), name: "a.b".into(), port: 1 })
        );
        for bad in ["till", "till:0", ":22", "..:22", "a/b:22", "a?b:22", "a@b:22"] {
            assert_eq!(Named::parse(bad), None, "{bad}");
        }
    }

    #[test]
    fn an_address_leads_to_its_one_live_pod() {
        let pod = |node: &str, phase: &str, is_on_host: bool| {
            let spec = json!({"nodeName": node, "hostNetwork": is_on_host});
            let metadata = json!({"namespace": "n", "name": "p"});
            serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": {"phase": phase}})).unwrap()
        };
        let place = |pods: &[Pod]| {
            place_of(pods, 80).map(|it| it.map(|(node, target)| format!("{node} {target}"))).map_err(|it| it.status)
        };
        assert_eq!(place(&[pod("a", "Failed", false), pod("b", "Running", false)]), Ok(Some("b p.n.pod:80".into())));
        assert_eq!(place(&[pod("a", "Running", true), pod("a", "Running", true)]), Ok(Some("a host:80".into())));
        assert_eq!(place(&[pod("a", "Running", false), pod("b", "Running", false)]), Err(StatusCode::CONFLICT));
        assert_eq!(place(&[pod("a", "Succeeded", false)]), Ok(None));
    }
}
