//! The container runtime, over CRI.

mod error;
pub mod exec;
mod exits;
mod folders;
mod leases;
mod logins;
mod monitor;
pub mod observe;
pub mod spdy;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_core::model::{ContainerId, Origin, PodUid, SandboxId};
use holdfast_core::pod::image::Login;
use holdfast_core::pod::support::Offer;
use holdfast_core::settings::{CgroupDriver, Settings};
use holdfast_formats::Invalid;
use holdfast_host::grpc::{self, ask};
use holdfast_host::program::{self, Command};
use holdfast_proto::cri;
use holdfast_proto::cri::image_service_client::ImageServiceClient;
use holdfast_proto::cri::runtime_service_client::RuntimeServiceClient;
use tokio::sync::{Notify, Semaphore, watch};
use tonic::transport::Channel;

pub use self::error::{Error, NotReady};
pub use self::exits::Exits;
use self::logins::Logins;

const TASK_DELETION: Duration = Duration::from_secs(30);

/// The kubelet's labels, by which either agent finds what the other made.
pub mod label {
    pub const POD_UID: &str = "io.kubernetes.pod.uid";
    pub const POD_NAME: &str = "io.kubernetes.pod.name";
    pub const POD_NAMESPACE: &str = "io.kubernetes.pod.namespace";
    pub const CONTAINER_NAME: &str = "io.kubernetes.container.name";
    pub const HASH: &str = "io.kubernetes.container.hash";
    pub const RESTART_COUNT: &str = "io.kubernetes.container.restartCount";
    pub const MESSAGE_PATH: &str = "io.kubernetes.container.terminationMessagePath";
    pub const MESSAGE_POLICY: &str = "io.kubernetes.container.terminationMessagePolicy";
    pub const GRACE: &str = "io.kubernetes.pod.terminationGracePeriod";
    pub const PRE_STOP: &str = "io.kubernetes.container.preStopHandler";
    pub const PORTS: &str = "io.kubernetes.container.ports";
    /// Our own: it carries the crash back-off across restarts of the agent.
    pub const STREAK: &str = "holdfast.container.streak";
    /// Our own: how often all of the pod's containers had been restarted together.
    pub const ROUND: &str = "holdfast.container.round";
    /// Our own, on a sandbox that was made while the node had its own DNS server: that server's address.
    pub const LOCAL_DNS: &str = "holdfast.sandbox.dns";
}

const MAX_MESSAGE: usize = 16 << 20;

pub struct Runtime {
    socket: std::path::PathBuf,
    channel: Channel,
    image_channel: Channel,
    pub timeout: Duration,
    image_volumes: bool,
    pub state: watch::Sender<State>,
    /// Asks for the runtime's status to be read again now.
    pub recheck: Notify,
    pub exits: Exits,
    pub logins: Logins,
    /// Bounds the pulls under way.
    pub pulls: Semaphore,
    /// Changes when the runtime may hold other images than before.
    pub images_changed: watch::Sender<()>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct State {
    /// `Err` says why the runtime cannot be used.
    pub health: Result<(), NotReady>,
    pub network: Result<(), NotReady>,
    pub name: String,
    pub version: String,
    pub offer: Offer,
    pub cgroup_driver: CgroupDriver,
    /// Counts connections: exits may have been missed between two.
    pub connection: u64,
}

/// A pod that the runtime has a sandbox for.
#[derive(Clone, Debug, Default)]
pub struct Resident {
    pub title: String,
    pub origin: Option<Origin>,
    pub sandboxes: Vec<(SandboxId, bool)>,
}

/// containerd's own command, for what CRI cannot do, aimed at the namespace of pods.
pub fn ctr(socket: &std::path::Path) -> std::process::Command {
    let mut command = std::process::Command::new("ctr");
    command.arg("--address").arg(socket).arg("--namespace=k8s.io");
    command
}

impl Resident {
    pub fn is_static(&self) -> bool {
        self.origin.is_some_and(|origin| origin != Origin::Api)
    }
}

impl Runtime {
    pub fn start(settings: &Settings) -> Result<Arc<Self>, Invalid> {
        let unheard = Err(NotReady::Unheard);
        let runtime = Arc::new(Self {
            socket: settings.runtime_endpoint.clone(),
            channel: grpc::channel(&settings.runtime_endpoint),
            image_channel: grpc::channel(&settings.image_endpoint),
            timeout: settings.runtime_request_timeout,
            image_volumes: settings.image_volumes,
            state: watch::Sender::new(State {
                health: unheard.clone(),
                network: unheard,
                name: String::new(),
                version: String::new(),
                offer: Offer::default(),
                cgroup_driver: settings.cgroup_driver,
                connection: 0,
            }),
            recheck: Notify::new(),
            exits: Exits::default(),
            logins: Logins::open(settings)?,
            pulls: Semaphore::new(settings.max_parallel_pulls.unwrap_or(usize::MAX).min(Semaphore::MAX_PERMITS)),
            images_changed: watch::Sender::new(()),
        });
        tokio::spawn(monitor::run(runtime.clone(), settings.runtime_endpoint.clone()));
        Ok(runtime)
    }

