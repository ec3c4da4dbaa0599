//! `holdfast-ingress run`: serves what is on disk at once, and what the cluster has as soon as it answers.

mod collection;
mod follow;
mod mates;
mod readiness;
mod report;
mod secrets;
pub mod store;

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use clap::{ArgAction, ArgMatches, Command, value_parser};
use holdfast_controller::collection::Watcher;
use holdfast_controller::flags::{address, file, flag, seconds, switch, value};
use holdfast_controller::part::{Complaints, Part};
use holdfast_controller::{listen, program};
use holdfast_formats::names::{is_label, is_subdomain};
use ipnet::IpNet;
use tokio::sync::watch;

use self::follow::{Follower, Settings};
use self::report::Report;
use self::store::{Accepted, Store};
use crate::serve::Proxy;

/// How often connections to endpoints are looked over.
const TRIM: Duration = Duration::from_secs(10);
const REREAD: Duration = Duration::from_secs(2);

pub fn command() -> Command {
    let checked = |is_good: fn(&str) -> bool| {
        move |text: &str| is_good(text.trim()).then(|| text.trim().to_owned()).ok_or("not a name that Kubernetes takes")
    };
    let list = |name, help| flag(name, help).action(ArgAction::Append).value_delimiter(',');
    let range = |text: &str| {
        text.trim()
            .parse::<IpNet>()
            .or(text.trim().parse::<std::net::IpAddr>().map(IpNet::from))
            .ok()
            .context("expected a range, such as 10.0.0.0/8")
    };
    Command::new("run")
        .about("Serve IngressRoutes and Ingresses")
        .args([
            address("http", "Where to serve HTTP").default_value(":80"),
            address("https", "Where to serve TLS").default_value(":443"),
            file("state-dir", "Where routes and certificates are kept [default: holdfast-ingress in /var/lib for root, or in ~/.local/state]").value_name("FOLDER"),
            file("agent-dir", "Where the node's agent says which pods are ready, while there is no uplink").value_name("FOLDER").default_value("/run/holdfast/ingress"),
            list("root-namespaces", "The namespaces that may claim hosts [default: all]").value_name("NAME,...").value_parser(checked(is_label)),
            flag("ingress-class", "The class of the Ingresses to serve").value_name("NAME").default_value("holdfast"),
            switch("no-ingress", "Serve no standard Ingress"),
            switch("use-secret-checksum", "Change certificates only when their whole set matches a SecretCheckSum"),
            flag("checksum-namespace", "The namespace of that set and its checksums [default: all]").value_name("NAME").requires("use-secret-checksum").value_parser(checked(is_label)),
            flag("node-name", "The Node whose site this is in [default: the host's name]").value_name("NAME").value_parser(checked(is_subdomain)),
            list("trusted-proxies", "Callers whose forwarding headers are believed").value_name("CIDR,...").value_parser(range),
            flag("max-connections", "Callers' connections at once").value_name("COUNT").default_value("10000").value_parser(value_parser!(u32).range(1..=1 << 24)),
            switch("reuse-port", "Share the ports with the process that this one replaces"),
            seconds("shutdown-delay", "How long to serve on after SIGTERM, while /readyz fails", "0"),
            seconds("shutdown-timeout", "How long to wait for requests after that", "25"),
        ])
        .args(Part::flags(":8144"))
}

fn settings(matches: &ArgMatches) -> anyhow::Result<Settings> {
    let given = |name| matches.get_one::<String>(name).cloned();
    let host = || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().to_lowercase();
    Ok(Settings {
        class: value(matches, "ingress-class")?,
        takes_ingress: !matches.get_flag("no-ingress"),
        root_namespaces: matches.get_many("root-namespaces").into_iter().flatten().cloned().collect(),
        node: given("node-name").unwrap_or_else(host),
        checksum: matches.get_flag("use-secret-checksum").then(|| given("checksum-namespace").unwrap_or_default()),
    })
}

async fn serve(matches: &ArgMatches, proxy: &Arc<Proxy>, part: &Part) -> anyhow::Result<()> {
    // The process that is being replaced can serve until this one knows how.
    let is_shared = matches.get_flag("reuse-port");
    while is_shared && proxy.routing().is_none() && !part.stop.is_asked() {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let open = |name, purpose| listen::bind_shared(value(matches, name)?, purpose, is_shared);
    let plain = open("http", "HTTP")?;
    let secure = open("https", "HTTPS")?;
    let [first, second] = [proxy.clone(), proxy.clone()];
    proxy.front.open(plain, move |stream, from, seat| first.clone().talk_plain(stream, from, seat));
    proxy.front.open(secure, move |stream, from, seat| second.clone().talk_secure(stream, from, seat));
    while tokio::time::timeout(TRIM, part.stop.asked()).await.is_err() {
        proxy.routing().inspect(|it| it.trim());
    }
    tokio::time::sleep(value(matches, "shutdown-delay")?).await;
    match proxy.front.close(value(matches, "shutdown-timeout")?).await {
        0 => {}
        left => tracing::warn!("closing {left} connections that are still in use"),
    }
    Ok(())
}

/// Serves what is on disk. A read that fails is tried again, until the cluster's own word has come.
async fn restore(store: Store, proxy: &Proxy, accepted: watch::Sender<Arc<Accepted>>) -> Infallible {
    let mut complaints = Complaints::default();
    while proxy.routing().is_none() {
        let outcome = store.load();
        complaints.set(outcome.as_ref().err().map(|why| format!("starting with no routes: {why}")));
        match outcome {
            Ok(Some(loaded)) => {
                tracing::info!("serving the {} hosts that were kept on disk", loaded.accepted.table.hosts.len());
                let stored = Arc::new(loaded.accepted);
                proxy.apply(stored.clone());
                accepted.send_if_modified(|it| {
                    *it = stored;
                    loaded.is_outdated
                });
            }
            Err(store::Error::Unreadable(_)) => tokio::time::sleep(REREAD).await,
            Ok(None) | Err(_) => break,
        }
    }
    std::future::pending().await
}

pub async fn run(matches: &ArgMatches) -> anyhow::Result<()> {
    let folder = matches
        .get_one::<PathBuf>("state-dir")
        .cloned()
        .or_else(store::default_folder)
        .context("--state-dir is needed, as there is no home folder")?;
    let from_agent: PathBuf = value(matches, "agent-dir")?;
    let credential = holdfast_seal::credential()?;
    let part = Part::start(matches).await?;
    let store = Store::open(&folder, credential)?;
    let proxy = Proxy::new(
        program::threads(matches, 1),
        value(matches, "max-connections")?,
        matches.get_many("trusted-proxies").into_iter().flatten().copied().collect(),
    )?;
    let report = Arc::new(Report {
        proxy: proxy.clone(),
        stop: part.stop.clone(),
        verdicts: Default::default(),
        state: Default::default(),
    });
    part.monitor.show(report.clone());
    let (accepted, changes) = watch::channel(Arc::default());
    let restoring = restore(store.clone(), &proxy, accepted.clone());
    let keeping = tokio::spawn(store.write_changes(changes, part.stop.clone()));
    let follower = Follower::start(settings(matches)?, Watcher { api: part.api.clone(), wake: Arc::default() }, report);
    // This runs on the main thread, so a large table is built while the others serve.
    let outcome = tokio::select! {
        biased;
        never = restoring => match never {},
        outcome = serve(matches, &proxy, &part) => outcome,
        never = readiness::follow(&from_agent, &proxy) => match never {},
        never = follower.run(accepted) => match never {},
    };
    outcome?;
    keeping.await.map_err(anyhow::Error::from)
}
