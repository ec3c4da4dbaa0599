//! Gathers what the agent's parts know, for the reports. It changes nothing, and asks nothing of the cluster.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::model::{Pod, PodStatus, PodUid};
use holdfast_core::pod::roster::Order;
use holdfast_core::report::why::{self, Case, Surroundings, Why};
use holdfast_core::report::{Disk, Plugin, Uplink, VolumeRow, plugins};
use holdfast_core::{device, dra};
use holdfast_host::grpc::ask;
use holdfast_host::task::blocking;
use holdfast_proto::cri;
use holdfast_stats::storage::{self, Space};
use tokio::time::timeout;

use super::Handles;

/// A report must come though the runtime hangs.
pub const RUNTIME_PATIENCE: Duration = Duration::from_secs(3);

pub struct Known {
    pub pod: Arc<Pod>,
    pub status: Arc<PodStatus>,
    /// Whether a source still lists it.
    pub is_listed: bool,
    pub volumes: Vec<VolumeRow>,
}

pub struct Survey {
    /// By name.
    pub pods: Vec<Known>,
    /// Volumes of no known pod.
    pub strays: Vec<VolumeRow>,
    pub plugins: Vec<Plugin>,
    pub uplink: Uplink,
    /// Why the runtime cannot be used.
    pub runtime: Option<String>,
    pub disks: Vec<Disk>,
    listening: Vec<u16>,
}

impl Survey {
    pub async fn take(handles: &Handles) -> Self {
        let runtime = async {
            let health = handles.runtime.state.borrow().health.clone();
            let mut client = handles.runtime.client();
            health.map_err(|why| why.to_string())?;
            let answer = ask("Version", RUNTIME_PATIENCE, client.version(cri::VersionRequest::default())).await;
            answer.map(drop).map_err(|why| format!("container runtime does not answer: {why}"))
        };
        let images = async {
            let [(folder, _), _] = timeout(RUNTIME_PATIENCE, handles.runtime.folders()).await.ok()??;
            Some((storage::filesystem(&handles.stats, &folder).await, folder))
        };
        // Side by side, so that their time limits do not add up to the caller's.
        let (runtime, root, images) =
            tokio::join!(runtime, storage::filesystem(&handles.stats, &handles.layout.root), images);
        let spaces = [(root, handles.layout.root.clone())].into_iter().chain(images).collect();
        let uplink = uplink(handles).await;
        let on_host = handles.pods.all().iter().any(|it| it.pod.spec.host_network && it.active);
        let listening = blocking(move || if on_host { listening() } else { Vec::new() }).await;
        let (pods, strays) = pods(handles);
        Self {
            plugins: plugins(handles, &pods),
            pods,
            strays,
            uplink,
            runtime: runtime.err(),
            disks: disks(spaces),
            listening,
        }
    }

    pub fn explain(&self, handles: &Handles, it: &Known) -> Why {
        let worklog = handles.worklogs.read(it.pod.uid());
        let Self { uplink, plugins, disks, listening, .. } = self;
        let case = Case { pod: &it.pod, status: &it.status, worklog: worklog.as_deref(), volumes: &it.volumes };
        let now = holdfast_store::clock::now();
        let runtime = self.runtime.as_deref();
        handles.store.read(|objects| {
            why::explain(&case, &Surroundings { now, uplink, runtime, objects, plugins, disks, listening })
        })
    }
}

/// One for each filesystem.
pub fn disks(spaces: Vec<(Option<Space>, PathBuf)>) -> Vec<Disk> {
    let mut spaces: Vec<_> = spaces.into_iter().filter_map(|(space, path)| Some((space?, path))).collect();
    spaces.dedup_by(|one, other| one.0.is_on_one_filesystem_with(&other.0));
    let disk = |(it, path): (Space, PathBuf)| Disk {
        path: path.display().to_string(),
        capacity_bytes: it.capacity.unwrap_or(0),
        available_bytes: it.available.unwrap_or(0),
        inodes: it.inodes.unwrap_or(0),
        inodes_free: it.inodes_free.unwrap_or(0),
    };
    spaces.into_iter().map(disk).collect()
}

async fn uplink(handles: &Handles) -> Uplink {
    let Some(api) = &handles.api else { return Uplink { state: "Standalone".into(), ..Uplink::default() } };
    let mut uplink = api.contact();
    let own = handles.layout.own();
    if uplink.last_sync.is_none() {
        uplink.last_sync = blocking(move || holdfast_store::clock::stored(&own)).await;
        uplink.last_sync_is_stored = uplink.last_sync.is_some();
    }
    uplink
}

