//! The steps that put holdfast's shim in place, and take it away.

use std::path::Path;
use std::time::Duration;

use anyhow::anyhow;
use holdfast_core::settings::{OWN_FILE, Settings};
use holdfast_formats::shim::INSTALLED;
use holdfast_host::program::{self, Command};
use holdfast_host::shim;
use nix::sys::statvfs::{FsFlags, statvfs};

use super::Order;
use super::runtime::Containerd;
use crate::doctor::runtime::RuntimeInfo;

/// Why it cannot be installed.
pub fn obstacle() -> Option<String> {
    let original = shim::original();
    if !original.exists() {
        return Some(format!("there is no {}", original.display()));
    }
    let (folder, flags) =
        Path::new(INSTALLED).ancestors().find_map(|it| Some((it.display(), statvfs(it).ok()?.flags())))?;
    match () {
        () if flags.contains(FsFlags::ST_NOEXEC) => Some(format!("{folder} is mounted with noexec")),
        () => (flags.contains(FsFlags::ST_RDONLY) && !shim::is_current()).then(|| format!("{folder} is read-only")),
    }
}

pub async fn provide(order: &Order<'_>, is_wanted: bool) -> anyhow::Result<()> {
    if is_wanted && !shim::is_current() {
        order.step(&format!("install {INSTALLED}"), async || Ok(shim::install()?)).await?;
    }
    if is_wanted && !order.is_dry {
        let trial = program::check(Command::new(INSTALLED).arg("--version"), Duration::from_secs(60), &[]).await;
        trial.map_err(|why| anyhow!("{why}; allow it to run, or put `shim: {{enabled: false}}` in {OWN_FILE}"))?;
    }
    if shim::is_installed() && shim::is_on() != is_wanted {
        let what = format!("send new pods to {} shim", if is_wanted { "holdfast's" } else { "the stock" });
        order.step(&what, async || Ok(shim::turn(is_wanted)?)).await?;
    }
    Ok(())
}

/// No pod could start or end without it while containerd's file names it, or a containerd that has not been restarted.
pub async fn remove_if_unused(order: &Order<'_>, settings: &Settings) -> anyhow::Result<bool> {
    let is_unused = shim::is_installed()
        && Containerd::find(settings, &|_| ()).await.is_ok_and(|it| it.is_none_or(|it| !it.needs_shim()))
        && !RuntimeInfo::of(settings).await.is_ok_and(|it| it.programs.iter().any(|it| it == INSTALLED));
    if is_unused {
        order.step(&format!("remove {INSTALLED}"), async || Ok(shim::remove()?)).await?;
    }
    Ok(is_unused)
}
