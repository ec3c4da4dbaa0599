//! Keeps `holdfast-cni` in front of the real chain, and looks after what that chain has made.

mod addresses;
mod audit;
mod built_in;
mod iptables_hint;
mod peers;
mod ranges;
mod ready;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::settings::Cni;
use holdfast_proto::cri;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::sleep;

pub use self::addresses::Addresses;
use self::built_in::BuiltIn;
use crate::agent::Agent;
use crate::runtime::Runtime;
use crate::task::blocking;

/// `Err` says why the chain is not ready. The runtime has its own say besides.
pub type Network = watch::Receiver<Result<(), String>>;

/// Feeds a [`Network`], once there is an agent whose Node it can read.
pub struct Keeper(watch::Sender<Result<(), String>>);

pub fn open(cni: &Cni, runtime: &Arc<Runtime>) -> (Network, Arc<Addresses>, Keeper) {
    let (sender, network) =
        watch::channel(if cni.managed { Err("the network has not been checked yet".into()) } else { Ok(()) });
    tokio::spawn(drop_damaged_results());
    (network, Arc::new(Addresses::new(cni, runtime)), Keeper(sender))
}

impl Keeper {
    pub fn start(self, agent: &Arc<Agent>) {
        if agent.api.is_some() {
            tokio::spawn(ranges::follow(agent.clone()));
            agent.settings.make_iptables_util_chains.then(|| tokio::spawn(iptables_hint::keep()));
        }
        let (agent, mut built_in) = (agent.clone(), BuiltIn::start(agent));
        tokio::spawn(async move {
            let layout = agent.addresses.layout().await;
            if agent.settings.own.cni.managed {
                tokio::spawn(ready::keep(agent.clone(), layout.clone(), built_in, self.0));
            } else {
                if let Err(error) = holdfast_cni::withdraw(&layout) {
                    tracing::warn!("cannot leave CNI to the runtime: {error}");
                }
                built_in.tend(false).await;
            }
            // Records from before CNI was left to the runtime are still ours to collect.
            audit::run(&agent, layout).await;
        });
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
