//! `holdfast-ingress`: a controller and a proxy in one process. See `docs/tasks/ingress.md`.

mod certificates;
mod control;
mod objects;
mod path;
mod serve;
mod table;

use clap::Command;
use holdfast_controller::{custom, program};

/// With glibc's, a request takes about a twentieth longer.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    let crds = Command::new("crds").about("Print the CustomResourceDefinitions");
    let commands = [control::command(), certificates::publish::command(), crds];
    let command = Command::new("holdfast-ingress").about(env!("CARGO_PKG_DESCRIPTION")).subcommands(commands);
    program::main(
        command,
        // Requests have threads of their own.
        |_| 1,
        async |matches| match matches.subcommand() {
            Some(("run", matches)) => control::run(matches).await,
            Some(("checksum", matches)) => certificates::publish::run(matches).await,
            _ => program::print(custom::bundle(&objects::crds::all()?)),
        },
    )
}
