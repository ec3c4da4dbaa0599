//! Wires the agent's parts together.

use std::sync::Arc;
use std::time::Duration;

use holdfast_core::model::Strings;
use holdfast_core::node::{Node, first_labels};
use holdfast_core::report::status::Part;
use holdfast_core::settings::Settings;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::api::Api;
use crate::api::events::{Events, Subject};
use crate::crowd::Crowd;
use crate::device::Devices;
use crate::dra::Claims;
use crate::edge::api::LocalApi;
use crate::faults::{Fault, Faults};
use crate::figures::{self, Figures};
use crate::image::{self, Images};
use crate::layout::Layout;
use crate::network::{self, Network};
use crate::node::{self, Facts, Registered};
use crate::pod::board::Board;
use crate::policy::Policies;
use crate::runtime::Runtime;
use crate::settings::guard::{self, Rejected};
use crate::settings::{Files, Named, last_good};
use crate::store::{Store, recovery};
use crate::task::changed;
use crate::volume::Volumes;
use crate::{certificate, pod, registry, server, source};

/// How long the runtime and the network get to prove themselves before the node is called not ready.
const FIRST_LOOK: Duration = Duration::from_secs(3);

/// The parts that workers share. Each guards its own state.
pub struct Agent {
    pub settings: Arc<Settings>,
    /// The node's name.
    pub name: String,
    pub layout: Layout,
    /// `None` when standalone.
    pub api: Option<Api>,
    pub events: Events,
    pub faults: Faults,
    pub crowd: Crowd,
    pub confinement: pod::confine::Confinement,
    pub store: Arc<Store>,
    pub applied: source::local::Applied,
    pub hold: crate::hold::Hold,
    /// Has the Node written again, for a change that no other channel tells of.
    pub node_news: tokio::sync::Notify,
    pub runtime: Arc<Runtime>,
    pub images: Images,
    pub network: Network,
    /// What was last made of the CNI configuration, in words.
    pub chain: std::sync::Mutex<String>,
    pub addresses: Arc<network::Addresses>,
    /// The node's own DNS server, once it listens.
    pub local_dns: std::sync::OnceLock<std::net::IpAddr>,
    pub volumes: Arc<Volumes>,
    pub devices: Devices,
    pub claims: Claims,
    pub policies: Policies,
    pub local_api: Option<Arc<LocalApi>>,
    /// How each of these stands, where it is on.
    pub tunnel: std::sync::Mutex<Option<Part>>,
    pub peer_health: std::sync::Mutex<Option<Part>>,
    /// What the node's Lease is to carry.
    pub votes: watch::Sender<Option<String>>,
    pub board: Board,
    pub diaries: pod::diaries::Diaries,
    pub unregistered: registry::Unregistered,
    pub figures: Figures,
    pub facts: watch::Receiver<Facts>,
    pub registered: watch::Sender<Option<Registered>>,
    /// Whether logind has announced a shutdown.
    pub shutting_down: watch::Sender<bool>,
    pub began: Instant,
}

impl Agent {
    /// `Err` says why a pod cannot get a network of its own now.
    pub fn network_ready(&self) -> Result<(), String> {
        self.network.borrow().clone().and(self.runtime.state.borrow().network.clone())
    }

    /// The API server's Node, or the stored one until that is heard.
    pub fn node(&self) -> Option<Arc<Node>> {
        self.registered.borrow().as_ref().map(|it| it.0.clone()).or_else(|| self.store.last_node.clone())
    }

    /// The Node's labels, or those that it would register with.
    pub fn labels(&self) -> Strings {
        self.node().map_or_else(|| first_labels(&self.name, &self.settings), |it| it.metadata.labels.clone())
    }

    /// Waits until the node is ready, or has had time to be.
    pub async fn first_look(&self) {
        let (mut runtime, mut network) = (self.runtime.state.subscribe(), self.network.clone());
        while self.network_ready().is_err() && self.began.elapsed() < FIRST_LOOK {
            tokio::select! {
                () = changed(&mut runtime) => {}
                () = changed(&mut network) => {}
                () = tokio::time::sleep_until(self.began + FIRST_LOOK) => {}
            }
        }
    }
}

/// Where the settings came from.
pub struct Start {
    pub named: Arc<Named>,
    pub files: Files,
    /// The files on the disk, where these are the last good ones in their place.
    pub rejected: Option<Rejected>,
}

/// Pods keep running after either.
pub enum Ending {
    /// By a signal. It holds the outcome of the store's last write.
    Stopped(Result<(), String>),
    /// A new start would find records that this one could not read.
    Restart,
}

