//! Power cuts, kills and disk faults at seeded random moments, under pod churn and a flapping uplink. See `docs/internals/chaos.md`.

mod disk;
mod driver;
mod judge;
pub mod script;
pub mod shop;
mod sight;
mod site;
mod traffic;

use std::thread::sleep;
use std::time::{Duration, Instant};

pub use self::driver::IMAGE;
use self::script::{Change, Fault, Kit, Round, Size};
pub use self::site::Site;
use crate::node::NodeSpec;
use crate::parts::tool;
use crate::scope::Scope;
use crate::shell::PATIENCE;

/// How far a seed came. It ends at its first violations, since later rounds would only find them again.
#[derive(Debug, Default)]
pub struct Outcome {
    pub done: Size,
    pub violations: Vec<String>,
}

/// The planted bug: an agent none of whose syncs does anything.
pub fn without_syncs(spec: NodeSpec) -> NodeSpec {
    let library = tool(&format!("eatmydata/usr/lib/{}-linux-gnu/libeatmydata.so", std::env::consts::ARCH));
    spec.env("LD_PRELOAD", &library.to_string_lossy())
}

/// `patience` is how long the node has to put things right after each fault.
pub fn play(t: &Scope, spec: NodeSpec, kit: Kit, rounds: &[Round], patience: Duration) -> Outcome {
    let mut site = Site::open(t, spec, kit);
    let mut done = Size::default();
    let mut violations = settle(&mut site, PATIENCE);
    for (number, round) in rounds.iter().enumerate() {
        if !violations.is_empty() {
            break;
        }
        site.node.note(&format!("round {number}: {round:?}"));
        for (pause, change) in &round.changes {
            sleep(*pause);
            site.change(*change);
        }
        sleep(round.fault.0);
        violations = site.strike(round.fault.1);
        site.node.note(&format!("{:?}", round.fault.1));
        done.count(round.fault.1);
        round.comeback.iter().for_each(|(pause, part)| site.bring_back(*part, *pause));
        if let Fault::ReadErrors { .. } = round.fault.1 {
            violations = disk::end_read_errors(&site.node);
        }
        violations.extend(settle(&mut site, patience));
        if violations.is_empty() && !site.online {
            site.change(Change::Uplink(true));
            violations = settle(&mut site, patience);
        }
        let link = if site.online { "online" } else { "offline" };
        violations.iter_mut().for_each(|it| *it += &format!(" ({link}, after {:?} in round {number})", round.fault.1));
    }
    Outcome { done, violations }
}

/// Waits until nothing is wrong, or returns what still is.
pub fn settle(site: &mut Site<'_>, patience: Duration) -> Vec<String> {
    let began = Instant::now();
    loop {
        let found = site.violations();
        if found.is_empty() || began.elapsed() > patience {
            return found;
        }
        sleep((began.elapsed() / 8).clamp(Duration::from_millis(250), Duration::from_secs(2)));
    }
}