    pub fn client(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE)
    }

    pub fn image_client(&self) -> ImageServiceClient<Channel> {
        ImageServiceClient::new(self.image_channel.clone()).max_decoding_message_size(MAX_MESSAGE)
    }

    /// Makes a call within the request timeout. It is boxed, or each pod's worker would hold room for all of them.
    pub async fn ask<T>(
        &self,
        method: &'static str,
        call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>,
    ) -> Result<T, Error> {
        Ok(ask(method, self.timeout, Box::pin(call)).await?)
    }

    pub async fn sandboxes(&self, label_selector: BTreeMap<String, String>) -> Result<Vec<cri::PodSandbox>, Error> {
        let filter = Some(cri::PodSandboxFilter { label_selector, ..Default::default() });
        Ok(self
            .ask("ListPodSandbox", self.client().list_pod_sandbox(cri::ListPodSandboxRequest { filter }))
            .await?
            .items)
    }

    /// A process or thread in the namespaces of the pod's sandbox, as containerd names it.
    pub async fn sandbox_pid(&self, uid: &PodUid) -> Option<u64> {
        let all = self.sandboxes([(label::POD_UID.to_owned(), uid.to_string())].into()).await.ok()?;
        let ready = all.into_iter().find(|it| it.state() == cri::PodSandboxState::SandboxReady)?;
        let request = cri::PodSandboxStatusRequest { pod_sandbox_id: ready.id, verbose: true };
        let answer = self.ask("PodSandboxStatus", self.client().pod_sandbox_status(request)).await.ok()?;
        serde_json::from_str::<serde_json::Value>(answer.info.get("info")?).ok()?["pid"].as_u64()
    }

    pub async fn containers(&self, label_selector: BTreeMap<String, String>) -> Result<Vec<cri::Container>, Error> {
        let filter = Some(cri::ContainerFilter { label_selector, ..Default::default() });
        Ok(self
            .ask("ListContainers", self.client().list_containers(cri::ListContainersRequest { filter }))
            .await?
            .containers)
    }

    /// The pods in the runtime. A sandbox that no node agent made has no UID label, and is left alone.
    pub async fn residents(&self) -> Result<BTreeMap<PodUid, Resident>, Error> {
        let mut all = BTreeMap::<PodUid, Resident>::new();
        for sandbox in self.sandboxes(BTreeMap::new()).await? {
            let Some(uid) = sandbox.labels.get(label::POD_UID).filter(|uid| holdfast_formats::names::is_uid(uid))
            else {
                continue;
            };
            let resident = all.entry(uid.as_str().into()).or_default();
            resident.title =
                sandbox.metadata.as_ref().map(|it| format!("{}/{}", it.namespace, it.name)).unwrap_or_default();
            resident.origin =
                sandbox.annotations.get(holdfast_core::model::CONFIG_SOURCE).and_then(|it| Origin::parse(it));
            resident
                .sandboxes
                .push((sandbox.id.as_str().into(), sandbox.state() == cri::PodSandboxState::SandboxReady));
        }
        Ok(all)
    }

    pub async fn set_pod_cidr(&self, pod_cidr: &str) -> Result<(), Error> {
        let network_config = Some(cri::NetworkConfig { pod_cidr: pod_cidr.into() });
        let request = cri::UpdateRuntimeConfigRequest { runtime_config: Some(cri::RuntimeConfig { network_config }) };
        self.ask("UpdateRuntimeConfig", self.client().update_runtime_config(request)).await.map(drop)
    }

