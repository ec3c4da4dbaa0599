//! The files that make our binary a bundled plugin.
//!
//! Each is one line that names the binary as its interpreter. A link would do as well, until an installer copied its own
//! plugin onto it, and so over the binary.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use holdfast_sys::file::{At, read_bounded, write_durably};

use super::Program;
use crate::PROGRAM;
use crate::config::Plugin;
use crate::error::{Error, is_unwritable};

/// What every kernel reads of a first line.
const MAX_LINE: usize = 127;

/// Whether this file runs our binary, as a stub or as a link.
pub fn is_ours(file: &Path) -> bool {
    let is_stub = |bytes: Vec<u8>| {
        let named = bytes.strip_prefix(b"#!").and_then(|it| it.strip_suffix(format!("/{PROGRAM}\n").as_bytes()));
        named.is_some_and(|folder| !folder.iter().any(u8::is_ascii_whitespace))
    };
    file.read_link().is_ok_and(|target| target.ends_with(PROGRAM))
        || (file.metadata().is_ok_and(|it| it.len() <= MAX_LINE as u64)
            && read_bounded(file, MAX_LINE).is_ok_and(is_stub))
}

/// It appears whole, and fails where the name is taken.
fn make(file: &Path) -> io::Result<()> {
    let binary = std::path::absolute(file.with_file_name(PROGRAM))?;
    let (path, draft) = (binary.as_os_str().as_bytes(), file.with_file_name(".holdfast-stub"));
    let line = [b"#!", path, b"\n"].concat();
    if line.len() > MAX_LINE || path.iter().any(u8::is_ascii_whitespace) {
        return symlink(PROGRAM, file);
    }
    write_durably(&draft, &line, 0o755)?;
    fs::hard_link(&draft, file).and(fs::remove_file(&draft))
}

/// The programs that a plugin runs. `flannel` names its own in other places, or leaves them to its defaults.
fn needs(plugin: &Plugin) -> impl Iterator<Item = &str> {
    let named = |field, default| plugin.fields().get(field).and_then(|it| it["type"].as_str()).unwrap_or(default);
    let delegates = (plugin.kind() == "flannel").then(|| [named("delegate", "bridge"), named("ipam", "host-local")]);
    plugin.programs().chain(delegates.into_iter().flatten())
}

/// Puts in the first folder each bundled plugin that `plugins` need and no folder has.
pub fn install(plugins: &[Plugin], bin_dirs: &[PathBuf]) -> Result<(), Error> {
    // containerd runs `loopback` beside any network.
    let names = plugins.iter().flat_map(needs).chain(["loopback"]);
    let Some(first) = bin_dirs.first() else { return Ok(()) };
    // A file that cannot be run may be one that an installer is still writing.
    let is_missing = |name: &&str| bin_dirs.iter().all(|folder| folder.join(name).symlink_metadata().is_err());
    for name in names.filter(|name| Program::named(name.as_ref()).is_some()).filter(is_missing) {
        let file = first.join(name);
        match make(&file) {
            // Whether the network can do without is for its own check to say.
            Err(error) if error.kind() == ErrorKind::AlreadyExists || is_unwritable(&error) => {}
            outcome => outcome.at(&file)?,
        }
    }
    Ok(())
}
