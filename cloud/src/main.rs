//! `holdfast-cloud`: the parts of a fleet that run beside the control plane, each a subcommand with a module.

mod gateway;
mod health;
mod sites;
mod tunnel;

use clap::{ArgMatches, Command};
use holdfast_controller::custom::{bundle, definition};
use holdfast_controller::program;

/// With glibc's, the gateway adds about a tenth more to a request.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    let crds = Command::new("crds").about("Print the CustomResourceDefinitions of sites and the gateway");
    let parts =
        [tunnel::command(), tunnel::client::command(), health::command(), sites::command(), gateway::command(), crds];
    let command = Command::new("holdfast-cloud").about(env!("CARGO_PKG_DESCRIPTION")).subcommands(parts);
    // The gateway leaves half of the cores to the API server beside it, and so wakes fewer threads for a request.
    let threads = |matches: &ArgMatches| {
        program::threads(matches, if matches.subcommand_name() == Some("gateway") { 2 } else { 1 })
    };
    program::main(command, threads, async |matches| match matches.subcommand() {
        Some(("tunnel", matches)) => tunnel::run(matches).await,
        Some(("connect", matches)) => tunnel::client::run(matches).await,
        Some(("peer-health", matches)) => health::run(matches).await,
        Some(("sites", matches)) => sites::run(matches).await,
        Some(("gateway", matches)) => gateway::run(matches).await,
        _ => program::print(bundle(&[sites::crds::all(), vec![definition::<gateway::UpstreamCluster>()]].concat())),
    })
}
