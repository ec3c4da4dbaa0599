//! `holdfast restart`.

use std::time::Duration;

use clap::{Arg, ArgMatches, Command};
use holdfast_daemon::control::containers::Chosen;
use holdfast_formats::duration::parse as parse_duration;
use holdfast_host::text::safe;
use http::Method;

use super::client::{self, Client};
use super::exit::{Exit, Outcome};
use super::logs::{container_arg, flag};
use super::output::{self};

pub fn command() -> Command {
    Command::new("restart").about("Stop a pod's containers gracefully and start them again, with no back-off").args([
        client::pod_arg(),
        container_arg("Only this container"),
        flag("sandbox", "Also make its sandbox and network anew, and run its init containers")
            .conflicts_with("container"),
        Arg::new("timeout")
            .long("timeout")
            .value_name("DURATION")
            .value_parser(parse_duration)
            .default_value("5m")
            .help("How long to wait for the new containers; 0 does not wait"),
        client::namespace_arg(),
        output::format_arg(),
        client::root_arg(),
    ])
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let wait = matches.get_one::<Duration>("timeout").map_or(0.0, |it| it.as_secs_f64().ceil()).to_string();
    let container = matches.get_one::<String>("container").map(|it| ("container", it.as_str()));
    let options = [container, matches.get_flag("sandbox").then_some(("sandbox", "1")), Some(("wait", &wait))];
    let path = format!("/v1/restart?{}&{}", client::pod_query(matches), client::query(options.into_iter().flatten()));
    let done: Chosen = client::block_on(Client::new(matches).call(Method::POST, &path, Vec::new()))?;
    let result = if wait == "0" { "is restarting" } else { "restarted" };
    match output::wants_json(matches) {
        true => output::print_json(&done)?,
        false => output::print(&(safe(&format!("pod {} {result}: {}", done.pod, done.containers.join(", "))) + "\n"))?,
    }
    Ok(Exit::Well)
}
