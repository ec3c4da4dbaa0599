//! `holdfast why`: what one pod waits for, or how it last started, or what decides one of its connections.

use clap::{Arg, ArgMatches, Command};
use holdfast_core::report::connection::{Connection, Target};
use holdfast_core::report::why::{Restart, Why};
use holdfast_core::report::words::when;

use super::client::{self, Client};
use super::exit::{Exit, Outcome};
use super::lists::tone;
use super::output::Tone::{Plain, Strong};
use super::output::{self, Table, paint};

pub fn command() -> Command {
    Command::new("why").about("Say what a pod waits for, since when, and what to do; or how it last started").args([
        client::pod_arg().required(false).required_unless_present("from").conflicts_with("from"),
        Arg::new("from")
            .long("from")
            .value_name("POD")
            .requires("to")
            .help("Say what decides a connection from this pod"),
        Arg::new("to")
            .long("to")
            .value_name("TARGET:PORT")
            .value_parser(|text: &str| text.parse::<Target>().map(|_| text.to_owned()))
            .requires("from")
            .help("A Service, a pod of this node or an address; add /udp or /sctp for those"),
        client::namespace_arg(),
        output::format_arg(),
        client::root_arg(),
    ])
}

pub fn run(matches: &ArgMatches) -> Outcome {
    if matches.contains_id("from") {
        return connection(matches);
    }
    let why: Why = client::block_on(Client::new(matches).get(&format!("/v1/why?{}", client::pod_query(matches))))?;
    if output::wants_json(matches) { output::print_json(&why) } else { output::print(&page(&why)) }?;
    Ok(Exit::well_if(why.findings.is_empty()))
}

fn connection(matches: &ArgMatches) -> Outcome {
    let given = |(key, id)| Some((key, matches.get_one::<String>(id)?.as_str()));
    let query =
        client::query([("pod", "from"), ("namespace", "namespace"), ("to", "to")].into_iter().filter_map(given));
    let it: Connection = client::block_on(Client::new(matches).get(&format!("/v1/connection?{query}")))?;
    let passing = it.hops.iter().filter(|it| it.passes).count();
    let verdict = match passing {
        0 => "does not pass",
        all if all == it.hops.len() => "passes this node",
        _ => "passes only to some endpoints",
    };
    let mut table = Table::default();
    it.service.iter().for_each(|it| table.row(&[(Strong, "Service"), (Plain, it)]));
    for hop in &it.hops {
        table.row(&[(Strong, if hop.passes { "Allowed" } else { "Denied" }), (Plain, &hop.address)]);
        hop.because.iter().for_each(|it| table.row(&[(Strong, ""), (Plain, it)]));
    }
    let page = format!(
        "A connection from {} to {} {verdict}\n\n{}",
        paint(Strong, &it.from),
        paint(Strong, &it.to),
        table.render()
    );
    if output::wants_json(matches) { output::print_json(&it) } else { output::print(&page) }?;
    Ok(Exit::well_if(passing > 0 && passing == it.hops.len()))
}

fn page(why: &Why) -> String {
    let pod = &why.pod;
    let mut table = Table::default();
    let state = match (pod.wanted.as_str(), pod.actual.as_str()) {
        ("Removed", _) => "is being removed",
        ("Paused", _) => "has been stopped by the node",
        (_, "Succeeded") => "has finished its work",
        (_, "Failed") => "has failed",
        _ if why.findings.is_empty() => "is running",
        (_, "Pending") => "has not started",
        _ => "is not ready",
    };
    let mut lines = |label: &str, all: &[String]| {
        for (index, line) in all.iter().enumerate() {
            table.row(&[(Strong, if index == 0 { label } else { "" }), (Plain, line)]);
        }
    };
    let gap = [String::new()];
    for it in &why.findings {
        lines("", &gap);
        lines("Waits for", std::slice::from_ref(&it.waits_for));
        lines("Because", &it.because);
        lines("Since", &[when(it.since, why.time)]);
        lines("What to do", std::slice::from_ref(&it.advice));
    }
    if !why.ignored.is_empty() {
        lines("", &gap);
        lines("Left out", &why.ignored);
        lines("Because", &["the control plane is newer than this agent, which does not know them".into()]);
    }
    let is_news = |it: &&Restart| {
        !why.findings.iter().any(|other| other.cause == it.cause && other.container.as_ref() == Some(&it.container))
    };
    if let Some(it) = why.last_restart.as_ref().filter(is_news) {
        lines("", &gap);
        lines("Last restart", &[format!("container {:?} ended at {}", it.container, when(it.at, why.time))]);
        lines("Because", &it.because);
    }
    if let Some(first) = why.timeline.first().filter(|_| why.findings.is_empty()) {
        let note = if why.adopted { ", before this agent started" } else { "" };
        let mut all = vec![format!("{}{note}", when(first.at, why.time))];
        for it in &why.timeline {
            let offset = it.at.duration_since(first.at).as_millis();
            all.push(format!("{:>9}  {}", format!("+{}.{:03}s", offset / 1000, offset % 1000), it.what));
        }
        lines("", &gap);
        lines("Last start", &all);
    }
    let restarts = match pod.restarts {
        0 => String::new(),
        1 => ", 1 restart".into(),
        count => format!(", {count} restarts"),
    };
    let title = paint(Strong, &pod.title());
    let state = paint(tone(pod.health()), state);
    format!("{title} {state} ({} of {} containers ready{restarts})\n{}", pod.ready, pod.containers, table.render())
}
