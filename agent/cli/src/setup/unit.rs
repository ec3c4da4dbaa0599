//! The agent's unit, for a host that got only the programs.

use std::path::Path;

use anyhow::ensure;
use holdfast_core::host::defaults::for_shell;
use holdfast_sys::file::write_durably;

use super::Order;
use crate::service::{self, UNIT};

const TEXT: &str = include_str!("../../../../deploy/holdfast.service");

pub async fn install(order: &Order<'_>) -> anyhow::Result<()> {
    let file = Path::new("/etc/systemd/system").join(UNIT);
    // One that is masked is there too.
    if !service::is_managed() || service::is_installed().await || file.symlink_metadata().is_ok() {
        return Ok(());
    }
    let program = std::env::current_exe()?.display().to_string();
    let is_plain = for_shell(std::slice::from_ref(&program)) == program;
    ensure!(is_plain, "a unit cannot name {program:?}; put the programs in /usr/local/bin");
    let text = TEXT.split_once("\n\n").unwrap_or_default().1.replace("/usr/local/bin/holdfast", &program);
    order
        .step(&format!("write {}", file.display()), async || Ok(write_durably(&file, text.as_bytes(), 0o644)?))
        .await?;
    order.systemctl(&["daemon-reload"]).await
}