    /// Gives the runtime a fixed pod range, each time that it comes up.
    pub async fn sync_pod_cidr(self: Arc<Self>, pod_cidr: String) {
        let mut state = self.state.subscribe();
        let mut told = 0;
        while let Ok(connection) = state.wait_for(|it| it.connection != told).await.map(|it| it.connection) {
            told = connection;
            if let Err(why) = self.set_pod_cidr(&pod_cidr).await {
                tracing::warn!("cannot give the runtime the pod range: {why}");
            }
        }
    }

    pub async fn run_sandbox(&self, config: cri::PodSandboxConfig, runtime_handler: String) -> Result<(), Error> {
        let request = cri::RunPodSandboxRequest { config: Some(config), runtime_handler };
        // It may have to pull the sandbox's image.
        ask("RunPodSandbox", self.timeout.saturating_mul(2), Box::pin(self.client().run_pod_sandbox(request)))
            .await
            .map(drop)
            .map_err(Error::Sandbox)
    }

    pub async fn stop_sandbox(&self, id: &SandboxId) -> Result<(), Error> {
        let request = cri::StopPodSandboxRequest { pod_sandbox_id: id.to_string() };
        self.ask("StopPodSandbox", self.client().stop_pod_sandbox(request)).await.map(drop)
    }

    pub async fn remove_sandbox(&self, id: &SandboxId) -> Result<(), Error> {
        let request = cri::RemovePodSandboxRequest { pod_sandbox_id: id.to_string() };
        self.ask("RemovePodSandbox", self.client().remove_pod_sandbox(request)).await.map(drop)
    }

    pub async fn create_container(&self, request: cri::CreateContainerRequest) -> Result<ContainerId, Error> {
        let made = ask("CreateContainer", self.timeout, Box::pin(self.client().create_container(request))).await;
        Ok(made.map_err(Error::Start)?.container_id.as_str().into())
    }

    pub async fn start_container(&self, id: &ContainerId) -> Result<(), Error> {
        let request = cri::StartContainerRequest { container_id: id.to_string() };
        ask("StartContainer", self.timeout, Box::pin(self.client().start_container(request)))
            .await
            .map(drop)
            .map_err(Error::Start)
    }

    pub async fn stop_container(&self, id: &ContainerId, grace: Duration) -> Result<(), Error> {
        let timeout = grace.as_secs_f64().round() as i64;
        let request = cri::StopContainerRequest { container_id: id.to_string(), timeout };
        ask("StopContainer", self.timeout.saturating_add(grace), self.client().stop_container(request)).await?;
        Ok(())
    }

    pub async fn remove_container(&self, id: &ContainerId) -> Result<(), Error> {
        let request = cri::RemoveContainerRequest { container_id: id.to_string() };
        let remove = async || self.ask("RemoveContainer", self.client().remove_container(request.clone())).await;
        match remove().await {
            // containerd loses track of a task whose start was cancelled half-way, as by the agent's death. CRI then calls
            // the container exited, and can neither stop nor remove it.
            Err(Error::Call(why)) if why.said().contains("cannot delete running task") => {
                let mut ctr = Command::from(ctr(&self.socket));
                ctr.args(["tasks", "delete", "--force", id.as_str()]);
                // It exits with the task's own code.
                program::run(&mut ctr, b"", TASK_DELETION).await.map_err(|cause| Error::LostTask(why, cause))?;
                remove().await.map(drop)
            }
            outcome => outcome.map(drop),
        }
    }

    pub async fn image(&self, spec: &cri::ImageSpec) -> Result<Option<cri::Image>, Error> {
        let request = cri::ImageStatusRequest { image: Some(spec.clone()), verbose: false };
        Ok(self.ask("ImageStatus", self.image_client().image_status(request)).await?.image)
    }

    pub async fn images(&self) -> Result<Vec<cri::Image>, Error> {
        Ok(self.ask("ListImages", self.image_client().list_images(cri::ListImagesRequest::default())).await?.images)
    }

    /// Has no time limit: a bad link is slow, and the runtime itself gives up on a pull that has stalled.
    pub async fn pull(
        &self,
        spec: &cri::ImageSpec,
        login: Option<Login>,
        sandbox: &cri::PodSandboxConfig,
    ) -> Result<(), Error> {
        let auth =
            login.map(|it| cri::AuthConfig { username: it.username, password: it.password, ..Default::default() });
        let request = cri::PullImageRequest { image: Some(spec.clone()), auth, sandbox_config: Some(sandbox.clone()) };
        self.image_client().pull_image(request).await.map_err(|status| Error::Pull(status.into()))?;
        self.images_changed.send_replace(());
        Ok(())
    }
}
