//! Keeps `holdfast-cni` in front of the real chain, and runs the verbs that a runtime never does.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_cni::{Kept, Readiness};
use holdfast_core::model::{PodUid, SandboxId};
use holdfast_core::pod::roster::Order;
use holdfast_core::settings::Cni;
use holdfast_proto::cri;
use serde_json::Value;
use tokio::sync::{OnceCell, watch};
use tokio::time::{sleep, timeout};

use crate::api::events::{Events, Subject};
use crate::runtime::Runtime;
use crate::store::Store;
use crate::task::{Complaint, Retry, blocking, lock, publish};
use crate::watch::FolderWatch;

/// `Err` says why the chain is not ready. The runtime has its own say besides.
pub type Network = watch::Receiver<Result<(), String>>;

/// An installer writes several files in a row.
const SETTLE: Duration = Duration::from_millis(50);

/// The addresses that pods keep from one sandbox to the next.
pub struct Addresses {
    cni: Cni,
    runtime: Arc<Runtime>,
    layout: OnceCell<Arc<holdfast_cni::Layout>>,
    not_honoured: Mutex<Complaint>,
}

impl Addresses {
    async fn layout(&self) -> Arc<holdfast_cni::Layout> {
        self.layout.get_or_init(async || Arc::new(layout(&self.cni, &self.runtime).await)).await.clone()
    }

    /// Reserves a sandbox's addresses for its pod, on disk. Returns those that the pod had and has lost.
    pub async fn keep(&self, uid: &PodUid, sandbox: &SandboxId, ips: &[String]) -> Result<Vec<IpAddr>, String> {
        if !self.cni.managed {
            return self.release(uid).await.map(|()| Vec::new());
        }
        let ips: Vec<IpAddr> = ips.iter().flat_map(|ip| ip.parse()).collect();
        let (layout, uid, sandbox) = (self.layout().await, uid.clone(), sandbox.clone());
        match blocking(move || holdfast_cni::keep(&layout, uid.as_str(), sandbox.as_str(), &ips)).await? {
            Kept::Lost(addresses) => return Ok(addresses),
            Kept::Quietly => {}
            Kept::Rebuilt(damage) => tracing::warn!("set a damaged reservation aside, and made it anew: {damage}"),
            Kept::NotHonoured { network } => lock(&self.not_honoured).raise(format!(
                "network {network}: pods do not keep their addresses, which needs host-local or an IPAM plugin \
                 that honours the capability \"ips\""
            )),
        }
        Ok(Vec::new())
    }

    pub async fn release(&self, uid: &PodUid) -> Result<(), String> {
        let (folder, uid) = (self.cni.state_dir.clone(), uid.clone());
        blocking(move || holdfast_cni::release(&folder, uid.as_str())).await
    }

    /// The UIDs of the pods that have a reservation.
    pub async fn holders(&self) -> Vec<String> {
        let folder = self.cni.state_dir.clone();
        blocking(move || holdfast_cni::reserved_pods(&folder)).await.unwrap_or_default()
    }
}

pub fn start(cni: &Cni, runtime: &Arc<Runtime>, store: &Arc<Store>, events: &Events) -> (Network, Arc<Addresses>) {
    let (layout, not_honoured) = Default::default();
    let addresses = Arc::new(Addresses { cni: cni.clone(), runtime: runtime.clone(), layout, not_honoured });
    let shared = addresses.clone();
    let (sender, network) =
        watch::channel(if cni.managed { Err("the network has not been checked yet".into()) } else { Ok(()) });
    let (cni, runtime, store, events, own) =
        (cni.clone(), runtime.clone(), store.clone(), events.clone(), network.clone());
    tokio::spawn(async move {
        drop_damaged_results().await;
        let layout = shared.layout().await;
        if cni.managed {
            tokio::spawn(keep_ready(layout.clone(), cni.check_period, runtime.clone(), sender));
        } else if let Err(error) = holdfast_cni::withdraw(&layout) {
            tracing::warn!("cannot leave CNI to the runtime: {error}");
        }
        // Records from before CNI was left to the runtime are still ours to collect.
        audit(layout, cni.check_period, runtime, store, events, own).await;
    });
    (network, addresses)
}

/// Only a power cut damages them, and the agent starts after each.
async fn drop_damaged_results() {
    match blocking(|| holdfast_cni::drop_damaged_results(Path::new(holdfast_cni::RESULT_CACHE))).await {
        Ok(dropped) if dropped.is_empty() => {}
        Ok(dropped) => tracing::info!("removed {} damaged CNI results of the runtime's", dropped.len()),
        Err(why) => tracing::warn!("cannot remove the runtime's damaged CNI results: {why}"),
    }
}

