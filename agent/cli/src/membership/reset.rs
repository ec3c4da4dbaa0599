//! Takes a node out of its cluster. Each step can be repeated, and what says how to find the rest goes last.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use holdfast_apiserver::Api;
use holdfast_core::settings::Settings;
use holdfast_edge::sockets::keeper;
use holdfast_formats::pool::{DRAFTS, USUAL_ROOT};
use holdfast_host::layout::Layout;
use holdfast_node::certificate::places::Places;
use holdfast_sys::file::{At, if_present};
use serde_json::json;
use tokio::net::UnixStream;

use super::{Say, erase, refuse_control_plane, teardown};
use crate::service::{self, UNIT};

/// Leaving must work with no uplink.
const FAREWELL: Duration = Duration::from_secs(10);

pub struct Order {
    pub settings: Arc<Settings>,
    /// The bundled driver's pool, if its volumes are to be deleted.
    pub doomed_pool: Option<PathBuf>,
}

impl Order {
    pub(super) fn layout(&self) -> Layout {
        Layout { root: self.settings.root_dir.clone(), logs: self.settings.pod_logs_dir.clone() }
    }
}

/// What must hold before anybody is asked to confirm.
pub async fn check(order: &Order) -> anyhow::Result<()> {
    refuse_control_plane("use `kubeadm reset`")?;
    // Another runtime would list no pods, and their volumes would be taken from under them.
    if let Some(last) = Places::read(&order.layout().own()).filter(|it| it.runtime != order.settings.runtime_endpoint) {
        let used = last.runtime.display();
        let named = order.settings.runtime_endpoint.display();
        bail!("the agent last ran with {used}, not {named}; give its flags: holdfast reset -- FLAGS");
    }
    if service::is_active("kubelet.service").await {
        bail!("kubelet.service would start the pods again; run `systemctl disable --now kubelet` first");
    }
    // It would go on mounting volumes in the folders that are being deleted. Our own agent holds the root's lock.
    let root = &order.settings.root_dir;
    let is_ours = || File::open(root).is_ok_and(|it| it.try_lock().is_err());
    if UnixStream::connect(holdfast_device::usual_socket()).await.is_ok() && !is_ours() {
        return Err(anyhow!(
            "a kubelet is running, or an agent with another root folder than {}\n\
             stop it, and give its flags: holdfast reset -- FLAGS",
            root.display()
        ));
    }
    match order.doomed_pool.as_ref().filter(|it| *it != Path::new(USUAL_ROOT) && !it.join(DRAFTS).is_dir()) {
        Some(pool) => Err(anyhow!("--pool: {} is not a pool of the bundled driver", pool.display())),
        None => Ok(()),
    }
}

/// Stops the agent and all that it runs. Returns the lock that keeps another agent from starting.
pub async fn stop(order: &Order, say: Say<'_>) -> anyhow::Result<Option<File>> {
    if service::is_installed().await {
        service::systemctl(&["disable", "--now", UNIT]).await?;
        say(&format!("Stopped and disabled {UNIT}."));
    }
    let layout = order.layout();
    let lock = if_present(File::open(&layout.root)).at(&layout.root)?;
    if lock.as_ref().is_some_and(|it| it.try_lock().is_err()) {
        bail!("an agent is running on {}; stop it, and reset again", layout.root.display());
    }
    keeper::dismiss().unwrap_or_else(|why| say(&format!("Warning: {why}")));
    let name = holdfast_node::host::name(&order.settings).unwrap_or_default();
    teardown::pods(&order.settings, &layout, &name, say)
        .await
        .map_err(|why| anyhow!("{why}\nthe node keeps its credentials and files; mend that, and reset again"))?;
    if let Some(kubeconfig) = order.settings.kubeconfig.as_deref().filter(|it| it.exists()) {
        match tokio::time::timeout(FAREWELL, farewell(&order.settings, kubeconfig, &name)).await {
            Ok(Ok(())) => say(&format!("Told the cluster that node {name} is not Ready.")),
            Ok(Err(why)) => say(&format!("Could not tell the cluster: {why}")),
            Err(_) => say(&format!("Could not tell the cluster: no answer within {FAREWELL:?}")),
        }
        say(&format!("A node may not delete itself. On the control plane, run: kubectl delete node {name}"));
    }
    Ok(lock)
}

/// The scheduler then sends nothing more, and the name is free for a join at once.
async fn farewell(settings: &Settings, kubeconfig: &Path, name: &str) -> anyhow::Result<()> {
    let api = Api::new(kubeconfig.into(), Duration::ZERO);
    let stored = holdfast_node::certificate::pair::Purpose::Client.current(&settings.certificates.folder);
    api.identify(Some(stored).filter(|it| settings.certificates.rotate_client && it.exists())).await;
    let now = format!("{:.0}", holdfast_store::clock::now());
    let ready = json!({
        "type": "Ready", "status": "False", "reason": "NodeReset", "message": "holdfast reset was run on the node",
        "lastHeartbeatTime": now, "lastTransitionTime": now,
    });
    let patch = json!({"status": {"conditions": [ready]}});
    api.patch(&format!("/api/v1/nodes/{name}/status"), &patch).await.map(drop).map_err(anyhow::Error::from)
}

/// Blocks. For a node on which nothing runs any more.
pub fn forget(order: &Order, say: Say<'_>) -> anyhow::Result<()> {
    erase::node(order, say).map_err(|error| anyhow!("{error}\nmend that, and reset again"))
}
