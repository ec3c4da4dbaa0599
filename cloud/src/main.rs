//! `holdfast-cloud`: the parts of a fleet that run beside the control plane, each a subcommand with a module.

mod api;
mod flags;
mod health;
mod leader;
mod listen;
mod mirror;
mod monitor;
mod part;
mod sites;
mod tunnel;

use std::io::Write;
use std::process::ExitCode;

use clap::{ArgMatches, Command};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

fn commands() -> Vec<Command> {
    let crds = Command::new("crds").about("Print the CustomResourceDefinitions of sites");
    vec![tunnel::command(), tunnel::client::command(), health::command(), sites::command(), crds]
}

async fn run(matches: &ArgMatches) -> Result<(), String> {
    match matches.subcommand() {
        Some(("tunnel", matches)) => tunnel::run(matches).await,
        Some(("connect", matches)) => tunnel::client::run(matches).await,
        Some(("peer-health", matches)) => health::run(matches).await,
        Some(("sites", matches)) => sites::run(matches).await,
        _ => writeln!(std::io::stdout(), "{:#}", sites::crds::all()).map_err(|error| error.to_string()),
    }
}

fn main() -> ExitCode {
    let matches = Command::new("holdfast-cloud")
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .version(env!("CARGO_PKG_VERSION"))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .arg(flags::switch("verbose", "Log more").global(true))
        .subcommands(commands())
        .get_matches();
    // Only our own lines are shown: libraries' lines can quote requests, and so secrets.
    let level = if matches.get_flag("verbose") { LevelFilter::DEBUG } else { LevelFilter::INFO };
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    let own = Targets::new().with_target("holdfast", level);
    let _ = tracing_subscriber::registry().with(lines.log_internal_errors(false)).with(own).try_init();

    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build();
    let outcome = runtime.map_err(|error| error.to_string()).and_then(|runtime| {
        let outcome = runtime.block_on(run(&matches));
        // A look-up of a name that hangs must not hold up the end.
        runtime.shutdown_background();
        outcome
    });
    let Err(why) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(std::io::stderr(), "holdfast-cloud: {why}");
    ExitCode::FAILURE
}