/// Folders left at their defaults give way to those that containerd says it uses: Debian's has others.
async fn layout(cni: &Cni, runtime: &Runtime) -> holdfast_cni::Layout {
    let info = loop {
        let _ = runtime.state.subscribe().wait_for(|state| state.health.is_ok()).await;
        match runtime.ask("Status", runtime.client().status(cri::StatusRequest { verbose: true })).await {
            Ok(answer) => break answer.info,
            Err(_) => sleep(Duration::from_secs(1)).await,
        }
    };
    let used: Value = info.get("cniconfig").and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default();
    let folder = |it: &Value| it.as_str().map(PathBuf::from).filter(|it| it.is_absolute());
    let bin_dirs: Vec<PathBuf> = used["PluginDirs"].as_array().into_iter().flatten().filter_map(folder).collect();
    let usual = Cni::default();
    holdfast_cni::Layout {
        conf_dir: folder(&used["PluginConfDir"])
            .filter(|_| cni.conf_dir == usual.conf_dir)
            .unwrap_or(cni.conf_dir.clone()),
        bin_dirs: if cni.bin_dirs == usual.bin_dirs && !bin_dirs.is_empty() { bin_dirs } else { cni.bin_dirs.clone() },
        state_dir: cni.state_dir.clone(),
        network: cni.network.clone(),
    }
}

async fn keep_ready(
    layout: Arc<holdfast_cni::Layout>,
    period: Duration,
    runtime: Arc<Runtime>,
    sender: watch::Sender<Result<(), String>>,
) {
    let folders: Vec<PathBuf> = layout.bin_dirs.iter().chain([&layout.conf_dir]).cloned().collect();
    let (mut watch, mut told) = (FolderWatch::new(&folders, true), String::new());
    let mut retry = Retry::new(Duration::from_secs(1), period.min(Duration::from_secs(10)));
    // Found once: after an upgrade has replaced the agent's file, the link names a deleted one.
    let companion = std::env::current_exe().unwrap_or_default().with_file_name("holdfast-cni");
    loop {
        let (layout, companion) = (layout.clone(), companion.clone());
        let readiness = blocking(move || Ok::<_, String>(holdfast_cni::prepare(&layout, &companion))).await;
        let (state, news) = match readiness.unwrap_or_else(|reason| Readiness::NotReady { reason }) {
            Readiness::Ready { network } => (Ok(()), format!("using network {network:?}")),
            Readiness::SteppedAside { reason } => (Ok(()), format!("leaving CNI to the runtime: {reason}")),
            Readiness::NotReady { reason } => {
                (Err(format!("network is not ready: {reason}")), format!("network is not ready: {reason}"))
            }
        };
        if news != told {
            tracing::info!("{news}");
            told = news;
            retry.reset();
        }
        // A plugin's STATUS can turn good with no file changing.
        let pause = if state.is_ok() { period } else { retry.next() };
        publish(&sender, state);
        runtime.recheck.notify_one();
        if timeout(pause, watch.changed()).await.is_ok() {
            sleep(SETTLE).await;
        }
    }
}

async fn audit(
    layout: Arc<holdfast_cni::Layout>,
    period: Duration,
    runtime: Arc<Runtime>,
    store: Arc<Store>,
    events: Events,
    mut network: Network,
) {
    let (mut state, mut complaint) = (runtime.state.subscribe(), Complaint::default());
    while state.wait_for(|state| state.health.is_ok()).await.is_ok() && network.wait_for(Result::is_ok).await.is_ok() {
        let (own, lister, handle) = (layout.clone(), runtime.clone(), tokio::runtime::Handle::current());
        // Every sandbox counts as live, whoever made it.
        let live =
            move || Ok(handle.block_on(lister.sandboxes(Default::default()))?.into_iter().map(|it| it.id).collect());
        match blocking(move || holdfast_cni::collect(&own, &live)).await {
            Ok(()) => drop(complaint.clear()),
            Err(why) => complaint.raise(format!("cannot collect the network's leftovers: {why}")),
        }
        for (uid, resident) in runtime.residents().await.unwrap_or_default() {
            for (id, _) in resident.sandboxes.into_iter().filter(|(_, ready)| *ready) {
                let layout = layout.clone();
                let Err(why) = blocking(move || holdfast_cni::check(&layout, id.as_str())).await else { continue };
                match store.roster.borrow().orders().get(&uid) {
                    Some(Order::Run { pod, .. }) => events.warning(Subject::pod(pod), "NetworkCheckFailed", why),
                    _ => tracing::warn!("pod {}: NetworkCheckFailed: {why}", resident.title),
                }
            }
        }
        sleep(period).await;
    }
}
