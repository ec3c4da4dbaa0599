//! What `hack/conformance` runs: upstream's tests, on holdfast and on the program that it stands in for.

// A panic is how a run that cannot go on ends, as in the harness.
#![allow(clippy::unwrap_used, clippy::panic)]

mod cri;
mod images;
mod network;
mod results;
mod service;
mod suite;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use holdfast_tests::cluster::Cluster;
use holdfast_tests::parts::tool;
use holdfast_tests::prelude::*;
use holdfast_tests::world;

use self::results::{Results, SUITES};

const KUBELET: &str = "kubelet";
const HOLDFAST: &str = "holdfast";

fn main() -> ExitCode {
    let mut arguments = env::args().skip(1).peekable();
    let kind = arguments.next_if(|it| it == "network" || it == "cri").unwrap_or_default();
    let [side, focus] = [(); 2].map(|()| arguments.next().unwrap_or_default());
    let peer = match &*kind {
        "network" => network::PEER,
        "cri" => cri::PEER,
        _ => KUBELET,
    };
    let sides = [peer, HOLDFAST];
    // These two serve hack/vm/conformance, which runs the suite itself.
    match side.as_str() {
        "images" => return write_images(focus.as_ref()),
        "compare" => {
            let [theirs, ours] = sides.map(|side| results::read(&Path::new(&focus).join(format!("{side}.json"))));
            print_counts([(peer, &theirs), (HOLDFAST, &ours)]);
            return print_gaps(peer, &theirs, &ours);
        }
        _ => {}
    }
    let chosen: Vec<_> = sides.into_iter().filter(|known| side == *known || side == "both").collect();
    if chosen.is_empty() {
        eprintln!("usage: holdfast-conformance [network|cri] {peer}|holdfast|both [FOCUS]");
        return ExitCode::from(2);
    }

    world::enter();
    let (cluster, preloaded) = match &*kind {
        "network" => (Some(Cluster::start()), images::for_network()),
        "cri" => (None, images::for_cri()),
        _ => (Some(suite::cluster()), images::for_node()),
    };
    let folder = kept(&kind);
    fs::create_dir_all(&folder).unwrap();
    let file = |side: &str| folder.join(format!("{side}.json"));
    let mut latest = Results::new();
    // A whole run answers also for the tests that it did not reach.
    let is_whole = focus.is_empty() && suite::labels().is_empty();
    let is_chosen = |name: &str, latest: &Results| {
        latest.contains_key(name) || (is_whole && !suite::LONGEST.iter().any(|it| name.contains(it)))
    };
    for side in &chosen {
        latest = match (&cluster, *side) {
            (None, _) => cri::run(side, &focus),
            (Some(cluster), _) if kind == "network" => network::run(cluster, side, &focus, &preloaded),
            (Some(cluster), KUBELET) => suite::run(cluster, side, Agent::Kubelet, &focus, &preloaded),
            (Some(cluster), _) => suite::run(cluster, side, Agent::chosen(), &focus, &preloaded),
        };
        let mut all = load(&file(side));
        all.retain(|name, _| !is_chosen(name, &latest));
        all.extend(latest.clone());
        fs::write(file(side), format!("{:#}\n", json!(all))).unwrap();
    }

    let [mut theirs, mut ours] = sides.map(|side| load(&file(side)));
    print_counts([(peer, &theirs), (HOLDFAST, &ours)]);
    println!("\nEach test's result and the logs are in {}", folder.display());
    if side == peer {
        return ExitCode::SUCCESS;
    }
    let is_rivalled = |it: &Value| !results::UNRIVALLED.contains(&text(&it["suite"]));
    if let Some((name, _)) = latest.iter().find(|(name, result)| is_rivalled(result) && !theirs.contains_key(*name)) {
        eprintln!("There is no result of {peer} for {name:?}; run that side");
        return ExitCode::from(2);
    }
    [&mut theirs, &mut ours].into_iter().for_each(|it| it.retain(|name, _| is_chosen(name, &latest)));
    print_gaps(peer, &theirs, &ours)
}

fn write_images(folder: &Path) -> ExitCode {
    world::enter();
    for (number, image) in images::for_node().iter().enumerate() {
        fs::copy(image.archive(), folder.join(format!("{number}.tar"))).unwrap();
    }
    sh(&format!("cp -rT {} {}", quote(world::folder().join("registry-data")), quote(folder.join("registry"))));
    ExitCode::SUCCESS
}

fn print_gaps(peer: &str, theirs: &Results, holdfast: &Results) -> ExitCode {
    let gaps = results::gaps(theirs, holdfast);
    println!("Tests of this run that holdfast should pass, beside {peer}, and does not: {}", gaps.len());
    for name in &gaps {
        let why = holdfast.get(*name).map_or("it did not run", |result| text(&result["why"]));
        println!("\n{name}\n    {:.300}", why.split_whitespace().collect::<Vec<_>>().join(" "));
    }
    ExitCode::from(u8::from(!gaps.is_empty()))
}

fn print_counts(sides: [(&str, &Results); 2]) {
    println!("| Suite | Side | Passed | Failed | Skipped |\n|---|---|---|---|---|");
    for (suite, _) in SUITES {
        let counts = sides.map(|(side, results)| (side, results::counts(results, suite)));
        for (side, [passed, failed, skipped]) in counts.into_iter().filter(|it| it.1 != [0; 3]) {
            println!("| `{suite}` | {side} | {passed} | {failed} | {skipped} |");
        }
    }
}

/// A file that outlasts the run.
fn kept(name: &str) -> PathBuf {
    tool("conformance/results").join(name)
}

fn load(path: &Path) -> Results {
    let Ok(bytes) = fs::read(path) else { return Results::new() };
    serde_json::from_slice(&bytes).unwrap_or_else(|error| panic!("{}: {error}; remove it", path.display()))
}
