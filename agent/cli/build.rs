//! Has the linker fold identical functions, where it can. Each of the agent's crates makes its own copy of generic code
//! that others use too.

use std::env;
use std::path::Path;
use std::process::Command;

const FOLD: &str = "-Wl,--icf=all";

/// lld and gold know the option, and GNU ld refuses it.
fn links_with_it() -> Option<bool> {
    let source = Path::new(&env::var_os("OUT_DIR")?).join("probe.rs");
    std::fs::write(&source, "fn main() {}").ok()?;
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").ok()?;
    let mut rustc = Command::new(env::var_os("RUSTC")?);
    rustc.arg(&source).arg("-o").arg(source.with_extension("")).arg("--target").arg(env::var_os("TARGET")?);
    rustc.args(flags.split('\x1f').filter(|it| !it.is_empty())).arg(format!("-Clink-arg={FOLD}"));
    rustc.args(env::var("RUSTC_LINKER").map(|it| format!("-Clinker={it}")));
    Some(rustc.output().ok()?.status.success())
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("PROFILE").is_ok_and(|it| it == "release") && links_with_it() == Some(true) {
        println!("cargo::rustc-link-arg-bins={FOLD}");
    }
}
