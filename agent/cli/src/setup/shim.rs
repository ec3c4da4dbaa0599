//! The steps that put holdfast's shim in place, and take it away.

use holdfast_core::settings::Settings;
use holdfast_formats::shim::INSTALLED;
use holdfast_host::shim;

use super::Order;
use super::runtime::Containerd;
use crate::doctor::runtime::RuntimeInfo;

pub async fn provide(order: &Order<'_>, is_wanted: bool) -> anyhow::Result<()> {
    if is_wanted && !shim::is_current() {
        order.step(&format!("install {INSTALLED}"), async || Ok(shim::install()?)).await?;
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
