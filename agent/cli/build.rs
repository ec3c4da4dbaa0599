//! Has the linker make a release smaller, in the ways that it knows.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Each of the agent's crates makes its own copy of generic code that others use too. GNU ld cannot fold them.
const FOLD: &str = "-Wl,--icf=all";
/// A panic aborts and the symbols are stripped, so nothing reads the tables for unwinding.
const NO_UNWINDING: &str = "SECTIONS { /DISCARD/ : { *(.eh_frame) } } INSERT AFTER .text;";

fn links_with(folder: &Path, option: &str) -> Option<bool> {
    let source = folder.join("probe.rs");
    std::fs::write(&source, "fn main() {}").ok()?;
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").ok()?;
    let mut rustc = Command::new(env::var_os("RUSTC")?);
    rustc.arg(&source).arg("-o").arg(source.with_extension("")).arg("--target").arg(env::var_os("TARGET")?);
    rustc.args(flags.split('\x1f').filter(|it| !it.is_empty())).arg(format!("-Clink-arg={option}"));
    rustc.args(env::var("RUSTC_LINKER").map(|it| format!("-Clinker={it}")));
    Some(rustc.output().ok()?.status.success())
}

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let is_release = env::var("PROFILE").is_ok_and(|it| it == "release");
    let Some(folder) = env::var_os("OUT_DIR").map(PathBuf::from).filter(|_| is_release) else { return Ok(()) };
    let script = folder.join("no-unwinding.ld");
    std::fs::write(&script, NO_UNWINDING)?;
    // A build with debug information is for a profiler, which walks stacks by those tables.
    let is_for_users = env::var("DEBUG").is_ok_and(|it| it == "false");
    for option in [FOLD.into()].into_iter().chain(is_for_users.then(|| format!("-T{}", script.display()))) {
        if links_with(&folder, &option) == Some(true) {
            println!("cargo::rustc-link-arg-bins={option}");
        }
    }
    Ok(())
}
