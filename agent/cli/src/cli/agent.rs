//! `holdfast agent`, which is also what the program does under the name `kubelet`.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use clap::{Arg, ArgMatches, Command};
use holdfast_core::release::Release;
use holdfast_daemon::{Ending, Start};
use holdfast_host::logging;
use holdfast_host::task;
use holdfast_store::settings::guard::Rejected;
use holdfast_store::settings::{self, Files, Named, last_good};

pub fn command(name: &'static str) -> Command {
    let version =
        Arg::new("version").long("version").num_args(0..=1).require_equals(true).default_missing_value("true");
    Command::new(name)
        .about("Run the node agent, with the kubelet's flags")
        .args(settings::flags())
        .arg(version.help("Print the Kubernetes version that the agent stands in for"))
}

pub fn run(matches: ArgMatches) -> ExitCode {
    if matches.get_one::<String>("version").is_some_and(|value| value != "false") {
        let _ = writeln!(std::io::stdout(), "Kubernetes {}", Release::reported_to(None).kubelet_version());
        return ExitCode::SUCCESS;
    }
    holdfast_sys::memory::restart_without_thread_caches(as_kubelet(std::env::args_os().collect()));
    holdfast_sys::memory::use_one_heap();
    let named = Arc::new(Named::by(&matches));
    drop(matches);
    let failure = match run_on_the_best(&named) {
        Ok(Ending::Stopped(outcome)) => outcome.err(),
        Ok(Ending::Restart) => Some(anyhow!("cannot start anew: {}", restart())),
        Err(why) => Some(why),
    };
    logging::finish(failure.as_ref().map(ToString::to_string).as_deref());
    if failure.is_none() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Longhorn and others find the root folder in the command line of the process whose first word ends in `/kubelet`.
fn as_kubelet(mut arguments: Vec<OsString>) -> Vec<OsString> {
    if arguments.get(1).is_some_and(|it| it == "agent") {
        arguments.splice(..2, ["holdfast/kubelet".into()]);
    }
    arguments
}

/// If no settings will do, the error is that of the files as they are.
fn run_on_the_best(named: &Arc<Named>) -> anyhow::Result<Ending> {
    let mut first: Option<Rejected> = None;
    for files in last_good::candidates(named, &named.root()) {
        let usable = files.clone().map_err(anyhow::Error::from);
        match usable.and_then(|usable| run_on(named, usable, first.clone())) {
            Ok(ending) => return Ok(ending),
            Err(cause) => drop(first.get_or_insert(Rejected { files, cause: cause.to_string() })),
        }
    }
    Err(anyhow!(first.map(|it| it.cause).unwrap_or_default()))
}

fn run_on(named: &Arc<Named>, files: Files, rejected: Option<Rejected>) -> anyhow::Result<Ending> {
    let (settings, warnings) = named.resolve(files.clone())?;
    logging::start(settings.verbosity);
    warnings.into_iter().for_each(|warning| tracing::warn!("{warning}"));
    let mut builder = tokio::runtime::Builder::new_current_thread();
    // Longer than the period of the node's readings, so that a thread is there when no new one can be made.
    builder.thread_keep_alive(settings.node_status_update_frequency.saturating_add(Duration::from_secs(15)));
    let runtime = builder.enable_all().max_blocking_threads(task::THREADS).build()?;
    runtime.spawn(logging::log_repeat_counts());
    let outcome = runtime.block_on(holdfast_daemon::run(settings, Start { named: named.clone(), files, rejected }));
    // A call stuck on a dead mount must not keep the process from ending.
    runtime.shutdown_timeout(Duration::from_secs(1));
    outcome
}

/// Replaces this process with a new run of the same command. It returns only if that fails.
fn restart() -> std::io::Error {
    logging::finish(None);
    let mut arguments = std::env::args_os();
    let called = arguments.next().unwrap_or_default();
    // By the name that it was called by, which is also the process's name, if that still leads to this program.
    let own = std::env::current_exe().unwrap_or_default();
    let program = if std::fs::canonicalize(&called).is_ok_and(|it| it == own) { called.clone() } else { own.into() };
    std::process::Command::new(program).arg0(called).args(arguments).exec()
}
