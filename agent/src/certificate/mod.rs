//! The node's certificates: the first from a bootstrap token, and each later one before the last runs out.
//! Nothing waits for them, so pods run meanwhile.

mod client;
pub mod kubeconfig;
pub mod pair;
mod request;
mod serving;
mod survey;

use std::sync::Arc;
use std::time::Duration;

pub use holdfast_core::x509;

pub use self::survey::survey;
use crate::agent::Agent;
use crate::task::Retry;

/// The host may sleep, and an operator may change the files, so no wait is longer than this.
const LOOK_AGAIN: Duration = Duration::from_secs(300);

/// Comes before the uplink's first request, which may need a newer certificate than the kubeconfig's.
pub async fn start(agent: &Arc<Agent>) {
    let (Some(api), Some(kubeconfig)) = (&agent.api, &agent.settings.kubeconfig) else { return };
    let settings = &agent.settings.certificates;
    if settings.rotate_client || settings.bootstrap_kubeconfig.is_some() {
        let (settings, kubeconfig) = (settings.clone(), kubeconfig.clone());
        client::start(api.clone(), client::Place { settings, kubeconfig, node: agent.name.clone() }).await;
    }
    if settings.request_serving && agent.settings.server.https.is_some() {
        tokio::spawn(serving::keep(agent.clone(), api.clone()));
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
