//! Wires the agent's parts together. Only this file sees them all.

pub mod control;
mod heap_trim;

use std::sync::{Arc, OnceLock};

use holdfast_apiserver::Api;
use holdfast_apiserver::events::{Events, Subject};
use holdfast_apiserver::faults::{Fault, Faults};
use holdfast_apiserver::start_limiter::StartLimiter;
use holdfast_core::settings::Settings;
use holdfast_cri::Runtime;
use holdfast_device::Devices;
use holdfast_device::dra::Claims;
use holdfast_device::registration;
use holdfast_edge::local_api::LocalApi;
use holdfast_edge::network_policy::Enforcer;
use holdfast_edge::sockets::{Drain, Sockets};
use holdfast_host::layout::Layout;
use holdfast_host::sd_notify;
use holdfast_image::Images;
use holdfast_network::{Addresses, Chain, Network};
use holdfast_node::certificate;
use holdfast_node::hold::{self, Hold};
use holdfast_node::shutdown;
use holdfast_resources::cgroup::{self, Cgroups};
use holdfast_resources::policy::{self, Policies};
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use holdfast_state::worklogs::Worklogs;
use holdfast_stats::Stats;
use holdfast_store::clock;
use holdfast_store::local::Applied;
use holdfast_store::settings::guard::{self, Rejected};
use holdfast_store::settings::{Files, Named, last_good};
use holdfast_store::{Store, recovery, vault};
use holdfast_volume::Volumes;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

/// Makes a part's struct. A bare field is a clone of the variable of that name.
macro_rules! part {
    ($($name:ident)::+: $($field:ident $(= $value:expr)?),+) => {
        Arc::new($($name)::+ { $($field: part!(@value $field $($value)?)),+ })
    };
    (@value $field:ident) => { Clone::clone(&$field) };
    (@value $field:ident $value:expr) => { $value };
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
    Stopped(anyhow::Result<()>),
    /// A new start would find records that this one could not read.
    Restart,
}

/// Runs the agent. An error means that it could not start, and has touched no pod.
pub async fn run(settings: Settings, Start { named, files, rejected }: Start) -> anyhow::Result<Ending> {
    let settings = Arc::new(settings);
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let layout = Layout { root: settings.root_dir.clone(), logs: settings.pod_logs_dir.clone() };
    let name = holdfast_node::host::name(&settings)?;
    let _alone = holdfast_node::host::prepare(&settings, &layout)?;
    let ports = holdfast_server::open(&settings).await?;
    let sockets = Arc::new(Sockets::open(&settings.own, settings.kubeconfig.is_some()));
    let started = Box::pin(start(settings, layout, name, ports, sockets.clone())).await;
    let Running { store, faults, local_api, dns } = started.inspect_err(|_| sockets.give_up())?;
    last_good::store(&store.disk, &named, &files);
    drop(files);

    let report = |fault| {
        let faults = &faults;
        move |problem| faults.set(fault, problem)
    };
    let is_restart = tokio::select! {
        _ = terminate.recv() => false,
        _ = interrupt.recv() => false,
        () = recovery::await_mended(&store, "/".as_ref(), report(Fault::Store)) => true,
        never = guard::run(named, rejected, report(Fault::Settings)) => match never {},
    };
    tracing::info!("{}; pods keep running", if is_restart { "starting anew to read the store" } else { "stopping" });
    if let Some(local) = &local_api {
        local.stop().await;
    }
    let outcome = store.disk.flush().await.map_err(anyhow::Error::from);
    // Last, as queries wait from here on.
    if let Some(dns) = &dns {
        dns.finish().await;
    }
    Ok(if is_restart { Ending::Restart } else { Ending::Stopped(outcome) })
}

/// What the agent's end needs. Every other part is owned by its own tasks.
struct Running {
    store: Arc<Store>,
    faults: Arc<Faults>,
    local_api: Option<Arc<LocalApi>>,
    dns: Option<Arc<Drain>>,
}

fn open_store(layout: &Layout, is_clustered: bool) -> anyhow::Result<Arc<Store>> {
    let credentials = vault::credentials(&layout.own())?;
    let store = Store::open(&layout.own(), is_clustered, &credentials)?;
    if let Err(error) = store.vault.lend_to_ingress() {
        tracing::warn!("the ingress gets no key from the store: {error}");
    }
    clock::resume(&store.disk);
    Ok(Arc::new(store))
}

