//! containerd's configuration. The program itself says what that comes to, with its defaults and imports.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use holdfast_core::host::containerd::{self, Config, FILE};
use holdfast_core::settings::{CgroupDriver, Settings};
use holdfast_formats::shim::INSTALLED;
use holdfast_host::program::{self, Command};
use holdfast_sys::file::{At, children, if_present, make_folder_durably, remove_durably, write_durably};

use super::{Order, crun};
use crate::membership::Say;
use crate::service;

const UNIT: &str = "containerd.service";
/// It is there from a change of the file until the restart, so that a run which was cut short is finished by the next.
const RESTART_DUE: &str = "/run/holdfast-restart-containerd";
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Containerd {
    /// Where its name leads.
    file: PathBuf,
    written: Config,
    effective: Config,
    release: Vec<u32>,
}

async fn ask(arguments: &[&std::ffi::OsStr]) -> Result<String, program::Error> {
    Ok(program::check(Command::new("containerd").args(arguments), PATIENCE, &[]).await?.1)
}

async fn effective(file: &Path) -> anyhow::Result<Config> {
    // Before version 2, a dump needs a file.
    let what = if file.exists() { "dump" } else { "default" };
    Ok(Config::read(&ask(&["--config".as_ref(), file.as_ref(), "config".as_ref(), what.as_ref()]).await?)?)
}

/// What containerd would make of a new text. It must lie in the same folder, for the sake of imports.
async fn rehearse(config: &Config) -> anyhow::Result<Config> {
    let trial = Path::new(FILE).with_file_name(".holdfast-trial");
    make_folder_durably(trial.parent().unwrap_or(&trial), 0o755)?;
    write_durably(&trial, config.to_string().as_bytes(), 0o600)?;
    let outcome = effective(&trial).await;
    remove_durably(&trial)?;
    outcome
}

impl Containerd {
    /// `None` where the node has another runtime, or one that is not the host's `containerd`.
    pub async fn find(settings: &Settings, say: Say<'_>) -> anyhow::Result<Option<Self>> {
        let socket = &settings.runtime_endpoint;
        let is_usual = socket.ends_with("run/containerd/containerd.sock");
        let version = match ask(&["--version".as_ref()]).await {
            Ok(version) if is_usual => version,
            Err(why) if is_usual && !socket.exists() => bail!("{why}; install containerd, and run this again"),
            _ => {
                say(&format!("The runtime at {} is left as it is.", socket.display()));
                return Ok(None);
            }
        };
        let file = std::fs::canonicalize(FILE).unwrap_or(FILE.into());
        let text = if_present(std::fs::read_to_string(&file)).at(&file)?.unwrap_or_default();
        let refusal = |why| anyhow!("{FILE}: {why}");
        Ok(Some(Self {
            effective: effective(FILE.as_ref()).await.map_err(refusal)?,
            written: Config::read(&text).map_err(|why| refusal(why.into()))?,
            release: containerd::release(&version),
            file,
        }))
    }

    pub fn network_folder(&self) -> Option<&str> {
        self.effective.network_folder()
    }

    /// Their cgroups are named for the driver that they started under, and no container could join them under the other.
    fn has_pods(&self) -> bool {
        let tasks = Path::new(self.effective.state_folder()).join("io.containerd.runtime.v2.task/k8s.io");
        children(&tasks).is_ok_and(|it| !it.is_empty())
    }

    /// Why its pods cannot go to holdfast's shim.
    pub async fn against_shim(&self) -> Option<String> {
        if self.release.first() == Some(&1) && self.release < vec![1, 7, 1] {
            return Some("it needs containerd 1.7.1 or later".into());
        }
        if let Some(why) = self.effective.against_shim() {
            return Some(why);
        }
        let mut trial = self.written.clone();
        let is_heeded = self.effective.uses_shim()
            || !Path::new(FILE).exists()
            || trial.use_shim(&self.effective).is_ok() && rehearse(&trial).await.is_ok_and(|it| it.uses_shim());
        (!is_heeded).then(|| format!("containerd would not heed it in {FILE}; see the files that it imports"))
    }

