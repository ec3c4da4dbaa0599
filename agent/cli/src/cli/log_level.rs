//! `holdfast log-level`.

use clap::{Arg, ArgMatches, Command};
use holdfast_host::logging::LEVELS;
use holdfast_host::text::safe;
use http::Method;
use serde_json::Value;

use super::client::{Client, block_on, root_arg};
use super::exit::{Exit, Outcome};
use super::output::{format_arg, print, print_json, wants_json};

pub fn command() -> Command {
    Command::new("log-level")
        .about("Show how much the agent logs, or change that until it restarts")
        .arg(Arg::new("LEVEL").value_parser(LEVELS.map(|it| it.0)).help("The least weight of a line that is logged"))
        .args([format_arg(), root_arg()])
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let client = Client::new(matches);
    let answer: Value = block_on(async {
        let now = client.get("/v1/log-level").await?;
        let Some(level) = matches.get_one::<String>("LEVEL") else { return Ok(now) };
        client.call(Method::PUT, &format!("/v1/log-level?level={level}"), Vec::new()).await
    })?;
    match wants_json(matches) {
        true => print_json(&answer)?,
        false => print(&(safe(answer["level"].as_str().unwrap_or_default()) + "\n"))?,
    }
    Ok(Exit::Well)
}
