//! `holdfast setup`.

use clap::{Arg, ArgAction, ArgMatches, Command};

use super::client::block_on;
use super::exit::{Exit, Outcome};
use super::host::{flags_arg, given_flags, need_root, say, service_flags};
use crate::setup::{self, Order};

pub fn command() -> Command {
    let switch = |name, help| Arg::new(name).long(name).action(ArgAction::SetTrue).help(help);
    Command::new("setup")
        .about("Make this host a whole node: network, Services, policy, DNS, the local API and storage")
        .arg(switch("dry-run", "Say what would change, and change nothing"))
        .arg(switch("undo", "Take the changes back"))
        .arg(flags_arg())
}

pub fn run(matches: &ArgMatches) -> Outcome {
    need_root()?;
    let (flags, _) = given_flags(matches).map_or_else(service_flags, Ok)?;
    let order = Order { flags: &flags, is_dry: matches.get_flag("dry-run"), say: &say };
    block_on(async {
        Ok(if matches.get_flag("undo") { setup::undo(&order).await } else { setup::apply(&order).await }?)
    })?;
    Ok(Exit::Well)
}
