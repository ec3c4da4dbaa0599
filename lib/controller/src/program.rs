//! A program's start and end.

use std::io::Write;
use std::process::ExitCode;
use std::sync::OnceLock;

use clap::{ArgMatches, Command, value_parser};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::flags::{flag, switch};

static NAME: OnceLock<String> = OnceLock::new();

pub fn name() -> &'static str {
    NAME.get().map_or("holdfast", String::as_str)
}

pub fn print(text: impl std::fmt::Display) -> anyhow::Result<()> {
    writeln!(std::io::stdout(), "{text:#}").map_err(anyhow::Error::from)
}

/// What `--threads` says, or else one for so many cores.
pub fn threads(matches: &ArgMatches, cores_each: usize) -> usize {
    let usual = || std::thread::available_parallelism().map_or(1, usize::from).div_ceil(cores_each);
    matches.get_one::<u16>("threads").map_or_else(usual, |it| usize::from(*it))
}

/// `run` has the main thread, and what it spawns has the `workers`.
pub fn main(
    command: Command,
    workers: fn(&ArgMatches) -> usize,
    run: impl AsyncFnOnce(&ArgMatches) -> anyhow::Result<()>,
) -> ExitCode {
    NAME.get_or_init(|| command.get_name().into());
    let matches = (command.version(env!("CARGO_PKG_VERSION")).subcommand_required(true).arg_required_else_help(true))
        .arg(switch("verbose", "Log more").global(true))
        .arg(
            flag("threads", "How many threads serve")
                .value_name("COUNT")
                .value_parser(value_parser!(u16).range(1..=1024))
                .global(true),
        )
        .get_matches();
    // Only our own lines are shown: libraries' lines can quote requests, and so secrets.
    let level = if matches.get_flag("verbose") { LevelFilter::DEBUG } else { LevelFilter::INFO };
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    let own = Targets::new().with_target("holdfast", level);
    let _ = tracing_subscriber::registry().with(lines.log_internal_errors(false)).with(own).try_init();
    // Each caller takes a descriptor.
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));

    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers(&matches)).enable_all().build();
    let outcome = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(run(&matches));
        // A look-up of a name that hangs must not hold up the end.
        runtime.shutdown_background();
        outcome
    });
    let Err(why) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(std::io::stderr(), "{}: {why}", name());
    ExitCode::FAILURE
}
