//! The copy of holdfast's shim that containerd runs. All of it blocks.

use std::io;
use std::path::{Path, PathBuf};

use holdfast_formats::shim::{CRUN, INSTALLED, OFF, PROGRAM};
use holdfast_sys::file::{At, copy_program, is_executable_copy, remove_durably, sync_parent, write_durably};

/// It comes beside the agent.
pub fn original() -> PathBuf {
    std::env::current_exe().unwrap_or_default().with_file_name(PROGRAM)
}

pub fn is_installed() -> bool {
    Path::new(INSTALLED).exists()
}

pub fn is_current() -> bool {
    is_executable_copy(&original(), INSTALLED.as_ref()).unwrap_or(false)
}

pub fn install() -> io::Result<()> {
    copy_program(&original(), INSTALLED.as_ref())
}

pub fn is_on() -> bool {
    !Path::new(OFF).exists()
}

/// It holds from the next pod on.
pub fn turn(on: bool) -> io::Result<()> {
    match on {
        _ if on == is_on() || !is_installed() => Ok(()),
        true => remove_durably(OFF.as_ref()),
        false => write_durably(OFF.as_ref(), b"", 0o644),
    }
}

pub fn crun() -> Option<PathBuf> {
    std::fs::read_link(CRUN).ok()
}

/// With none, runc makes the containers.
pub fn use_crun(program: Option<&Path>) -> io::Result<()> {
    let link = Path::new(CRUN);
    remove_durably(link)?;
    program.map_or(Ok(()), |it| std::os::unix::fs::symlink(it, link).at(link).and_then(|()| sync_parent(link)))
}

/// For the agent's start, which so carries an upgrade or a change of its settings over.
pub fn keep_up(is_enabled: bool) -> io::Result<()> {
    turn(is_enabled)?;
    if is_installed() && original().exists() { install() } else { Ok(()) }
}

pub fn remove() -> io::Result<()> {
    [INSTALLED, OFF, CRUN].iter().try_for_each(|it| remove_durably(it.as_ref()))?;
    // Either may hold something else.
    Path::new(INSTALLED).ancestors().skip(1).take(2).for_each(|it| _ = std::fs::remove_dir(it));
    Ok(())
}
