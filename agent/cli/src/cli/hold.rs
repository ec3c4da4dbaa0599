//! `holdfast hold` and `holdfast release`.

use std::time::Duration;

use clap::{Arg, ArgMatches, Command};
use holdfast_daemon::control::hold::Report;
use holdfast_formats::duration::{parse as parse_duration, spell as spell_duration};
use holdfast_host::text::safe;
use http::Method;

use super::client::{self, Client};
use super::exit::{Exit, Outcome};
use super::output::{self, Table, Tone};

const NO_HOLD: &str = "There is no hold.";

pub fn command() -> Command {
    Command::new("hold").about("Defer the cluster's changes to running pods for a time, or show the hold").args([
        Arg::new("DURATION").value_parser(parse_duration).help("How long from now, such as 45m or 2h"),
        Arg::new("reason").long("reason").value_name("TEXT").requires("DURATION").help("Shown on the Node"),
        output::format_arg(),
        client::root_arg(),
    ])
}

pub fn release_command() -> Command {
    Command::new("release")
        .about("End the hold, and make the changes that it deferred")
        .args([output::format_arg(), client::root_arg()])
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let client = Client::new(matches);
    let report: Report = match matches.get_one::<Duration>("DURATION") {
        None => client::block_on(client.get("/v1/hold"))?,
        Some(length) => {
            let reason = matches.get_one::<String>("reason").map_or("", String::as_str);
            let query = client::query([("seconds", &*length.as_secs().to_string()), ("reason", reason)]);
            client::block_on(client.call(Method::PUT, &format!("/v1/hold?{query}"), Vec::new()))?
        }
    };
    let left = spell_duration(Duration::from_secs(report.seconds_left));
    let count = report.pods.len();
    let pods = if count == 1 { "1 running pod".into() } else { format!("{count} running pods") };
    let end = if report.reason.is_empty() { ".".into() } else { format!(": {}", report.reason) };
    show(matches, &report, &format!("Holding changes to {pods} for another {left}{end}"), "DEFERRED")
}

pub fn release(matches: &ArgMatches) -> Outcome {
    let report = client::block_on(Client::new(matches).call(Method::DELETE, "/v1/hold", Vec::new()))?;
    show(matches, &report, "The hold is released.", "NOW UNDER WAY")
}

fn show(matches: &ArgMatches, report: &Report, headline: &str, heading: &str) -> Outcome {
    let mut page = safe(if report.held { headline } else { NO_HOLD }) + "\n";
    if !report.deferred.is_empty() {
        let mut table = Table::new(&["OBJECT", heading]);
        report.deferred.iter().for_each(|it| table.row(&[(Tone::Plain, &it.object), (Tone::Plain, &it.change)]));
        page += &format!("\n{}", table.render());
    }
    if output::wants_json(matches) { output::print_json(report) } else { output::print(&page) }?;
    Ok(Exit::Well)
}
