//! `holdfast-cloud tunnel`: takes the nodes' tunnels, and joins callers to them. See `docs/tasks/tunnel.md`.

mod access;
mod callers;
mod certificate;
pub mod client;
mod nodes;
mod passthrough;
mod replicas;
mod route;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context as _, bail};
use clap::{ArgAction, ArgMatches, Command};
use holdfast_controller::flags::{address, file, flag, value};
use holdfast_controller::listen;
use holdfast_controller::monitor::{Subject, Unready};
use holdfast_controller::part::{Part, lock};
use holdfast_formats::exposition::Page;
use holdfast_http::Traffic;
use holdfast_http::tls::Files;
use holdfast_kube::Api;
use ipnet::IpNet;

use self::certificate::{Acceptors, Given};
use self::nodes::Nodes;
use self::passthrough::Mapping;
use self::replicas::Replicas;

/// From a connection to the end of what it says first.
const GREETING: Duration = Duration::from_secs(15);

struct Tunnel {
    api: Api,
    tls: Mutex<Acceptors>,
    direct: Vec<IpNet>,
    nodes: Nodes,
    replicas: Option<Replicas>,
    traffic: Traffic,
    /// How many streams were asked for, by the status of the answer.
    streams: Mutex<BTreeMap<u16, u64>>,
}

pub fn command() -> Command {
    Command::new("tunnel")
        .about("Take the nodes' tunnels, and let the cloud reach nodes through them")
        .args([
            file("tls-cert-file", "The server's certificate; the three files are read again when they change")
                .required(true),
            file("tls-private-key-file", "Its key").required(true),
            file("client-ca-file", "The authority of nodes and callers").required(true),
            address("node-address", "Where nodes dial in").default_value(":8132"),
            file("socket", "A unix socket for the API server's CONNECT. Whoever can open it may reach everything"),
            address("proxy-address", "Where callers with a certificate and a right send CONNECT"),
            address("sni-address", "Where TLS clients reach the server of the node that they name"),
            address("replica-address", "Where the other replicas reach this one. Without it, this one works alone"),
            flag("map", "A port that leads to one node's server, or to a port of that node; may be repeated")
                .value_name("ADDRESS=NODE[:PORT]")
                .action(ArgAction::Append)
                .value_parser(Mapping::parse),
            flag("direct", "Ranges on the cloud's side, which are dialled directly")
                .value_name("CIDR,...")
                .action(ArgAction::Append)
                .value_delimiter(',')
                .value_parser(|text: &str| {
                    text.trim().parse::<IpNet>().ok().context("expected a range, such as 10.96.0.0/12")
                }),
        ])
        .args(Part::flags(":8140"))
}

pub async fn run(matches: &ArgMatches) -> anyhow::Result<()> {
    let [chain, key, authorities] =
        ["tls-cert-file", "tls-private-key-file", "client-ca-file"].map(|it| value(matches, it));
    let files = Files { chain: chain?, key: key?, authorities: authorities? };
    let tls = Mutex::new(Given::read(&files)?.acceptors(None)?);
    let address = |name| matches.get_one::<SocketAddr>(name).copied();
    if address("replica-address").is_some_and(|it| it.ip().is_unspecified()) {
        bail!("--replica-address must name an IP address that the other replicas can reach");
    }
    let part = Part::start(matches).await?;
    let open = |name, purpose| address(name).map(|it| listen::bind(it, purpose)).transpose();
    let of_replicas = open("replica-address", "replicas")?;
    let of_nodes = open("node-address", "nodes")?;
    let tunnel = Arc::new(Tunnel {
        api: part.api.clone(),
        tls,
        direct: matches.get_many("direct").into_iter().flatten().copied().collect(),
        nodes: Nodes::default(),
        replicas: address("replica-address").map(|it| Replicas::start(&part, it)).transpose()?,
        traffic: Traffic::default(),
        streams: Mutex::default(),
    });
    if let Some(path) = matches.get_one::<PathBuf>("socket") {
        tokio::spawn(callers::serve_socket(tunnel.clone(), callers::bind_socket(path)?));
    }
    open("proxy-address", "callers")?.map(|it| tokio::spawn(callers::serve_users(tunnel.clone(), it)));
    open("sni-address", "TLS clients")?.map(|it| tokio::spawn(passthrough::serve_names(tunnel.clone(), it)));
    for mapping in matches.get_many::<Mapping>("map").into_iter().flatten() {
        tokio::spawn(mapping.clone().serve(tunnel.clone(), listen::bind(mapping.address, "a mapped port")?));
    }
    of_replicas.map(|it| tokio::spawn(callers::serve_replicas(tunnel.clone(), it)));
    of_nodes.map(|it| tokio::spawn(nodes::serve(tunnel.clone(), it)));
    part.monitor.show(tunnel.clone());
    tracing::info!("taking tunnels");
    let until_stopped = async {
        match &tunnel.replicas {
            Some(replicas) => replicas.presence.renew_until_stopped(&part).await,
            None => part.stop.asked().await,
        }
    };
    tokio::select! {
        () = until_stopped => Ok(()),
        never = certificate::maintain(&part.api, &files, &tunnel.tls) => match never {},
    }
}

impl Tunnel {
    fn acceptors(&self) -> Acceptors {
        lock(&self.tls).clone()
    }
}

impl Subject for Tunnel {
    fn ready(&self) -> Result<(), Unready> {
        self.replicas.as_ref().map_or(Ok(()), |it| it.presence.check())
    }

    fn metrics(&self, page: &mut Page) {
        self.nodes.metrics(page);
        let others = self.replicas.as_ref().map(|it| it.others().len());
        page.family("holdfast_tunnel_other_replicas", "gauge", "The other replicas that are known.")
            .sample(&[], others);
        page.family("holdfast_tunnel_streams_total", "counter", "Streams asked for, by the status of the answer.");
        lock(&self.streams).iter().for_each(|(code, count)| page.sample(&[("code", &code.to_string())], Some(count)));
        page.family("holdfast_tunnel_bytes_total", "counter", "Bytes passed on.");
        for (way, count) in [("from_caller", &self.traffic.from_caller), ("to_caller", &self.traffic.to_caller)] {
            page.sample(&[("direction", way)], Some(count.load(Relaxed)));
        }
    }
}
