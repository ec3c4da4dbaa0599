//! The agent as a systemd service, seen from outside: its flags, and starting and stopping it.

use std::path::Path;
use std::time::Duration;

use anyhow::anyhow;
use holdfast_core::host::defaults;
use holdfast_core::settings::Settings;
use holdfast_host::kubeadm::{DEFAULTS, KUBEADM_FLAGS, cluster_flags};
use holdfast_host::program::{self, Command};
use holdfast_sys::file::{if_present, read_bounded};

pub const UNIT: &str = "holdfast.service";
/// The text of an `EnvironmentFile`. One that is missing is empty.
pub fn read_variables(file: &str) -> anyhow::Result<String> {
    let bytes = if_present(read_bounded(Path::new(file), 1 << 20))?;
    String::from_utf8(bytes.unwrap_or_default()).map_err(|_| anyhow!("{file}: not UTF-8, as systemd needs"))
}

/// The flags that the agent is started with, under its own unit or kubeadm's, and where they were found.
pub fn flags() -> anyhow::Result<(Vec<String>, &'static str)> {
    if let Some(flags) = defaults::words(&read_variables(DEFAULTS)?, defaults::VARIABLE) {
        return Ok((flags, DEFAULTS));
    }
    Ok(match defaults::words(&read_variables(KUBEADM_FLAGS)?, "KUBELET_KUBEADM_ARGS") {
        Some(flags) => ([cluster_flags(), flags].concat(), KUBEADM_FLAGS),
        None => (vec!["--pod-manifest-path=/etc/kubernetes/manifests".into()], "the unit's defaults"),
    })
}

fn parse(flags: &[String]) -> anyhow::Result<clap::ArgMatches> {
    let command = clap::Command::new("agent").no_binary_name(true).args(holdfast_store::settings::flags());
    let first_line = |error: clap::Error| error.to_string().lines().next().unwrap_or_default().replace("error: ", "");
    command.try_get_matches_from(flags).map_err(first_line).map_err(anyhow::Error::msg)
}

/// What an agent with these flags would act on, and warn of.
pub fn settings(flags: &[String]) -> anyhow::Result<(Settings, Vec<String>)> {
    Ok(holdfast_store::settings::load(&parse(flags)?)?)
}

/// The same with this text in the file of `holdfast setup`.
pub fn settings_with_setup(flags: &[String], text: &str) -> anyhow::Result<Settings> {
    Ok(holdfast_store::settings::load_with_setup(&parse(flags)?, text)?.0)
}

/// Whether systemd runs this host.
pub fn is_managed() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub async fn systemctl(arguments: &[&str]) -> anyhow::Result<String> {
    // Longer than systemd's own limits on a stop and a start together.
    let limit = Duration::from_secs(900);
    Ok(program::check(Command::new("systemctl").args(arguments), limit, &[]).await?.1.trim().into())
}

/// Whether systemd runs this host, and has the agent's unit.
pub async fn is_installed() -> bool {
    is_managed() && systemctl(&["show", "--property=LoadState", "--value", UNIT]).await.is_ok_and(|it| it == "loaded")
}

/// Whether the unit runs, or is about to run again.
pub async fn is_active(unit: &str) -> bool {
    let state = async || systemctl(&["show", "--property=ActiveState", "--value", unit]).await;
    is_managed() && state().await.is_ok_and(|it| it == "active" || it == "activating")
}
