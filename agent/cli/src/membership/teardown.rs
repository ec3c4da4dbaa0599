//! Ends every pod of a node whose agent has stopped. Storage drivers and network plugins may be pods themselves, so
//! those that need them go first.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use futures_util::future::join_all;
use holdfast_core::cgroup::Name;
use holdfast_core::model::{PodUid, Qos};
use holdfast_core::settings::{CgroupDriver, Settings};
use holdfast_core::volume::plan::Demand;
use holdfast_core::volume::slot::Kind;
use holdfast_cri::{Resident, Runtime, label};
use holdfast_device::Devices;
use holdfast_edge::storage;
use holdfast_host::layout::{Layout, file_name};
use holdfast_host::task::{Retry, blocking};
use holdfast_proto::cri;
use holdfast_resources::cgroup::{systemd, tree};
use holdfast_sys::file::children;
use holdfast_volume::Volumes;
use tokio::time::{Instant, sleep};

use super::Say;

const MOST_GRACE: u64 = 30;
/// How long nothing may be under way before the volumes that remain are taken to have no working driver.
const DRIVER_QUIET: Duration = Duration::from_secs(5);
/// A little more than one call to a driver may take.
const DRIVER_PATIENCE: Duration = Duration::from_secs(130);

type Residents = BTreeMap<PodUid, Resident>;

pub async fn pods(settings: &Arc<Settings>, layout: &Layout, node: &str, say: Say<'_>) -> anyhow::Result<()> {
    let folders = children(&layout.pods())?;
    if folders.is_empty() && !settings.runtime_endpoint.exists() {
        return Ok(());
    }
    let runtime = Runtime::start(settings)?;
    let mut rest = runtime.residents().await.map_err(|why| anyhow!("the runtime cannot stop the pods: {why}"))?;
    let count = rest.len();

    let uids = folders.iter().map(|it| PodUid::from(file_name(it)));
    let users: BTreeSet<PodUid> = uids.filter(|uid| has_driven(layout, uid)).collect();
    remove(&runtime, rest.extract_if(.., |uid, _| users.contains(uid)).collect()).await?;
    if layout.root.exists() {
        // The agent's own driver has ended with it.
        let own = settings.own.storage.enabled.then(|| storage::command(settings, layout, node).spawn().ok()).flatten();
        release_volumes(settings, layout, node, &users, say).await?;
        if let Some(mut driver) = own {
            driver.wait().await?;
        }
    }
    let mut networked = Residents::new();
    for (uid, resident) in rest.clone() {
        if has_address(&runtime, &resident).await {
            networked.extend(rest.remove_entry(&uid));
        }
    }
    remove(&runtime, networked).await?;
    remove(&runtime, rest).await?;
    say(&format!("Removed {count} pod{}.", if count == 1 { "" } else { "s" }));

    let network = holdfast_network::layout(&settings.own.cni, &runtime);
    let network = tokio::time::timeout(settings.runtime_request_timeout, network).await;
    let network = network.ok().context("the runtime does not say where its networks are")?;
    let outcomes = [blocking(move || release_network(&network)).await, remove_cgroups(settings).await];
    outcomes.into_iter().filter_map(Result::err).for_each(|why| say(&format!("Warning: {why}")));
    Ok(())
}

fn has_driven(layout: &Layout, uid: &PodUid) -> bool {
    let mut kinds = [false, true].into_iter().flat_map(|devices| children(&layout.slots(uid, devices))).flatten();
    kinds.any(|it| Kind::of_folder(file_name(&it)).is_some_and(|kind| kind.is_driven()))
}

async fn has_address(runtime: &Runtime, resident: &Resident) -> bool {
    let Some((id, _)) = resident.sandboxes.iter().find(|(_, is_ready)| *is_ready) else { return true };
    let request = cri::PodSandboxStatusRequest { pod_sandbox_id: id.to_string(), verbose: false };
    let answer = runtime.ask("PodSandboxStatus", runtime.client().pod_sandbox_status(request)).await;
    answer.ok().and_then(|it| it.status?.network).is_some_and(|it| !it.ip.is_empty())
}

