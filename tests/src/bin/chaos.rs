//! What `hack/chaos` runs.

use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use holdfast_tests::chaos::{self, Outcome, script};
use holdfast_tests::prelude::*;
use holdfast_tests::shell::PATIENCE;
use holdfast_tests::world;

const USUAL: RangeInclusive<u64> = 1..=20;
/// Each seed has a node of its own, and a run has addresses for no more.
const MOST_SEEDS: u64 = 240;
/// A seed mostly waits.
const AT_ONCE: usize = 4;

fn main() -> ExitCode {
    let mut arguments = Vec::from_iter(std::env::args().skip(1));
    let plant = arguments.extract_if(.., |it| it == "--plant").count() > 0;
    let Some(seeds) = seeds(&arguments) else {
        eprintln!("usage: sudo hack/chaos [--plant] [SEED | FIRST-LAST], with at most {MOST_SEEDS} seeds");
        return ExitCode::from(2);
    };
    world::enter();
    let queue = Mutex::new(seeds.clone());
    let next = || queue.lock().ok()?.next();
    let outcomes: Vec<Outcome> = thread::scope(|scope| {
        let worker = || Vec::from_iter(std::iter::from_fn(next).map(|seed| run(seed, plant)));
        let workers = Vec::from_iter((0..AT_ONCE).map(|_| scope.spawn(worker)));
        workers.into_iter().flat_map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    });
    let sum = |of: fn(&Outcome) -> usize| outcomes.iter().map(of).sum::<usize>();
    let cuts = sum(|it| it.done.cuts);
    let kills = sum(|it| it.done.kills);
    let violations = sum(|it| it.violations.len());
    let first = seeds.start();
    let last = seeds.end();
    let disk_faults = sum(|it| it.done.disk_faults);
    println!(
        "seeds {first}-{last}: {cuts} power cuts, {kills} kills, {disk_faults} disk faults, {violations} violations"
    );
    if violations == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn seeds(arguments: &[String]) -> Option<RangeInclusive<u64>> {
    let [range] = arguments else { return arguments.is_empty().then_some(USUAL) };
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let first: u64 = first.parse().ok()?;
    let last: u64 = last.parse().ok()?;
    (last.checked_sub(first)? < MOST_SEEDS).then_some(first..=last)
}

fn run(seed: u64, plant: bool) -> Outcome {
    let t = Scope::default();
    let began = Instant::now();
    let runtime = script::runtime(seed);
    let shim = script::shim(seed);
    let spec = NodeSpec { runtime, shim, ..t.spec() };
    let kit = script::kit(seed);
    let spec = if plant { chaos::without_syncs(spec) } else { spec };
    let outcome =
        catch_unwind(AssertUnwindSafe(|| chaos::play(&t, spec, kit, &script::rounds(seed, script::FULL), PATIENCE)))
            .unwrap_or_else(|_| Outcome { violations: vec!["the seed broke off".into()], ..Outcome::default() });
    let Outcome { done, violations } = &outcome;
    let script::Size { cuts, kills, disk_faults } = done;
    let seconds = began.elapsed().as_secs();
    let mut report = format!(
        "seed {seed} on {runtime:?}, {shim:?}, {kit:?}: {cuts} power cuts, {kills} kills and {disk_faults} disk faults in {seconds} s\n"
    );
    if !violations.is_empty() {
        report += &format!("  {}\n{}\n", violations.join("\n  "), t.evidence());
    }
    print!("{report}");
    outcome
}
