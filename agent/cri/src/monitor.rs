//! Follows the runtime's health and its exit events.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::pod::support::{Handler, ImageVolumes, Offer};
use holdfast_core::settings::CgroupDriver;
use holdfast_host::grpc::ask;
use holdfast_host::task::{Retry, publish};
use holdfast_proto::containerd::events_client::EventsClient;
use holdfast_proto::containerd::{SubscribeRequest, TaskExit};
use holdfast_proto::cri;
use prost::Message;
use tokio::time::{sleep, timeout};

use super::{Runtime, State};
use crate::{Error, NotReady};

/// A healthy runtime is asked this often, to notice one that hangs and an exit that was missed.
const SAFETY_PERIOD: Duration = Duration::from_secs(60);
/// For a runtime with no events that we can use.
const RELIST_PERIOD: Duration = Duration::from_secs(2);
const APP_ARMOR: &str = "/sys/module/apparmor/parameters/enabled";
const STATUS_TIMEOUT: Duration = Duration::from_secs(20);

pub async fn run(runtime: Arc<Runtime>, endpoint: PathBuf) {
    let mut retry = Retry::new(Duration::from_millis(20), Duration::from_secs(1));
    let mut told = None;
    loop {
        let before = runtime.state.borrow().connection;
        let Err(why) = connection(&runtime).await;
        let connection = runtime.state.borrow().connection;
        if connection != before {
            retry.reset();
        }
        if told.replace(connection) != Some(connection) {
            tracing::warn!("waiting for the container runtime at {}: {why}", endpoint.display());
            runtime.state.send_modify(|state| state.health = Err(NotReady::Down(why.to_string())));
        }
        retry.pause().await;
    }
}

async fn connection(runtime: &Runtime) -> Result<Infallible, Error> {
    let request = cri::VersionRequest { version: "0.1.0".into() };
    let version = ask("Version", STATUS_TIMEOUT, runtime.client().version(request)).await?;
    let mut state = runtime.state.borrow().clone();
    // Where the runtime names its cgroup driver, that wins over the setting, as it does for the kubelet.
    let config =
        ask("RuntimeConfig", STATUS_TIMEOUT, runtime.client().runtime_config(cri::RuntimeConfigRequest {})).await;
    match config.ok().and_then(|it| it.linux).map(|it| it.cgroup_driver()) {
        Some(cri::CgroupDriver::Systemd) => state.cgroup_driver = CgroupDriver::Systemd,
        Some(cri::CgroupDriver::Cgroupfs) => state.cgroup_driver = CgroupDriver::Cgroupfs,
        None => {}
    }
    let has_events = version.runtime_name == "containerd";
    (state.name, state.version, state.connection) =
        (version.runtime_name, version.runtime_version, state.connection + 1);
    tokio::select! {
        // The subscription is sent first, so no exit falls between it and the workers' first look.
        biased;
        broken = events(runtime), if has_events => broken,
        broken = relist(runtime, if has_events { SAFETY_PERIOD } else { RELIST_PERIOD }) => broken,
        broken = status(runtime, state) => broken,
    }
}

/// containerd's own stream works alike in every version; its CRI one is missing, lossy or blocking.
async fn events(runtime: &Runtime) -> Result<Infallible, Error> {
    let request = SubscribeRequest { filters: vec![r#"namespace=="k8s.io",topic=="/tasks/exit""#.into()] };
    let broken = |status| Error::EventsBroke(Box::new(status));
    let mut stream = EventsClient::new(runtime.channel.clone()).subscribe(request).await.map_err(broken)?.into_inner();
    while let Some(envelope) = stream.message().await.map_err(broken)? {
        let exit = envelope.event.and_then(|event| TaskExit::decode(event.value.as_slice()).ok());
        // The end of an exec has an id of its own.
        if let Some(exit) = exit.filter(|exit| exit.id == exit.container_id) {
            runtime.exits.ended(exit.container_id);
        }
    }
    Err(Error::EventsEnded)
}

async fn relist(runtime: &Runtime, period: Duration) -> Result<Infallible, Error> {
    loop {
        sleep(period).await;
        let sandboxes = runtime.sandboxes(BTreeMap::new()).await?.into_iter();
        let ready = sandboxes.filter(|it| it.state() == cri::PodSandboxState::SandboxReady).map(|it| it.id);
        let containers = runtime.containers(BTreeMap::new()).await?.into_iter();
        let running = containers.filter(|it| it.state() == cri::ContainerState::ContainerRunning).map(|it| it.id);
        runtime.exits.retain(&ready.chain(running).collect());
    }
}

async fn status(runtime: &Runtime, mut state: State) -> Result<Infallible, Error> {
    let mut retry = Retry::new(Duration::from_millis(20), Duration::from_secs(5));
    loop {
        let answer =
            ask("Status", STATUS_TIMEOUT, runtime.client().status(cri::StatusRequest { verbose: false })).await?;
        let conditions = answer.status.unwrap_or_default().conditions;
        let condition = |kind: &str| match conditions.iter().find(|it| it.r#type == kind) {
            Some(it) if it.status => Ok(()),
            Some(it) => Err(format!("{kind}=false reason:{} message:{}", it.reason, it.message)),
            None => Err(format!("it does not report {kind}")),
        };
        state.health = condition("RuntimeReady").map_err(NotReady::Runtime);
        state.network = condition("NetworkReady").map_err(NotReady::Network);
        let handler = |it: cri::RuntimeHandler| {
            let features = it.features.unwrap_or_default();
            (
                it.name,
                Handler {
                    recursive_read_only: features.recursive_read_only_mounts,
                    user_namespaces: features.user_namespaces,
                },
            )
        };
        state.offer = Offer {
            app_armor: std::fs::read(APP_ARMOR).is_ok_and(|it| it.starts_with(b"Y"))
                && std::path::Path::new("/sys/kernel/security/apparmor").exists(),
            image_volumes: ImageVolumes::of(runtime.image_volumes, &state.name, &state.version),
            strict_groups: answer.features.is_some_and(|it| it.supplemental_groups_policy),
            handlers: answer.runtime_handlers.into_iter().map(handler).collect(),
        };
        if runtime.state.borrow().connection != state.connection {
            tracing::info!("using {} {}", state.name, state.version);
        }
        let settled = state.health.is_ok() && state.network.is_ok();
        publish(&runtime.state, state.clone());
        if timeout(if settled { SAFETY_PERIOD } else { retry.next_pause() }, runtime.recheck.notified()).await.is_ok()
            || settled
        {
            retry.reset();
        }
    }
}
