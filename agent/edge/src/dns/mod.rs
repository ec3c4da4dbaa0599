//! The node-local DNS server: the cluster's names from disk, and the rest from the node's resolvers.

mod forward;
mod listen;
mod quota;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::OnceLock;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_core::edge::dns::lookup::{Answer, Outcome, Rcode, lookup};
use holdfast_core::edge::dns::message::{self, Query};
use holdfast_core::model::PodStatus;
use holdfast_core::settings::Settings;
use holdfast_host::task::{Complaint, Retry, changed, lock};
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use holdfast_store::Store;
use tokio::time::{Instant, timeout_at};

use self::forward::Resolvers;
pub(crate) use self::listen::PORT;
use self::quota::Quota;
use crate::feed::Feed;
use crate::sockets::{Drain, Sockets};

/// The zone where `clusterDomain` is not set.
const USUAL_DOMAIN: &str = "cluster.local";
/// Queries that wait for a resolver: in all, and of one client.
const MAX_FORWARDED: (usize, usize) = (256, 64);
/// After its start, the agent takes a moment to learn the addresses of the pods that run.
const ADOPTION: Duration = Duration::from_secs(3);

/// The other parts that this one uses.
pub struct Handles {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    pub store: Arc<Store>,
    pub pods: Arc<PodRegistry>,
    pub sockets: Arc<Sockets>,
    /// The address of the node's own DNS server, once that listens.
    pub local_dns: Arc<OnceLock<IpAddr>>,
}

struct Server {
    handles: Arc<Handles>,
    address: Ipv4Addr,
    domain: String,
    feed: Arc<Mutex<Feed>>,
    node: Arc<Resolvers>,
    cluster: Arc<Resolvers>,
    forwarded: Arc<Quota>,
    began: Instant,
    drain: Arc<Drain>,
}

/// Comes before any pod starts. Until the server listens, new pods get the cluster's DNS.
pub fn start(handles: &Arc<Handles>, feed: Option<Arc<Mutex<Feed>>>) -> Option<Arc<Drain>> {
    let settings = &handles.settings;
    let feed = feed.filter(|_| settings.own.dns.enabled)?;
    let drain = Arc::<Drain>::default();
    let address = settings.own.dns.address;
    let domain = Some(settings.cluster_domain.trim_matches('.')).filter(|it| !it.is_empty()).unwrap_or(USUAL_DOMAIN);
    let server = Arc::new(Server {
        handles: handles.clone(),
        address,
        domain: domain.to_ascii_lowercase(),
        feed,
        node: Resolvers::in_file(settings.resolv_conf.clone().unwrap_or("/etc/resolv.conf".into()), address),
        cluster: Resolvers::fixed(&settings.cluster_dns, address),
        forwarded: Quota::new("forwarded queries", MAX_FORWARDED),
        began: Instant::now(),
        drain: drain.clone(),
    });
    let mut outcome = listen::open(&server);
    tokio::spawn(async move {
        let mut retry = Retry::new(Duration::from_secs(1), Duration::from_secs(30));
        let mut complaint = Complaint::default();
        while let Err(error) = outcome {
            complaint.raise(format!("dns: cannot listen on {address}:53, so new pods get the cluster's DNS: {error}"));
            retry.pause().await;
            outcome = listen::open(&server);
        }
        tracing::info!("dns: answering for {} on {address}", server.domain);
    });
    Some(drain)
}

impl Server {
    /// The kernel delivers to a local address from any link, so the server itself leaves other hosts unanswered.
    async fn serves(&self, client: IpAddr) -> bool {
        let mut news = self.handles.pods.activity.subscribe();
        while !self.knows(client) {
            if self.began.elapsed() > ADOPTION || timeout_at(self.began + ADOPTION, changed(&mut news)).await.is_err() {
                return false;
            }
        }
        true
    }

    fn knows(&self, client: IpAddr) -> bool {
        let text = client.to_string();
        let has_it = |status: &PodStatus| status.pod_ips.iter().any(|it| it.ip == text);
        client == self.address
            || client.is_loopback()
            || self.handles.pods.all().iter().any(|view| has_it(&view.status))
            // Pods run on while the runtime is down, when the registry has none.
            || self.handles.store.roster.borrow().api.values().any(|pod| has_it(&pod.status))
            || self.handles.node.facts.borrow().addresses.contains(&text)
    }

    fn look_up(&self, query: &Query) -> Outcome {
        lookup(lock(&self.feed).zone(), &self.domain, &query.name, query.kind)
    }

    /// The reply, where it needs no resolver or the client may not ask one now. Else the work that yields it.
    fn respond(&self, client: IpAddr, query: Query) -> Result<Vec<u8>, impl Future<Output = Vec<u8>> + use<>> {
        let failure = |query: &Query| query.reply(&Answer::bare(Rcode::SERVFAIL));
        let (resolvers, alias) = match self.look_up(&query) {
            Outcome::Known(answer) => return Ok(query.reply(&answer)),
            Outcome::Follow(answer, name) => (self.node.clone(), Some((answer, name))),
            Outcome::AskNodeResolvers => (self.node.clone(), None),
            Outcome::AskClusterDns => (self.cluster.clone(), None),
        };
        // This also ends a loop through a resolver that forwards to us.
        let Some(place) = self.forwarded.take(client) else { return Ok(failure(&query)) };
        Err(Box::pin(async move {
            let Some((mut answer, name)) = alias else {
                return resolvers.ask(query.clone(), place).await.unwrap_or_else(|| failure(&query));
            };
            let Some(onward) = query.about(&name) else { return failure(&query) };
            message::extend(&mut answer, resolvers.ask(onward, place).await.as_deref());
            query.reply(&answer)
        }))
    }
}