fn listening() -> Vec<u16> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|path| std::fs::read_to_string(path).unwrap_or_default());
    let port = |line: &str| match line.split_whitespace().take(4).collect::<Vec<_>>()[..] {
        [_, local, _, "0A"] => u16::from_str_radix(local.rsplit(':').next()?, 16).ok(),
        _ => None,
    };
    tables.iter().flat_map(|it| it.lines()).filter_map(port).collect()
}

/// Those that workers have, and those that are listed and wait for a worker or for the runtime.
fn pods(handles: &Handles) -> (Vec<Known>, Vec<VolumeRow>) {
    let mut orders = handles.store.roster.borrow().orders();
    let mut volumes = handles.volumes.survey();
    let mut all = Vec::new();
    for view in handles.pods.all() {
        let is_listed = orders.remove(view.pod.uid()).is_some();
        all.push(Known { pod: view.pod, status: view.status, is_listed, volumes: Vec::new() });
    }
    for order in orders.into_values() {
        let Order::Run { pod, .. } = order else { continue };
        all.push(Known { status: Arc::new(pod.status.clone()), pod, is_listed: true, volumes: Vec::new() });
    }
    for Known { pod, status, volumes: own, .. } in &mut all {
        own.extend(volumes.extract_if(.., |(uid, _)| uid.as_ref() == Some(pod.uid())).map(|(_, row)| row));
        for volume in pod.spec.volumes.iter().filter(|it| pod.mounts(&it.name) && !status.phase.is_terminal()) {
            let kind = volume.host_path.as_ref().map(|_| "hostPath").or(volume.image.as_ref().map(|_| "image"));
            let Some(kind) = kind else { continue };
            let name = volume.name.clone();
            let wanted = "Mounted".into();
            let actual = "Direct".into();
            own.push(VolumeRow { name, kind: kind.into(), wanted, actual, ..VolumeRow::default() });
        }
        own.iter_mut().for_each(|it| it.pod = pod.title());
    }
    all.sort_by_cached_key(|it| it.pod.title());
    let stray =
        |(uid, row): (Option<PodUid>, _)| VolumeRow { pod: uid.map(|it| it.to_string()).unwrap_or_default(), ..row };
    (all, volumes.into_iter().map(stray).collect())
}

fn plugins(handles: &Handles, pods: &[Known]) -> Vec<Plugin> {
    let network = handles.network.check();
    let ready = |kind, name: &str, detail| Plugin::new(kind, name, "Ready", detail);
    let mut present = vec![match network {
        Ok(()) => ready("cni", "network", handles.network.chain_summary()),
        Err(why) => Plugin::new("cni", "network", "Failing", why.to_string()),
    }];
    present.extend(
        handles.volumes.drivers.borrow().values().map(|it| ready("csi", &it.name, format!("node id {}", it.node_id))),
    );
    present.extend(handles.claims.drivers.borrow().iter().map(|(name, it)| ready("dra", name, it.version.into())));
    present.extend(
        handles.unregistered.borrow().iter().map(|(path, why)| Plugin::new("socket", path, "Failing", why.clone())),
    );
    present.extend(handles.devices.survey());
    let counted = handles.node.object();
    // A resource that somebody has put on the Node needs no plugin.
    let needs_plugin = |name: &String| {
        handles.devices.knows(name) || counted.as_ref().is_none_or(|it| !it.status.capacity.contains_key(name))
    };
    let needs = |Known { pod, volumes, .. }: &Known| {
        let mut all = BTreeSet::from_iter((!pod.spec.host_network).then(|| ("cni", "network".to_owned())));
        all.extend(volumes.iter().filter(|it| it.kind == "csi").filter_map(|it| Some(("csi", it.driver.clone()?))));
        all.extend(
            device::requests(pod).into_iter().map(|it| it.resource).filter(needs_plugin).map(|it| ("device", it)),
        );
        let claims = handles.store.read(|objects| dra::needs(pod, objects)).unwrap_or_default();
        all.extend(claims.into_iter().flat_map(|it| it.driver_state.into_keys()).map(|it| ("dra", it)));
        all
    };
    plugins::beside(present, pods.iter().filter(|it| !it.status.phase.is_terminal()).flat_map(needs))
}
