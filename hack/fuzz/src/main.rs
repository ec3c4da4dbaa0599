//! Runs the target that `HOLDFAST_FUZZ` names under libFuzzer. `hack/fuzz/run` builds it with coverage.

#![no_main]

use std::sync::LazyLock;

use holdfast_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("HOLDFAST_FUZZ").unwrap_or_default();
    TARGETS.iter().find(|it| it.name == name).unwrap_or_else(|| {
        eprintln!("HOLDFAST_FUZZ must be one of: {}", TARGETS.map(|it| it.name).join(" "));
        std::process::exit(2)
    })
});

libfuzzer_sys::fuzz_target!(init: plant_seeds(), |input: &[u8]| (TARGET.run)(input));

/// The first argument is the corpus's folder.
fn plant_seeds() {
    let Some(corpus) = std::env::args_os().nth(1).map(std::path::PathBuf::from).filter(|it| it.is_dir()) else {
        return;
    };
    for (index, seed) in TARGET.seeds.iter().enumerate() {
        if let Err(error) = std::fs::write(corpus.join(format!("seed-{index}")), seed) {
            eprintln!("{}: {error}", corpus.display());
            std::process::exit(2);
        }
    }
}
