//! The container runtime, asked directly.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::anyhow;
use holdfast_core::host::findings::{Finding, failure, ok, warning};
use holdfast_core::settings::{CgroupDriver, Settings};
use holdfast_cri::Runtime;
use holdfast_proto::cri;
use serde_json::Value;

use super::PATIENCE;

/// What a runtime that answers says of itself.
pub struct RuntimeInfo {
    pub runtime: Arc<Runtime>,
    name: String,
    conditions: Vec<cri::RuntimeCondition>,
    /// The driver that it names through CRI, which overrules the agent's setting.
    pub named_driver: Option<CgroupDriver>,
    /// The driver in containerd's own configuration.
    pub configured_driver: Option<CgroupDriver>,
    /// The shim and the OCI runtime that containerd's default handler names.
    pub programs: Vec<String>,
    pub networks: holdfast_cni::Layout,
    pub image_folder: anyhow::Result<Option<PathBuf>>,
    missing_pause: Option<String>,
}

impl RuntimeInfo {
    pub async fn of(settings: &Settings) -> anyhow::Result<Self> {
        // Credential providers are no part of this, and one that is amiss would keep the runtime from being asked.
        let brief =
            Settings { runtime_request_timeout: PATIENCE, credential_provider_config: None, ..settings.clone() };
        let runtime = Runtime::start(&brief)?;
        let version =
            runtime.ask("Version", runtime.client().version(cri::VersionRequest { version: "0.1.0".into() })).await?;
        let status = runtime.ask("Status", runtime.client().status(cri::StatusRequest { verbose: true })).await?;
        let driver = |is_systemd| if is_systemd { CgroupDriver::Systemd } else { CgroupDriver::Cgroupfs };
        let named = runtime.ask("RuntimeConfig", runtime.client().runtime_config(cri::RuntimeConfigRequest {})).await;
        let config: Value = status.info.get("config").and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default();
        let usual =
            &config["containerd"]["runtimes"][config["containerd"]["defaultRuntimeName"].as_str().unwrap_or_default()];
        let images = runtime.ask("ImageFsInfo", runtime.image_client().image_fs_info(cri::ImageFsInfoRequest {})).await;
        let folder =
            |it: cri::ImageFsInfoResponse| Some(it.image_filesystems.into_iter().next()?.fs_id?.mountpoint.into());
        let mut missing_pause = config["sandboxImage"].as_str().filter(|it| !it.is_empty()).map(String::from);
        if let Some(image) = missing_pause.clone() {
            let found = runtime.image(&cri::ImageSpec { image, ..Default::default() }).await;
            missing_pause.take_if(|_| !matches!(found, Ok(None)));
        }
        Ok(Self {
            name: format!("{} {}", version.runtime_name, version.runtime_version),
            named_driver: named
                .ok()
                .and_then(|it| it.linux)
                .map(|it| driver(it.cgroup_driver() == cri::CgroupDriver::Systemd)),
            configured_driver: usual.is_object().then(|| driver(usual["options"]["SystemdCgroup"] == true)),
            programs: [&usual["runtimePath"], &usual["options"]["BinaryName"]]
                .into_iter()
                .filter_map(|it| it.as_str().filter(|it| !it.is_empty()).map(String::from))
                .collect(),
            networks: holdfast_network::layout_from(&settings.own.cni, status.info.get("cniconfig")),
            conditions: status.status.unwrap_or_default().conditions,
            image_folder: images.map(folder).map_err(Into::into),
            missing_pause,
            runtime,
        })
    }

    pub fn condition(&self, kind: &str) -> anyhow::Result<()> {
        match self.conditions.iter().find(|it| it.r#type == kind) {
            Some(it) if it.status => Ok(()),
            Some(it) => Err(anyhow!("{} says {kind}=false: {}", self.name, it.message)),
            None => Err(anyhow!("{} does not report {kind}", self.name)),
        }
    }
}

pub fn judge(settings: &Settings, runtime_info: &anyhow::Result<RuntimeInfo>) -> Vec<Finding> {
    let restart = "run `systemctl restart containerd` (or crio), which leaves pods running, and read its journal";
    let runtime_info = match runtime_info {
        Ok(runtime_info) => runtime_info,
        Err(why) if matches!(why.downcast_ref(), Some(holdfast_cri::Error::Call(it)) if it.code() == tonic::Code::Unimplemented) =>
        {
            let fix = "take \"cri\" out of disabled_plugins in /etc/containerd/config.toml, and restart containerd; \
                       if it is not there, containerd's journal says why the plugin failed";
            return vec![failure(&format!("it does not serve CRI: {why}"), fix)];
        }
        Err(why) if settings.runtime_endpoint.exists() => return vec![failure(&why.to_string(), restart)],
        Err(_) => {
            let fix = "install and start containerd, or name another socket with --container-runtime-endpoint";
            return vec![failure(&format!("there is no {}", settings.runtime_endpoint.display()), fix)];
        }
    };
    let mut found = vec![match runtime_info.condition("RuntimeReady") {
        Ok(()) => ok(&format!("{} at {}", runtime_info.name, settings.runtime_endpoint.display())),
        Err(why) => failure(&why.to_string(), restart),
    }];
    found.extend(
        runtime_info
            .image_folder
            .as_ref()
            .err()
            .map(|why| failure(&why.to_string(), "check imageServiceEndpoint, and start its service")),
    );
    found.extend(runtime_info.missing_pause.iter().map(|image| {
        let finding = format!("the sandbox image {image} is not here, so no pod can start without its registry");
        warning(&finding, "start a pod while there is an uplink, or load the image with `holdfast images import`")
    }));
    found
}
