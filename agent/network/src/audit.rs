//! Runs the verbs that a runtime never does: CHECK, GC, and a DEL that never came.

use std::sync::Arc;

use holdfast_apiserver::events::Subject;
use holdfast_core::pod::roster::Order;
use holdfast_host::task::{Complaint, blocking};
use tokio::time::{Instant, sleep};

use super::Network;

pub async fn run(network: &Network, layout: Arc<holdfast_cni::Layout>) {
    let Network { runtime, settings, .. } = network;
    let mut chain = network.chain_changes();
    let mut checked = None::<Instant>;
    let mut state = runtime.state.subscribe();
    let mut complaint = Complaint::default();
    while state.wait_for(|state| state.health.is_ok()).await.is_ok() && chain.wait_for(Result::is_ok).await.is_ok() {
        let own = layout.clone();
        let lister = runtime.clone();
        let handle = tokio::runtime::Handle::current();
        // Every sandbox counts as live, whoever made it.
        let live = move || {
            Ok(handle
                .block_on(lister.sandboxes(Default::default()))
                .map_err(std::io::Error::other)?
                .into_iter()
                .map(|it| it.id)
                .collect())
        };
        match blocking(move || holdfast_cni::collect(&own, &live)).await {
            Ok(()) => drop(complaint.clear()),
            Err(why) => complaint.raise(format!("cannot collect the network's leftovers: {why}")),
        }
        if checked.is_none_or(|at| at.elapsed() >= settings.own.cni.check_period) {
            check_all(network, &layout).await;
            checked = Some(Instant::now());
        }
        sleep(settings.own.cni.upkeep_period()).await;
    }
}

async fn check_all(Network { runtime, store, events, .. }: &Network, layout: &Arc<holdfast_cni::Layout>) {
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
}
