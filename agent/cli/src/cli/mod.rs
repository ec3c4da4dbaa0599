//! The command line.

mod agent;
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
mod setup;
mod status;
mod why;

use std::path::Path;
use std::process::ExitCode;

use clap::{ArgMatches, Command};
use holdfast_core::release::{NEWEST, OLDEST};
use holdfast_edge::sockets::keeper;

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
    (setup::command, setup::run),
    (join::command, join::run),
    (reset::command, reset::run),
    (manual::completions_command, manual::completions),
    (manual::command, manual::run),
];

fn command() -> Command {
    Command::new("holdfast")
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .version(env!("CARGO_PKG_VERSION"))
        .long_version(format!("{}\nKubernetes {OLDEST} to {NEWEST}", env!("CARGO_PKG_VERSION")))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands(COMMANDS.iter().map(|(command, _)| command()))
        .subcommands([agent::command("agent"), check::command()])
}

pub fn main() -> ExitCode {
    let called = std::env::args_os().next().unwrap_or_default();
    if Path::new(&called).file_name().is_some_and(|name| name == "kubelet") {
        return agent::run(agent::command("kubelet").get_matches());
    }
    if called == keeper::NAME {
        return if keeper::run().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    let chosen = command().get_matches().remove_subcommand();
    match chosen {
        Some((name, matches)) if name == "check" => check::run(&matches),
        Some((name, matches)) => match COMMANDS.iter().find(|(command, _)| command().get_name() == name) {
            Some((_, run)) => exit::conclude(run(&matches)),
            None => agent::run(matches),
        },
        None => ExitCode::from(2),
    }
}