async fn remove(runtime: &Runtime, pods: Residents) -> anyhow::Result<()> {
    let all = pods.iter().map(async |(uid, resident)| {
        remove_one(runtime, uid, resident).await.map_err(|why| anyhow!("pod {}: {why}", resident.title))
    });
    let failures: Vec<String> = join_all(all).await.into_iter().filter_map(|it| Some(it.err()?.to_string())).collect();
    if failures.is_empty() { Ok(()) } else { Err(anyhow!(failures.join("\n"))) }
}

async fn remove_one(runtime: &Runtime, uid: &PodUid, resident: &Resident) -> anyhow::Result<()> {
    let containers = runtime.containers([(label::POD_UID.into(), uid.to_string())].into()).await?;
    let stops = containers.iter().map(async |it| {
        let grace = it.annotations.get(label::GRACE).and_then(|it| it.parse().ok()).unwrap_or(MOST_GRACE);
        // One that will not stop is killed with its sandbox.
        let _ = runtime.stop_container(&it.id.as_str().into(), Duration::from_secs(grace.min(MOST_GRACE))).await;
    });
    join_all(stops).await;
    for (id, _) in &resident.sandboxes {
        runtime.stop_sandbox(id).await?;
        runtime.remove_sandbox(id).await?;
    }
    Ok(())
}

/// Has the agent's own reconciler undo the volumes, each through its driver.
async fn release_volumes(
    settings: &Arc<Settings>,
    layout: &Layout,
    node: &str,
    users: &BTreeSet<PodUid>,
    say: Say<'_>,
) -> anyhow::Result<()> {
    for uid in users {
        holdfast_sys::mount::remove_tree(&layout.sub_paths(uid))?;
    }
    let devices = Devices::start(&layout.root).await?;
    let (drivers, ..) = holdfast_device::registration::start(&layout.root, devices);
    let volumes = Volumes::start(layout.clone(), node, settings.clone(), drivers, None, None).await?;
    let wake = Arc::default();
    let began = Instant::now();
    let mut active = Instant::now();
    let mut most = usize::MAX;
    loop {
        users.iter().for_each(|uid| drop(volumes.demand(uid, Demand::Released, &wake)));
        let (left, is_busy) = volumes.driven();
        if left.is_empty() {
            return Ok(());
        }
        if left.len() < most {
            (active, most) = (Instant::now(), left.len());
        }
        if (!is_busy && active.elapsed() > DRIVER_QUIET) || began.elapsed() > DRIVER_PATIENCE {
            for volume in BTreeSet::from_iter(left) {
                say(&format!("Warning: the driver of {volume} did not release it, so it is only unmounted."));
            }
            return Ok(());
        }
        sleep(Duration::from_millis(100)).await;
    }
}

fn release_network(network: &holdfast_cni::Layout) -> anyhow::Result<()> {
    let pods = holdfast_cni::reserved_pods(&network.state_dir)?;
    let released = pods.iter().map(|pod| holdfast_cni::release(&network.state_dir, pod)).fold(Ok(()), Result::and);
    released.and(holdfast_cni::withdraw(network)).map_err(|error| anyhow!("the network: {error}"))
}

/// Under either driver, since the runtime's word may have overruled the setting.
async fn remove_cgroups(settings: &Settings) -> anyhow::Result<()> {
    let name = Name::of_class(&settings.cgroup_root, Qos::Guaranteed);
    let mut retry = Retry::uplink();
    if crate::service::is_managed() && tree::exists(&name.path(CgroupDriver::Systemd)).unwrap_or(false) {
        systemd::stop(&name.unit()).await.map_err(|error| anyhow!("cannot stop {}: {error}", name.unit()))?;
    }
    for path in [CgroupDriver::Cgroupfs, CgroupDriver::Systemd].map(|driver| name.path(driver)) {
        // What has been killed takes a moment to leave.
        for attempts_left in (0..5).rev() {
            match tree::empty(&path).and_then(|()| tree::remove(&path)) {
                Ok(()) => break,
                Err(error) if attempts_left == 0 => return Err(error.into()),
                Err(_) => retry.pause().await,
            }
        }
    }
    Ok(())
}
