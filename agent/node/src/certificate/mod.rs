//! The node's certificates: the first from a bootstrap token, and each later one before the last runs out.
//! Nothing waits for them, so pods run meanwhile.

mod client;
pub mod kubeconfig;
pub mod pair;
pub mod places;
mod request;
mod serving;
mod survey;

use std::sync::Arc;
use std::time::Duration;

use holdfast_apiserver::Api;
use holdfast_core::settings::Settings;
use holdfast_host::task::Retry;
use holdfast_state::node::NodeState;

pub use self::survey::survey;

/// The host may sleep, and an operator may change the files, so no wait is longer than this.
const LOOK_AGAIN: Duration = Duration::from_secs(300);

/// The other parts that this one uses.
pub struct Handles {
    pub settings: Arc<Settings>,
    pub node: Arc<NodeState>,
    /// `None` when standalone.
    pub api: Option<Api>,
}

/// Comes before the uplink's first request, which may need a newer certificate than the kubeconfig's.
pub async fn start(handles: &Arc<Handles>) {
    let (Some(api), Some(kubeconfig)) = (&handles.api, &handles.settings.kubeconfig) else { return };
    let settings = &handles.settings.certificates;
    if settings.rotate_client || settings.bootstrap_kubeconfig.is_some() {
        let settings = settings.clone();
        let kubeconfig = kubeconfig.clone();
        client::start(api.clone(), client::Place { settings, kubeconfig, node: handles.node.name.clone() }).await;
    }
    if settings.request_serving && handles.settings.server.https.is_some() {
        tokio::spawn(serving::renew(handles.clone(), api.clone()));
    }
}

/// The pauses between attempts. They start afresh once a certificate has been seen to last.
struct Pace {
    /// After an attempt that left nothing in the cluster.
    quick: Retry,
    /// After one that left a request there. A wrong clock makes each new certificate look due.
    slow: Retry,
}

impl Pace {
    const FRESH: Self =
        Self { quick: Retry::uplink(), slow: Retry::new(Duration::from_secs(1), Duration::from_secs(1800)) };

    async fn pause_after(&mut self, outcome: &Result<(), request::Failure>) {
        match outcome {
            Ok(()) | Err(request::Failure::NotIssued(_)) => self.slow.pause().await,
            Err(_) => self.quick.pause().await,
        }
    }
}
