//! What `hack/bench` runs. See `docs/reference/performance.md`.

// A panic is how a run fails.
#![allow(clippy::unwrap_used, clippy::panic)]

mod boot;
mod chart;
mod churn;
mod costs;
mod floor;
mod gateway;
mod gauge;
mod growth;
mod ingress;
mod nginx;
mod plugins;
mod pods;
mod rows;
mod samples;
mod services;
mod tunnel;
mod whole;

use std::process::ExitCode;

use holdfast_tests::prelude::*;
use holdfast_tests::world;

/// Each prints its tables, and returns whether its figures are within their bounds.
type Part = (&'static str, fn(&Scope) -> bool);

const PARTS: [Part; 12] = [
    ("rows", rows::beside_kubelet),
    ("noise", rows::kubelet_twice),
    ("node", whole::run),
    ("churn", churn::run),
    ("costs", costs::run),
    ("boot", boot::run),
    ("cni", plugins::run),
    ("tunnel", tunnel::run),
    ("gateway", gateway::run),
    // These leave the cluster full, so they come last.
    ("services", services::run),
    ("ingress", ingress::run),
    ("growth", growth::run),
];

fn main() -> ExitCode {
    let mut asked: Vec<String> = std::env::args().skip(1).collect();
    if asked.is_empty() {
        asked.push("rows".into());
    }
    if !asked.iter().all(|name| PARTS.iter().any(|(it, _)| it == name)) {
        eprintln!("usage: sudo hack/bench [{}]...", PARTS.map(|(name, _)| name).join("|"));
        return ExitCode::from(2);
    }
    world::enter();
    // A metered node needs this, and no part waits for a node to be missed.
    holdfast_tests::cluster::allow_silence(std::time::Duration::from_secs(1000));
    let parts = PARTS.iter().filter(|(name, _)| asked.iter().any(|it| it == name));
    let missed: Vec<&str> = parts.filter(|(_, run)| !run(&Scope::default())).map(|(name, _)| *name).collect();
    if missed.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("Out of bounds: {}.", missed.join(", "));
    ExitCode::FAILURE
}
