//! Keeps `holdfast-cni` in front of the real chain, and looks after what that chain has made.

mod addresses;
mod audit;
mod built_in;
mod iptables_hint;
mod peers;
mod ranges;
mod ready;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdfast_apiserver::Api;
use holdfast_apiserver::events::Events;
use holdfast_core::blocker::Blocker;
use holdfast_core::settings::Cni;
use holdfast_core::settings::Settings;
use holdfast_cri::Runtime;
use holdfast_host::task::{blocking, changed, lock};
use holdfast_proto::cri;
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use holdfast_store::Store;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

pub use self::addresses::Addresses;
use self::built_in::BuiltIn;

/// How long the runtime and the network get to prove themselves before the node is called not ready.
const FIRST_CHECK: Duration = Duration::from_secs(3);

/// The pods' network.
pub struct Network {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    /// `None` when standalone.
    pub api: Option<Api>,
    pub events: Events,
    pub store: Arc<Store>,
    pub runtime: Arc<Runtime>,
    pub pods: Arc<PodRegistry>,
    pub addresses: Arc<Addresses>,
    pub chain: Chain,
}

/// How the selected CNI chain stands.
pub struct Chain {
    /// `Err` says why it is not ready. The runtime has its own say besides.
    state: watch::Sender<Result<(), Blocker>>,
    /// What was last made of the CNI configuration, in words.
    summary: Mutex<String>,
}

impl Chain {
    pub fn new(cni: &Cni) -> Self {
        let state = if cni.managed { Err(Blocker::failed("the network has not been checked yet")) } else { Ok(()) };
        tokio::spawn(drop_damaged_results());
        Self { state: watch::Sender::new(state), summary: Mutex::new("CNI is left to the runtime".into()) }
    }
}

impl Network {
    pub fn start(self: &Arc<Self>) {
        if self.api.is_some() {
            tokio::spawn(ranges::follow(self.clone()));
            self.settings.make_iptables_util_chains.then(|| tokio::spawn(iptables_hint::ensure()));
        }
        let network = self.clone();
        let mut built_in = BuiltIn::start(self);
        tokio::spawn(async move {
            let layout = network.addresses.layout().await;
            if network.settings.own.cni.managed {
                tokio::spawn(ready::monitor(network.clone(), layout.clone(), built_in, network.chain.state.clone()));
            } else {
                if let Err(error) = holdfast_cni::withdraw(&layout) {
                    tracing::warn!("cannot leave CNI to the runtime: {error}");
                }
                built_in.tend(false).await;
            }
            // Records from before CNI was left to the runtime are still ours to collect.
            audit::run(&network, layout).await;
        });
    }

    /// `Err` says why a pod cannot get a network of its own now.
    pub fn check(&self) -> Result<(), Blocker> {
        self.chain.state.borrow().clone().and(self.runtime.state.borrow().network.clone().map_err(Blocker::failed))
    }

    /// Waits until the network is ready, or has had time to be since the agent's start.
    pub async fn first_check(&self) {
        let mut runtime = self.runtime.state.subscribe();
        let mut chain = self.chain_changes();
        let deadline = self.node.began + FIRST_CHECK;
        while self.check().is_err() && Instant::now() < deadline {
            tokio::select! {
                () = changed(&mut runtime) => {}
                () = changed(&mut chain) => {}
                () = sleep_until(deadline) => {}
            }
        }
    }

    pub fn chain_changes(&self) -> watch::Receiver<Result<(), Blocker>> {
        self.chain.state.subscribe()
    }

    pub fn chain_summary(&self) -> String {
        lock(&self.chain.summary).clone()
    }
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
pub async fn layout(cni: &Cni, runtime: &Runtime) -> holdfast_cni::Layout {
    let info = loop {
        let _ = runtime.state.subscribe().wait_for(|state| state.health.is_ok()).await;
        match runtime.ask("Status", runtime.client().status(cri::StatusRequest { verbose: true })).await {
            Ok(answer) => break answer.info,
            Err(_) => sleep(Duration::from_secs(1)).await,
        }
    };
    layout_from(cni, info.get("cniconfig"))
}

/// `used` is containerd's own account of its networks, if it gives one.
pub fn layout_from(cni: &Cni, used: Option<&String>) -> holdfast_cni::Layout {
    let used: Value = used.and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default();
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
