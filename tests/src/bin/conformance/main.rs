//! What `hack/conformance` runs: upstream's `NodeConformance` tests on the kubelet and on holdfast.

// A panic is how a run that cannot go on ends, as in the harness.
#![allow(clippy::unwrap_used, clippy::panic)]

mod images;
mod results;
mod service;
mod suite;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use holdfast_tests::cluster::{self, Cluster};
use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;
use holdfast_tests::world;

use self::results::{Results, SUITES};

const SIDES: [&str; 2] = ["kubelet", "holdfast"];

fn main() -> ExitCode {
    let [side, focus] = [1, 2].map(|place| env::args().nth(place).unwrap_or_default());
    // These two serve hack/vm/conformance, which runs the suite itself.
    match side.as_str() {
        "images" => return write_images(focus.as_ref()),
        "compare" => {
            let [kubelet, holdfast] = SIDES.map(|side| results::read(&Path::new(&focus).join(format!("{side}.json"))));
            print_counts([&kubelet, &holdfast]);
            return print_gaps(&kubelet, &holdfast);
        }
        _ => {}
    }
    let chosen: Vec<_> = SIDES.into_iter().filter(|known| side == *known || side == "both").collect();
    if chosen.is_empty() {
        eprintln!("usage: holdfast-conformance kubelet|holdfast|both [FOCUS]");
        return ExitCode::from(2);
    }

    world::enter();
    // A test changes the authority of the agent's callers, so the API server calls with no certificate.
    cluster::set_flags(["--kubelet-client-certificate=", "--kubelet-client-key="].map(String::from).into(), Vec::new());
    // As in the suite's own API server. A token's volume in every pod would fail the tests that count volumes.
    let cluster = Cluster::start_without("ServiceAccount");
    let preloaded = images::publish();
    let mut latest = Results::new();
    // A whole run answers also for the tests that it did not reach.
    let is_whole = focus.is_empty() && suite::labels().is_empty();
    let is_chosen = |name: &str, latest: &Results| {
        latest.contains_key(name) || (is_whole && !suite::LONGEST.iter().any(|it| name.contains(it)))
    };
    for side in &chosen {
        let agent = if *side == "kubelet" { Agent::Kubelet } else { Agent::chosen() };
        latest = suite::run(&cluster, side, agent, &focus, &preloaded);
        let mut all = load(side);
        all.retain(|name, _| !is_chosen(name, &latest));
        all.extend(latest.clone());
        fs::write(kept(&format!("{side}.json")), format!("{:#}\n", json!(all))).unwrap();
    }

    let [mut kubelet, holdfast] = SIDES.map(load);
    print_counts([&kubelet, &holdfast]);
    println!("\nEach test's result and the logs are in {}", kept("").display());
    if side == "kubelet" {
        return ExitCode::SUCCESS;
    }
    if let Some(name) = latest.keys().find(|name| !kubelet.contains_key(*name)) {
        eprintln!("The kubelet has no result for {name:?}; run hack/conformance kubelet");
        return ExitCode::from(2);
    }
    kubelet.retain(|name, _| is_chosen(name, &latest));
    print_gaps(&kubelet, &holdfast)
}

fn write_images(folder: &Path) -> ExitCode {
    world::enter();
    for (number, image) in images::publish().iter().enumerate() {
        fs::copy(image.archive(), folder.join(format!("{number}.tar"))).unwrap();
    }
    sh(&format!("cp -rT {} {}", quote(world::folder().join("registry-data")), quote(folder.join("registry"))));
    ExitCode::SUCCESS
}

fn print_gaps(kubelet: &Results, holdfast: &Results) -> ExitCode {
    let gaps = results::gaps(kubelet, holdfast);
    println!("Tests of this run that the kubelet passes and holdfast does not: {}", gaps.len());
    for name in &gaps {
        let why = holdfast.get(*name).map_or("it did not run", |result| text(&result["why"]));
        println!("\n{name}\n    {:.300}", why.split_whitespace().collect::<Vec<_>>().join(" "));
    }
    ExitCode::from(u8::from(!gaps.is_empty()))
}

fn print_counts(sides: [&Results; 2]) {
    println!("| Suite | Agent | Passed | Failed | Skipped |\n|---|---|---|---|---|");
    for suite in SUITES {
        for (side, results) in SIDES.iter().zip(sides).filter(|(_, results)| !results.is_empty()) {
            let [passed, failed, skipped] = results::counts(results, suite);
            println!("| `{suite}` | {side} | {passed} | {failed} | {skipped} |");
        }
    }
}

/// A file that outlasts the run.
fn kept(name: &str) -> PathBuf {
    tool("conformance/results").join(name)
}

fn load(side: &str) -> Results {
    let path = kept(&format!("{side}.json"));
    let Ok(bytes) = fs::read(&path) else { return Results::new() };
    serde_json::from_slice(&bytes).unwrap_or_else(|error| panic!("{}: {error}; remove it", path.display()))
}
