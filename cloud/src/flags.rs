//! Declaring flags and reading them.

use clap::{Arg, ArgAction, ArgMatches};

pub fn flag(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).help(help)
}

pub fn switch(name: &'static str, help: &'static str) -> Arg {
    flag(name, help).action(ArgAction::SetTrue)
}

/// The value of a flag that is required or has a default.
pub fn value<T: Clone + Send + Sync + 'static>(matches: &ArgMatches, name: &str) -> Result<T, String> {
    matches.get_one(name).cloned().ok_or_else(|| format!("--{name} is required"))
}
