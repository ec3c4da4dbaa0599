//! The node-local API: pods' requests pass through it to the API server, and are answered from a cache when that
//! cannot be reached. See `docs/tasks/local-api.md`.

mod authority;
mod cache;
mod confine;
mod host;
mod listen;
mod offline;
mod online;
mod rules;
mod steer;
mod tenants;
mod uplink;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::Api;
use holdfast_apiserver::events::Events;
use holdfast_core::edge::local_api::confine::View;
use holdfast_core::edge::local_api::identity::owner;
use holdfast_core::model::{Origin, Pod};
use holdfast_core::pod::roster::Trust;
use holdfast_core::settings::Settings;
use holdfast_core::volume::want::Want;
use holdfast_cri::Runtime;
use holdfast_host::layout::{Layout, RUN};
use holdfast_host::task::{blocking, urgent};
use holdfast_state::node::NodeState;
use holdfast_state::pods::PodRegistry;
use holdfast_store::Store;
use tokio::sync::watch;

use self::authority::Authority;
use self::cache::Cache;
pub(crate) use self::host::unsteer;
use self::tenants::Tenants;
use self::uplink::Uplink;
use crate::sockets::{Drain, Sockets};

const FOLDER: &str = "local-api";
const SWEEP: Duration = Duration::from_secs(60);

/// The other parts that this one uses.
pub struct Handles {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    pub layout: Layout,
    /// `None` when standalone.
    pub api: Option<Api>,
    pub events: Events,
    pub store: Arc<Store>,
    pub runtime: Arc<Runtime>,
    pub pods: Arc<PodRegistry>,
    pub sockets: Arc<Sockets>,
}

pub struct LocalApi {
    handles: Arc<Handles>,
    authority: Authority,
    tenants: Tenants,
    cache: Cache,
    uplink: Uplink,
    steering: steer::Orders,
    drain: Drain,
    has_sites: bool,
    /// Which endpoints pods may see, where sites are on.
    pub view: watch::Sender<Option<Arc<View>>>,
}

/// The authority and the pods that trust it last as long as containers do: for one boot.
fn run_folder() -> PathBuf {
    Path::new(RUN).join(FOLDER)
}

impl LocalApi {
    /// `None` where it is off. What an earlier start left is then removed.
    pub async fn open(handles: Arc<Handles>) -> Option<Arc<Self>> {
        let Handles { settings, layout, store, .. } = &*handles;
        let api = handles.api.as_ref();
        let own = &settings.own.local_api;
        let folder = layout.own().join(FOLDER);
        let why = match api.filter(|_| own.enabled).map(|api| (api, Authority::open(&run_folder()))) {
            Some((api, Ok(authority))) => {
                // What is sealed under a key that this process lacks must stay as it is.
                let folder = if store.vault.lock.is_some() { run_folder() } else { folder };
                return Some(Arc::new(Self {
                    tenants: Tenants::open(run_folder().join("pods"), authority.is_new),
                    authority,
                    cache: Cache::open(folder.join("v1"), own, store.clone()),
                    uplink: Uplink::new(api.clone()),
                    steering: steer::Orders::default(),
                    drain: Drain::default(),
                    has_sites: settings.own.sites.enabled,
                    view: Default::default(),
                    handles: handles.clone(),
                }));
            }
            Some((_, Err(why))) => Some(why.to_string()),
            None => own.enabled.then(|| "the node is standalone".into()),
        };
        why.inspect(|why| tracing::warn!("the node-local API stays off: {why}"));
        let left: Vec<_> = [run_folder(), folder].into_iter().filter(|it| it.exists()).collect();
        if !left.is_empty() {
            let delete = async || blocking(move || left.iter().try_for_each(std::fs::remove_dir_all)).await;
            let rules = if run_folder().exists() { urgent(unsteer).await } else { Ok(()) };
            if let Err(why) = rules.and(delete().await.map_err(Into::into)) {
                tracing::warn!("cannot remove what the node-local API left: {why}");
            }
        }
        None
    }

    pub fn start(self: &Arc<Self>) {
        let handles = &self.handles;
        self.learn_service(handles);
        let local = self.clone();
        let other = handles.clone();
        tokio::spawn(async move { tokio::join!(local.uplink.monitor(), local.sweep_cache(&other)) });
        tokio::spawn(steer::reconcile(self.clone(), handles.clone()));
    }

    async fn sweep_cache(&self, handles: &Handles) {
        let sweep = async {
            loop {
                tokio::time::sleep(SWEEP).await;
                let roster = handles.store.roster.borrow();
                let is_synced = roster.trust.get(&Origin::Api) == Some(&Trust::Synced);
                let pods = roster.api.values().chain(roster.held.values());
                let owners = pods.map(|it| owner(&it.metadata.namespace, &it.spec.service_account_name));
                self.cache.sweep(is_synced.then(|| owners.collect()));
                if is_synced
                    && self
                        .tenants
                        .sweep(|uid| roster.api.contains_key(uid) || roster.held.contains_key(uid), &handles.pods.all())
                {
                    self.steering.ask();
                }
            }
        };
        // A power cut often follows an outage.
        let flush = async {
            loop {
                self.uplink.lost().await;
                let _ = self.cache.flush().await;
                self.uplink.regained().await;
            }
        };
        tokio::join!(self.cache.write_behind(), sweep, flush);
    }

    /// Adds the node's authority to a pod's trust bundle.
    pub fn extend_bundles(&self, pod: &Pod, wants: &mut [Want]) {
        holdfast_core::edge::local_api::tenant::extend_bundles(pod, wants, &self.authority.certificate);
    }

    /// The rules stay for the next agent. If none comes, as before a kubelet, the keeper removes them.
    pub async fn stop(&self) {
        self.steering.end().await;
        let rules = if self.handles.sockets.are_kept() { Ok(()) } else { urgent(unsteer).await };
        self.drain.finish().await;
        if let Err(why) = rules.and(self.cache.flush().await) {
            tracing::warn!("the node-local API did not stop cleanly: {why}");
        }
    }
}
