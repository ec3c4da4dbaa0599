//! Makes a host with containerd into a whole node. It runs in the `holdfast` command, and needs neither a running
//! runtime nor systemd. See `docs/start/setup.md`.

mod crun;
mod obstacles;
mod runtime;
mod shim;
mod unit;

use std::path::Path;

use anyhow::{anyhow, bail};
use holdfast_core::host::defaults::for_shell;
use holdfast_core::host::setup::{self, Obstacles, Part};
use holdfast_core::settings::{SETUP_FILE, Settings};
use holdfast_formats::pool::{IMAGE, INLINE, VOLUMES};
use holdfast_sys::block::Loop;
use holdfast_sys::file::{At, children, if_present, make_folder_durably, remove_durably, write_durably};

use self::runtime::Containerd;
use crate::membership::Say;
use crate::service::{self, UNIT};

pub struct Order<'a> {
    /// The agent's.
    pub flags: &'a [String],
    /// Whether to say what would be done, and do nothing.
    pub is_dry: bool,
    pub say: Say<'a>,
}

impl Order<'_> {
    /// Tells of a step, such as "write FILE", and takes it.
    async fn step(&self, what: &str, take: impl AsyncFnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
        if !self.is_dry {
            take().await.map_err(|why| anyhow!("cannot {what}: {why}"))?;
        }
        (self.say)(&format!("{} {what}", if self.is_dry { "To do:" } else { "Done:" }));
        Ok(())
    }

    async fn systemctl(&self, arguments: &[&str]) -> anyhow::Result<()> {
        let run = async || service::systemctl(arguments).await.map(drop);
        self.step(&format!("run `systemctl {}`", arguments.join(" ")), run).await
    }

    fn settings_with(&self, text: &str) -> anyhow::Result<Settings> {
        service::settings_with_setup(self.flags, text).map_err(|why| anyhow!("the agent would not start: {why}"))
    }

    /// Returns whether the file had another text.
    async fn put_settings(&self, text: &str) -> anyhow::Result<bool> {
        let file = Path::new(SETUP_FILE);
        if if_present(std::fs::read(file)).at(file)?.is_some_and(|old| old == text.as_bytes()) {
            return Ok(false);
        }
        let write = async || {
            make_folder_durably(file.parent().unwrap_or(file), 0o755)?;
            Ok(write_durably(file, text.as_bytes(), 0o644)?)
        };
        self.step(&format!("write {SETUP_FILE}"), write).await.map(|()| true)
    }

    async fn restart_agent(&self) -> anyhow::Result<()> {
        if service::is_active(UNIT).await {
            return self.systemctl(&["restart", UNIT]).await;
        }
        (self.say)("If the agent runs, restart it. Its pods run on.");
        Ok(())
    }
}

pub fn has_run() -> bool {
    Path::new(SETUP_FILE).exists()
}

/// All but starting the agent. Returns whether that must be started anew.
pub async fn prepare(order: &Order<'_>) -> anyhow::Result<bool> {
    // The operator's own settings may count on a part being on.
    let whole = order.settings_with(&setup::file(&Obstacles::new()))?;
    let containerd = Containerd::find(&whole, order.say).await?;
    let obstacles = obstacles::find(&whole, containerd.as_ref()).await;
    let text = setup::file(&obstacles);
    let settings = order.settings_with(&text)?;
    if let Some(why) = obstacles.get(&Part::Shim).filter(|_| settings.own.shim.enabled) {
        bail!("your own settings have shim.enabled, but {why}");
    }
    let rival = holdfast_edge::services::rival().filter(|_| settings.own.services.enabled);
    for part in Part::ALL {
        let aside = rival.as_ref().filter(|_| part == Part::Services).map(|it| format!(", and idle while {it} serves"));
        let standing = part.standing(&settings.own, &obstacles);
        (order.say)(&format!("{:<16}{standing}{}", part.name(), aside.unwrap_or_default()));
    }
    shim::provide(order, settings.own.shim.enabled).await?;
    let is_runtime_new = match containerd {
        Some(containerd) => containerd.put_right(order, &settings).await?,
        None => false,
    };
    let is_new = order.put_settings(&text).await?;
    unit::install(order).await?;
    Ok(is_new || is_runtime_new)
}

pub async fn apply(order: &Order<'_>) -> anyhow::Result<()> {
    let is_new = prepare(order).await?;
    if service::is_active("kubelet.service").await {
        (order.say)("kubelet.service runs on. To have holdfast take its place, see docs/start/moving.md.");
    } else if !service::is_managed() {
        let line = for_shell(order.flags);
        (order.say)(&format!("There is no systemd here. Start or restart the agent yourself: holdfast agent {line}"));
    } else if !service::is_active(UNIT).await {
        order.systemctl(&["enable", "--now", UNIT]).await?;
    } else if is_new {
        order.restart_agent().await?;
    } else {
        (order.say)("Nothing has to change.");
    }
    Ok(())
}

/// With no driver, their pods could neither end nor come back.
fn has_volumes_in_use(pool: &Path) -> std::io::Result<bool> {
    let entries = [children(&pool.join(VOLUMES))?, children(&pool.join(INLINE))?].concat();
    Ok(entries.iter().any(|it| Loop::all_of(&it.join(IMAGE)).is_ok_and(|it| !it.is_empty())))
}

pub async fn undo(order: &Order<'_>) -> anyhow::Result<()> {
    let bare = order.settings_with("")?;
    let had_run = has_run();
    let is_storage_ours =
        !bare.own.storage.enabled && service::settings(order.flags).is_ok_and(|it| it.0.own.storage.enabled);
    if is_storage_ours && has_volumes_in_use(&bare.own.storage.pool)? {
        let others = Part::ALL.into_iter().filter(|it| *it != Part::Storage);
        order.put_settings(&setup::file(&others.map(|it| (it, String::new())).collect())).await?;
        (order.say)("Storage stays on, as pods use its volumes. Run this again when they have gone.");
    } else if had_run {
        order.step(&format!("remove {SETUP_FILE}"), async || Ok(remove_durably(SETUP_FILE.as_ref())?)).await?;
    }
    shim::provide(order, false).await?;
    let is_runtime_new = match Containerd::find(&bare, order.say).await.ok().flatten() {
        Some(containerd) => containerd.undo(order).await?,
        None => false,
    };
    let is_shim_gone = shim::remove_if_unused(order, &bare).await?;
    if !had_run && !is_runtime_new && !is_shim_gone {
        (order.say)("Nothing has to change.");
        return Ok(());
    }
    order.restart_agent().await?;
    (order.say)("Volumes keep their data. Replace the pods that run, as they still ask the node's own DNS.");
    Ok(())
}
