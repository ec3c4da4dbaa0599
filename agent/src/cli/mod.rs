//! The command line.

mod apply;
mod check;
mod client;
mod delete;
mod doctor;
mod exec;
mod exit;
mod hold;
mod host;
mod images;
mod join;
mod lists;
mod log_level;
mod logs;
mod manual;
pub(crate) mod output;
mod reset;
mod restart;
mod status;
mod why;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use holdfast_core::pod::manifest::Host;

use crate::node::machine::VERSION;
use crate::{agent, logging, settings};

/// Each volume or plugin that hangs holds one thread. Idle ones end.
const BLOCKING_THREADS: usize = 64;

/// How a command is spelt, and what it does.
type Entry = (fn() -> Command, fn(&ArgMatches) -> exit::Outcome);

/// In the order of the help.
#[rustfmt::skip]
const COMMANDS: &[Entry] = &[
    // Reports.
    (status::command, status::run),
    (why::command, why::run),
    (lists::pods_command, lists::pods),
    (lists::volumes_command, lists::volumes),
    (lists::plugins_command, lists::plugins),
    (lists::events_command, lists::events),

    // Changes to pods and images.
    (logs::command, logs::run),
    (exec::command, exec::run),
    (restart::command, restart::run),
    (apply::command, apply::run),
    (delete::command, delete::run),
    (hold::command, hold::run),
    (hold::release_command, hold::release),
    (images::command, images::run),

    // The host.
    (doctor::command, doctor::run),
    (log_level::command, log_level::run),
    (join::command, join::run),
    (reset::command, reset::run),
    (manual::completions_command, manual::completions),
    (manual::command, manual::run),
];

fn agent_command(name: &'static str) -> Command {
    let version =
        Arg::new("version").long("version").num_args(0..=1).require_equals(true).default_missing_value("true");
    Command::new(name)
        .about("Run the node agent, with the kubelet's flags")
        .args(settings::flags())
        .arg(version.help("Print the Kubernetes version that the agent stands in for"))
}

fn command() -> Command {
    let check = Command::new("check")
        .about("Read pod manifests, CNI configurations and kubelet configurations as the agent would")
        .arg(Arg::new("static").long("static").action(ArgAction::SetTrue).help("Judge pods as static pods"))
        .arg(
            Arg::new("standalone")
                .long("standalone")
                .action(ArgAction::SetTrue)
                .help("The same, for a node with no cluster"),
        )
        .arg(Arg::new("FILE").required(true).num_args(1..).value_parser(value_parser!(PathBuf)));
    Command::new("holdfast")
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .version(env!("CARGO_PKG_VERSION"))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands(COMMANDS.iter().map(|(command, _)| command()))
        .subcommands([agent_command("agent"), check])
}

pub fn main() -> ExitCode {
    let called = std::env::args_os().next().unwrap_or_default();
    if Path::new(&called).file_name().is_some_and(|name| name == "kubelet") {
        return run_agent(agent_command("kubelet").get_matches());
    }
    let chosen = command().get_matches().remove_subcommand();
    match chosen {
        Some((name, matches)) if name == "check" => {
            let standalone = matches.get_flag("standalone");
            let host = (standalone || matches.get_flag("static")).then_some(Host { node: "node", standalone });
            check::run(matches.get_many::<PathBuf>("FILE").into_iter().flatten(), host)
        }
        Some((name, matches)) => match COMMANDS.iter().find(|(command, _)| command().get_name() == name) {
            Some((_, run)) => exit::conclude(run(&matches)),
            None => run_agent(matches),
        },
        None => ExitCode::from(2),
    }
}

fn run_agent(matches: ArgMatches) -> ExitCode {
    if matches.get_one::<String>("version").is_some_and(|value| value != "false") {
        let _ = writeln!(std::io::stdout(), "Kubernetes {VERSION}");
        return ExitCode::SUCCESS;
    }
    holdfast_sys::memory::restart_without_thread_caches();
    let outcome = settings::load(&matches).map_err(|error| error.to_string()).and_then(|(settings, warnings)| {
        drop(matches);
        logging::start(settings.verbosity);
        warnings.into_iter().for_each(|warning| tracing::warn!("{warning}"));
        holdfast_sys::memory::use_one_heap();
        let mut builder = tokio::runtime::Builder::new_current_thread();
        // Longer than the period of the node's readings, so that a thread is there when no new one can be made.
        builder.thread_keep_alive(settings.node_status_update_frequency.saturating_add(Duration::from_secs(15)));
        let runtime =
            builder.enable_all().max_blocking_threads(BLOCKING_THREADS).build().map_err(|error| error.to_string())?;
        runtime.spawn(logging::keep_count());
        let outcome = runtime.block_on(agent::run(settings));
        // A call stuck on a dead mount must not keep the process from ending.
        runtime.shutdown_timeout(Duration::from_secs(1));
        outcome
    });
    logging::finish(outcome.as_ref().err().map(String::as_str));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
