//! Looks a host over, with or without a running agent. It runs in the `holdfast` command, and changes nothing.

pub mod bundle;
mod cluster;
mod host;
pub mod network;
pub mod runtime;
mod secrets;
mod shim;

use std::path::Path;
use std::time::Duration;

use anyhow::anyhow;
use holdfast_core::host::defaults;
use holdfast_core::host::findings::{self, Finding, failure, ok, warning};
use holdfast_core::report::outage::Risk;
use holdfast_core::settings::Settings;
use holdfast_daemon::control::socket;
use holdfast_host::kubeadm::DEFAULTS;
use holdfast_host::layout;
use holdfast_host::task::blocking;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::runtime::RuntimeInfo;
use crate::service;

/// For each thing that may hang.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Serialize)]
pub struct Check {
    pub area: &'static str,
    #[serde(flatten)]
    pub found: Finding,
}

/// The node as the doctor finds it.
pub struct Host {
    pub flags: Vec<String>,
    /// Where the flags cannot be used, the defaults.
    pub settings: Settings,
    about_settings: Vec<Finding>,
    runtime_info: anyhow::Result<RuntimeInfo>,
}

/// The flags of the agent that runs on a root folder. This process moves to its working folder, so that they mean the same.
pub async fn flags_of_agent(root: &Path) -> Option<Vec<String>> {
    let pid = socket::connect(&layout::own(root)).await.ok()?.peer_cred().ok()?.pid()?;
    let line = std::fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
    std::env::set_current_dir(format!("/proc/{pid}/cwd")).ok()?;
    let mut words = line.strip_suffix('\0')?.split('\0').skip(1).peekable();
    words.next_if_eq(&"agent");
    Some(words.map(String::from).collect())
}

async fn in_time<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> anyhow::Result<T> {
    let done = tokio::time::timeout(PATIENCE, blocking(work)).await;
    done.map_err(|_| anyhow!("no answer within {PATIENCE:?}"))
}

impl Host {
    /// `root` is the folder to look at if the flags cannot be used.
    pub async fn inspect(flags: anyhow::Result<(Vec<String>, &str)>, root: &Path) -> Self {
        let words = flags.as_ref().map(|it| it.0.clone()).unwrap_or_default();
        let loaded = flags.and_then(|(flags, source)| {
            Ok((service::settings(&flags).map_err(|why| anyhow!("with the flags from {source}: {why}"))?, source))
        });
        let (settings, mut about_settings): (_, Vec<_>) = match loaded {
            Ok(((settings, warnings), source)) => {
                let mode = if settings.kubeconfig.is_some() { "a node of a cluster" } else { "a standalone node" };
                let warnings = warnings.iter().map(|it| warning(it, "remove the setting, or do without its effect"));
                (settings, [ok(&format!("{mode}, by the flags from {source}"))].into_iter().chain(warnings).collect())
            }
            Err(why) => {
                let fix = "mend it: the agent cannot start so, and the checks below go by the defaults";
                (Settings { root_dir: root.into(), ..Settings::default() }, vec![failure(&why.to_string(), fix)])
            }
        };
        about_settings.extend(defaults::misread(&service::read_variables(DEFAULTS).unwrap_or_default()).map(
            |(why, fix)| failure(&format!("systemd would not give the agent the flags in {DEFAULTS}: {why}"), fix),
        ));
        let runtime_info = RuntimeInfo::of(&settings).await;
        Self { flags: words, settings, about_settings, runtime_info }
    }

    /// `status` is the agent's own report, or why there is none.
    pub async fn examine(&self, status: &anyhow::Result<Value>) -> Vec<Check> {
        let settings = &self.settings;
        let runtime_info = self.runtime_info.as_ref().ok();
        let (cluster, disk) = tokio::join!(cluster::Contact::make(settings), host::disk(settings, runtime_info));
        let risks = status.as_ref().ok().and_then(|it| Vec::<Risk>::deserialize(&it["outage"]).ok());
        let areas = [
            ("agent", agent(settings, status).await),
            ("settings", self.about_settings.clone()),
            ("kernel", host::kernel(settings)),
            ("cgroups", host::cgroups(settings, runtime_info)),
            ("runtime", runtime::judge(settings, &self.runtime_info)),
            ("shim", runtime_info.map(shim::judge).unwrap_or_default()),
            ("network", network::judge(settings, runtime_info, status.as_ref().ok())),
            ("disk", disk),
            ("outage", risks.as_deref().map(findings::outage).unwrap_or_default()),
            ("clock", vec![cluster.clock(settings)]),
            ("uplink", cluster.uplink().into_iter().collect()),
            ("version", cluster.version().into_iter().collect()),
            ("certificates", cluster.certificates(settings)),
        ];
        areas.into_iter().flat_map(|(area, all)| all.into_iter().map(move |found| Check { area, found })).collect()
    }
}

async fn agent(settings: &Settings, status: &anyhow::Result<Value>) -> Vec<Finding> {
    let mut found = vec![match status {
        Ok(_) => ok("it runs, and answers"),
        Err(_) if !layout::own(&settings.root_dir).exists() => warning(
            &format!("it has not run on {} yet", settings.root_dir.display()),
            "run `holdfast join`, or with no cluster `systemctl enable --now holdfast`",
        ),
        Err(why) => {
            failure(&why.to_string(), "run `systemctl restart holdfast`; `journalctl -u holdfast` says why it stopped")
        }
    }];
    if status.is_err() && service::is_active("kubelet.service").await {
        found.push(warning("kubelet.service is active", "run `systemctl disable --now kubelet` first; pods run on"));
    }
    let is_enabled = async || service::systemctl(&["is-enabled", service::UNIT]).await.is_ok();
    if service::is_active(service::UNIT).await && !is_enabled().await {
        found.push(warning("it will not start at the next boot", "run `systemctl enable holdfast`"));
    }
    found
}