async fn start(
    settings: Arc<Settings>,
    layout: Layout,
    name: String,
    ports: holdfast_server::Ports,
    sockets: Arc<Sockets>,
) -> anyhow::Result<Running> {
    // The edges of the process.
    let api = settings.kubeconfig.clone().map(|file| Api::new(file, settings.node_lease_duration / 2));
    let start_limiter = StartLimiter::default();
    let events = Events::start(api.clone(), &name, start_limiter.clone());
    let faults = Arc::new(Faults::new(events.clone(), &name));
    let store = open_store(&layout, api.is_some())?;
    let runtime = Runtime::start(&settings)?;
    let chain = Chain::new(&settings.own.cni);
    let devices = Devices::start(&layout.root).await?;
    let (drivers, dra_drivers, unregistered) = registration::start(&layout.root, devices.clone());

    // What pods are supplied with.
    let pods = Arc::new(PodRegistry::default());
    let worklogs = Arc::new(Worklogs::default());
    let claims = Arc::new(Claims::start(&layout, &name, dra_drivers, api.as_ref()).await);
    let volumes =
        Volumes::start(layout.clone(), &name, settings.clone(), drivers.clone(), api.as_ref(), Some(&store)).await?;
    let facts = holdfast_node::facts(settings.clone(), &name, store.last_node.as_deref()).await?;
    let memory = facts.borrow().capacity.get("memory").map_or(0, |it| it.value());
    let policies =
        Arc::new(Policies::start(settings.clone(), memory, runtime.clone(), pods.clone(), devices.clone()).await?);
    let node = Arc::new(NodeState::new(name, settings.clone(), store.last_node.clone(), facts.subscribe()));
    let cgroups = part!(Cgroups: settings, node, events, runtime, pods, policies);
    let images = Arc::new(Images::open(&settings, api.clone(), runtime.clone(), store.clone(), events.clone()));
    let addresses = Arc::new(Addresses::new(&settings.own.cni, &runtime));
    let network = part!(Network: settings, node, api, events, store, runtime, pods, addresses, chain = chain);
    let local_api = LocalApi::open(
        part!(holdfast_edge::local_api::Handles: settings, node, layout, api, events, store, runtime, pods, sockets),
    )
    .await;
    let local_dns = Arc::<OnceLock<_>>::default();
    let enforcer =
        Enforcer::open(part!(holdfast_edge::network_policy::Handles: settings, node, api, events, store, pods)).await;
    let service_feed = Arc::<OnceLock<_>>::default();

    // What serves callers.
    let applied = Applied::open(&store, &node.name);
    let hold = Arc::new(Hold::new(node.clone(), api.is_some(), events.clone(), store.clone(), pods.clone()));
    let stats = part!(Stats: settings, node, store, layout, faults, runtime, pods, volumes, devices, claims, policies,
        meter = Default::default(), rates = Default::default());
    let server = part!(holdfast_server::Handles: settings, node, layout, api, store, runtime, pods, stats);
    let tunnel = watch::Sender::default();
    let peer_health = watch::Sender::default();
    let services = watch::Sender::default();
    let bursts = watch::Sender::default();
    let site = watch::Sender::default();
    let storage = watch::Sender::default();
    let votes = watch::Sender::default();
    // A command must never find a stored hold missing.
    hold::start(&hold);
    control::start(
        &part!(control::Handles: settings, node, layout, api, events, faults, store, runtime, pods, worklogs,
        images, network, volumes, devices, claims, stats, hold, server, unregistered, tunnel, peer_health,
        services, site, service_feed, enforcer, storage, local_dns, applied = applied),
    );
    network.start();
    certificate::start(&part!(certificate::Handles: settings, node, api)).await;
    holdfast_server::start(&server, ports).await?;
    holdfast_edge::tunnel::start(&part!(holdfast_edge::tunnel::Handles: settings, node, api, pods, tunnel));
    holdfast_edge::peers::start(
        &part!(holdfast_edge::peers::Handles: settings, node, api, store, pods, votes, peer_health),
    )
    .await?;

    // Nothing fails from here on, and pods may be touched.
    let mode = if api.is_some() { "" } else { ", standalone" };
    let greeting = format!("Starting holdfast {}{mode}", env!("CARGO_PKG_VERSION"));
    events.normal(Subject::node(&node.name), "Starting", greeting);
    let has_shim = settings.own.shim.enabled;
    if let Err(why) = holdfast_host::task::blocking(move || holdfast_host::shim::keep_up(has_shim)).await {
        tracing::warn!("the shim stays as it was installed: {why}");
    }
    holdfast_edge::storage::start(part!(holdfast_edge::storage::Handles: settings, node, layout, storage));
    let housekeeping =
        part!(holdfast_housekeeping::Handles: settings, node, layout, events, store, runtime, pods, images, stats);
    holdfast_housekeeping::start(&housekeeping, facts).await;
    holdfast_source::start(&part!(holdfast_source::Handles: settings, node, api, store, runtime, pods, volumes));
    holdfast_image::pull_ahead(&images, &settings.own.images.pinned, &node.name);
    if let Some(api) = &api {
        let reporter = part!(holdfast_node::Handles: settings, node, events, store, runtime, pods, network, volumes, devices, hold, votes);
        holdfast_node::join(&reporter, api, &drivers);
    } else if let Some(range) = settings.pod_cidr.clone() {
        tokio::spawn(runtime.clone().sync_pod_cidr(range));
    }
    tokio::spawn(cgroup::reconcile(cgroups.clone()));
    tokio::spawn(policy::reconcile(policies.clone()));
    shutdown::start(&part!(shutdown::Handles: settings, node, api, events, store, pods, volumes));
    let feed = holdfast_edge::feed::start(&part!(holdfast_edge::feed::Handles: settings, node, api, store, local_api));
    feed.clone().map(|it| service_feed.set(it));
    enforcer.iter().for_each(Enforcer::start);
    holdfast_edge::services::start(
        part!(holdfast_edge::services::Handles: settings, node, api, events, store, pods, site, services, bursts),
        feed.clone(),
    )
    .await;
    let dns = holdfast_edge::dns::start(
        &part!(holdfast_edge::dns::Handles: settings, node, store, pods, sockets, local_dns),
        feed,
    );
    local_api.iter().for_each(LocalApi::start);
    tokio::spawn(holdfast_pod::supervise(
        part!(holdfast_pod::Handles: settings, node, layout, api, events, faults, start_limiter, store, runtime,
        pods, worklogs, images, network, volumes, devices, claims, policies, cgroups, local_api, local_dns, enforcer,
        sandbox_seccomp = Default::default()),
    ));
    holdfast_stats::pod_resources::serve(&stats);
    if settings.server.pods_api {
        holdfast_server::pods_api::serve(&server);
    }
    tokio::spawn(sd_notify::run());
    tokio::spawn(heap_trim::run(pods.activity.subscribe(), bursts.subscribe()));
    Ok(Running { store, faults, local_api, dns })
}
