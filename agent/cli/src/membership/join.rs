//! Makes a host a node of a kubeadm cluster. Nothing is written until the cluster has proved itself and taken the token.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{anyhow, bail};
use holdfast_apiserver::{Api, core_path, if_found};
use holdfast_core::host::defaults;
use holdfast_core::release::Release;
use holdfast_core::settings;
use holdfast_core::settings::Settings;
use holdfast_formats::document;
use holdfast_host::kubeadm::{AUTHORITY, BOOTSTRAP, CONFIG, DEFAULTS, KUBECONFIG, cluster_flags};
use holdfast_store::tpm;
use holdfast_sys::file::{At, if_present, make_folder_durably, remove_durably, write_durably};
use http::StatusCode;
use serde_json::Value;
use tokio::time::{Instant, sleep};

pub use super::discovery::Invitation;
use super::discovery::discover;
use super::{EARLIER, Say, refuse_control_plane, vacant};
use crate::service::{self, UNIT};
use crate::setup;

const SOCKETS: [&str; 2] = ["unix:///run/containerd/containerd.sock", "unix:///run/crio/crio.sock"];
const RESOLVED: &str = "/run/systemd/resolve/resolv.conf";

pub struct Order {
    pub invitation: Invitation,
    pub name: Option<String>,
    pub cri_socket: Option<String>,
    /// For each wait.
    pub patience: Duration,
    pub is_whole_node: bool,
}

pub async fn join(order: &Order, say: Say<'_>) -> anyhow::Result<()> {
    refuse_control_plane("it is a node already")?;
    let before = service::read_variables(DEFAULTS)?;
    let named = without_config(&before).ok().and_then(|it| it.kubeconfig);
    if let Some(file) = named.into_iter().chain([KUBECONFIG.into()]).find(|it| it.exists()) {
        let file = file.display();
        bail!("this host has joined a cluster already, as it has {file}; run `holdfast reset` first");
    }
    let mut flags = cluster_flags();
    flags.extend(order.name.iter().map(|name| format!("--hostname-override={name}")));
    let name =
        holdfast_node::host::name(&without_config(&defaults::joined(&before, &flags))?).map_err(
            |error| match error {
                holdfast_node::Error::BadName(name) => {
                    anyhow!("{name:?} cannot be a node's name; give another with --node-name")
                }
                other => other.into(),
            },
        )?;

    let token = Some(&order.invitation.token);
    let cluster = discover(&order.invitation, order.patience, say).await?;
    say(&format!("The cluster at {} fits the token and the hash.", cluster.server));
    let session = cluster.session(token)?;
    let (text, config) = kubelet_config(&session.api).await?;
    refuse_namesake(&session.api, &name).await?;
    let version = session.api.get("/version").await.unwrap_or_default();
    if let Some((problem, remedy)) = Release::of_server(&version).and_then(Release::skew) {
        say(&format!("Warning: {problem}; {remedy}."));
    }
    let own = defaults::words(&defaults::unjoined(&before), defaults::VARIABLE).unwrap_or_default();
    flags.extend(host_flags(order, &config, &own).await);

    let after = defaults::joined(&before, &flags);
    let bootstrap = cluster.kubeconfig(token);
    let is_again = defaults::unjoined(&before) != before;
    (|| {
        for (path, bytes) in [(AUTHORITY, &*cluster.authorities), (CONFIG, text.as_bytes())] {
            // Before a first join even the same text is the operator's own, which a reset must give back.
            if if_present(std::fs::read(path)).at(path.as_ref())?.is_some_and(|old| !is_again || old != bytes) {
                back_up(path.as_ref(), say)?;
            }
            put(path, bytes, 0o644)?;
        }
        put(BOOTSTRAP, bootstrap.as_bytes(), 0o600)?;
        put(DEFAULTS, after.as_bytes(), 0o644)
    })()?;
    say(&format!("Wrote {AUTHORITY}, {CONFIG}, {BOOTSTRAP} and {DEFAULTS}."));
    let all = defaults::words(&after, defaults::VARIABLE).unwrap_or_default();
    let (settings, warnings) = service::settings(&all)?;
    warnings.iter().for_each(|warning| say(&format!("Warning: {warning}")));
    if tpm::is_present() {
        match tpm::enrol(&holdfast_host::layout::own(&settings.root_dir)) {
            Ok(()) => say("The key to the node's stored Secrets is sealed in the TPM."),
            Err(error) => say(&format!("Warning: the key to the node's stored Secrets is not in the TPM: {error}")),
        }
    }

    // The cluster's settings may call for another cgroup driver than an earlier setup chose.
    if order.is_whole_node || setup::has_run() {
        setup::prepare(&setup::Order { flags: &all, is_dry: false, say }).await?;
    }
    if !service::is_installed().await {
        say(&format!("There is no {UNIT} to start here. Node {name} joins when you run:"));
        say(&format!("  holdfast agent {}", defaults::for_shell(&all)));
        say(&format!("Once {KUBECONFIG} is there, remove {BOOTSTRAP}, which holds the token."));
        return Ok(());
    }
    let advice = |why| format!("{why}\nsee `holdfast doctor` and `journalctl -u holdfast`");
    service::systemctl(&["enable", UNIT]).await.map_err(advice).map_err(anyhow::Error::msg)?;
    service::systemctl(&["restart", UNIT]).await.map_err(advice).map_err(anyhow::Error::msg)?;
    say(&format!("Started {UNIT}. Waiting for the node's certificate."));
    await_certificate(order.patience).await?;
    remove_durably(Path::new(BOOTSTRAP))?;
    say(&format!("Node {name} has joined. `holdfast status` shows how it is."));
    Ok(())
}

