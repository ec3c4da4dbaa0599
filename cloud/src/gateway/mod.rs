//! `holdfast-cloud gateway`: a proxy for kube-apiservers. See `docs/tasks/gateway.md`.

mod cache;
mod caller;
mod cluster;
mod config;
mod limit;
mod metrics;
mod object;
mod refusal;
mod review;
mod rule;
mod secrets;
mod serve;
mod server;
mod source;
mod user;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::anyhow;
use clap::{ArgMatches, Command};
use holdfast_controller::flags::{address, file, seconds, switch, value};
use holdfast_controller::listen;
use holdfast_controller::monitor::Unready;
use holdfast_controller::part::{Part, Stop, lock};
use holdfast_controller::presence::Presence;
use holdfast_http::pem::read_pem;
use holdfast_http::tls::Identity;
use holdfast_proxy::Lanes;
use holdfast_proxy::front::Front;
use rustls::ServerConfig;

use self::cluster::Clusters;
pub use self::object::UpstreamCluster;

/// Room for a large token, and many groups.
const MAX_HEAD: usize = 64 << 10;
const MAX_CONNECTIONS: u32 = 100_000;

struct Gateway {
    /// `Err` says why there are none yet.
    clusters: Mutex<Result<Arc<Clusters>, Unready>>,
    front: Arc<Front>,
    tls: ServerConfig,
    /// For a name that has no certificate of its own.
    fallback: Identity,
    takes_anonymous: bool,
    token_life: Duration,
    /// The live replicas, or 0 where they cannot be counted.
    replicas: AtomicU32,
    /// How many clusters, or files, are refused as they now stand.
    refused: AtomicU32,
    stop: Stop,
}

pub fn command() -> Command {
    Command::new("gateway")
        .about("Route, balance and limit the requests to API servers")
        .args([
            file("config", "UpstreamClusters, read again when they change [default: watch them in the cluster]"),
            address("listen", "Where to serve").default_value(":9443"),
            file("tls-cert-file", "For names with no certificate of their own [default: a self-signed one]")
                .requires("tls-private-key-file"),
            file("tls-private-key-file", "Its key").requires("tls-cert-file"),
            switch("no-anonymous", "Refuse callers with no credentials, also where the API servers take them"),
            seconds("token-cache", "How long a token, or a right to impersonate, stays good after its review", "10"),
            seconds("shutdown-delay", "How long to serve on after SIGTERM, while /readyz fails", "0"),
            seconds("shutdown-timeout", "How long to wait for requests after that", "25"),
        ])
        .args(Part::flags(":8143"))
}

fn fallback(matches: &ArgMatches) -> anyhow::Result<Identity> {
    if let [Some(chain), Some(key)] = ["tls-cert-file", "tls-private-key-file"].map(|it| matches.get_one::<PathBuf>(it))
    {
        let named = |why| anyhow!("{} and {}: {why}", chain.display(), key.display());
        return Identity::from_pem(&read_pem(chain)?, &read_pem(key)?).map_err(named);
    }
    let made = rcgen::generate_simple_self_signed(["gateway.invalid".into()])?;
    Ok(Identity::from_pem(made.cert.pem().as_bytes(), made.signing_key.serialize_pem().as_bytes())?)
}

pub async fn run(matches: &ArgMatches) -> anyhow::Result<()> {
    let file = matches.get_one::<PathBuf>("config");
    let part =
        if file.is_none() || matches.contains_id("kubeconfig") { Some(Part::start(matches).await?) } else { None };
    let (monitor, stop) =
        part.as_ref().map_or_else(|| Part::start_alone(matches), |it| Ok((it.monitor.clone(), it.stop.clone())))?;
    let mut tls = holdfast_proxy::tls::server(rustls::ALL_VERSIONS, true)?;
    (tls.session_storage, tls.send_tls13_tickets) = (Arc::new(rustls::server::NoServerSessionStorage {}), 0);
    let gateway = Arc::new(Gateway {
        clusters: Mutex::new(Err("waiting for the UpstreamClusters".into())),
        front: Front::new(Lanes::shared(), MAX_CONNECTIONS, MAX_HEAD),
        tls,
        fallback: fallback(matches)?,
        takes_anonymous: !matches.get_flag("no-anonymous"),
        token_life: value(matches, "token-cache")?,
        replicas: AtomicU32::default(),
        refused: AtomicU32::default(),
        stop,
    });
    monitor.show(gateway.clone());
    if let Some(path) = file {
        source::follow_file(&gateway, path)?;
    } else if let Some(part) = &part {
        tokio::select! {
            () = source::follow_objects(&gateway, part) => {}
            () = gateway.stop.asked() => return Ok(()),
        }
    }
    // The port opens only now, so that a balancer which tries it sends nobody too soon.
    let listener = listen::bind(value(matches, "listen")?, "callers")?;
    let own = gateway.clone();
    tracing::info!("serving at {}", listener.local_addr()?);
    gateway.front.open(listener, move |stream, from, seat| serve::talk(own.clone(), stream, from, seat));
    match &part {
        Some(part) => gateway.count_replicas(part).await?,
        None => gateway.stop.asked().await,
    }
    tokio::time::sleep(value(matches, "shutdown-delay")?).await;
    match gateway.front.close(value(matches, "shutdown-timeout")?).await {
        0 => {}
        left => tracing::warn!("closing {left} connections that are still in use"),
    }
    Ok(())
}

impl Gateway {
    fn clusters(&self) -> Arc<Clusters> {
        lock(&self.clusters).clone().unwrap_or_default()
    }

    /// Until the part is asked to stop.
    async fn count_replicas(&self, part: &Part) -> anyhow::Result<()> {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let presence = Presence::start(part, "gateway", &host.to_string_lossy(), None)?;
        let count = async {
            loop {
                self.replicas.store(presence.check().map_or(0, |()| presence.others().len() as u32 + 1), Relaxed);
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        };
        tokio::select! {
            () = presence.renew_until_stopped(part) => Ok(()),
            never = count => never,
        }
    }
}
