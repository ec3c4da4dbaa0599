//! The command line.

use std::io::Write;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::anyhow;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use holdfast_formats::plugin::{admit, admit_node_info};
use holdfast_formats::{Invalid, invalid, pool};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::driver::{Driver, topology};
use crate::pool::{Limits, Pool};
use crate::provision::Credentials;
use crate::registrar::flags::Flags;
use crate::terms::{Format, bytes};
use crate::{provision, registrar, service, socket};

pub fn flag(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).help(help)
}

/// The value of a flag that is required or has a default.
pub fn value<T: Clone + Send + Sync + 'static>(matches: &ArgMatches, name: &str) -> Result<T, Invalid> {
    matches.get_one(name).cloned().ok_or_else(|| invalid!("--{name} is required"))
}

fn driver_command() -> Command {
    let size = |text: &str| bytes(text).map_err(|error| error.message);
    Command::new("driver").about("Serve local volumes").args([
        flag("node", "This node's name").required(true),
        flag("name", "The driver's name").default_value(pool::DRIVER),
        flag("endpoint", "The socket [default: /var/lib/kubelet/plugins/NAME/csi.sock]").value_parser(socket::path_of),
        flag("pool", "The folder of volumes").default_value(pool::USUAL_ROOT).value_parser(value_parser!(PathBuf)),
        flag("capacity", "The most that the pool may hold, such as 50Gi").value_parser(size),
        flag("reserve", "The percentage of the disk to leave free")
            .default_value(pool::USUAL_RESERVE.to_string())
            .value_parser(value_parser!(u8).range(..100)),
        flag("filesystem", "ext4 or xfs, for a volume that names none")
            .default_value("ext4")
            .value_parser(|text: &str| Format::filesystem(text).map_err(|error| error.message)),
        flag("inline-limit", "The size of the largest inline volume").default_value("1Gi").value_parser(size),
        flag("provision", "Make, enlarge and delete this node's PersistentVolumes").action(ArgAction::SetTrue),
        flag("kubeconfig", "The credentials for that [default: the pod's service account]")
            .requires("provision")
            .value_parser(value_parser!(PathBuf)),
        flag("client-certificate", "A certificate with its key, which counts before the kubeconfig's where it exists")
            .requires("kubeconfig")
            .value_parser(value_parser!(PathBuf)),
        flag("register", "Register with the node's agent, in its plugins_registry folder")
            .value_parser(value_parser!(PathBuf)),
        // For the agent, which reads the log and puts its own time on each line.
        flag("attended", "End when the standard input closes").action(ArgAction::SetTrue).hide(true),
    ])
}

async fn run_driver(matches: &ArgMatches) -> anyhow::Result<()> {
    let name: String = value(matches, "name")?;
    let node: String = value(matches, "node")?;
    admit("CSIPlugin", &name, &[registrar::CSI_VERSION.into()])?;
    admit_node_info(&node, &topology(&name, &node).segments).map_err(|why| anyhow!("--name or --node: {why}"))?;
    let endpoint = matches.get_one::<PathBuf>("endpoint").cloned();
    let endpoint = endpoint.unwrap_or_else(|| format!("/var/lib/kubelet/plugins/{name}/csi.sock").into());
    let limits = Limits { capacity: matches.get_one("capacity").copied(), reserve_percent: value(matches, "reserve")? };
    let pool = Pool::open(&value::<PathBuf>(matches, "pool")?, limits)?;
    let default_format = value(matches, "filesystem")?;
    let inline_limit = value(matches, "inline-limit")?;
    let driver = Arc::new(Driver { name, node, pool, default_format, inline_limit });
    driver.thaw_all()?;
    let path = |name| matches.get_one::<PathBuf>(name).map(PathBuf::as_path);
    let credentials = Credentials { kubeconfig: path("kubeconfig"), certificate: path("client-certificate") };
    let introduce = async {
        let Some(registry) = path("register") else { return std::future::pending().await };
        registrar::run(Flags::beside(&endpoint, registry)).await
    };
    tokio::select! {
        biased;
        outcome = service::serve(driver.clone(), &endpoint) => outcome,
        outcome = introduce => outcome,
        outcome = end_of_input(), if matches.get_flag("attended") => Ok(outcome?),
        never = provision::run(driver, credentials), if matches.get_flag("provision") => match never {},
    }
}

async fn end_of_input() -> std::io::Result<()> {
    let mut input = pipe::Receiver::from_owned_fd(std::io::stdin().as_fd().try_clone_to_owned()?)?;
    input.read(&mut [0]).await.map(drop)
}

async fn run(matches: ArgMatches) -> anyhow::Result<()> {
    let listen = |kind| signal(kind).map_err(anyhow::Error::from);
    let mut terminate = listen(SignalKind::terminate())?;
    let mut interrupt = listen(SignalKind::interrupt())?;
    let work = async {
        match matches.subcommand() {
            Some(("driver", matches)) => run_driver(matches).await,
            Some((_, matches)) => registrar::run(Flags::of(matches)?).await,
            None => Ok(()),
        }
    };
    tokio::select! {
        outcome = work => outcome,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

pub fn main() -> ExitCode {
    let matches = Command::new("holdfast-csi")
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .version(env!("CARGO_PKG_VERSION"))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands([driver_command(), registrar::flags::command()])
        .get_matches_from(registrar::flags::respell(std::env::args_os().collect()));
    // Only our own lines are shown: libraries' lines can quote requests, and so secrets.
    let lines =
        tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr).log_internal_errors(false);
    let is_attended = matches.subcommand_matches("driver").is_some_and(|it| it.get_flag("attended"));
    let lines = if is_attended { lines.without_time().boxed() } else { lines.boxed() };
    let own = Targets::new().with_target("holdfast", LevelFilter::INFO);
    let _ = tracing_subscriber::registry().with(lines).with(own).try_init();
    // Dropping the runtime waits for operations under way, so a stop leaves no filesystem frozen.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(64).build();
    match runtime.map_err(anyhow::Error::from).and_then(|runtime| runtime.block_on(run(matches))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(why) => {
            let _ = writeln!(std::io::stderr(), "holdfast-csi: {why}");
            ExitCode::FAILURE
        }
    }
}
