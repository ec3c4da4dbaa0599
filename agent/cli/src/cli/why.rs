//! `holdfast why`: what one pod waits for, or how it last started.

use clap::{ArgMatches, Command};
use holdfast_core::report::why::{Restart, Why};
use holdfast_core::report::words::when;

use super::client::{self, Client};
use super::exit::{Exit, Outcome};
use super::lists::tone;
use super::output::Tone::{Plain, Strong};
use super::output::{self, Table, paint};

pub fn command() -> Command {
    Command::new("why").about("Say what a pod waits for, since when, and what to do; or how it last started").args([
        client::pod_arg(),
        client::namespace_arg(),
        output::format_arg(),
        client::root_arg(),
    ])
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let why: Why = client::block_on(Client::new(matches).get(&format!("/v1/why?{}", client::pod_query(matches))))?;
    if output::wants_json(matches) { output::print_json(&why) } else { output::print(&page(&why)) }?;
    Ok(Exit::well_if(why.findings.is_empty()))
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
