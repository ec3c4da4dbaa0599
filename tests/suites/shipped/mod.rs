//! What leaves the project: the packages, and the files of `deploy`. `hack/vm-test package` has the packages under systemd.

pub mod deploy;
pub mod packages;

use std::path::{Path, PathBuf};
use std::process::Command;

use holdfast_tests::parts::checkout;
use holdfast_tests::shell::Output;
use holdfast_tests::world;

fn new_folder() -> PathBuf {
    tempfile::tempdir_in(world::folder()).unwrap().keep()
}

/// The folder of the programs under test.
fn built() -> PathBuf {
    Path::new(&crate::csi_driver::rig::program()).parent().unwrap().into()
}

fn try_package(programs: &Path, output: &Path, arguments: &str) -> Output {
    let mut command = Command::new(checkout("hack/package"));
    // The run's folder is root's alone.
    command.env_remove("SUDO_USER").arg("--quick").arg("--programs").arg(programs).arg("--output").arg(output);
    Output::of(command.args(arguments.split(' ')))
}

/// Runs `hack/package` on the programs under test, and returns the files that it made.
pub fn package(arguments: &str) -> Vec<PathBuf> {
    try_package(&built(), &new_folder(), arguments).checked("hack/package").lines().map(PathBuf::from).collect()
}
