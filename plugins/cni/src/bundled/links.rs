//! The links that make our binary a bundled plugin.

use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use holdfast_sys::file::At;

use super::Program;
use crate::PROGRAM;
use crate::config::Plugin;
use crate::error::{Error, is_unwritable};

/// The programs that a plugin runs. `flannel` names its own in other places, or leaves them to its defaults.
fn needs(plugin: &Plugin) -> impl Iterator<Item = &str> {
    let named = |field, default| plugin.fields().get(field).and_then(|it| it["type"].as_str()).unwrap_or(default);
    let delegates = (plugin.kind() == "flannel").then(|| [named("delegate", "bridge"), named("ipam", "host-local")]);
    plugin.programs().chain(delegates.into_iter().flatten())
}

/// Links, in the first folder, each bundled plugin that `plugins` need and no folder has.
pub fn install(plugins: &[Plugin], bin_dirs: &[PathBuf]) -> Result<(), Error> {
    // containerd runs `loopback` beside any network.
    let names = plugins.iter().flat_map(needs).chain(["loopback"]);
    let Some(first) = bin_dirs.first() else { return Ok(()) };
    // A file that cannot be run may be one that an installer is still writing.
    let is_missing = |name: &&str| bin_dirs.iter().all(|folder| folder.join(name).symlink_metadata().is_err());
    for name in names.filter(|name| Program::named(name.as_ref()).is_some()).filter(is_missing) {
        let link = first.join(name);
        match symlink(PROGRAM, &link) {
            // Whether the network can do without is for its own check to say.
            Err(error) if error.kind() == ErrorKind::AlreadyExists || is_unwritable(&error) => {}
            outcome => outcome.at(&link)?,
        }
    }
    Ok(())
}
