//! `holdfast pods`, `volumes`, `plugins` and `events`: one table each.

use clap::{ArgMatches, Command};
use holdfast_core::report::events::Event;
use holdfast_core::report::status::Health;
use holdfast_core::report::words::age;
use holdfast_core::report::{List, Plugin, PodRow, VolumeRow};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::client::{self, Client};
use super::exit::{Exit, Outcome};
use super::output::Tone::{self, Bad, Doubtful, Good, Plain};
use super::output::{self, Table};

fn command(name: &'static str, about: &'static str) -> Command {
    Command::new(name).about(about).args([output::format_arg(), client::root_arg()])
}

pub fn pods_command() -> Command {
    command("pods", "List the pods, each as it is wanted and as it is").arg(client::namespace_arg())
}

pub fn volumes_command() -> Command {
    command("volumes", "List the pods' volumes, each as it is wanted and as it is").arg(client::namespace_arg())
}

pub fn plugins_command() -> Command {
    command("plugins", "List the network, storage and device plugins that are here or are needed")
}

pub fn events_command() -> Command {
    command("events", "List the recent events of the node, or of one pod")
        .args([client::pod_arg().required(false), client::namespace_arg()])
}

fn show<T: DeserializeOwned>(matches: &ArgMatches, what: &str, table: fn(&[T], Timestamp) -> Table) -> Outcome {
    let answer = fetch(matches, what)?;
    if output::wants_json(matches) {
        output::print_json(&answer)?;
    } else {
        let List { time, items } = client::decode(answer.get().as_bytes())?;
        output::print(&if items.is_empty() {
            format!("There are no {what}.\n")
        } else {
            table(&items, time).render()
        })?;
    }
    Ok(Exit::Well)
}

fn fetch(matches: &ArgMatches, what: &str) -> Result<Box<RawValue>, super::exit::Failure> {
    client::block_on(Client::new(matches).get(&format!("/v1/{what}?{}", client::pod_query(matches))))
}

pub fn tone(health: Health) -> Tone {
    match health {
        Health::Ok => Good,
        Health::Unknown => Plain,
        Health::Warning => Doubtful,
        Health::Failing => Bad,
    }
}

pub fn pods(matches: &ArgMatches) -> Outcome {
    show(matches, "pods", |rows: &[PodRow], now| {
        let mut table =
            Table::new(&["POD", "SOURCE", "WANTED", "ACTUAL", "READY", "RESTARTS", "AGE", "ADDRESS", "CAUSE"]);
        for it in rows {
            table.row(&[
                (Plain, &it.title()),
                (Plain, &it.source),
                (Plain, &it.wanted),
                (tone(it.health()), &it.actual),
                (Plain, &format!("{}/{}", it.ready, it.containers)),
                (Plain, &it.restarts.to_string()),
                (Plain, &it.started.map_or("-".into(), |at| age(at, now))),
                (Plain, it.address.as_deref().unwrap_or("-")),
                (tone(it.health()), it.cause.as_deref().unwrap_or_default()),
            ]);
        }
        table
    })
}

pub fn volumes(matches: &ArgMatches) -> Outcome {
    show(matches, "volumes", |rows: &[VolumeRow], _| {
        let mut table = Table::new(&["POD", "VOLUME", "KIND", "DRIVER", "WANTED", "ACTUAL", "PROBLEM"]);
        for it in rows {
            let is_met = it.wanted == it.actual || it.actual == "Direct";
            let tone = it.problem.as_ref().map_or(if is_met { Good } else { Doubtful }, |_| Bad);
            table.row(&[
                (Plain, if it.pod.is_empty() { "-" } else { &it.pod }),
                (Plain, &it.name),
                (Plain, &it.kind),
                (Plain, it.driver.as_deref().unwrap_or("-")),
                (Plain, &it.wanted),
                (tone, &it.actual),
                (Plain, &it.problem.as_ref().map(ToString::to_string).unwrap_or_default()),
            ]);
        }
        table
    })
}

pub fn plugins(matches: &ArgMatches) -> Outcome {
    show(matches, "plugins", |rows: &[Plugin], _| {
        let mut table = Table::new(&["KIND", "NAME", "WANTED BY", "ACTUAL", "DETAIL"]);
        for it in rows {
            let pods = format!("{} pod{}", it.wanted_by, if it.wanted_by == 1 { "" } else { "s" });
            let tone = if it.actual == "Ready" { Good } else { Bad };
            table.row(&[(Plain, &it.kind), (Plain, &it.name), (Plain, &pods), (tone, &it.actual), (Plain, &it.detail)]);
        }
        table
    })
}

pub fn events(matches: &ArgMatches) -> Outcome {
    show(matches, "events", |rows: &[Event], now| {
        let mut table = Table::new(&["LAST SEEN", "COUNT", "TYPE", "ABOUT", "REASON", "MESSAGE"]);
        for it in rows {
            table.row(&[
                (Plain, &age(it.last, now)),
                (Plain, &it.count.to_string()),
                if it.warning { (Doubtful, "Warning") } else { (Plain, "Normal") },
                (Plain, it.pod.as_deref().unwrap_or("node")),
                (Plain, &it.reason),
                (Plain, &it.message),
            ]);
        }
        table
    })
}