    /// Returns whether it will be systemd's, and the change.
    fn choose_driver(&mut self, order: &Order<'_>, own: CgroupDriver) -> anyhow::Result<(bool, Option<String>)> {
        // From version 2 it names its driver to the agent, which then follows it.
        let wants_systemd = service::is_managed() && (self.release.first() != Some(&1) || own == CgroupDriver::Systemd);
        let name = if wants_systemd { "systemd" } else { "cgroupfs" };
        if self.effective.uses_systemd() == wants_systemd {
            return Ok((wants_systemd, None));
        }
        if self.has_pods() {
            (order.say)(&format!(
                "Warning: the cgroup driver should be {name}. Run this again when the node has no pods."
            ));
            return Ok((!wants_systemd, None));
        }
        self.written.use_systemd(self.effective.handler(), wants_systemd).map_err(|why| why.at(FILE))?;
        Ok((wants_systemd, Some(format!("set the cgroup driver to {name}"))))
    }

    /// Returns whether it has changed. The shim, where wanted, is installed already.
    pub async fn put_right(mut self, order: &Order<'_>, settings: &Settings) -> anyhow::Result<bool> {
        let mut changes = Vec::new();
        if !self.written.serves_cri() {
            self.written.serve_cri()?;
            changes.push("turn CRI on".to_owned());
        }
        let (uses_systemd, change) = self.choose_driver(order, settings.cgroup_driver)?;
        changes.extend(change);
        let has_shim = settings.own.shim.enabled;
        if has_shim && !self.effective.uses_shim() {
            self.written.use_shim(&self.effective).map_err(|why| why.at(FILE))?;
            changes.push("name the shim".into());
        }
        if has_shim && !self.effective.names_oci_runtime() {
            crun::choose(order, uses_systemd).await?;
        }
        if has_shim && self.effective.samples_all_the_time() {
            self.written.sample_seldom().map_err(|why| why.at(FILE))?;
            changes.push("have figures sampled once a minute".into());
        }
        if changes.is_empty() {
            return finish(order).await;
        }
        let change = async || {
            let is_heeded = rehearse(&self.written).await?.uses_systemd() == uses_systemd;
            ensure!(is_heeded, "a file that it imports sets SystemdCgroup; change it there");
            self.write()
        };
        order.step(&format!("{} in {FILE}", changes.join(" and ")), change).await?;
        restart(order).await
    }

    /// Another handler may have been copied from the default one.
    pub fn needs_shim(&self) -> bool {
        self.effective.to_string().contains(INSTALLED) || self.has_pods()
    }

    /// Returns whether it has changed.
    pub async fn undo(mut self, order: &Order<'_>) -> anyhow::Result<bool> {
        if !self.written.is_changed() {
            return finish(order).await;
        }
        if self.has_pods() {
            (order.say)(&format!("Pods depend on the changes in {FILE}. Run this again when the node has none."));
            return Ok(false);
        }
        self.written.undo();
        order.step(&format!("take the changes in {FILE} back"), async || self.write()).await?;
        restart(order).await
    }

    fn write(&self) -> anyhow::Result<()> {
        std::fs::write(RESTART_DUE, "").at(RESTART_DUE.as_ref())?;
        let mode = self.file.metadata().map_or(0o644, |it| it.permissions().mode() & 0o777);
        Ok(match self.written.to_string() {
            text if text.is_empty() => remove_durably(&self.file),
            text => write_durably(&self.file, text.as_bytes(), mode),
        }?)
    }
}

async fn finish(order: &Order<'_>) -> anyhow::Result<bool> {
    if Path::new(RESTART_DUE).exists() { restart(order).await } else { Ok(false) }
}

async fn restart(order: &Order<'_>) -> anyhow::Result<bool> {
    match service::is_active(UNIT).await {
        true => order.systemctl(&["restart", UNIT]).await?,
        false => (order.say)("If containerd runs, restart it. Its containers run on."),
    }
    if !order.is_dry {
        remove_durably(RESTART_DUE.as_ref())?;
    }
    Ok(true)
}
