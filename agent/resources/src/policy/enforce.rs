//! Keeps running containers on their CPUs and memory nodes, and the state files true.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use holdfast_core::policy::state::File;
use holdfast_core::policy::{Live, Pins, ids};
use holdfast_cri::label;
use holdfast_host::grpc::ask;
use holdfast_host::task::{Complaint, Retry, changed, lock, until};
use holdfast_proto::cri;
use tokio::time::Instant;

use super::Policies;
use super::{Inner, pinned};
use crate::Error;

/// One container that does not answer holds the others up for no longer than this.
const CALL_LIMIT: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 4;

/// Runs when a holding changes, a container starts or the runtime returns. It has a timer only while something fails.
pub async fn reconcile(policies: Arc<Policies>) {
    let Some(inner) = policies.inner.clone() else { return };
    let mut runtime = policies.runtime.state.subscribe();
    let mut known = BTreeMap::new();
    let mut retry = Retry::new(Duration::from_millis(250), Duration::from_secs(15));
    let mut complaint = Complaint::default();
    let mut again = None;
    loop {
        let is_up = runtime.borrow_and_update().health.is_ok();
        match if is_up { pass(&policies, &inner, &mut known).await } else { Ok(()) } {
            Ok(()) => {
                complaint.clear();
                retry.reset();
                again = None;
            }
            // A first failure is usually a container that ended meanwhile.
            Err(why) => {
                if again.replace(Instant::now() + retry.next_pause()).is_some() {
                    complaint.raise(why.to_string());
                }
            }
        }
        tokio::select! {
            () = inner.wake.notified() => {}
            () = changed(&mut runtime) => {}
            () = until(again) => {}
        }
    }
}

/// `known` is what each running container was last seen or made to have. It goes on after a failure, and gives the first.
async fn pass(policies: &Policies, inner: &Arc<Inner>, known: &mut BTreeMap<String, Live>) -> Result<(), Error> {
    let mut running = policies.runtime.containers(BTreeMap::new()).await?;
    running.retain(|it| it.state() == cri::ContainerState::ContainerRunning && it.labels.contains_key(label::POD_UID));
    known.retain(|id, _| running.iter().any(|it| it.id == *id));
    running.retain(|it| !known.contains_key(&it.id));
    let mut outcome = Ok(());
    for seen in stream::iter(running).map(|it| look(policies, it)).buffer_unordered(AT_ONCE).collect::<Vec<_>>().await {
        outcome = outcome.and(seen.map(|(id, live)| drop(known.insert(id, live))));
    }
    for file in inner.lost.borrow().iter() {
        match file {
            File::Cpu => inner.policy.recover_cpus(&mut lock(&inner.holdings), known.values()),
            File::Memory => inner.policy.recover_memory(&mut lock(&inner.holdings), known.values()),
        }
    }
    if !inner.lost.send_replace(Vec::new()).is_empty() {
        policies.pods.changes.send_replace(());
    }
    // An update that fails may still have happened, so such a container is read again.
    let strays: Vec<_> = known.extract_if(.., |_, it| it.strays_from(&inner.pins(&it.pod, &it.container))).collect();
    let updates = stream::iter(strays).map(|(id, live)| update(policies, inner, id, live)).buffer_unordered(AT_ONCE);
    let (updates, saved) = tokio::join!(updates.collect::<Vec<_>>(), inner.save());
    for updated in updates {
        outcome = outcome.and(updated.map(|(id, live)| drop(known.insert(id, live))));
    }
    outcome.and(saved)
}

async fn look(policies: &Policies, listed: cri::Container) -> Result<(String, Live), Error> {
    let request = cri::ContainerStatusRequest { container_id: listed.id.clone(), verbose: false };
    let status = ask("ContainerStatus", CALL_LIMIT, policies.runtime.client().container_status(request))
        .await
        .map_err(holdfast_cri::Error::Call)?
        .status;
    let it = status.and_then(|it| it.resources?.linux).unwrap_or_default();
    let set = |text: &str| ids::parse(text).unwrap_or_default();
    let live = Live {
        pod: listed.labels.get(label::POD_UID).cloned().unwrap_or_default(),
        container: listed.metadata.unwrap_or_default().name,
        pins: Pins { cpus: set(&it.cpuset_cpus), mems: set(&it.cpuset_mems), exclusive: it.cpu_quota < 0 },
        cpu_shares: it.cpu_shares,
        memory_limit: it.memory_limit_in_bytes.try_into().unwrap_or(0),
    };
    Ok((listed.id, live))
}

/// Names only the sets and the quota. The runtime leaves the rest as it is, so this cannot undo a resize.
async fn update(policies: &Policies, inner: &Inner, id: String, live: Live) -> Result<(String, Live), Error> {
    let pins = inner.pins(&live.pod, &live.container);
    let linux = Some(pinned(&pins, Default::default()));
    let request = cri::UpdateContainerResourcesRequest { container_id: id.clone(), linux, ..Default::default() };
    let outcome =
        ask("UpdateContainerResources", CALL_LIMIT, policies.runtime.client().update_container_resources(request))
            .await;
    outcome.map_err(|why| Error::Unmoved { pod: live.pod.clone(), container: live.container.clone(), source: why })?;
    Ok((id, Live { pins, ..live }))
}