/// The settings that a file's flags give by themselves.
fn without_config(file: &str) -> anyhow::Result<Settings> {
    let flags = defaults::without_flag(&defaults::words(file, defaults::VARIABLE).unwrap_or_default(), "--config");
    Ok(service::settings(&flags).map_err(|why| anyhow!("the agent would not start: {why}"))?.0)
}

fn explain(doing: &str, error: &holdfast_apiserver::Error) -> String {
    match error.is(StatusCode::UNAUTHORIZED) {
        true => "the API server refuses the token: it has expired, or may only be used for signing".into(),
        false => format!("cannot {doing}: {error}"),
    }
}

/// The cluster's configuration for its nodes, as text and as read.
async fn kubelet_config(api: &Api) -> anyhow::Result<(String, Value)> {
    let place = "ConfigMap kube-system/kubelet-config";
    let map = api.get(&core_path("kube-system", "configmaps", Some("kubelet-config"))).await;
    let map = map.map_err(|error| explain(&format!("read the {place}"), &error)).map_err(anyhow::Error::msg)?;
    let text = map["data"]["kubelet"].as_str().unwrap_or_default();
    let documents = document::read(text.as_bytes()).map_err(|error| anyhow!("{place}: {error}"))?;
    let [config] = <[Value; 1]>::try_from(documents).map_err(|_| anyhow!("{place}: expected one document"))?;
    settings::judge(&config).map_err(|error| anyhow!("{place}: {error}"))?;
    Ok((text.into(), config))
}

/// Two hosts of one name would both run its pods.
async fn refuse_namesake(api: &Api, name: &str) -> anyhow::Result<()> {
    let node = if_found(api.get(&format!("/api/v1/nodes/{name}")).await);
    let node = node
        .map_err(|error| explain(&format!("look for a node named {name}"), &error))
        .map_err(anyhow::Error::msg)?
        .unwrap_or_default();
    let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    match conditions.any(|it| it["type"] == "Ready" && it["status"] == "True") {
        true => {
            Err(anyhow!("the cluster has a Ready node named {name}; delete that Node, or give another --node-name"))
        }
        false => Ok(()),
    }
}

/// What is true of this host and not of the whole cluster. The operator's `own` flags stand.
async fn host_flags(order: &Order, config: &Value, own: &[String]) -> Vec<String> {
    let is_open = |flag| defaults::without_flag(own, flag).len() == own.len();
    let listens = |socket: &&str| Path::new(socket.trim_start_matches("unix://")).exists();
    let named = config["containerRuntimeEndpoint"].as_str().filter(|it| !it.is_empty()).unwrap_or(SOCKETS[0]);
    let found = SOCKETS.into_iter().find(listens);
    let found = found.filter(|_| !listens(&named) && is_open("--container-runtime-endpoint"));
    // Pods cannot reach systemd-resolved's address on the host's loopback.
    let resolvers = match (config["resolvConf"].as_str(), service::is_active("systemd-resolved.service").await) {
        (None, true) => Some(RESOLVED),
        (Some(RESOLVED), false) => Some("/etc/resolv.conf"),
        _ => None,
    };
    let socket = order.cri_socket.as_deref().or(found).map(|it| format!("--container-runtime-endpoint={it}"));
    socket
        .into_iter()
        .chain(resolvers.filter(|_| is_open("--resolv-conf")).map(|it| format!("--resolv-conf={it}")))
        .collect()
}

/// Copies a file to a name beside it. The first copy has the name that a reset looks for.
fn back_up(path: &Path, say: Say<'_>) -> io::Result<()> {
    let aside = vacant(&path.with_added_extension(EARLIER));
    let mode = path.metadata().at(path)?.permissions().mode();
    write_durably(&aside, &std::fs::read(path).at(path)?, mode & 0o777)?;
    say(&format!("Kept the earlier {} as {}.", path.display(), aside.display()));
    Ok(())
}

fn put(path: &str, bytes: &[u8], mode: u32) -> io::Result<()> {
    let path = Path::new(path);
    make_folder_durably(path.parent().unwrap_or(path), 0o755)?;
    // The operator may have closed a file to others, for a password in it.
    write_durably(path, bytes, path.metadata().map_or(mode, |it| it.permissions().mode() & mode))
}

async fn await_certificate(patience: Duration) -> anyhow::Result<()> {
    let began = Instant::now();
    while !Path::new(KUBECONFIG).exists() {
        if began.elapsed() > patience {
            return Err(anyhow!(
                "the node got no certificate within {patience:?}; the agent goes on asking, with the token in {BOOTSTRAP}\n\
                 see `journalctl -u holdfast` here, and `kubectl get csr` for a request that awaits approval"
            ));
        }
        sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}
