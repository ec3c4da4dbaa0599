//! `holdfast reset`.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use super::client::block_on;
use super::exit::{Exit, Failure, Outcome};
use super::host::{flags_arg, given_flags, need_root, say, service_flags};
use super::output::print;
use crate::membership::reset::{self, Order};
use crate::service;

pub fn command() -> Command {
    let switch = |name, help| Arg::new(name).long(name).action(ArgAction::SetTrue).help(help);
    let pool = Arg::new("pool").long("pool").value_name("FOLDER").value_parser(value_parser!(PathBuf));
    Command::new("reset")
        .about("Leave the cluster: remove every pod and the node's credentials, and keep volumes' data")
        .arg(switch("force", "Do not ask first").short('f'))
        .arg(switch("delete-volumes", "Also delete the bundled driver's volumes and snapshots"))
        .arg(pool.requires("delete-volumes").help("The bundled driver's --pool [default: storage.pool]"))
        .arg(flags_arg())
}

pub fn run(matches: &ArgMatches) -> Outcome {
    need_root()?;
    let (flags, source) = given_flags(matches).map_or_else(service_flags, Ok)?;
    // Guessing at the folders or the runtime could leave pods running, or delete what is not ours.
    let (settings, _) = service::settings(&flags).map_err(|why| {
        format!("cannot use the flags from {source}: {why}\nmend that, or give others: holdfast reset -- FLAGS")
    })?;
    let pool = matches.get_one::<PathBuf>("pool").unwrap_or(&settings.own.storage.pool);
    let doomed_pool = matches.get_flag("delete-volumes").then(|| pool.clone());
    let order = Order { settings: settings.into(), doomed_pool };
    block_on(async { Ok(reset::check(&order).await?) })?;
    if !matches.get_flag("force") {
        confirm(&order)?;
    }
    // The tasks that undo volumes end with their runtime, before anything is deleted.
    let _alone = block_on(async { Ok(reset::stop(&order, &say).await?) })?;
    reset::forget(&order, &say)?;
    say(match order.doomed_pool {
        Some(_) => "The node is reset. Images, manifests, and the data of all other volumes are as they were.",
        None => "The node is reset. Images, manifests, and the data of persistent volumes are as they were.",
    });
    Ok(Exit::Well)
}

fn confirm(order: &Order) -> Result<(), Failure> {
    say("This removes every pod on this host, with its logs and emptyDir volumes, and the node's credentials.");
    say(&match &order.doomed_pool {
        Some(pool) => format!("It also DELETES THE DATA of every volume in {}.", pool.display()),
        None => "Persistent volumes keep their data.".into(),
    });
    print("Go on? [y/N] ")?;
    let mut answer = String::new();
    let _ = std::io::stdin().read_line(&mut answer);
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err("nothing was changed; answer y, or give --force".to_owned().into()),
    }
}
