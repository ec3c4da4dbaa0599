//! What the commands that work on the host itself share.

use clap::{Arg, ArgMatches};
use holdfast_host::text::safe;

use super::exit::Failure;
use super::output::print;
use crate::service;

pub fn need_root() -> Result<(), Failure> {
    if nix::unistd::geteuid().is_root() { Ok(()) } else { Err("only root may do this; use sudo".to_owned().into()) }
}

/// One line of progress. The work goes on if nobody reads it.
pub fn say(line: &str) {
    let _ = print(&(safe(line) + "\n"));
}

pub fn flags_arg() -> Arg {
    Arg::new("FLAGS").last(true).num_args(1..).help("The agent's flags [default: those in /etc/default/holdfast]")
}

/// The flags from [`flags_arg`], if it was given.
pub fn given_flags(matches: &ArgMatches) -> Option<(Vec<String>, &'static str)> {
    Some((matches.get_many::<String>("FLAGS")?.cloned().collect(), "the command line"))
}

/// The service's flags, with the root folder that the environment names for every command.
pub fn service_flags() -> anyhow::Result<(Vec<String>, &'static str)> {
    let (mut flags, source) = service::flags()?;
    let root = std::env::var("HOLDFAST_ROOT_DIR").ok().filter(|it| !it.is_empty());
    flags.extend(root.map(|it| format!("--root-dir={it}")));
    Ok((flags, source))
}
