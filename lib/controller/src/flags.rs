//! Declaring flags and reading them.

use clap::{Arg, ArgAction, ArgMatches};
use holdfast_formats::{Invalid, invalid};

pub fn flag(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).help(help)
}

pub fn switch(name: &'static str, help: &'static str) -> Arg {
    flag(name, help).action(ArgAction::SetTrue)
}

/// The value of a flag that is required or has a default.
pub fn value<T: Clone + Send + Sync + 'static>(matches: &ArgMatches, name: &str) -> Result<T, Invalid> {
    matches.get_one(name).cloned().ok_or_else(|| invalid!("--{name} is required"))
}

pub fn file(name: &'static str, help: &'static str) -> Arg {
    flag(name, help).value_name("FILE").value_parser(clap::value_parser!(std::path::PathBuf))
}

pub fn address(name: &'static str, help: &'static str) -> Arg {
    flag(name, help).value_name("ADDRESS").value_parser(crate::listen::address)
}

pub fn seconds(name: &'static str, help: &'static str, default: &'static str) -> Arg {
    let read = |text: &str| text.parse::<u16>().map(|it| std::time::Duration::from_secs(it.into()));
    flag(name, help).value_name("SECONDS").default_value(default).value_parser(read)
}
