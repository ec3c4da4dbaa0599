//! `holdfast join`.

use anyhow::{anyhow, bail};
use clap::{Arg, ArgAction, ArgMatches, Command};
use holdfast_core::host::token::{Token, parse_endpoint, parse_pin};
use holdfast_formats::Invalid;
use holdfast_formats::duration::parse as parse_duration;

use super::client::block_on;
use super::exit::{Exit, Failure, Outcome};
use super::host::{need_root, say};
use crate::membership::join::{Invitation, Order, join};

const HASH: &str = "discovery-token-ca-cert-hash";

pub fn command() -> Command {
    let option = |name, value, help| Arg::new(name).long(name).value_name(value).help(help);
    Command::new("join")
        .about("Join a cluster, with the arguments of `kubeadm join`")
        .after_help("`kubeadm token create --print-join-command` on the control plane prints these arguments.")
        .arg(Arg::new("ENDPOINT").required(true).help("The API server, as HOST:PORT"))
        .arg(option("token", "TOKEN", "A bootstrap token").required(true))
        .arg(
            option(HASH, "sha256:HEX", "The hash of the cluster's authority; any one of several may fit")
                .required(true)
                .action(ArgAction::Append)
                .value_delimiter(','),
        )
        .arg(Arg::new("setup").long("setup").action(ArgAction::SetTrue).help("Also do what `holdfast setup` does"))
        .arg(option("node-name", "NAME", "The node's name [default: the host's]"))
        .arg(option("cri-socket", "SOCKET", "The runtime's socket [default: containerd's or CRI-O's]"))
        .arg(
            option("timeout", "DURATION", "How long to wait for the cluster, and for the certificate")
                .default_value("5m"),
        )
}

/// The arguments are judged here and not by clap, whose errors would quote the token.
fn order(matches: &ArgMatches) -> anyhow::Result<Order> {
    let given = |name: &str| matches.get_one::<String>(name).cloned();
    let at = |name: &'static str| move |why: Invalid| why.at(name);
    let pins = matches.get_many::<String>(HASH).into_iter().flatten().map(|it| parse_pin(it));
    let invitation = Invitation {
        endpoint: parse_endpoint(&given("ENDPOINT").unwrap_or_default())?,
        token: Token::parse(&given("token").unwrap_or_default()).map_err(at("--token"))?,
        pins: pins.collect::<Result<_, _>>().map_err(|why| anyhow!("--{HASH}: {why}"))?,
    };
    let name = given("node-name").map(|it| it.trim().to_ascii_lowercase());
    if let Some(name) = name.as_ref().filter(|it| !holdfast_formats::names::is_subdomain(it)) {
        bail!("--node-name: {name:?} is not letters, digits, dashes and dots, as a node's name must be");
    }
    let cri_socket = given("cri-socket").map(|it| format!("unix://{}", it.trim_start_matches("unix://")));
    if cri_socket.as_ref().is_some_and(|it| !it.starts_with("unix:///")) {
        bail!("--cri-socket: expected the absolute path of a unix socket");
    }
    let patience = parse_duration(&given("timeout").unwrap_or_default()).map_err(at("--timeout"))?;
    Ok(Order { invitation, name, cri_socket, patience, is_whole_node: matches.get_flag("setup") })
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let order = order(matches).map_err(|why| Failure(Exit::Usage, why.to_string()))?;
    need_root()?;
    block_on(async { Ok(join(&order, &say).await?) })?;
    Ok(Exit::Well)
}