/// Runs the agent. An error means that it could not start, and has touched no pod.
pub async fn run(settings: Settings, Start { named, files, rejected }: Start) -> Result<Ending, String> {
    let (settings, listen) = (Arc::new(settings), |kind| signal(kind).map_err(|error| error.to_string()));
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let name = node::host::name(&settings)?;
    let layout = Layout { root: settings.root_dir.clone(), logs: settings.pod_logs_dir.clone() };
    let _alone = node::host::prepare(&settings, &layout)?;
    if let Some(address) = settings.healthz {
        server::health(address).await?;
    }

    let api = settings.kubeconfig.clone().map(|file| Api::new(file, settings.node_lease_duration / 2));
    let crowd = Crowd::default();
    let events = Events::start(api.clone(), &name, crowd.clone());
    let credentials = crate::store::vault::credentials(&layout.own()).map_err(|error| error.to_string())?;
    let store = Arc::new(Store::open(&layout.own(), api.is_some(), &credentials)?);
    if let Err(error) = store.vault.lend_to_ingress() {
        tracing::warn!("the ingress gets no key from the store: {error}");
    }
    crate::clock::resume(&store.disk);
    let runtime = Runtime::start(&settings)?;
    let (network, addresses, keeper) = network::open(&settings.own.cni, &runtime);
    let devices = Devices::start(&layout.root).await.map_err(|error| error.to_string())?;
    let (drivers, dra_drivers, unregistered) = registry::start(&layout.root, devices.clone());
    let claims = Claims::start(&layout, &name, dra_drivers, api.as_ref()).await?;
    let volumes =
        Volumes::start(layout.clone(), &name, settings.clone(), drivers.clone(), api.as_ref(), Some(&store)).await?;
    let facts = node::facts(settings.clone(), &name, store.last_node.as_deref()).await?;
    let memory = facts.borrow().capacity.get("memory").map_or(0, |it| it.value());
    let policies = Policies::start(settings.clone(), memory).await?;
    let local_api = LocalApi::open(&settings, &layout, api.as_ref(), &store).await;
    let (registered, began) = (watch::Sender::new(None), Instant::now());
    let agent = Agent {
        applied: source::local::Applied::open(&store, &name),
        faults: Faults::new(events.clone(), &name),
        confinement: Default::default(),
        hold: Default::default(),
        node_news: Default::default(),
        settings,
        name,
        layout,
        api,
        events,
        crowd,
        images: Images::open(&store.disk),
        store,
        runtime,
        network,
        chain: "CNI is left to the runtime".to_owned().into(),
        addresses,
        local_dns: Default::default(),
        volumes,
        devices,
        claims,
        policies,
        local_api,
        tunnel: Default::default(),
        peer_health: Default::default(),
        votes: Default::default(),
        board: Board::default(),
        diaries: Default::default(),
        unregistered,
        figures: Figures::default(),
        facts: facts.subscribe(),
        registered,
        shutting_down: watch::Sender::new(false),
        began,
    };
    let agent = Arc::new(agent);
    // A command must never find a stored hold missing.
    crate::hold::start(&agent);
    crate::control::start(&agent);
    keeper.start(&agent);
    certificate::start(&agent).await;
    server::start(&agent).await?;
    crate::edge::tunnel::start(&agent);
    crate::peers::start(&agent).await?;

    let mode = if agent.api.is_some() { "" } else { ", standalone" };
    agent.events.normal(
        Subject::node(&agent.name),
        "Starting",
        format!("Starting holdfast {}{mode}", env!("CARGO_PKG_VERSION")),
    );
    crate::housekeeping::start(&agent, facts).await;
    source::start(&agent);
    image::pull_ahead(&agent);
    match (&agent.api, agent.settings.pod_cidr.clone()) {
        (Some(api), _) => node::join(&agent, api, &drivers),
        (None, Some(range)) => drop(tokio::spawn(agent.runtime.clone().keep_pod_cidr(range))),
        (None, None) => {}
    }
    tokio::spawn(crate::cgroup::keep(agent.clone()));
    tokio::spawn(crate::policy::keep(agent.clone()));
    crate::shutdown::start(&agent);
    crate::edge::dns::start(&agent, crate::edge::feed::start(&agent));
    agent.local_api.iter().for_each(|it| it.start(&agent));
    tokio::spawn(pod::supervise(agent.clone()));
    figures::pod_resources::serve(&agent);
    tokio::spawn(crate::notify::keep_told());
    tokio::spawn(crate::rest::keep(agent.clone()));

    last_good::store(&agent.store.disk, &named, &files);
    drop(files);

    let report = |fault| {
        let faults = &agent.faults;
        move |problem| faults.set(fault, problem)
    };
    let is_restart = tokio::select! {
        _ = terminate.recv() => false,
        _ = interrupt.recv() => false,
        () = recovery::await_mended(&agent.store, "/".as_ref(), report(Fault::Store)) => true,
        never = guard::run(named, rejected, report(Fault::Settings)) => match never {},
    };
    tracing::info!("{}; pods keep running", if is_restart { "starting anew to read the store" } else { "stopping" });
    if let Some(local) = &agent.local_api {
        local.stop().await;
    }
    let outcome = agent.store.disk.flush().await;
    Ok(if is_restart { Ending::Restart } else { Ending::Stopped(outcome) })
}
