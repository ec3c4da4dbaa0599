//! What is left to containerd's own shim, which then serves it from start to end.

use std::os::unix::process::{CommandExt, parent_id};
use std::path::Path;
use std::process::Command;

use holdfast_formats::shim;

use crate::bundle::Spec;
use crate::error::Error;

const PROGRAM: &str = "containerd-shim-runc-v2";

/// Whether a new pod can do without it. A user namespace needs mounts with mapped ids.
pub fn is_spared(sandbox: &Spec) -> bool {
    sandbox.namespace("user").is_none() && !Path::new(shim::OFF).exists()
}

/// Becomes that program, with the same arguments and input. It returns only if that fails.
pub fn hand_over() -> Error {
    let beside = std::fs::read_link(format!("/proc/{}/exe", parent_id())).map(|it| it.with_file_name(PROGRAM));
    let program = beside.ok().filter(|it| it.exists()).unwrap_or(PROGRAM.into());
    let failure = Command::new(&program).args(std::env::args_os().skip(1)).exec();
    std::io::Error::new(failure.kind(), format!("cannot run {}: {failure}", program.display())).into()
}
