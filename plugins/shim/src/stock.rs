//! What is left to containerd's own shim, which then serves it from start to end.

use std::os::unix::process::{CommandExt, parent_id};
use std::process::Command;

use crate::bundle::{Bundle, Spec};
use crate::error::Error;

const PROGRAM: &str = "containerd-shim-runc-v2";

/// Whether a task can do without it. A user namespace needs mounts with mapped ids, and another client than CRI may name
/// streams of other kinds. A pod's containers all fall on their sandbox's side.
pub fn is_spared(id: &str, bundle: &Bundle, spec: &Spec) -> bool {
    spec.sandbox().is_some_and(|it| if it == id { !spec.has_own_users() } else { bundle.beside(it).address().is_ok() })
}

/// Becomes that program, with the same arguments and input. It returns only if that fails.
pub fn hand_over() -> Error {
    let beside = std::fs::read_link(format!("/proc/{}/exe", parent_id())).map(|it| it.with_file_name(PROGRAM));
    let program = beside.ok().filter(|it| it.exists()).unwrap_or(PROGRAM.into());
    let failure = Command::new(&program).args(std::env::args_os().skip(1)).exec();
    std::io::Error::new(failure.kind(), format!("cannot run {}: {failure}", program.display())).into()
}
