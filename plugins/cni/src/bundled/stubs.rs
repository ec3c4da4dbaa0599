//! The files that make our binary a bundled plugin.
//!
//! Each is one line that names the binary as its interpreter. A link would do as well, until an installer copied its own
//! plugin onto it, and so over the binary.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use holdfast_sys::file::{At, if_present, read_bounded, write_durably};
use serde_json::Value;

use super::{ALL, Program};
use crate::PROGRAM;
use crate::config::Plugin;
use crate::error::{Error, is_unwritable};
use crate::exec::find;
use crate::json::Object;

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

/// What a stub at this path holds. `None` where no kernel would read it.
fn line_for(file: &Path) -> io::Result<Option<Vec<u8>>> {
    let binary = std::path::absolute(file.with_file_name(PROGRAM))?;
    let path = binary.as_os_str().as_bytes();
    let line = [b"#!", path, b"\n"].concat();
    Ok((line.len() <= MAX_LINE && !path.iter().any(u8::is_ascii_whitespace)).then_some(line))
}

/// It appears whole, and fails where the name is taken.
fn make(file: &Path) -> io::Result<()> {
    let Some(line) = line_for(file)? else { return symlink(PROGRAM, file) };
    let draft = file.with_file_name(".holdfast-stub");
    write_durably(&draft, &line, 0o755)?;
    fs::hard_link(&draft, file).and(fs::remove_file(&draft))
}

/// Removes what [`make`] made. A link where a stub would do is someone's own choice.
fn unmake(file: &Path) -> io::Result<()> {
    if is_ours(file) && (!file.is_symlink() || line_for(file)?.is_none()) {
        if_present(fs::remove_file(file))?;
    }
    Ok(())
}

/// The programs that a plugin runs, or a list that Multus delegates to. `flannel` leaves its own to its defaults.
fn needs(fields: &Object) -> Vec<&str> {
    let kind = fields.get("type").and_then(Value::as_str);
    let named = |field| fields.get(field).and_then(|it| it["type"].as_str());
    let mut names = Vec::from_iter(kind.into_iter().chain(named("ipam")));
    if kind == Some("flannel") {
        names.extend([named("delegate").unwrap_or("bridge"), named("ipam").unwrap_or("host-local")]);
    }
    let inner = ["delegates", "plugins"].into_iter().filter_map(|list| fields.get(list)?.as_array()).flatten();
    names.extend(inner.filter_map(Value::as_object).flat_map(needs));
    names
}

/// Puts in the first folder each bundled plugin that `plugins` need and no folder has, and takes out each that hides a
/// plugin in a later folder.
pub fn install<'a>(plugins: impl IntoIterator<Item = &'a Plugin>, bin_dirs: &[PathBuf]) -> Result<(), Error> {
    let Some((first, later)) = bin_dirs.split_first() else { return Ok(()) };
    let change = |name, how: fn(&Path) -> io::Result<()>| {
        let file = first.join(name);
        match how(&file) {
            // Whether the network can do without is for its own check to say.
            Err(error) if error.kind() == ErrorKind::AlreadyExists || is_unwritable(&error) => Ok(()),
            outcome => outcome.at(&file),
        }
    };
    let is_installed = |name: &&str| find(name, later).is_ok_and(|file| !is_ours(&file));
    ALL.iter().map(|program| program.name).filter(is_installed).try_for_each(|name| change(name, unmake))?;

    // containerd runs `loopback` beside any network.
    let names = plugins.into_iter().flat_map(|plugin| needs(plugin.fields())).chain(["loopback"]);
    // A file that cannot be run may be one that an installer is still writing.
    let is_missing = |name: &&str| bin_dirs.iter().all(|folder| folder.join(name).symlink_metadata().is_err());
    let mut missing = names.filter(|name| Program::named(name.as_ref()).is_some()).filter(is_missing);
    Ok(missing.try_for_each(|name| change(name, make))?)
}
