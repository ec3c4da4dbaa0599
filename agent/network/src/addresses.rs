//! The agent's side of pods' reserved addresses.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use holdfast_cni::Kept;
use holdfast_core::blocker::{Blocker, Symptom};
use holdfast_core::model::{PodUid, SandboxId};
use holdfast_core::settings::Cni;
use holdfast_cri::Runtime;
use holdfast_host::task::{Complaint, blocking, lock};
use tokio::sync::{OnceCell, watch};

use super::layout;

/// The addresses that pods keep from one sandbox to the next.
pub struct Addresses {
    cni: Cni,
    runtime: Arc<Runtime>,
    layout: OnceCell<Arc<holdfast_cni::Layout>>,
    not_honoured: Mutex<Complaint>,
    /// The ranges from which the built-in network gives addresses, where it is in use.
    pub(super) served: watch::Sender<Vec<String>>,
}

impl Addresses {
    pub fn new(cni: &Cni, runtime: &Arc<Runtime>) -> Self {
        Self {
            cni: cni.clone(),
            runtime: runtime.clone(),
            layout: OnceCell::new(),
            not_honoured: Mutex::default(),
            served: Default::default(),
        }
    }

    pub(super) async fn layout(&self) -> Arc<holdfast_cni::Layout> {
        self.layout.get_or_init(async || Arc::new(layout(&self.cni, &self.runtime).await)).await.clone()
    }

    /// Reserves a sandbox's addresses for its pod, on disk. Returns those that the pod had and has lost.
    pub async fn reserve(&self, uid: &PodUid, sandbox: &SandboxId, ips: &[String]) -> Result<Vec<IpAddr>, Blocker> {
        if !self.cni.managed {
            return self.release(uid).await.map(|()| Vec::new());
        }
        let ips: Vec<IpAddr> = ips.iter().flat_map(|ip| ip.parse()).collect();
        let layout = self.layout().await;
        let uid = uid.clone();
        let sandbox = sandbox.clone();
        match blocking(move || holdfast_cni::reserve(&layout, uid.as_str(), sandbox.as_str(), &ips))
            .await
            .map_err(blocker)?
        {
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

    pub async fn release(&self, uid: &PodUid) -> Result<(), Blocker> {
        let folder = self.cni.state_dir.clone();
        let uid = uid.clone();
        blocking(move || holdfast_cni::release(&folder, uid.as_str())).await.map_err(blocker)
    }

    /// The UIDs of the pods that have a reservation.
    pub async fn holders(&self) -> Vec<String> {
        let folder = self.cni.state_dir.clone();
        blocking(move || holdfast_cni::reserved_pods(&folder)).await.unwrap_or_default()
    }
}

/// The library gives the system's errors as text.
fn blocker(error: holdfast_cni::Error) -> Blocker {
    let said = error.to_string();
    Blocker::Failed(Symptom::of_words(&said), said)
}
